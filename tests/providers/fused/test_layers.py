"""Recurrences, trees, resizing, transposed and depthwise convolution, and indexing, at open sizes."""

import numpy as np
import pytest

from splice.errors import InvalidArgument, UnsupportedOperator
from support.models import (
    Level,
    assert_both_match,
    assert_close,
    fused,
    graph,
    ints,
    kernels,
    normal,
    oracle,
    placement,
    programs,
    session,
)
from support.targets import RUNNABLE


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(
    ("node", "gates"), [("RNN<", 1), ("GRU<", 3), ("GRU<linear_before_reset = 1, ", 3), ("LSTM<", 4)]
)
def test_recurrences_with_lengths_in_both_directions(target, node, gates):
    feeds = {"x": normal(5, 11, 7), "lengths": np.arange(11, dtype=np.int32) % 5 + 1, "h": normal(2, 11, 70)}
    weights = {"w": normal(2, gates * 70, 7) / 3, "r": normal(2, gates * 70, 70) / 9, "b": normal(2, gates * 140)}
    body = f'y, last = {node}hidden_size = 70, direction = "bidirectional">(x, w, r, b, lengths, h)'
    assert_both_match(body, feeds, "y last", target=target, dynamic=True, **weights)


@pytest.mark.parametrize("mode", ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT"])
@pytest.mark.parametrize("nan_is_true", [0, 1])
def test_a_tree_decides_at_its_threshold_and_on_nan_like_the_reference(mode, nan_is_true):
    body = f"""y = ai.onnx.ml.TreeEnsembleRegressor<n_targets = 1, nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2],
        nodes_featureids = [0, 0, 0], nodes_values = [0.5, 0.0, 0.0], nodes_modes = ["{mode}", "LEAF", "LEAF"],
        nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0], target_nodeids = [1, 2],
        nodes_missing_value_tracks_true = [{nan_is_true}, 0, 0], target_ids = [0, 0], target_weights = [1.0, 2.0]>(x)"""
    half = np.float32(0.5)
    x = np.float32([half, np.nextafter(half, half - 1), np.nextafter(half, half + 1), np.nan, np.inf, -np.inf] * 23)
    assert_both_match(body, {"x": x[:, None]})


@pytest.mark.parametrize(
    ("settings", "scales", "steps"),
    [
        ('nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"', (2, 3), 1),
        ('nearest_mode = "round_prefer_floor"', (2, 2), 1),
        ('nearest_mode = "floor"', (2, 2), None),
        ('mode = "linear"', (2, 0.5), None),
        ('mode = "cubic", coordinate_transformation_mode = "align_corners"', (2, 4), None),
    ],
)
def test_resize_serves_every_size_with_one_program(settings, scales, steps):
    feeds = {"x": normal(1, 19, 4, 6)}
    data = graph(f'y = Resize<{settings}>(x, "", s)', feeds, dynamic=True, s=np.float32([1, 1, *scales]))
    opened = fused(data)
    for feeds in ({"x": normal(2, 19, *size)} for size in [(4, 6), (9, 2), (33, 70)]):
        assert_close(opened.run(None, feeds), oracle(data, feeds))
    assert len(programs(opened)) == 1
    assert steps in (None, len(kernels(opened, feeds)))


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((6, 5, 16), "strides = [8], pads = [4, 4]"),
        ((6, 5, 3), "strides = [2], output_padding = [1], dilations = [2]"),
        ((6, 2, 3, 4), "strides = [2, 3], pads = [1, 0, 0, 2], group = 3"),
        ((6, 1, 4, 4), "strides = [2, 2], pads = [1, 1, 1, 1], group = 6"),
    ],
)
def test_transposed_convolution_with_what_follows(shape, window):
    feeds = {"x": normal(2, 6, *(7, 5)[: len(shape) - 2])}
    assert_both_match(f"c = ConvTranspose<{window}>(x, w) y = Relu(c)", feeds, dynamic=True, w=normal(*shape))


def test_a_transposed_convolution_follows_the_pads_that_it_is_fed():
    feeds = {"x": normal(2, 6, 7, 5), "pads": ints(0, 0, 0, 0)}
    node = "y = com.microsoft.ConvTransposeWithDynamicPads<strides = [2, 3], group = 2>(x, w, pads, bias)"
    data = graph(node, feeds, w=normal(6, 4, 3, 3), bias=normal(8))
    opened = fused(data)
    for pads in (ints(0, 0, 0, 0), ints(1, 0, 2, 1), ints(0, 0, 0, 0)):
        assert_close(opened.run(None, feeds | {"pads": pads}), oracle(data, feeds | {"pads": pads}))


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(
    ("kernel", "window"),
    [
        ((7, 7), "pads = [3, 3, 3, 3]"),
        ((3, 2), "strides = [2, 3], dilations = [1, 2]"),
        ((1, 17), "pads = [0, 8, 0, 8]"),
    ],
)
def test_depthwise_convolution(target, kernel, window):
    body = f"c = Conv<group = 21, {window}>(x, w, b) y = HardSwish(c)"
    assert_both_match(body, {"x": normal(2, 21, 9, 19)}, target=target, w=normal(21, 1, *kernel), b=normal(21))


@pytest.mark.parametrize(
    "body", ["y = GatherND(x, i)", "y = GatherElements(x, i)", "y = ScatterND(x, i, u)", "y = ScatterElements(x, i, v)"]
)
@pytest.mark.parametrize("bad", [3, -4, 2**40])
def test_a_bad_index_is_an_error_and_touches_nothing(body, bad):
    feeds = {"x": normal(3, 3), "i": ints(0, 2)[None]}
    data = graph(body, feeds, u=normal(1), v=normal(1, 2))
    opened = fused(data)
    with pytest.raises(InvalidArgument, match="out of range"):
        opened.run(None, {**feeds, "i": ints(0, bad)[None]})
    assert_close(opened.run(None, feeds), oracle(data, feeds))


