"""Elementwise arithmetic, comparison, logic and casts."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from splice_torch.faults import ZERO_DIVISOR, refuse
from splice_torch.table import op, option_of
from splice_torch.types import torch_type


def _divisor(a: Tensor, b: Tensor) -> Tensor:
    """The integer divisor b, with 1 in place of the two values that trap: 0, and -1 under the lowest number."""
    if a.numel():
        refuse(b == 0, ZERO_DIVISOR)
    return torch.where((b == 0) | (b == -1) if b.is_signed() else b == 0, 1, b)


def divide(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return a / b
    quotient = torch.div(a, _divisor(a, b), rounding_mode="trunc")
    return torch.where(b == -1, -quotient, quotient) if b.is_signed() else quotient


@op("Mod", widen=True)
def mod(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    if not a.is_floating_point():
        return (torch.fmod if fmod else torch.remainder)(a, _divisor(a, b))
    a, b, dtype = a.double(), b.double(), a.dtype  # The vectorised float32 kernel fails on large quotients.
    return (torch.fmod if fmod else torch.remainder)(a, b).to(dtype)


@op("Pow", since=7, literals=[1])
def power(base: Tensor, exponent: Tensor | float) -> Tensor:
    if not isinstance(exponent, Tensor):
        if base.is_floating_point() and abs(exponent) != 0.5:  # torch takes a root for those, which differs at -inf.
            return base**exponent
        exponent = base.new_full((), exponent, dtype=torch.float64 if isinstance(exponent, float) else torch.int64)
    if base.is_floating_point() or exponent.is_floating_point():
        wide = torch.float32 if base.dtype == exponent.dtype == torch.float32 else torch.float64
        return torch.pow(base.to(wide), exponent.to(wide)).to(base.dtype)
    result = torch.pow(base, exponent.long().abs().to(base.dtype))
    return torch.where((exponent < 0) & (base.abs() != 1), 0, result)


@op("Sign")
def sign(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, x.sign()) if x.is_floating_point() else x.sign()


def _unary(name: str, function: Callable[[Tensor], Tensor], floats: bool) -> None:
    op(name, floats=floats)(lambda x: function(x))


def _binary(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    op(name, since=7)(lambda a, b: function(a, b))


def _variadic(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    op(name, widen=name == "Sum")(lambda *inputs: reduce(function, inputs))


for _name in "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p".split():  # noqa: SIM905
    _unary(_name, getattr(torch, _name.lower()), True)
for _name in ("Reciprocal", "Round", "Sin", "Sinh", "Sqrt", "Tan", "Tanh"):
    _unary(_name, getattr(torch, _name.lower()), True)
_ANY_TYPE = {"Abs": torch.abs, "Neg": torch.neg, "Not": torch.logical_not, "BitwiseNot": torch.bitwise_not}
for _name, _function in (_ANY_TYPE | {"IsNaN": torch.isnan}).items():
    _unary(_name, _function, False)
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": torch.add, "Sub": torch.sub, "Mul": torch.mul, "Div": divide, "Equal": torch.eq, "Less": torch.lt,
    "LessOrEqual": torch.le, "Greater": torch.gt, "GreaterOrEqual": torch.ge, "And": torch.logical_and,
    "Or": torch.logical_or, "Xor": torch.logical_xor, "BitwiseAnd": torch.bitwise_and, "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
}  # fmt: skip
for _name in _BINARY:
    _binary(_name, _BINARY[_name])
_variadic("Max", torch.maximum)
_variadic("Min", torch.minimum)
_variadic("Sum", torch.add)


@op("Mean", widen=True)
def mean(*inputs: Tensor) -> Tensor:
    return reduce(torch.add, inputs) / len(inputs)


@op("Where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return torch.where(condition, x, y)


@op("Clip")
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if low is None and high is None:
        return x
    return x.clamp(low if low is None else low.reshape(()), high if high is None else high.reshape(()))


@op("IsInf")
def is_inf(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


@op("BitShift")
def bit_shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    return option_of({"LEFT": torch.bitwise_left_shift, "RIGHT": torch.bitwise_right_shift}, direction, "direction")(
        x, y
    )


@op("Cast", since=6)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """Convert x. `saturate` and `round_mode` concern only 8-bit floats, which this provider declines."""
    return x.to(torch_type(to))


@op("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(like.dtype)


@op("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    if (dtype := torch_type(to)).itemsize != x.itemsize:
        raise ValueError(f"{x.dtype} and {dtype} differ in width")
    return x.view(dtype)
