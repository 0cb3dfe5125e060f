"""Weights that are quantised in blocks: MatMulNBits with 8-bit activations, and GatherBlockQuantized."""

import ml_dtypes
import numpy as np
import pytest

from splice.cli import main
from splice.errors import InvalidArgument
from splice_fused.generate import blocks, jit
from splice_fused.native.target import TARGETS, host_target
from support.models import assert_close, fused, graph, kernels, normal, oracle
from support.targets import RUNNABLE


def packed(numbers, bits):
    """The last axis as bytes, low bits first."""
    per_byte = 8 // bits
    numbers = np.pad(numbers, [*[(0, 0)] * (numbers.ndim - 1), (0, -numbers.shape[-1] % per_byte)])
    return (numbers.reshape(*numbers.shape[:-1], -1, per_byte) << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)


class Product:
    def __init__(self, depth, columns, bits=4, block=32, zeros=None, scale_type=np.float32, level=4):
        rng, count = np.random.default_rng([depth, columns]), -(-depth // block)
        numbers = rng.integers(0, 2**bits, (columns, count, block))
        scales = (normal(columns, count) / 16).astype(scale_type).astype(np.float32)
        points = np.full((columns, count), 2 ** (bits - 1)) if zeros is None else rng.integers(0, 2**bits, scales.shape)
        self.weights = {"w": packed(numbers, bits), "s": scales}
        if zeros:
            self.weights["z"] = packed(points, bits) if zeros == "packed" else points.astype(np.float32)
        self.matrix = ((numbers - points[..., None]) * scales[..., None]).reshape(columns, -1).T
        self.block, settings = block, f"K = {depth}, N = {columns}, bits = {bits}, block_size = {block}"
        self.body = f"y = com.microsoft.MatMulNBits<{settings}, accuracy_level = {level}>(x, {', '.join(self.weights)})"

    def model(self, x):
        return graph(self.body, {"x": x}, dynamic=True, **self.weights)

    def in_bytes(self, x):
        """The product, after each block of a row is rounded to 127 steps of its largest number."""
        x = np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % self.block)])
        parts = x.reshape(*x.shape[:-1], -1, self.block)
        peak = np.maximum(np.abs(parts).max(-1, keepdims=True), np.float32(1e-30))
        rounded = np.rint(parts.astype(np.float64) * (127 / peak)) * peak / 127
        return (rounded.reshape(x.shape) @ self.matrix).astype(np.float32)

    def check(self, x, target=None, bits=4):
        kind = host_target(target).byte_products
        rounds = kind == "quads" or (kind and bits < 8)
        opened = fused(self.model(x), target)
        want = self.in_bytes(x) if rounds else (x @ self.matrix[: x.shape[-1]]).astype(np.float32)
        assert_close(opened.run(None, {"x": x}), [want])
        assert ("BlockGemm" in kernels(opened, {"x": x})) == bool(rounds)


@pytest.mark.parametrize("target", [None, *RUNNABLE[1:]])
@pytest.mark.parametrize(
    "bits, block, zeros, scale_type",
    [
        (4, 32, None, ml_dtypes.bfloat16),
        (4, 16, "packed", np.float16),
        (4, 128, "floats", np.float32),
        (2, 16, None, np.float32),
        (2, 64, "packed", np.float32),
        (8, 32, None, np.float32),
    ],
)
def test_level_4_is_the_exact_product_of_rounded_activations(target, bits, block, zeros, scale_type):
    Product(150, 37, bits, block, zeros, scale_type).check(normal(2, 7, 150), target, bits)


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 7, 100])
def test_any_number_of_rows(rows):
    Product(256, 200).check(normal(rows, 256))


@pytest.mark.parametrize("target", [None, *RUNNABLE[1:]])
def test_the_largest_numbers_do_not_overflow(target):
    product = Product(256, 8, block=256)
    product.weights["w"][...] = 255
    product.matrix = np.broadcast_to(7 * product.weights["s"].T, (256, 8))
    product.check(np.float32([[1], [-1]]) * np.ones(256, np.float32), target)


