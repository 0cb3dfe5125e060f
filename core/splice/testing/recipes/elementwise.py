"""Elementwise operators. What the standard leaves undefined, such as integer overflow, is never asked."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from math import inf, nan
from typing import Any

import numpy as np
import onnx

from splice.testing.recipes.draw import LARGE, RAGGED, SMALL, Constant, Draw, Variant, recipe

_SHAPES = {"small": SMALL, "ragged": RAGGED, "large ragged": LARGE, "0-d": (), "empty": (2, 0, 3)}
_BROADCASTS = {
    "broadcast right": ((2, 3, 5), (5,)),
    "broadcast left": ((3, 1), (2, 3, 5)),
    "broadcast both": ((4, 1, 19), (3, 1)),
    "broadcast of equal sizes": ((5, 1), (1, 5)),
    "broadcast of a channel": ((2, 5, 5, 5), (5, 1, 1)),
    "broadcast 0-d right": (RAGGED, ()),
    "broadcast 0-d left": ((), RAGGED),
    "broadcast to empty": ((0, 3), (1, 3)),
}


def _unary(d: Draw, low: float, high: float, limit: float, attributes: Mapping[str, Any]) -> Iterator[Variant]:
    for label, shape in _SHAPES.items():
        yield Variant(label, [d(*shape, low=low, high=high)])
    if attributes:
        yield Variant("attributes", [d(*RAGGED, low=low, high=high)], attributes)
    if d.is_float:
        holding = partial(d.holding, low=low, high=high)
        yield Variant("NaN", [holding([nan], *RAGGED)])
        yield Variant("ties and zeros", [holding([0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 1, -1], *RAGGED)])
        yield Variant("infinity" if limit == inf else "large values", [holding([limit, -limit, 100, -100], *RAGGED)])
    elif d.is_integer and limit == inf:
        yield Variant("extreme integers", [d.holding([d.limits[0] + 1, d.limits[1], d.limits[1] - 1], *RAGGED)])


def _register(names: str, low: float = -3, high: float = 3, limit: float = inf, **attributes: Any) -> None:
    recipe(*names.split())(partial(_unary, low=low, high=high, limit=limit, attributes=attributes))


_register("Abs Neg Relu Sign Ceil Floor Round Not BitwiseNot Identity IsNaN")
_register("Exp Expm1 Sigmoid Tanh Softplus Atan Asinh Sinh Cosh Erf Sin Cos")
_register("Log Log1p Sqrt Reciprocal", 0.05, 9)
_register("Acos Asin Atanh Tan", -0.95, 0.95)
_register("Acosh", 1.05, 9)
_register("HardSwish Mish Softsign", limit=1e4)  # Their formulas give NaN at an infinity.
_register("Gelu", limit=1e4, approximate="tanh")
_register("Swish", limit=1e4, alpha=1.5)
_register("LeakyRelu Elu Celu", alpha=0.75)
_register("Selu", alpha=1.25, gamma=0.5)
_register("HardSigmoid", alpha=0.25, beta=0.75)
_register("IsInf", detect_negative=0)


def _pairs(d: Draw, low: float = -3, since: int = 7) -> Iterator[Variant]:
    for label, shape in _SHAPES.items():
        yield Variant(label, [d(*shape), d(*shape, low=low)])
    for label, (left, right) in _BROADCASTS.items():
        yield Variant(label, [d(*left), d(*right, low=low)], since=since)
    yield Variant("broadcast of a constant", [d(*RAGGED), Constant(d(RAGGED[1], low=low))], since=since)
    yield Variant("constant on the left", [Constant(d(*SMALL)), d(*SMALL, low=low)])


def _special(d: Draw) -> Iterator[Variant]:
    if d.is_float:
        yield Variant("NaN", [d.holding([nan, 1, nan], *RAGGED), d.holding([1, nan, nan], *RAGGED)])
        yield Variant(
            "infinity", [d.holding([inf, -inf, inf, 0, 2], *RAGGED), d.holding([inf, inf, 1, inf, -inf], *RAGGED)]
        )


def _extreme(d: Draw, left: list[int], right: list[int]) -> Variant:
    return Variant("extreme integers", [d.of(*left * 7), d.of(*right * 7)])


@recipe("Add")
def _add(d: Draw) -> Iterator[Variant]:
    yield from (*_pairs(d), *_special(d))
    if d.is_integer:
        yield _extreme(d, [d.limits[1] - 2, d.limits[0], d.limits[1] // 2], [1, 3, d.limits[1] // 2])


@recipe("Sub")
def _sub(d: Draw) -> Iterator[Variant]:
    for each in (*_pairs(d), *_special(d)):
        if d.dtype.kind == "u":  # No result is below 0.
            first = each.inputs[0]
            lifted = Constant(first.array + 3) if isinstance(first, Constant) else np.asarray(first) + d.of(3)[0]
            each = Variant(each.label, [lifted, each.inputs[1]], since=each.since)
        yield each
    if d.is_integer:
        yield _extreme(d, [d.limits[1], d.limits[0] + 4, d.limits[1]], [2, 3, d.limits[1] - 1])


@recipe("Mul")
def _mul(d: Draw) -> Iterator[Variant]:
    yield from (*_pairs(d), *_special(d))
    if d.is_integer:
        yield _extreme(d, [d.limits[1] // 3, d.limits[0] // 5 + 1, d.limits[1]], [3, 5, 1])


def _dividing(d: Draw) -> Iterator[Variant]:
    yield from _pairs(d, low=1)
    if d.is_integer:
        yield _extreme(d, [d.limits[1], d.limits[0], d.limits[1] - 1], [3, 7, d.limits[1]])
    if d.dtype.kind == "i":
        yield Variant("negative operands", [d.of(7, -7, 7, -7, 0), d.of(2, 2, -2, -2, -3)])


@recipe("Div")
def _div(d: Draw) -> Iterator[Variant]:
    yield from (*_dividing(d), *_special(d))


@recipe("Mod")
def _mod(d: Draw) -> Iterator[Variant]:
    for each in _dividing(d):
        yield Variant(each.label, each.inputs, {"fmod": int(d.is_float)})
    if d.dtype.kind == "i":
        yield Variant("sign of the dividend", [d.of(7, -7, 7, -7), d.of(2, 2, -2, -2)], {"fmod": 1})


@recipe("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor")
@recipe("BitwiseAnd", "BitwiseOr", "BitwiseXor")
def _comparison(d: Draw, since: int = 7) -> Iterator[Variant]:
    yield from (*_pairs(d, since=since), *_special(d))
    x = d(*RAGGED)
    yield Variant("ties", [x, x.copy()])
    if d.is_integer:
        low, high = d.limits
        yield _extreme(d, [high, high - 1, low, low + 1, high], [high - 1, high, low + 1, low, low])


@recipe("Max", "Min", "Sum", "Mean")
def _variadic(d: Draw) -> Iterator[Variant]:
    yield from _comparison(d, since=8)
    yield Variant("one input", [d(*SMALL)])
    yield Variant("three inputs", [d(*SMALL), d(*SMALL), d(*SMALL)])


@recipe("Pow")
def _pow(d: Draw) -> Iterator[Variant]:
    for label, (left, right) in ({label: (shape, shape) for label, shape in _SHAPES.items()} | _BROADCASTS).items():
        yield Variant(label, [d(*left, low=0.5), d(*right, low=0)], since=7 if left != right else 1)
    exponents = (2, 3, 0, 0.5, -1) if d.is_float else (2, 3, 0)
    for exponent in exponents:
        yield Variant(f"constant exponent {exponent}", [d(*RAGGED), Constant(d.of(exponent).reshape(()))], since=7)
    if d.is_float:
        yield Variant("NaN", [d.holding([nan], *RAGGED, low=0.5), d(*RAGGED)])


@recipe("PRelu")
def _prelu(d: Draw) -> Iterator[Variant]:
    yield Variant("small", [d(*SMALL), d(*SMALL)], since=7)
    yield Variant("broadcast of a channel", [d(2, 5, 5, 5), Constant(d(5, 1, 1))], since=7)
    yield Variant("large ragged", [d(*LARGE), d(LARGE[1])], since=7)


@recipe("Where", typed=1)
def _where(d: Draw) -> Iterator[Variant]:
    for each in _comparison(d):
        first = each.inputs[0]
        shape = np.shape(first.array if isinstance(first, Constant) else np.asarray(first))
        yield Variant(each.label, [np.asarray(d.rng.random(shape) < 0.5), *each.inputs])
    yield Variant("broadcast of the condition", [d.rng.random((3, 1)) < 0.5, d(*SMALL), d(5)])


@recipe("Clip")
def _clip(d: Draw) -> Iterator[Variant]:
    low, high = (d.of(bound).reshape(()) for bound in (1, 2))
    for each in _unary(d, -3, 3, inf, {}):
        yield Variant(each.label, [*each.inputs, Constant(low), Constant(high)])
    yield Variant("fed bounds", [d(*RAGGED), low, high])
    yield Variant("upper bound only", [d(*RAGGED), None, Constant(high)], since=6)
    yield Variant("lower bound only", [d(*RAGGED), Constant(low)], since=6)
    yield Variant("crossed bounds", [d(*RAGGED), Constant(high), Constant(low)], since=13)


@recipe("Cast")
def _cast(d: Draw) -> Iterator[Variant]:
    for name in ("FLOAT", "DOUBLE", "FLOAT16", "INT64", "INT32", "INT8", "UINT8", "BOOL"):
        to = {"to": onnx.TensorProto.DataType.Value(name)}
        yield Variant(f"to {name.lower()}", [d(*RAGGED, low=0 if name == "UINT8" else -9, high=9)], to, since=6)
    if d.is_float:
        yield Variant("NaN", [d.holding([nan, inf, -inf], *RAGGED)], {"to": onnx.TensorProto.DOUBLE}, since=6)
    elif d.is_integer and d.dtype != np.uint64:
        yield Variant("extreme integers", [d.of(*d.limits, d.limits[1] - 1)], {"to": onnx.TensorProto.INT64}, since=6)
    for label in ("0-d", "empty", "large ragged"):
        yield Variant(label, [d(*_SHAPES[label])], {"to": onnx.TensorProto.FLOAT}, since=6)
