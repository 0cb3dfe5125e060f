"""Elementwise arithmetic, comparison and logic."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from splice_numpy.table import Array, op, option_of


def _unary(name: str, function: Callable[[Array], Array]) -> None:
    op(name, widen=True)(lambda x: function(x))


def _binary(name: str, function: Callable[[Array, Array], Array]) -> None:
    def legacy(a: Array, b: Array, *, broadcast: int = 0, axis: int | None = None) -> Array:
        if broadcast and axis is not None:  # Before opset 7, `axis` says where b's axes start among a's.
            b = b.reshape(b.shape + (1,) * (a.ndim - axis % a.ndim - b.ndim))
        return function(a, b)

    op(name)(legacy)
    op(name, since=7)(lambda a, b: function(a, b))


def _variadic(name: str, function: Callable[[Array, Array], Array]) -> None:
    op(name, widen=True)(lambda *inputs: reduce(function, inputs))


def divide(a: Array, b: Array) -> Array:
    if a.dtype.kind not in "iu":
        return a / b
    if not b.all() and a.size:
        raise ValueError("an integer is divided by zero")
    return (a - np.fmod(a, b)) // b  # ONNX rounds towards zero, numpy down.


def power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind in "iu" and exponent.dtype.kind in "iu":
        result = np.power(base, np.abs(exponent).astype(base.dtype))
        return np.where((exponent < 0) & (np.abs(base) != 1), 0, result)
    if base.dtype == np.float32 and exponent.ndim == 0 and float(exponent) in (2, 3):
        return base * base if exponent == 2 else base * base * base
    wide = base.dtype if base.dtype == exponent.dtype == np.float32 else np.dtype(np.float64)
    return np.power(base.astype(wide, copy=False), exponent.astype(wide, copy=False)).astype(base.dtype, copy=False)


_ERF_STEPS = 256  # Points per unit at which erf is tabulated.
_ERF_END = 6  # From here on erf rounds to 1 in float64.
_ERF_AT = np.array([math.erf(i / _ERF_STEPS) for i in range(_ERF_END * _ERF_STEPS + 1)])
_ERF_SLOPE = 2 / math.sqrt(math.pi) * np.exp(-((np.arange(len(_ERF_AT)) / _ERF_STEPS) ** 2))


def erf(x: Array) -> Array:
    """The error function, which numpy lacks: a Taylor series at the nearest tabulated point, as precise as x's type."""
    wide = np.dtype(np.float32 if x.dtype == np.float32 else np.float64)
    size = np.minimum(np.abs(x, dtype=wide), _ERF_END)
    steps = np.rint(np.fmin(size, _ERF_END) * _ERF_STEPS)
    index, at = steps.astype(np.intp), steps / _ERF_STEPS
    h, square = size - at, at * at
    higher = (2 * square - 1) / 3
    if wide == np.float64:
        higher = higher + h * (at * (3 - 2 * square) / 6 + h * (4 * square * square - 12 * square + 3) / 30)
    value = _ERF_AT.astype(wide)[index] + _ERF_SLOPE.astype(wide)[index] * h * (1 + h * (h * higher - at))
    return np.copysign(value, x).astype(x.dtype, copy=False)


_UNARY: dict[str, Callable[[Array], Array]] = {
    "Abs": np.abs, "Ceil": np.ceil, "Cos": np.cos, "Erf": erf, "Exp": np.exp, "Floor": np.floor, "Log": np.log,
    "Neg": np.negative, "Not": np.logical_not, "Reciprocal": np.reciprocal, "Round": np.rint, "Sign": np.sign,
    "Sin": np.sin, "Sqrt": np.sqrt, "Tanh": np.tanh, "Tan": np.tan, "Sinh": np.sinh, "Cosh": np.cosh,
    "Asin": np.arcsin, "Acos": np.arccos, "Atan": np.arctan, "Asinh": np.arcsinh, "Acosh": np.arccosh,
    "Atanh": np.arctanh, "Expm1": np.expm1, "Log1p": np.log1p, "BitwiseNot": np.invert,
}  # fmt: skip
_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": divide, "Pow": power,
    "Equal": np.equal, "Less": np.less, "LessOrEqual": np.less_equal, "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal, "And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor,
    "BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor,
}  # fmt: skip
for _name in _UNARY:
    _unary(_name, _UNARY[_name])
for _name in _BINARY:
    _binary(_name, _BINARY[_name])
_variadic("Max", np.maximum)
_variadic("Min", np.minimum)
_variadic("Sum", np.add)


@op("Mean", widen=True)
def mean(*inputs: Array) -> Array:
    return reduce(np.add, inputs) / len(inputs)


@op("IsNaN")
def is_nan(x: Array) -> Array:
    return np.isnan(x)


@op("Where")
def where(condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition, x, y)


@op("Clip", widen=True)
def clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    x = x if low is None else np.maximum(x, low.reshape(()))
    return x if high is None else np.minimum(x, high.reshape(()))


@op("IsInf")
def is_inf(x: Array, *, detect_negative: int, detect_positive: int) -> Array:
    infinite = np.isinf(x)
    if bool(detect_negative) == bool(detect_positive):
        return infinite if detect_positive else np.zeros_like(infinite)
    return infinite & (np.signbit(x) == bool(detect_negative))


def _remainder(a: Array, b: Array) -> Array:
    """C's fmod. That works bit by bit, which float32 does not need while its quotients are short."""
    if a.dtype != np.float32:
        return np.fmod(a, b)
    whole = np.asarray(np.divide(a, b, dtype=np.float64))
    short = whole.min(initial=0) > -(2**24) and whole.max(initial=0) < 2**24  # Then float64 makes no error below.
    if not (short and np.isfinite(b).all()):
        return np.fmod(a, b)
    np.trunc(whole, out=whole)
    whole *= b
    return np.copysign(np.subtract(a, whole, out=whole).astype(np.float32), a)


@op("Mod", widen=True)
def mod(a: Array, b: Array, *, fmod: int) -> Array:
    if a.dtype.kind in "iu" and a.size and not b.all():
        raise ValueError("an integer is divided by zero")
    return _remainder(a, b) if fmod else np.mod(a, b)


@op("BitShift")
def bit_shift(x: Array, y: Array, *, direction: str) -> Array:
    return option_of({"LEFT": np.left_shift, "RIGHT": np.right_shift}, direction, "direction")(x, y)