def test_a_row_does_not_depend_on_the_others_or_on_the_threads():
    x = normal(50, 256)
    data = Product(256, 300).model(x)
    whole = fused(data).run(None, {"x": x})[0]
    np.testing.assert_array_equal(fused(data, threads=1).run(None, {"x": x[-1:]})[0], whole[-1:])


def test_nan_and_infinity_spoil_only_their_rows_and_zeros_give_zeros():
    x = normal(5, 64)
    x[0, 3], x[1, 40], x[2], x[3] = np.nan, -np.inf, 0, x[3] * 1e30
    product = Product(64, 9)
    y = fused(product.model(x)).run(None, {"x": x})[0]
    assert np.isnan(y[0]).all() and not np.isfinite(y[1]).any() and not y[2].any()
    for row in (3, 4):
        assert_close([y[row]], [(x[row] @ product.matrix).astype(np.float32)], 2e-2)


def test_it_is_near_onnxruntime_and_other_levels_stay_in_floats():
    x = normal(3, 128)
    for level, tolerance in ((4, 1e-2), (0, 1e-5), (1, 1e-5)):
        data = Product(128, 40, level=level).model(x)
        assert_close(fused(data).run(None, {"x": x}), oracle(data, {"x": x}), tolerance)


@pytest.mark.parametrize(
    "name, features", [("neon", "+dotprod"), ("avx2", "+avxvnni"), ("avx512", "+avx512vnni"), ("avx2", "")]
)
def test_the_tile_compiles_for_every_kind_of_cpu(name, features):
    target = TARGETS[name]._replace(features=f"{TARGETS[name].features},{features}".strip(","))
    form = blocks.Blocks(4, 32, True, "float16")
    assert all(jit.object_code(each, target, "routine") for each in (blocks.BlockTile(form), blocks.RoundBlocks(form)))


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(
    "dtype, bits", [(np.uint8, 2), (np.uint8, 4), (np.uint8, 8), (ml_dtypes.int4, 4), (ml_dtypes.uint4, 4)]
)
@pytest.mark.parametrize("columns", [48, 40])
def test_rows_of_a_quantised_table(dtype, bits, has_zeros, columns):
    rng, lowest = np.random.default_rng(0), -8 if dtype is ml_dtypes.int4 else 0
    numbers, zeros = (rng.integers(lowest, lowest + 2**bits, (11, count)) for count in (columns, 3))
    stored = [packed(each, bits) if dtype is np.uint8 else each.astype(dtype) for each in (numbers, zeros)]
    if not has_zeros:
        zeros[...] = 2 ** (bits - 1) if dtype is np.uint8 else 0
    scales, feeds = normal(11, 3), {"i": np.array([[0, 10, -1], [4, 4, -11]])}
    body = f"y = com.microsoft.GatherBlockQuantized<bits = {bits}, block_size = 16>(t, i, s{', z' * has_zeros})"
    opened = fused(graph(body, feeds, dynamic=True, t=stored[0], s=scales, z=stored[1]))
    table = (numbers - zeros.repeat(16, 1)[:, :columns]).astype(np.float32) * scales.repeat(16, 1)[:, :columns]
    assert_close(opened.run(None, feeds), [table[feeds["i"]]], 0)
    with pytest.raises(InvalidArgument, match="out of range"):
        opened.run(None, {"i": np.array([[11]])})


def test_compare_allows_for_a_model_that_asks_for_bytes(tmp_path, capsys):
    x = normal(3, 128)
    (path := tmp_path / "model.onnx").write_bytes(
        graph((product := Product(128, 40)).body, {"x": x}, **product.weights)
    )
    assert main(["compare", str(path)]) == 0
    assert "is off by" in capsys.readouterr().out