def test_a_convolution_takes_over_zero_padding_but_no_other():
    feeds, weights = {"x": normal(1, 19, 9, 8)}, {"w": normal(19, 1, 3, 3), "pads": ints(0, 0, 0, 1, 0, 0, 2, 1)}
    for fill, copies in ((0, False), (1, True)):
        body = "r = Conv<group = 19>(x, w) p = Pad(r, pads, fill) y = Conv<group = 19, strides = [2, 2]>(p, w)"
        data = graph(body, feeds, fill=np.float32(fill), **weights)
        assert_close(fused(data).run(None, feeds), oracle(data, feeds))
        assert ("Map" in kernels(fused(data), feeds)) == copies


@pytest.mark.parametrize("target", RUNNABLE)
def test_transposing_ragged_matrices(target):
    assert_both_match("y = Transpose<perm = [1, 3, 0, 2]>(x)", {"x": normal(2, 3, 37, 21)}, target=target, dynamic=True)


def test_what_follows_a_reshape_or_a_transpose_joins_the_product_before_it():
    feeds = {"x": normal(6, 20)}
    body = "p = MatMul(x, w) r = Reshape(p, shape) t = Transpose<perm = [0, 2, 1, 3]>(r) a = Add(t, b) y = Relu(a)"
    data = graph(body, feeds, w=normal(20, 12), shape=ints(2, 3, 4, 3), b=normal(4, 1, 1))
    opened = fused(data)
    assert_close(opened.run(None, feeds), oracle(data, feeds))
    assert kernels(opened, feeds) == ["Gemm", "Copy"]


def test_random_numbers_have_their_distribution_and_follow_their_seed():
    feeds = {"x": np.zeros((300, 1000), np.float32)}
    body = (
        "y = RandomNormalLike<mean = 3.0, scale = 2.0, seed = 1.0>(x) z = RandomUniformLike<low = 1.0, high = 2.0>(x)"
    )
    data = graph(body + " w = RandomUniformLike<low = 1.0, high = 2.0>(x)", feeds, "y z w")
    opened = fused(data)
    y, z, w = opened.run(None, feeds)
    moments = [y.mean(), y.std(), np.mean(((y - 3) / 2) ** 4), z.mean(), z.std(), np.corrcoef(z.flat, w.flat)[0, 1]]
    np.testing.assert_allclose(moments, [3, 2, 3, 1.5, 12**-0.5, 0], atol=0.03)
    assert not np.array_equal(opened.run(None, feeds)[0], y)
    np.testing.assert_array_equal(fused(data).run(None, feeds)[0], y)


@pytest.mark.parametrize("target", RUNNABLE)
def test_sine_cosine_and_gelu_are_accurate(target):
    x = np.concatenate([np.linspace(-12, 12, 50001), np.geomspace(1e-30, 1e8, 5000), [np.inf, np.nan]]).astype(
        np.float32
    )
    sin, cos, gelu = fused(graph("s = Sin(x) c = Cos(x) g = Gelu(x)", {"x": x}, "s c g", opset=20), target).run(
        None, {"x": x}
    )
    wide = {"x": x.astype(np.float64)}
    want = session(graph("s = Sin(x) c = Cos(x) g = Gelu(x)", wide, "s c g", opset=20), "numpy").run(None, wide)
    np.testing.assert_allclose([sin, cos], want[:2], rtol=5e-7)
    np.testing.assert_allclose(gelu, want[2], rtol=5e-7, atol=2e-7)


def test_an_angle_beyond_the_kernels_range_goes_to_the_next_provider():
    x = np.float32([1, 1e30])
    opened = session(graph("y = Sin(x)", {"x": x}), log_severity_level=4)
    assert placement(opened) == [("fused", ["Sin"])]
    np.testing.assert_array_equal(opened.run(None, {"x": x})[0], np.sin(x))
    (warning,) = opened.explain().to_dict()["warnings"]
    assert "to the next provider at run time" in warning


def test_subnormal_weights_count_unless_they_are_among_ordinary_ones():
    feeds, tiny = {"x": np.full((1, 4), 1e30, np.float32)}, np.full((4, 3), 1e-40, np.float32)
    assert_close(fused(graph("y = MatMul(x, w)", feeds, w=tiny)).run(None, feeds), [feeds["x"] @ tiny])
    tiny[:, 0] = 1
    assert fused(graph("y = MatMul(x, w)", feeds, w=tiny)).run(None, feeds)[0][0, 1] == 0
    exact = fused(graph("y = MatMul(x, w)", feeds, w=tiny), graph_optimization_level=Level.ORT_ENABLE_BASIC)
    assert exact.run(None, feeds)[0][0, 1] == pytest.approx(4e-10, rel=1e-4, abs=0)


@pytest.mark.parametrize(
    "node",
    [
        "FusedMatMul(x, b)",
        "BiasGelu(x, b)",
        "MultiHeadAttention<num_heads = 2>(x, b, b)",
        "SkipLayerNormalization(x, b, x)",
    ],
)
def test_an_operator_without_a_schema_is_declined_with_inputs_of_the_wrong_type(node):
    feeds = {"x": normal(1, 64, 64), "b": np.ones((1, 64, 64), np.int8)}
    with pytest.raises(UnsupportedOperator):
        fused(graph(f"y = com.microsoft.{node}", feeds)).run(None, feeds)
