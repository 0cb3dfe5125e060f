"""Integer kernels, bit for bit against integer arithmetic."""

import ml_dtypes
import numpy as np
import pytest

from splice_fused.generate import jit
from splice_fused.generate.formats import Format
from splice_fused.generate.tile import Tile
from splice_fused.native.target import TARGETS, Target
from support.models import assert_close, constants, fused, graph, normal, oracle, programs, session
from support.targets import RUNNABLE


def integers(low, high, *shape, dtype=np.int8):
    """Random values from `low` to `high` inclusive, which depend on those and the shape alone."""
    return np.random.default_rng(shape).integers(low, high + 1, shape).astype(dtype)


def exactly(body, feeds, outputs="y", target=None, **weights):
    data = graph(body, feeds, outputs, **weights)
    for got, want in zip(fused(data, target).run(None, feeds), session(data, "numpy").run(None, feeds), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


# Within 32, sums of eight fit 16 bits; within 64, sums of two; beyond that, nothing does.
@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("limit", [32, 64, 128])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_products_are_exact_at_the_extremes(target, limit, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    w = integers(-limit, min(limit, 127), 1096, 77)
    w[:, 0], w[:, 1], w[:16, 70] = -limit, min(limit, 127), min(limit, 33)
    zero = dtype(3)
    opened = fused(
        graph("y = MatMulInteger(a, w, zero)", {"a": np.zeros((1, 1096), dtype)}, dynamic=True, w=w, zero=zero), target
    )
    for rows in (1, 3, 29):
        a = integers(low, high, rows, 1096, dtype=dtype)
        a[0] = high
        np.testing.assert_array_equal(opened.run(None, {"a": a})[0], (a.astype(np.int64) - 3) @ w)


def test_zero_points_by_row_and_column_and_an_odd_depth():
    a, w = integers(0, 255, 5, 67, dtype=np.uint8), integers(0, 255, 67, 19, dtype=np.uint8)
    exactly("y = MatMulInteger(a, w, rows, columns)", {"a": a, "rows": a[:, 0].copy()}, w=w, columns=w[0])


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("limit", [63, 127])
@pytest.mark.parametrize(("channels", "group", "filters"), [(40, 1, 19), (3, 1, 19), (42, 2, 6), (40, 40, 40)])
def test_convolutions_are_exact(target, limit, channels, group, filters):
    feeds = {"x": integers(0, 255, 2, channels, 7, 9, dtype=np.uint8)}
    w = integers(-limit - 1, limit, filters, channels // group, 3, 3)
    window = f"<group = {group}, pads = [1, 0, 2, 1], strides = [2, 1]>"
    scales = {
        "s": np.float32(0.02),
        "t": np.random.default_rng(0).random(filters, np.float32) / 100,
        "u": np.float32(0.3),
    }
    others = {
        "zero": np.uint8(9),
        "none": np.zeros(filters, np.int8),
        "bias": integers(-999, 999, filters, dtype=np.int32),
    }
    body = f"y = ConvInteger{window}(x, w, zero) z = QLinearConv{window}(x, s, zero, w, t, none, u, zero, bias)"
    exactly(body, feeds, "y z", target, w=w, **scales, **others)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("x", [normal(3, 5, 67) * 9, np.abs(normal(70)), np.zeros((2, 3), np.float32)])
def test_dynamic_quantisation_rounds_like_the_reference(target, x):
    exactly("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", {"x": x}, "q s z y", target)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(("bits", "block", "depth"), [(4, 32, 608), (4, 128, 300), (8, 16, 64), (2, 64, 128)])
def test_block_quantised_weights_for_few_and_many_rows(target, bits, block, depth):
    blocks = -(-depth // block)
    weights = {
        "w": integers(0, 255, 77, blocks, block * bits // 8, dtype=np.uint8),
        "s": normal(77, blocks),
        "z": integers(0, 255, 77, -(-blocks * bits // 8), dtype=np.uint8),
    }
    node = f"y = com.microsoft.MatMulNBits<K = {depth}, N = 77, bits = {bits}, block_size = {block}>(x, w, s, z)"
    data = graph(node, {"x": normal(1, depth)}, dynamic=True, **weights)
    opened = fused(data, target)
    for feeds in ({"x": normal(rows, depth)} for rows in (1, 3, 4, 29)):
        assert_close(opened.run(None, feeds), session(data, "numpy").run(None, feeds))


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
@pytest.mark.parametrize("spoiled", [False, True])
def test_weights_are_stored_in_16_bits_only_if_all_of_them_fit(target, dtype, spoiled):
    w = normal(601, 131).astype(dtype).astype(np.float32)
    if spoiled:
        w[-1, -1] += 2.0**-20
    opened = fused(graph("y = MatMul(x, w)", {"x": normal(1, 601)}, dynamic=True, w=w), target)
    for rows in (1, 601):
        np.testing.assert_array_equal(opened.run(None, {"x": np.eye(601, dtype=np.float32)[-rows:]})[0], w[-rows:])
    narrow = sum(each.nbytes for each in constants(programs(opened)[0])) < w.nbytes
    assert narrow == (not spoiled and (target, dtype) != ("sse2", np.float16))


@pytest.mark.parametrize(("dtype", "number"), [(np.float16, 10), (ml_dtypes.bfloat16, 16)])
def test_a_cast_to_16_bits_rounds_though_the_rest_is_computed_in_float32(dtype, number):
    sizes = np.concatenate([np.geomspace(1e-9, 3e38, 9000), 1 + np.arange(4096) / 4096, [65519, 65520, np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    (got,) = fused(graph(f"h = Cast<to = {number}>(x) y = Cast<to = 1>(h)", {"x": x})).run(None, {"x": x})
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(got, x.astype(dtype).astype(np.float32))


def test_a_float16_network_is_one_partition():
    feeds, w = {"x": normal(1, 8, 9, 9).astype(np.float16)}, (normal(8, 8, 3, 3) / 8).astype(np.float16)
    body, wide = "a = Conv(x, w) b = Relu(a) c = Conv(b, w) y = Softmax(c)", {"x": feeds["x"].astype(np.float32)}
    (want,) = oracle(graph(body, wide, w=w.astype(np.float32)), wide)  # On ARM onnxruntime would sum in float16.
    assert_close(fused(graph(body, feeds, w=w)).run(None, feeds), [want.astype(np.float16)], 2e-3)


@pytest.mark.parametrize(
    ("name", "feature", "kind"),
    [("avx512", "+avx512vnni", "quads"), ("avx2", "+avxvnni", "quads"), ("neon", "+dotprod", "signed_quads")],
)
def test_the_tiles_of_other_cpus_compile(name, feature, kind):
    base = TARGETS[name]
    target = Target(base.triple, base.cpu, f"{base.features},{feature}", base.lanes, base.registers)
    assert target.byte_products == kind
    for each in (kind, "halves"):
        assert jit.object_code(Tile(target.tile_vectors, Format(each)), target, "tile")


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("shape", [(9, 31), (17, 17), (3, 3, 3)])
@pytest.mark.parametrize("depthwise", [False, True])
def test_long_windows_and_volumes_are_exact_with_a_fed_zero_point(target, shape, depthwise):
    feeds = {"x": integers(-128, 127, 1, 6, *shape), "zero": np.array(-5, np.int8)}
    w = integers(0, 255, 6, 1 if depthwise else 6, *shape, dtype=np.uint8)
    node = f"y = ConvInteger<group = {6 if depthwise else 1}, pads = {[1] * 2 * len(shape)}>(x, w, zero, three)"
    exactly(node, feeds, "y", target, w=w, three=np.uint8(3))


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("depth", [1, 32, 67])
def test_products_of_two_fed_factors_are_exact(target, depth):
    feeds = {"a": integers(0, 255, 2, 3, 5, depth, dtype=np.uint8), "b": integers(-128, 127, 3, depth, 19)}
    exactly("y = MatMulInteger(a, b, left, right)", feeds, "y", target, left=np.uint8(200), right=np.int8(-100))


QDQ_NETWORK = """
    q = QuantizeLinear(x, s, zero) a = DequantizeLinear(q, s, zero)
    w = DequantizeLinear<axis = 0>(filters, scales) b = DequantizeLinear<axis = 0>(bias, bias_scales)
    c = Conv<pads = [1, 1, 1, 1]>(a, w, b) cq = QuantizeLinear(c, t, zero) cd = DequantizeLinear(cq, t, zero)
    p = MaxPool<kernel_shape = [2, 2]>(cd) pq = QuantizeLinear(p, t, zero) pd = DequantizeLinear(pq, t, zero)
    f = Flatten(pd) m = DequantizeLinear(matrix, s) g = Gemm<transB = 1>(f, m) y = QuantizeLinear(g, u, zero)
"""
OPERATOR_NETWORK = """
    q = QuantizeLinear(x, s, zero)
    c = QLinearConv<pads = [1, 1, 1, 1]>(q, s, zero, filters, scales, none, t, zero, bias)
    p = MaxPool<kernel_shape = [2, 2]>(c) f = Flatten(p) m = Transpose(matrix)
    y = QLinearMatMul(f, t, zero, m, s, nothing, u, zero)
"""


@pytest.mark.parametrize("target", RUNNABLE)
def test_a_qdq_network_gives_the_bytes_of_its_integer_operators(target):
    scales = np.random.default_rng(0).uniform(0.001, 0.003, 24).astype(np.float32)
    weights = {
        "filters": integers(-127, 127, 24, 8, 3, 3),
        "bias": integers(-999, 999, 24, dtype=np.int32),
        "matrix": integers(-127, 127, 70, 24 * 8 * 8),
        "scales": scales,
        "bias_scales": scales * np.float32(0.03),
        "none": np.zeros(24, np.int8),
        "nothing": np.int8(0),
        "zero": np.uint8(121),
    } | {name: np.float32(scale) for name, scale in (("s", 0.03), ("t", 0.037), ("u", 2.9))}
    feeds = {"x": normal(30, 8, 9, 9)}
    opened = fused(graph(QDQ_NETWORK, feeds, **weights), target)
    want = session(graph(OPERATOR_NETWORK, feeds, **weights), "numpy").run(None, feeds)
    assert_close(opened.run(None, feeds), want)
    assert len(np.unique(want[0])) > 100
    assert not any(each.dtype == np.float32 and each.size > 100 for each in constants(programs(opened)[0]))


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(("batch", "hidden", "per_column"), [(1, 32, False), (11, 19, True)])
def test_a_quantised_lstm_matches_the_reference(target, batch, hidden, per_column):
    shape = (2, 4 * hidden) if per_column else (2,)
    weights = {
        "w": integers(-127, 127, 2, 5, 4 * hidden),
        "r": integers(-127, 127, 2, hidden, 4 * hidden),
        "b": normal(2, 8 * hidden),
        "s": np.abs(normal(*shape)) / 300,
        "z": integers(-1, 1, *shape) if per_column else np.zeros(shape, np.int8),
    }
    feeds = {"x": normal(3, batch, 5), "lengths": integers(1, 3, batch, dtype=np.int32)}
    node = f'DynamicQuantizeLSTM<hidden_size = {hidden}, direction = "bidirectional">'
    data = graph(
        f'y, h, c = com.microsoft.{node}(x, w, r, b, lengths, "", "", "", s, z, s, z)', feeds, "y h c", **weights
    )
    assert_close(fused(data, target).run(None, feeds), session(data, "numpy").run(None, feeds))


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("node", ["ReduceMax(x, last)", "MatMul(x, w)"])
def test_a_rows_one_byte_leaves_its_neighbours_alone(target, node):
    feeds = {"x": integers(-9, 9, 33, 128).astype(np.float32)}
    body = f"r = {node} a = QuantizeLinear(r, s) n = Neg(x) m = ReduceMin(n, last) b = QuantizeLinear(m, minus)"
    weights = {"w": feeds["x"][:1].T, "last": np.array([-1]), "s": np.float32(4), "minus": np.float32(-0.125)}
    exactly(f"{body} y = Concat<axis = 1>(b, a)", feeds, "y", target, **weights)


def test_fed_axes_make_different_matrices_of_one_constant():
    feeds = {"x": integers(0, 255, 2, 8, dtype=np.uint8), "axes": np.array([1])}
    opened = fused(graph("m = Unsqueeze(w, axes) y = MatMulInteger(x, m)", feeds, dynamic=True, w=integers(-9, 9, 8)))
    for axis, x in ((1, feeds["x"]), (0, feeds["x"][:, :1])):
        (got,) = opened.run(None, {"x": x, "axes": np.array([axis])})
        np.testing.assert_array_equal(got, x.astype(int) @ np.expand_dims(integers(-9, 9, 8), axis))


def test_a_bias_whose_scale_is_fed_is_added_as_floats():
    body = "a = DequantizeLinear(x, s) m = DequantizeLinear(w, s) b = DequantizeLinear(bias, t) y = Gemm(a, m, b)"
    feeds = {"x": integers(0, 255, 3, 8, dtype=np.uint8), "t": np.array(0.5, np.float32)}
    exactly(body, feeds, w=integers(-9, 9, 8, 5), bias=integers(-9, 9, 5, dtype=np.int32), s=np.float32(0.25))
