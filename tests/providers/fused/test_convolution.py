import itertools

import numpy as np
import pytest

from splice_fused.generate.transforms import Transform
from splice_fused.layout import convs
from support.models import Level, assert_both_match, assert_close, fused, graph, normal, oracle, programs
from support.targets import RUNNABLE


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(
    ("image", "weights", "attributes"),
    [
        ((2, 3, 17, 15), (20, 3, 7, 7), "strides = [2, 2], pads = [3, 3, 3, 3]"),
        ((1, 1, 9, 9), (5, 1, 3, 3), "pads = [0, 1, 2, 0]"),
        ((1, 3, 9, 9), (5, 3, 3, 3), "dilations = [2, 3], pads = [2, 2, 2, 2]"),
        ((3, 37, 5, 7), (70, 37, 1, 1), "group = 1"),
        ((1, 37, 8, 7), (16, 37, 1, 1), "strides = [2, 3], pads = [1, 0, 0, 2]"),
        ((1, 530, 4, 5), (33, 530, 2, 3), "pads = [1, 1, 0, 1]"),
        ((1, 9, 12, 12), (8, 9, 11, 11), "pads = [5, 5, 5, 5]"),
        ((2, 12, 8, 9), (18, 4, 3, 3), 'group = 3, auto_pad = "SAME_LOWER", strides = [2, 2]'),
        ((2, 83, 8, 9), (83, 1, 5, 3), "group = 83, pads = [2, 1, 2, 1], dilations = [1, 2]"),
        ((1, 5, 6, 6), (15, 1, 3, 3), "group = 5"),
        ((2, 19, 50), (23, 19, 5), "dilations = [3], pads = [6, 6]"),
        ((2, 19, 50), (19, 1, 4), 'group = 19, auto_pad = "SAME_UPPER"'),
        ((0, 19, 5, 5), (23, 19, 3, 3), "group = 1"),
    ],
)
def test_direct_convolution(image, weights, attributes, target):
    body = f"c = Conv<{attributes}>(x, w, b) y = Relu(c)"
    assert_both_match(body, {"x": normal(*image)}, w=normal(*weights), b=normal(weights[0]), target=target)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("size", [2, 4])
def test_winograd_at_ragged_sizes_with_a_residual(size, target, monkeypatch):
    monkeypatch.setattr(convs, "best_transform", lambda *_: Transform(size, exact=False))
    for channels, filters, pads in [(19, 70, [1, 1, 1, 1]), (32, 70, [0, 2, 3, 0])]:
        body = f"c = Conv<pads = {pads}>(x, w) r = Conv<pads = {pads}>(x, v) s = Add(c, r) y = Relu(s)"
        weights = {"w": normal(filters, channels, 3, 3), "v": normal(filters, channels, 3, 3, seed=1)}
        data = graph(body, {"x": normal(1, channels, 4, 4)}, dynamic=True, **weights)
        opened = fused(data, target)
        for n, height, width in [(1, 1, 1), (2, 5, 3), (3, 18, 23)]:
            feeds = {"x": normal(n, channels, height, width)}
            assert_close(opened.run(None, feeds), oracle(data, feeds))


@pytest.fixture
def winograd_runs(monkeypatch):
    """The tile size of each Winograd convolution that is laid out."""
    sizes, emit = [], convs.emit_winograd

    def noted(*args):
        sizes.append(args[-1].size)
        emit(*args)

    monkeypatch.setattr(convs, "emit_winograd", noted)
    return sizes


