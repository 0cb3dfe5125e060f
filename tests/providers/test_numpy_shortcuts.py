"""The quick ways of numpy's operators, on both sides of the conditions under which they are taken."""

import numpy as np
import pytest

from support.models import alone, assert_close, assert_providers_match, graph, ints, normal, oracle


def run(body, feeds, outputs="y", opset=18):
    return alone(graph(body, feeds, outputs, opset), "numpy").run(None, feeds)


def assert_as_onnxruntime(body, feeds, outputs="y", opset=18, tolerance=0):
    assert_close(run(body, feeds, outputs, opset), oracle(graph(body, feeds, outputs, opset), feeds), tolerance)


@pytest.mark.parametrize("scale", [1e-42, 1, 1e5, 1e30])
@pytest.mark.parametrize("divisor", [0.1, -3, 1e-44, 0, np.inf])
def test_the_remainder_of_floats_is_exact(scale, divisor):
    a = np.append(normal(1000) * np.float32(scale), np.float32([-0.0, -6, 6, 0.3]))
    (got,) = run("y = Mod<fmod = 1>(a, b)", {"a": a, "b": np.array(divisor, np.float32)})
    with np.errstate(invalid="ignore"):
        assert got.tobytes() == np.fmod(a, np.float32(divisor)).tobytes()


@pytest.mark.parametrize(("dtype", "bits"), [(np.int32, 20), (np.int64, 25), (np.int64, 30)])
def test_integer_products_are_exact_and_wrap(dtype, bits):
    a, b = np.random.default_rng(0).integers(-(2**bits), 2**bits, (2, 6, 6), dtype)
    assert_close(run("y = MatMul(a, b)", {"a": a, "b": b}), [a @ b])


@pytest.mark.parametrize("offset", [0, 1e2, 1e6])
def test_distances_keep_their_digits_between_near_neighbours(offset):
    a = normal(20, 9) + np.float32(offset)
    b = np.vstack([a[:5], np.nextafter(a[5:10], np.float32(np.inf)), normal(5, 9), np.full((1, 9), np.inf, np.float32)])
    (got,) = run("y = com.microsoft.CDist(a, b)", {"a": a, "b": b})
    np.testing.assert_allclose(got, np.square(a[:, None].astype(float) - b).sum(2), rtol=1e-7)


@pytest.mark.parametrize("attributes", ["reverse = 0", "reverse = 1", "exclusive = 1"])
def test_running_sums_of_wide_rows(attributes):
    assert_as_onnxruntime(f"y = CumSum<{attributes}>(x, axis)", {"x": normal(2, 5, 300), "axis": np.array(1)})


@pytest.mark.parametrize("in_order", [0, 1])
def test_unique_finds_first_places(in_order):
    x = np.random.default_rng(0).integers(-50, 50, 500)
    assert_as_onnxruntime(f"y, i, j, n = Unique<sorted = {in_order}>(x)", {"x": x}, "y i j n")


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, np.int64])
def test_unique_tells_apart_numbers_whose_hashes_collide(dtype):
    x = np.tile((normal(3000) * 40).astype(dtype), 2)
    x[[5, 9]] = -0.0, 0.0
    assert_as_onnxruntime("y, i, j, n = Unique<sorted = 0>(x)", {"x": x}, "y i j n")


@pytest.mark.parametrize("letter", ["a", "é"])
def test_hashes_of_strings_of_many_lengths(letter):
    x = np.array([(letter + "bcdefg" * 5)[:length] for length in (9, 0, 1, 30, 4, 3, 8, 2, 0)], object)
    assert_as_onnxruntime("y = com.microsoft.MurmurHash3<seed = 7>(x)", {"x": x})


@pytest.mark.parametrize("shape", [(1, 1), (1, 6), (9, 4), (12, 30)])
def test_time_warping_breaks_ties_as_onnxruntime_does(shape):
    assert_as_onnxruntime("y = com.microsoft.DynamicTimeWarping(x)", {"x": normal(*shape).round()})


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("size", [(1, 3, 4, 5), (2, 1, 3, 2), (1, 2, 3, 4, 5)])
def test_affine_grid_also_takes_a_batch_of_one(size, aligned):
    feeds = {"theta": normal(size[0], len(size) - 2, len(size) - 1), "size": ints(*size)}
    data = graph(f"y = AffineGrid<align_corners = {aligned}>(theta, size)", feeds, opset=20)
    assert_providers_match(data, feeds, 1e-6, declining=["fused"])


@pytest.mark.parametrize(("groups", "offset_groups"), [(1, 1), (2, 3), (3, 1)])
def test_deformable_convolution_in_groups(groups, offset_groups):
    feeds = {
        "x": normal(2, 6, 5, 7),
        "w": normal(12, 6 // groups, 2, 3),
        "offset": normal(2, 12 * offset_groups, 4, 5),
        "bias": normal(12),
        "mask": normal(2, 6 * offset_groups, 4, 5),
    }
    body = f"y = DeformConv<group = {groups}, offset_group = {offset_groups}>(x, w, offset, bias, mask)"
    assert_as_onnxruntime(body, feeds, opset=22, tolerance=1e-5)


def test_regions_that_reach_beyond_the_image():
    boxes = np.float32([[0, -3, -2, 4, 5], [1, 5, 3, 20, 30], [0, -9, -9, -4, -4], [1, 4, 4, 2, 2], [0, 15, 1, 19, 3]])
    assert_as_onnxruntime("y = MaxRoiPool<pooled_shape = [3, 2]>(x, r)", {"x": normal(2, 3, 8, 9), "r": boxes})
