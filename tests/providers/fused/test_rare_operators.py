"""Rare operators that are a few lines over the common primitives."""

import numpy as np
import pytest

from splice.errors import InvalidArgument
from support.models import assert_both_match, fused, graph, ints, normal

IMAGE = {"x": normal(2, 3, 5, 19)}
SPECIAL = {"x": np.float32([np.inf, -np.inf, np.nan, 0, 1, 1.5, -2, 3e38])}


@pytest.mark.parametrize(
    "node",
    [
        "Affine<alpha = 2.0, beta = -1.0>",
        "Scale<scale = 3.0>",
        "ScaledTanh<alpha = 2.0, beta = 0.5>",
        "ParametricSoftplus<alpha = 2.0, beta = 0.5>",
        "ImageScaler<scale = 2.0, bias = [1.0, 2.0, 3.0]>",
    ],
)
def test_early_experiments(node):
    assert_both_match(f"y = {node}(x)", IMAGE, opset=9)


@pytest.mark.parametrize(
    ("node", "weights"),
    [
        ("Trilu<upper = 0>(x, k)", {"k": np.int64(1)}),
        ("GatherND(x, at)", {"at": np.int32([[1, 2], [0, -1]])}),
        ("Pad(x, pads, value)", {"pads": ints(0, 1, 2, -1, 0, 0, 1, 3), "value": np.float32([2])}),
        ('Pad<mode = "reflect">(x, pads)', {"pads": ints(0, 0, 2, 1, 0, 0, 1, 3)}),
        ("GridSample(x, grid)", {"grid": normal(2, 4, 3, 2)}),
        ('GridSample<mode = "nearest", padding_mode = "border">(x, grid)', {"grid": normal(2, 4, 3, 2)}),
    ],
)
def test_onnxruntimes_early_forms(node, weights):
    assert_both_match(f"y = com.microsoft.{node}", IMAGE, **weights)


@pytest.mark.parametrize("negative", [0, 1])
@pytest.mark.parametrize("positive", [0, 1])
def test_is_inf_finds_the_signs_that_it_is_asked_for(negative, positive):
    assert_both_match(f"y = IsInf<detect_negative = {negative}, detect_positive = {positive}>(x)", SPECIAL)


def test_thresholded_relu_drops_the_threshold_itself_and_nan():
    assert_both_match("y = ThresholdedRelu<alpha = 1.5>(x)", SPECIAL)


def test_shrink_drops_its_limits_themselves_and_nan():
    assert_both_match("y = Shrink<lambd = 1.0, bias = 0.25>(x)", {"x": SPECIAL["x"][:-1]})


def test_mean_broadcasts():
    assert_both_match("y = Mean(x, row, x)", IMAGE, row=normal(19))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("attributes", "groups", "size", "rest"),
    [
        ("offset_group = 1", 1, (4, 17), ""),
        ("offset_group = 3, strides = [2, 3], dilations = [1, 2], pads = [1, 0, 2, 3]", 3, (4, 6), ", bias, mask"),
    ],
)
def test_deformable_convolution_reads_zeros_outside(attributes, groups, size, rest, dynamic):
    offset = normal(2, 12 * groups, *size) * 3
    offset[0, :2, 0, 0] = -1e4, 1e4
    feeds = IMAGE | {"offset": offset, "mask": normal(2, 6 * groups, *size)}
    body = f"y = DeformConv<{attributes}>(x, w, offset{rest})"
    assert_both_match(body, feeds, opset=22, dynamic=dynamic, w=normal(5, 3, 2, 3), bias=normal(5))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("time", "lengths"), [(0, [2, 0, 1]), (1, [3, 2])])
def test_reverse_sequence_leaves_what_follows_a_sequence(time, lengths, dynamic):
    body, feeds = f"y = ReverseSequence<time_axis = {time}, batch_axis = {1 - time}>(x, n)", {"n": ints(*lengths)}
    assert_both_match(body, IMAGE | feeds, dynamic=dynamic)
    with pytest.raises(InvalidArgument):
        fused(graph(body, IMAGE | feeds, dynamic=dynamic)).run(None, IMAGE | {"n": ints(4, *lengths[1:])})


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("attributes", "image", "block", "windows"),
    [
        ("pads = [1, 1, 1, 1]", (5, 19), (3, 3), 5 * 19),
        ("strides = [4, 4]", (8, 21), (4, 4), 2 * 5),
        ("strides = [3, 2], dilations = [2, 2], pads = [0, 3, 2, 1]", (9, 20), (2, 3), 3 * 10),
        ("strides = [3]", (20,), (2,), 7),
        ("strides = [1, 2, 1]", (3, 5, 4), (2, 3, 1), 2 * 2 * 4),
    ],
)
def test_columns_add_up_to_an_image(attributes, image, block, windows, dynamic):
    x = normal(2, 3 * int(np.prod(block)), windows)
    x[0, 0, 0] = np.inf
    body = f"y = Col2Im<{attributes}>(x, image, block)"
    assert_both_match(body, {"x": x}, opset=18, dynamic=dynamic, image=ints(*image), block=ints(*block))
