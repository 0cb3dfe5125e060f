"""Vector versions of the elementary functions, accurate to a few units in the last place. NaN stays NaN."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from splice_fused.generate.typed import Val

_ROUNDER = 1.5 * 2**23  # Adding it rounds a float to an integer, which then stands in the low bits.
_LN2_HIGH = 0.693359375  # So few bits that its multiples are exact.
_LN2_LOW = math.log(2) - _LN2_HIGH


@cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The coefficients of a polynomial close to `function` on a range, lowest power first.

    Interpolation at Chebyshev points is within a bit of the best polynomial.
    """
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return list(series.convert(kind=np.polynomial.Polynomial).coef)


def polynomial(x: Val, coefficients: list[float]) -> Val:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.fma(x, coefficient)
    return total


def _exp_rest(r: float) -> float:
    """(exp(r) - 1 - r) / r**2, by its series."""
    return sum(r**n / math.factorial(n + 2) for n in range(12))


def _reduced(x: Val) -> tuple[Val, Val]:
    """A small r and the bits of n + _ROUNDER, where x = r + n * log(2)."""
    rounded = x.fma(1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    return n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x)), rounded.bits("int32")


def _exp_parts(x: Val) -> tuple[Val, Val]:
    """m and the bits of n + _ROUNDER, where exp(x) = m * 2**n."""
    r, rounded = _reduced(x)
    return polynomial(r, [1, 1, *_fit(_exp_rest, -0.35, 0.35, 4)]), rounded


def _power_of_two(n: Val) -> Val:
    return ((n + 127) << 23).bits("float32")


def exp(x: Val) -> Val:
    m, rounded = _exp_parts(x.at_least(-104).at_most(89))
    n = rounded - int(np.float32(_ROUNDER).view(np.int32))
    return m * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))  # In two steps, to reach subnormals and infinity.


def exp_nonpositive(x: Val) -> Val:
    """A faster exp, for x <= 0. Results under 5e-38 are 0, so no subnormal slows down what follows."""
    m, rounded = _exp_parts(x.at_least(-86))
    return (x < -86).select(x.like(0), m * _power_of_two(rounded))


def _log_parts(x: Val) -> tuple[Val, Val]:
    """m from sqrt(1/2) to sqrt(2), and a whole n, where x = m * 2**n. x must be positive and finite."""
    tiny = x < 2.0**-126
    bits = tiny.select(x * 2.0**24, x).bits("int32")
    n = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    return (bits - (n << 23)).bits("float32"), n.cast("float32") - tiny.select(x.like(24), 0)


def log(x: Val) -> Val:
    m, exponent = _log_parts(x)
    s = (m - 1) / (m + 1)
    series = s * polynomial(s * s, [2, 2 / 3, 2 / 5, 2 / 7, 2 / 9])
    y = exponent.fma(_LN2_HIGH, exponent.fma(_LN2_LOW, series))
    return (x > 0).select((x < math.inf).select(y, x), x.equals(0).select(x.like(-math.inf), math.nan))


def power(x: Val, y: Val) -> Val:
    """x to the power of y, with the special cases of C's pow.

    The logarithm and its product with y are float64, since their absolute error becomes the result's relative one.
    """
    size = x.call("fabs")
    m, n = (part.cast("float64") for part in _log_parts(size))
    s = (m - 1) / (m + 1)
    log2 = s.fma(polynomial(s * s, [2 / math.log(2) / odd for odd in range(1, 15, 2)]), n)
    wanted = (log2 * y.cast("float64")).at_least(-160).at_most(130)
    rounded = wanted + 1.5 * 2**52
    rest = (wanted - (rounded - 1.5 * 2**52)).cast("float32")
    whole = rounded.bits("int64").cast("int32")
    mantissa = polynomial(rest * math.log(2), [1, 1, *_fit(_exp_rest, -0.35, 0.35, 4)])
    result = mantissa * _power_of_two(whole >> 1) * _power_of_two(whole - (whole >> 1))

    at_the_ends = ((size > 1) ^ (y < 0)).select(x.like(math.inf), 0)
    result = (size.equals(0) | size.equals(math.inf)).select(at_the_ends, result)
    result = size.equals(1).select(x.like(1), result)
    is_whole = nearest(y).equals(y)
    is_odd = is_whole & ~nearest(y * 0.5).equals(y * 0.5)
    result = is_odd.select(result.call("copysign", x), result)
    is_undefined = ((x < 0) & (x > -math.inf) & ~is_whole) | ~x.equals(x) | ~y.equals(y)
    return (y.equals(0) | x.equals(1)).select(x.like(1), is_undefined.select(x.like(math.nan), result))


