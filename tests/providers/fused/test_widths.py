"""float64, and 16-bit floats at a partition's border."""

import ml_dtypes
import numpy as np
import pytest

from support.models import assert_close, fused, graph, ints, normal, session
from support.targets import RUNNABLE

SIZES = np.concatenate([np.geomspace(5e-324, 1e308, 3000), np.linspace(0, 750, 9001), [np.inf, np.nan]])
FUNCTIONS = {"Exp": np.exp, "Log": np.log, "Tanh": np.tanh, "Sigmoid": lambda x: 1 / (1 + np.exp(-np.longdouble(x)))}


def doubles(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("op", FUNCTIONS)
def test_functions_are_good_to_the_last_few_bits(target, op):
    feeds = {"x": np.concatenate([SIZES, -SIZES])}
    with np.errstate(all="ignore"):
        want = FUNCTIONS[op](feeds["x"]).astype(float)
    (got,) = fused(graph(f"y = {op}(x)", feeds), target).run(None, feeds)
    np.testing.assert_allclose(got, want, rtol=1e-15, atol=1e-307, strict=True)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 67, 77), (29, 1100, 77), (131, 5, 19), (7, 259, 1)])
@pytest.mark.parametrize("fed", [False, True])
def test_a_network_keeps_all_the_digits(target, rows, depth, columns, fed):
    body = "p = Gemm<alpha = 0.1>(x, w, b) t = Tanh(p) y = Softmax(t) z = ReduceMean(p, first) at = ArgMax(p)"
    feeds, weights = {"x": doubles(rows, depth)}, {"w": doubles(depth, columns)}
    feeds |= weights if fed else {}
    data = graph(body, feeds, "y z at", b=doubles(columns), first=ints(0), **({} if fed else weights))
    assert_close(fused(data, target).run(None, feeds), session(data, "numpy").run(None, feeds), 1e-14, min_scale=1)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("axis", [0, 1])
def test_log_softmax_keeps_the_digits_of_a_result_near_zero(target, axis):
    x = doubles(5, 37)
    x[0, 0], x[1, :2], x[2, 3] = 45, 9, -np.inf
    data = graph(f"y = LogSoftmax<axis = {axis}>(x)", {"x": x})
    (got,), (want,) = fused(data, target).run(None, {"x": x}), session(data, "numpy").run(None, {"x": x})
    assert -1e-15 < got[0, 0] < 0
    np.testing.assert_allclose(got, want, rtol=1e-13)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(("dtype", "number"), [(np.float16, 10), (ml_dtypes.bfloat16, 16)])
def test_every_16_bit_float_comes_in_and_goes_out(target, dtype, number):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        feeds = {
            "h": every,
            "x": np.concatenate([every.astype(np.float32) * step for step in (1, 1.0004883, 1.0039063)]),
        }
        want = [every.astype(np.float32), feeds["x"].astype(dtype).astype(np.float32)]
    y, z = fused(graph(f"y = Cast<to = 1>(h) z = Cast<to = {number}>(x)", feeds, "y z"), target).run(None, feeds)
    assert z.dtype == dtype
    assert_close([y, z.astype(np.float32)], want, 0)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("times", [2, 4])
def test_rows_that_interleave_in_memory(target, times):
    feeds = {"x": normal(2, 3, 5, 37)}
    data = graph('y = Resize(x, "", scales)', feeds, scales=np.float32([1, 1, times, times]))
    assert_close(fused(data, target).run(None, feeds), [feeds["x"].repeat(times, 2).repeat(times, 3)], 0)
