import math

import numpy as np
import pytest

from splice.errors import InvalidArgument
from support.models import alone, assert_both_match, fused, graph, ints, normal, session
from support.targets import RUNNABLE

FUNCTIONS = {
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Celu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Erf": np.vectorize(math.erf),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Sqrt": np.sqrt,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
}


@pytest.mark.parametrize("target", [*RUNNABLE, "numpy"])
@pytest.mark.parametrize("op", FUNCTIONS)
def test_functions_are_accurate_over_the_whole_range(op, target):
    sizes = np.concatenate([np.geomspace(1e-44, 3e38, 4000), np.linspace(0, 110, 8801), [np.inf, np.nan]])
    sizes = np.concatenate([sizes, np.linspace(0, 1, 4001), 1 - np.geomspace(1e-7, 1e-3, 50)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    data = graph(f"y = {op}(x)", {"x": x})
    (got,) = (session(data, "numpy") if target == "numpy" else fused(data, target)).run(None, {"x": x})
    with np.errstate(all="ignore"):
        want = FUNCTIONS[op](x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(got, want, rtol=5e-7, atol=5e-38)


@pytest.mark.parametrize("target", RUNNABLE)
def test_power_is_accurate_and_has_the_special_cases_of_c(target):
    special = [0, 0.5, 1, 2, 3, 2**24 - 1, 2**24, 1e-44, 3e38, np.inf, np.nan]
    bases = np.concatenate([np.geomspace(1e-40, 3e38, 300), np.linspace(0.99, 1.01, 41), special])
    exponents = np.concatenate([np.geomspace(1e-3, 1e4, 150), special])
    feeds = {"x": np.float32([*bases, *-bases])[:, None], "e": np.float32([*exponents, *-exponents])}
    (got,) = fused(graph("y = Pow(x, e)", feeds), target).run(None, feeds)
    with np.errstate(all="ignore"):
        want = np.power(*(each.astype(np.float64) for each in feeds.values())).astype(np.float32)
    np.testing.assert_allclose(got, want, rtol=5e-7, atol=2e-45)
    np.testing.assert_array_equal(np.signbit(got)[want == 0], np.signbit(want)[want == 0])


@pytest.mark.parametrize("target", RUNNABLE)
def test_nan_passes_through_clamps_and_extremes(target):
    a = np.array([np.nan, 1, -np.inf, np.inf, -2] * 7, np.float32)
    feeds = {"a": a, "b": np.roll(a, 1)}
    body = "r = Relu(a) c = Clip(a, low, high) m = Max(a, b) n = Min(a, b) t = ReduceMax(a)"
    got = fused(graph(body, feeds, "r c m n t", low=np.float32(-1), high=np.float32(6)), target).run(None, feeds)
    want = [np.maximum(a, 0), np.clip(a, -1, 6), np.maximum(*feeds.values()), np.minimum(*feeds.values()), [np.nan]]
    for actual, expected in zip(got, want, strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("a", "b"),
    [((), ()), ((3, 1, 37), (5, 1)), ((2, 3), (4, 1, 1)), ((0, 5), (5,)), ((40000,), (1,)), ((300, 3), (3,))],
)
def test_broadcasting(a, b, dynamic):
    feeds = {"a": np.asarray(normal(*a)), "b": np.asarray(normal(*b, seed=1))}
    assert_both_match("d = Sub(a, b) t = Less(a, b) y = Where(t, d, b)", feeds, "y t", dynamic=dynamic)


@pytest.mark.parametrize("provider", ["fused", "numpy"])
def test_integers_stay_exact_and_divide_towards_zero(provider):
    feeds = {"a": ints(2**62 + 1, -7, 7, -(2**63)), "b": ints(3, 2, -2, -1)}
    (got,) = alone(graph("y = Div(a, b)", feeds), provider).run(None, feeds)
    assert got.tolist() == [(2**62 + 1) // 3, -3, -3, -(2**63)]


def test_int64_sums_and_quotients_beyond_float64_stay_exact():
    feeds = {"a": 2**58 + np.arange(19) * 3 + 1, "b": np.arange(19) + 2}
    data = graph("q = Div(a, b) s = Add(a, b) t = ReduceSum<keepdims = 0>(a)", feeds, "q s t")
    quotients, sums, total = fused(data).run(None, feeds)
    pairs = list(zip(feeds["a"].tolist(), feeds["b"].tolist(), strict=True))
    assert quotients.tolist() == [a // b for a, b in pairs]
    assert sums.tolist() == [a + b for a, b in pairs]
    assert total.item() == sum(a for a, _ in pairs)


@pytest.mark.parametrize("provider", ["fused", "numpy"])
def test_integer_division_by_zero_is_an_error_and_the_session_survives(provider):
    feeds = {"a": ints(4, 6, 8), "b": ints(2, 0, 2)}
    opened = alone(graph("[halve] y = Div(a, b)", feeds), provider)
    with pytest.raises(InvalidArgument, match=r"'halve'.*divided by zero"):
        opened.run(None, feeds)
    assert opened.run(None, feeds | {"b": ints(2, 2, 2)})[0].tolist() == [2, 3, 4]


@pytest.mark.parametrize("target", RUNNABLE)
def test_casts(target):
    body = "i = Cast<to = 6>(x) b = Cast<to = 9>(i) l = Cast<to = 7>(b) u = Cast<to = 2>(i) y = Cast<to = 1>(u)"
    assert_both_match(body, {"x": normal(37) * 3}, "i b l u y", target=target)
