"""The elementary functions in float64, accurate to a few units in the last place. NaN stays NaN."""

from __future__ import annotations

import math
from collections.abc import Callable

from splice_fused.generate.functions import polynomial
from splice_fused.generate.typed import Val

_ROUNDER = 1.5 * 2**52
_ROUNDER_BITS = 0x4338 << 48
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # The first has so few bits that multiples are exact.
_ROOT_OF_HALF_BITS = 0x3FE6A09E667F3BCD


def _exp_parts(x: Val) -> tuple[Val, Val]:
    """m and the integer n, where exp(x) = (1 + m) * 2**n."""
    rounded = x.fma(1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    series = polynomial(r, [1 / math.factorial(power) for power in range(2, 14)])
    return (r * r).fma(series, r), rounded.bits("int64") - _ROUNDER_BITS


def _power_of_two(n: Val) -> Val:
    return ((n + 1023) << 52).bits("float64")


def exp(x: Val) -> Val:
    m, n = _exp_parts(x.at_least(-746).at_most(710))
    return (m + 1) * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))  # In two steps, for subnormals and infinity.


def log(x: Val) -> Val:
    tiny = x < 2.0**-1022
    bits = tiny.select(x * 2.0**54, x).bits("int64")
    n = (bits - _ROOT_OF_HALF_BITS) >> 52
    m, exponent = (bits - (n << 52)).bits("float64"), n.cast("int32").cast("float64") - tiny.select(x.like(54), 0)
    s = (m - 1) / (m + 1)
    y = exponent.fma(_LN2_HIGH, exponent.fma(_LN2_LOW, s * polynomial(s * s, [2 / odd for odd in range(1, 23, 2)])))
    return (x > 0).select((x < math.inf).select(y, x), x.equals(0).select(x.like(-math.inf), math.nan))


def tanh(x: Val) -> Val:
    m, n = _exp_parts(x.call("fabs").at_most(20) * 2)
    growth = m.fma(_power_of_two(n), _power_of_two(n) - 1)
    return (growth / (growth + 2)).call("copysign", x)


def sigmoid(x: Val) -> Val:
    small = exp(-x.call("fabs"))
    return (x < 0).select(small, 1) / (small + 1)


FUNCTIONS: dict[str, Callable[[Val], Val]] = {"exp": exp, "log": log, "tanh": tanh, "sigmoid": sigmoid}
