"""Integer kernels, bit for bit against integer arithmetic."""

import ml_dtypes
import numpy as np
import pytest

from splice_fused.generate import jit
from splice_fused.generate.formats import Format
from splice_fused.generate.target import TARGETS, Target
from splice_fused.generate.tile import Tile
from support.models import assert_close, fused, graph, normal, oracle, programs, session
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


@pytest.mark.parametrize(("group", "filters"), [(1, 19), (2, 6), (40, 40)])
def test_convolutions_are_exact(group, filters):
    feeds, w = {"x": integers(0, 255, 2, 40, 7, 9, dtype=np.uint8)}, integers(-128, 127, filters, 40 // group, 3, 3)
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
    exactly(body, feeds, "y z", w=w, **scales, **others)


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
    narrow = sum(each.array.nbytes for each in programs(opened)[0].constants) < w.nbytes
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


@pytest.mark.parametrize(("name", "feature"), [("avx512", "+avx512vnni"), ("avx2", "+avxvnni")])
def test_the_vnni_tile_compiles(name, feature):
    base = TARGETS[name]
    target = Target(base.triple, base.cpu, f"{base.features},{feature}", base.lanes, base.registers)
    assert target.byte_products == "quads"
    assert jit.object_code(Tile(target.tile_vectors, Format("quads")), target, "tile")