def log1p(x: Val, log: Callable[[Val], Val] = log) -> Val:
    """log(1 + x), for finite x >= 0. The quotient undoes the rounding of 1 + x."""
    u = x + 1
    return u.equals(1).select(x, log(u) * (x / (u - 1)))


def sigmoid(x: Val) -> Val:
    small = exp_nonpositive(-x.call("fabs"))
    return (x < 0).select(small, 1) / (small + 1)


def softplus(x: Val) -> Val:
    return x.at_least(0) + log1p(exp_nonpositive(-x.call("fabs")))


def tanh(x: Val) -> Val:
    """e / (e + 2), where e = exp(2x) - 1 is put together so that it keeps its digits near 0."""
    r, rounded = _reduced(x.call("fabs").at_most(10) * 2)
    scale = _power_of_two(rounded)
    e = (r * r).fma(polynomial(r, _fit(_exp_rest, -0.35, 0.35, 4)), r).fma(scale, scale - 1)
    return (e / (e + 2)).call("copysign", x)


def _atan_over_argument(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def atan(x: Val) -> Val:
    size = x.call("fabs")
    ratio = size.at_most(1) / size.at_least(1)
    angle = ratio * polynomial(ratio * ratio, [1.0, *_fit(_atan_over_argument, 0, 1, 8)[1:]])
    return (size > 1).select(math.pi / 2 - angle, angle).call("copysign", x)


def _asin_over_argument(square: float) -> float:
    return math.asin(math.sqrt(square)) / math.sqrt(square)


def _arc(x: Val) -> tuple[Val, Val]:
    """Whether |x| is over 1/2, and with the sign of x: if so the arccosine of |x|, and if not its arcsine."""
    size = x.call("fabs")
    far = size > 0.5
    square = far.select((1 - size) * 0.5, x * x)
    factor = polynomial(square, [1.0, *_fit(_asin_over_argument, 0, 0.25, 5)[1:]])
    return far, (far.select(square.call("sqrt") * 2, size) * factor).call("copysign", x)


def asin(x: Val) -> Val:
    far, angle = _arc(x)
    return far.select(x.like(math.pi / 2).call("copysign", x) - angle, angle)


def acos(x: Val) -> Val:
    far, angle = _arc(x)
    return far.select((x < 0).select(angle + math.pi, angle), math.pi / 2 - angle)


def _erf_near_zero(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _log_erfc(beyond_one: float) -> float:
    return math.log(math.erfc(beyond_one + 1))


def erf(x: Val) -> Val:
    size = x.call("fabs")
    near = x * polynomial(x * x, _fit(_erf_near_zero, 0, 1, 6))
    far = 1 - _bounded_exp(polynomial(size.at_most(4) - 1, _fit(_log_erfc, 0, 3, 8)))  # erf(4) rounds to 1.
    return (size < 1).select(near, far.call("copysign", x))


def _bounded_exp(x: Val) -> Val:
    """A faster exp, for x within ±80."""
    m, rounded = _exp_parts(x)
    return m * _power_of_two(rounded)


def _sine_over_angle(square: float) -> float:
    return math.sin(math.sqrt(square)) / math.sqrt(square)


MAX_ANGLE = 2.0**27
_PI_PARTS = (3.1415926218032837, 3.178650942459171e-08, 1.2246467991473532e-16)  # The first two have 25 bits.


def sine(x: Val, quarter_turns: int = 0) -> Val:
    """The sine of x plus some quarter turns, for x up to MAX_ANGLE. Half turns are taken off in float64."""
    angle = x.cast("float64")
    rounded = angle.fma(1 / math.pi, quarter_turns / 2) + 1.5 * 2**52
    turns = rounded - 1.5 * 2**52 - quarter_turns / 2
    for part in _PI_PARTS:
        angle = turns.fma(-part, angle)
    r = angle.cast("float32")
    y = r * polynomial(r * r, [1.0, *_fit(_sine_over_angle, 0, 2.47, 5)[1:]])
    return (y.bits("int32") ^ (rounded.bits("int64").cast("int32") << 31)).bits("float32")


def expm1(x: Val) -> Val:
    return (x.call("fabs") < 0.35).select((x * x).fma(polynomial(x, _fit(_exp_rest, -0.35, 0.35, 5)), x), exp(x) - 1)


def as_bfloat16(x: Val) -> Val:
    """The nearest float32 that bfloat16 holds."""
    bits = x.bits("int32")
    return x.equals(x).select(((bits + ((bits >> 16) & 1) + 0x7FFF) & -0x10000).bits("float32"), x)


def as_float16(x: Val) -> Val:
    """The nearest float32 that float16 holds, or an infinity beyond its range."""
    size = x.call("fabs")
    rounder = (size.at_least(2.0**-14).at_most(2.0**16).bits("int32") & 0x7F800000).bits("float32") * 2.0**13
    return (size >= 65520).select(x.like(math.inf), size + rounder - rounder).call("copysign", x)


def from_float16(words: Val, natively: bool) -> Val:
    """The floats that uint16 hold. A CPU that cannot convert them `natively` would call the C library."""
    if natively:
        return words.bits("float16").cast("float32")
    bits = words.cast("int32")
    size = (bits & 0x7FFF) << 13
    value = (size < 0x7C00 << 13).select((size.bits("float32") * 2.0**112).bits("int32"), size | 0x7F800000)
    return (value | (bits >> 15) << 31).bits("float32")


def to_float16(x: Val, natively: bool) -> Val:
    if natively:
        return x.cast("float16").bits("uint16")
    size = as_float16(x).call("fabs")
    special = x.equals(x).select(size.bits("int32").like(0x7C00), 0x7E00)
    bits = (size < math.inf).select((size * 2.0**-112).bits("int32") >> 13, special)
    return (bits | (x.bits("int32") >> 16) & 0x8000).cast("uint16")


def from_bfloat16(words: Val) -> Val:
    return (words.cast("int32") << 16).bits("float32")


def to_bfloat16(x: Val) -> Val:
    return x.equals(x).select(as_bfloat16(x).bits("int32") >> 16, 0x7FC0).cast("uint16")


def quantized(x: Val, zero: Val, dtype: str) -> Val:
    """x rounded to even, plus the whole number `zero`, within the limits of an 8-bit type."""
    limits = np.iinfo(dtype)
    rounded = x + _ROUNDER + zero  # Beyond 2**22 this is inexact, and far outside the limits.
    return rounded.at_least(_ROUNDER + limits.min).at_most(_ROUNDER + limits.max).bits("int32").cast(dtype)


def _log_normal_tail(beyond: float) -> float:
    return math.log2(math.erfc(beyond / math.sqrt(2)) / 2)


def gelu(x: Val) -> Val:
    """x times the normal distribution function, whose tail is a power of two of a polynomial."""
    size = x.call("fabs")
    power = polynomial(size.at_most(5.75), _fit(_log_normal_tail, 0, 5.75, 9))
    rounded = power + _ROUNDER
    mantissa = polynomial(power - (rounded - _ROUNDER), _fit(math.exp2, -0.5, 0.5, 5))
    tail = mantissa * _power_of_two(rounded.bits("int32"))
    tail = (size < 5.75).select(tail, 0)  # There 1 + erf has rounded to 0.
    return x * (x < 0).select(tail, 1 - tail)


def maximum(a: Val, b: Val) -> Val:
    """The larger of the two, and NaN if either is."""
    return b.equals(b).select(a.at_least(b), b) if a.is_float else a.at_least(b)


def minimum(a: Val, b: Val) -> Val:
    """The smaller of the two, and NaN if either is."""
    return b.equals(b).select(a.at_most(b), b) if a.is_float else a.at_most(b)


def nearest(x: Val) -> Val:
    """The nearest whole number, with ties to even.

    LLVM's own rounding would call the C library on a CPU without the instruction.
    """
    size = x.call("fabs")
    return (size < 2.0**23).select((size + 2.0**23 - 2.0**23).call("copysign", x), x)


def floor(x: Val) -> Val:
    rounded = nearest(x)
    return (rounded > x).select(rounded - 1, rounded).call("copysign", x)