@pytest.mark.parametrize("special", [np.nan, np.inf, 3e38])
def test_a_special_value_reaches_only_the_outputs_whose_window_holds_it(special, winograd_runs):
    x = normal(1, 32, 24, 24)
    x[0, 3, 10, 10] = special
    data = graph("y = Conv<pads = [1, 1, 1, 1]>(x, w)", {"x": x}, w=normal(32, 32, 3, 3) / 8)
    (got,), (want,) = fused(data).run(None, {"x": x}), oracle(data, {"x": x})
    assert winograd_runs
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("size", [2, 4])
def test_an_outlier_does_not_spoil_the_outputs_beside_its_window(size, target, monkeypatch):
    transform = Transform(size, exact=False)
    monkeypatch.setattr(convs, "best_transform", lambda machine, *_: transform if machine.winograd else None)
    clean = normal(1, 20, 13, 13)
    data = graph("y = Conv<pads = [1, 1, 1, 1]>(x, w)", {"x": clean}, w=normal(40, 20, 3, 3) / 13)
    opened = fused(data, target)
    places = [np.s_[:, 5, 5], np.s_[:, 0, 12], np.s_[19, 4, 7], np.s_[:, 3], np.s_[:, 3:9:5]]
    for place, height, (usual, scale) in itertools.product(
        places, [1e2, 1e3, 1e4, 1e7], [(1, 1), (1e-6, 1e-6), (0, 1)]
    ):
        x, reached = clean * np.float32(usual), np.zeros((20, 15, 15), bool)
        x[0][place] = height * scale
        reached[:, 1:-1, 1:-1][place] = True
        beside = ~np.lib.stride_tricks.sliding_window_view(reached.any(0), (3, 3)).any((2, 3))
        (got,), (want,) = opened.run(None, {"x": x}), oracle(data, {"x": x})
        np.testing.assert_allclose(got[..., beside], want[..., beside], rtol=0, atol=1e-3 * scale)


@pytest.mark.parametrize("target", [each for each in RUNNABLE if each != "avx512"])  # Its costs choose otherwise.
@pytest.mark.parametrize(
    ("channels", "side", "zero", "worst", "sizes"),
    [
        (33, 23, 28, False, [4]),
        (64, 15, 128, False, [4]),
        (56, 24, 28, True, [4]),  # The outputs take all the bits that F(4,3) leaves.
        (96, 24, 28, True, [2]),  # They would take more.
        (32, 24, 0, True, [2]),  # The transformed weights would not fit.
        (1024, 24, 0, True, []),
    ],
)
def test_integers_are_convolved_exactly_by_the_largest_transform_that_has_room(
    target, channels, side, zero, worst, sizes, winograd_runs
):
    rng = np.random.default_rng(channels)
    x, w = rng.integers(0, 256, (2, channels, side, side + 1)), rng.integers(0, 256, (40, channels, 3, 3))
    if worst:  # Each of the image's signs meets the weights', in a transform or in the sum.
        signs = np.resize([1, 1, 0, 0, 1, 0], side + 1)
        x[0], x[1], w[0], w[1], w[2] = 255, 255 * (signs[:side, None] == signs), 255, 0, 255 * np.eye(3, dtype=int)
    feeds = {"x": x.astype(np.uint8)}
    text = 'y = ConvInteger<pads = [1, 0, 2, 1]>(x, w, "", z)'
    data = graph(text, feeds, w=w.astype(np.uint8), z=np.uint8(zero))
    (got,) = fused(data, target).run(None, feeds)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 2), (0, 1)]), (3, 3), (2, 3))
    np.testing.assert_array_equal(got, np.einsum("ncyxij,fcij->nfyx", windows * 1.0, w - zero * 1.0, optimize=True))
    assert winograd_runs == sizes


def test_a_blank_margin_is_no_outlier():
    x = np.pad(normal(1, 32, 9, 9) * 20, [(0, 0), (0, 0), (7, 8), (6, 9)])
    opened = fused(graph("y = Conv<pads = [1, 1, 1, 1]>(x, w)", {"x": x}, w=normal(32, 32, 3, 3)))
    opened.run(None, {"x": x})
    assert len(programs(opened)) == 1


def test_winograd_is_used_only_at_the_highest_level(winograd_runs):
    data = graph("y = Conv(x, w)", {"x": normal(1, 32, 24, 24)}, w=normal(32, 32, 3, 3))
    fused(data, graph_optimization_level=Level.ORT_ENABLE_EXTENDED)
    assert not winograd_runs
    fused(data)
    assert winograd_runs == [4]


@pytest.mark.parametrize("op", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad = 1, "])
@pytest.mark.parametrize(
    ("image", "attributes"),
    [
        ((2, 67, 9, 8), "kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]"),
        ((1, 5, 8, 7), "kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1"),
        ((1, 5, 9, 9), "kernel_shape = [2, 3], dilations = [2, 2], pads = [1, 2, 0, 1]"),
        ((1, 5, 7, 8), 'kernel_shape = [2, 3], strides = [1, 2], auto_pad = "SAME_LOWER"'),
        ((2, 3, 300), "kernel_shape = [200], strides = [7]"),
    ],
)
def test_pooling(op, image, attributes):
    assert_both_match(f"y = {op}{attributes}>(x)", {"x": normal(*image) - 3}, opset=19)
