"""Kernels that move data, at sizes with whole and with partial vectors."""

import numpy as np
import pytest

from splice.errors import InvalidArgument
from support.models import assert_both_match, fused, graph, ints, normal
from support.targets import RUNNABLE

pytestmark = pytest.mark.parametrize("target", RUNNABLE)


@pytest.mark.parametrize("dtype", [np.int64, np.int32])
def test_each_row_gathers_by_its_own_indices(target, dtype):
    feeds = {"x": normal(2, 3, 19), "i": np.random.default_rng(0).integers(-19, 19, (2, 3, 45), dtype)}
    assert_both_match("y = GatherElements<axis = -1>(x, i)", feeds, target=target, dynamic=True)
    opened = fused(graph("y = GatherElements<axis = -1>(x, i)", feeds), target)
    for index in (19, -20, np.iinfo(dtype).min, np.iinfo(dtype).max):
        feeds["i"][1, 2, 44] = index
        with pytest.raises(InvalidArgument, match="index"):
            opened.run(None, feeds)


@pytest.mark.parametrize("shape", [(32, 48), (33, 47), (16, 9), (9, 16)])
def test_a_transpose_of_whole_and_partial_squares(target, shape):
    assert_both_match("y = Transpose<perm = [0, 2, 1]>(x)", {"x": normal(2, *shape)}, target=target)


@pytest.mark.parametrize("factor", [2, 3, 4])
@pytest.mark.parametrize("dynamic", [False, True])
def test_upsampled_channels_become_an_output(target, factor, dynamic):
    feeds, window = {"x": normal(2, 5, 3, 21)}, f"strides = [{factor}, {factor}]"
    weights = {"w": normal(5, 19, factor, factor), "v": normal(19 * factor**2, 5, 1, 1)}
    body = f"y = ConvTranspose<{window}>(x, w) c = Conv(x, v) z = DepthToSpace<blocksize = {factor}>(c)"
    assert_both_match(body, feeds, "y z", target=target, dynamic=dynamic, **weights)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("channels", [64, 128, 40])
def test_maxima_of_bytes(target, dtype, channels):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max + 1, (2, channels, 7, 21), dtype)
    x[0, :, :2] = limits.min  # The padding must not win.
    node = "MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>"
    assert_both_match(f"y = {node}(x)", {"x": x}, target=target)


@pytest.mark.parametrize("inner", [3, 16, 37])
def test_running_sums_and_masks_of_rows(target, inner):
    body = "y = CumSum(x, axis) less = Less(x, y) z = Not(less)"
    assert_both_match(body, {"x": np.rint(normal(2, 5, inner) * 9)}, "y z", target=target, axis=np.int64(1))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("view", ["Identity(x)", "Transpose<perm = [2, 0, 1]>(x)", "Slice(x, one, end, one)"])
def test_a_sigmoid_of_bytes_is_looked_up_in_any_layout(target, dtype, view):
    feeds = {"x": np.resize(np.arange(256, dtype=np.uint8), (3, 7, 13)).view(dtype), "s": np.array(0.05, "f")}
    weights = {"z": dtype(9), "t": np.float32(1 / 256), "one": ints(1), "end": ints(6)}
    body = f"v = {view} y = com.microsoft.QLinearSigmoid(v, s, z, t, z)"
    assert_both_match(body, feeds, target=target, dynamic=True, **weights)
