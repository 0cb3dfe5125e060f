"""Elementwise operators, each as an expression."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection
from functools import reduce
from typing import Any

import onnx_ir as ir

import splice
from splice_fused.expr import Expr
from splice_fused.lower.builder import Builder, number, require, require_broadcast, type_name
from splice_fused.lower.rules import ANY, DOUBLE, FLOAT, MICROSOFT, NUMBERS, REALS, rule
from splice_fused.primitives import Tensor

Formula = Callable[..., Expr]


def formula(op_type: str, dtypes: Collection[str] = FLOAT, **options: Any) -> Callable[[Formula], Formula]:
    """Register a function from expressions to an expression."""

    def register(function: Formula) -> Formula:
        def lower(b: Builder, *inputs: Tensor, **attributes: Any) -> Tensor:
            return b.map(function(*(tensor.load() for tensor in inputs), **attributes))

        parameters = inspect.signature(function).parameters.values()
        builder = inspect.Parameter("b", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        lower.__signature__ = inspect.Signature([builder, *parameters])  # type: ignore[attr-defined]
        rule(op_type, dtypes, **options)(lower)
        return function

    return register


def _direct(op: str, dtype: str | None = None) -> Formula:
    return lambda x, *others: x.apply(op, *others, dtype=dtype)


def _variadic(op_type: str, op: str, dtypes: Collection[str]) -> None:
    @rule(op_type, dtypes, symbolic=True)
    def lower(b: Builder, *inputs: Tensor) -> Tensor:
        return reduce(lambda x, y: b.map(x.load().apply(op, y.load())), inputs)


for _name in ("Exp", "Log", "Sigmoid", "Sqrt", "Tanh"):
    formula(_name, REALS)(_direct(_name.lower()))
for _name in ("Acos", "Asin", "Atan", "Ceil", "Cos", "Erf", "Expm1", "Floor", "Round", "Sin", "Softplus"):
    formula(_name)(_direct(_name.lower()))
for _name in ("Add", "Sub", "Mul", "Div", "Neg"):
    formula(_name, NUMBERS + DOUBLE, symbolic=True)(_direct(_name.lower()))
for _name in ("And", "Or", "Xor"):
    formula(_name, ["bool"])(_direct(_name.lower()))
formula("Abs", NUMBERS + DOUBLE)(_direct("abs"))
formula("Not", ["bool"], symbolic=True)(_direct("not"))
formula("Equal", ANY, symbolic=True)(_direct("equal", "bool"))
formula("Less", NUMBERS + DOUBLE, symbolic=True)(_direct("less", "bool"))
formula("LessOrEqual", NUMBERS + DOUBLE, symbolic=True)(_direct("less_equal", "bool"))
formula("Greater", NUMBERS + DOUBLE, symbolic=True)(lambda x, y: y < x)
formula("GreaterOrEqual", NUMBERS + DOUBLE, symbolic=True)(lambda x, y: y.apply("less_equal", x, dtype="bool"))
formula("Where", ["bool"], symbolic=True, double=True)(lambda test, x, y: test.where(x, y))
formula("IsNaN", REALS)(lambda x: x.apply("equal", x, dtype="bool").apply("not"))
formula("Reciprocal", REALS)(lambda x: x.like(1) / x)
formula("Relu", NUMBERS + DOUBLE)(lambda x: x.apply("max", 0))
_variadic("Max", "max", NUMBERS + DOUBLE)
_variadic("Min", "min", NUMBERS + DOUBLE)
_variadic("Sum", "add", REALS)


@rule("Mean")
def mean(b: Builder, *inputs: Tensor) -> Tensor:
    total = reduce(lambda x, y: b.map(x.load() + y.load()), inputs)
    return b.map(total.load() / number(len(inputs)))


@formula("IsInf")
def is_inf(x: Expr, *, detect_negative: int, detect_positive: int) -> Expr:
    """An infinity that is not looked for is replaced by NaN, which nothing equals."""
    low = x.apply("equal", number(-math.inf if detect_negative else math.nan), dtype="bool")
    high = x.apply("equal", number(math.inf if detect_positive else math.nan), dtype="bool")
    return low.apply("or", high)


@formula("ThresholdedRelu")
def thresholded_relu(x: Expr, *, alpha: float) -> Expr:
    return (number(alpha) < x).where(x, 0)


@formula("Shrink")
def shrink(x: Expr, *, bias: float, lambd: float) -> Expr:
    return (x < number(-lambd)).where(x + number(bias), (number(lambd) < x).where(x - number(bias), 0))


@formula("LeakyRelu", REALS)
def leaky_relu(x: Expr, *, alpha: float) -> Expr:
    return (x < 0).where(x * number(alpha, x.dtype), x)


@formula("PRelu", since=7)
def prelu(x: Expr, slope: Expr) -> Expr:
    return (x < 0).where(x * slope, x)


@formula("HardSigmoid")
def hard_sigmoid(x: Expr, *, alpha: float, beta: float) -> Expr:
    return (x * number(alpha) + number(beta)).apply("max", 0).apply("min", 1)


@formula("HardSwish")
def hard_swish(x: Expr) -> Expr:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@formula("Gelu")
def gelu(x: Expr, *, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh") + 1)
    return x.apply("gelu")


@formula("Gelu", domain=MICROSOFT)
@formula("BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Expr, bias: Expr | None = None) -> Expr:
    return gelu(x + bias if bias else x)


@formula("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Expr, bias: Expr | None = None) -> Expr:
    return gelu(x + bias if bias else x, approximate="tanh")


@formula("Swish")
@formula("QuickGelu", domain=MICROSOFT)
def swish(x: Expr, *, alpha: float) -> Expr:
    return x * (x * number(alpha)).apply("sigmoid")


@formula("Elu")
def elu(x: Expr, *, alpha: float) -> Expr:
    return (x < 0).where(x.apply("expm1") * number(alpha), x)


@formula("Celu")
def celu(x: Expr, *, alpha: float) -> Expr:
    return x.apply("max", 0) + ((x / number(alpha)).apply("expm1") * number(alpha)).apply("min", 0)


formula("Selu")(lambda x, *, alpha, gamma: elu(x, alpha=alpha) * number(gamma))
formula("Mish")(lambda x: x * x.apply("softplus").apply("tanh"))
formula("Softsign")(lambda x: x / (x.apply("abs") + 1))


@rule("Clip", NUMBERS + DOUBLE)
def clip(b: Builder, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    y = x.load()
    for op, bound in (("max", low), ("min", high)):
        if bound is not None:
            require_broadcast(bound, (1,) * len(bound.shape))
            y = y.apply(op, b.reshape(bound, ()).load())
    return b.map(y)


_POWERS: dict[float, Formula] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    -1: lambda x: x.like(1) / x,
    0.5: lambda x: x.apply("sqrt"),
}


def _float_exponent(node: ir.Node, ctx: splice.Context) -> str | None:
    exponent = node.inputs[1]
    if exponent and exponent.dtype and type_name(exponent.dtype) == "float32":
        return None
    whole = ctx.constant(exponent) if exponent else None
    if whole is None or whole.size != 1 or abs(whole.item()) > 2**24:
        return "an integer exponent must be a single constant that a float holds"
    return None


@rule("Pow", check=_float_exponent)
def power(b: Builder, x: Tensor, exponent: Tensor) -> Tensor:
    if exponent.constant is not None and exponent.constant.size == 1 and exponent.constant.item() in _POWERS:
        shape = (1,) * (len(exponent.shape) - len(x.shape)) + x.shape
        return b.map(_POWERS[exponent.constant.item()](x.load()), shape)
    return b.map(x.load().apply("pow", exponent.load().cast("float32")))


def _rounds_once(node: ir.Node, ctx: splice.Context) -> str | None:
    to_half = node.outputs[0].dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    from_double = bool(node.inputs[0] and node.inputs[0].dtype == ir.DataType.DOUBLE)
    return "no kernel for a Cast from float64 to 16 bits" if to_half and from_double else None


@rule("Cast", ANY, since=6, symbolic=True, check=_rounds_once)
def cast(b: Builder, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """Convert x. `saturate` and `round_mode` concern only float8, which is never claimed."""
    require(to in list(ir.DataType), f"{to} is not one of ONNX's element types")
    name = ir.DataType(to).numpy().name
    y = x.load().cast(type_name(ir.DataType(to)))
    y = y.apply(name) if name != y.dtype else y  # To a 16-bit float it only rounds.
    return x if y.op == "load" else b.map(y)
