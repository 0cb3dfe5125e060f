"""What tf2onnx, and onnxruntime's exporters for torch and Whisper, write beside the standard, against onnxruntime."""

import numpy as np
import pytest

from splice.errors import InvalidArgument, OutOfMemory
from support.contrib import call
from support.models import alone, assert_close, ints, normal, oracle

IMAGES = normal(2, 3, 5, 9)
# Whole, inside, mirrored, on pixels' halves, partly outside, outside, and not a number.
BOXES = np.float32(
    [
        [0, 0, 1, 1],
        [0.1, 0.3, 0.7, 1],
        [0.9, 0.8, 0.2, 0.1],
        [0.125, 0.0625, 0.625, 0.5625],
        [-0.3, 0.5, 0.6, 1.4],
        [2, 2, 3, 3],
        [np.nan, 0, 1, 1],
    ]
)
OWNERS = np.int32([0, 1, 1, 0, 1, 0, 0])


def run(node, *inputs, **details):
    data, feeds = call(node, *inputs, **details)
    return alone(data, "numpy").run(None, feeds)


def agree(node, *inputs, **details):
    assert_close(run(node, *inputs, **details), oracle(*call(node, *inputs, **details)))


@pytest.mark.parametrize("size", [(4, 7), (1, 1), (1, 3), (11, 2)], ids=str)
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_crop_and_resize(mode, size):
    agree(f'CropAndResize<mode = "{mode}", extrapolation_value = -2.5>', IMAGES, BOXES, OWNERS, np.int32(size))


def test_crop_and_resize_of_no_boxes_and_of_float16():
    agree("CropAndResize", IMAGES, BOXES[:0], OWNERS[:0], np.int32([2, 3]))
    halves = [IMAGES.astype(np.float16), BOXES.astype(np.float16)]
    (want,) = oracle(*call("CropAndResize", *(x.astype(np.float32) for x in halves), OWNERS, np.int32([4, 4])))
    assert_close(run("CropAndResize", *halves, OWNERS, np.int32([4, 4])), [want.astype(np.float16)], 1e-3)


@pytest.mark.parametrize(
    ("node", "inputs"),
    [
        ("ConvTransposeWithDynamicPads<strides = [2, 3]>", [IMAGES, normal(3, 2, 3, 3), ints(1, 0, 0, 2), normal(2)]),
        (
            "ConvTransposeWithDynamicPads<group = 3, dilations = [2, 1], strides = [2, 2], output_padding = [1, 0]>",
            [IMAGES, normal(3, 2, 2, 3), ints(0, 1, 1, 1)],
        ),
        ("ExpandDims", [IMAGES, np.int32(-2)]),
        ("ExpandDims", [IMAGES, np.int32(4)]),
        ("GatherND", [IMAGES, np.int32([[1, 2], [0, 0], [1, 1]])]),
        ("GridSample", [IMAGES, normal(2, 4, 3, 2)]),
        ('GridSample<mode = "bicubic", padding_mode = "border", align_corners = 1>', [IMAGES, normal(2, 4, 3, 2) / 3]),
        ("Pad", [IMAGES, ints(0, 1, 2, -1, 0, 0, 1, 3), np.float32([7])]),
        ('Pad<mode = "reflect">', [IMAGES, ints(0, 0, 2, 1, 0, 0, 1, 3)[None]]),
        ("Range", [np.array(2, np.int32), np.int32(7)]),
        ("Range", [np.float32([3]), np.float32([-1]), np.float32([-0.75])]),
        ("Trilu", [IMAGES]),
        ("Trilu<upper = 0>", [IMAGES, np.int64(-1)]),
        ("UnfoldTensor<size = 3>", [IMAGES]),
        ("UnfoldTensor<size = 2, step = 2, dim = 2>", [IMAGES]),
        ("DynamicTimeWarping", [normal(7, 19)]),
        ("DynamicTimeWarping", [normal(1, 12, 5)]),
        ("DynamicTimeWarping", [np.round(normal(9, 11))]),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_operator_gives_onnxruntimes_answer(node, inputs):
    agree(node, *inputs)


def test_unique_keeps_the_order_of_first_places():
    agree("Unique", np.float32([2, 1, 1, 3, 4, 3, 2]), outputs="y, places, counts")


@pytest.mark.parametrize(
    ("node", "inputs", "message"),
    [
        ("CropAndResize", [IMAGES, BOXES, OWNERS - 1, np.int32([2, 2])], "batch index -1 is not that of one of the 2"),
        ("CropAndResize", [IMAGES, BOXES, OWNERS[1:], np.int32([2, 2])], r"boxes \[n, 4\] and batch indices \[n\]"),
        ("CropAndResize", [IMAGES, BOXES, OWNERS, np.int32([2, 0])], "crop_size must be a height and a width"),
        ('CropAndResize<mode = "cubic">', [IMAGES, BOXES, OWNERS, np.int32([2, 2])], "bilinear"),
        ("UnfoldTensor<size = 10>", [IMAGES], "windows of size 10 and step 1 do not fit"),
        ("DynamicTimeWarping", [IMAGES[0]], "it takes one matrix"),
        ("Range", [ints(0), ints(5), ints(0)], "the step is 0"),
    ],
)
def test_bad_input_is_named(node, inputs, message):
    with pytest.raises(InvalidArgument, match=message):
        run(node, *inputs)


@pytest.mark.parametrize(
    ("node", "inputs"),
    [
        ("CropAndResize", [IMAGES, BOXES, OWNERS, np.int32([2**30, 2**30])]),
        ("Pad", [IMAGES, np.full(8, 2**20)]),
        ("Range", [ints(0), ints(2**60)]),
    ],
)
def test_a_result_that_cannot_fit_is_refused_before_it_is_made(node, inputs):
    with pytest.raises(OutOfMemory, match="It needs"):
        run(node, *inputs)
