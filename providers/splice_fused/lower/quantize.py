"""Quantisation, and products of quantised numbers. Integer sums are exact."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

import splice
from splice_fused.expr import RESULT, Expr
from splice_fused.lower.builder import (
    Builder,
    Quantity,
    axis_of,
    number,
    require,
    require_broadcast,
    require_shape,
    with_absent,
)
from splice_fused.lower.integers import by_row, exact_convolution, exact_product
from splice_fused.lower.rules import BYTES, MICROSOFT, rule
from splice_fused.lower.windows import up_to_three_axes
from splice_fused.primitives import Tensor
from splice_fused.sizes import product


def spread(b: Builder, parameter: Tensor | None, x: Tensor, axis: int) -> Expr:
    """A scale or zero point, per tensor or along an axis, as a float."""
    if parameter is None:
        return RESULT.like(0)
    if product(parameter.shape) == 1:
        return b.operand(b.scalar(parameter).cast("float32"))
    axis = axis_of(axis, len(x.shape))
    require_shape(parameter, x.shape[axis])
    return b.operand(b.reshape(parameter, parameter.shape + (1,) * (len(x.shape) - 1 - axis)).load().cast("float32"))


def _in_float32(node: ir.Node, ctx: splice.Context) -> str | None:
    types = {value.dtype for value in (*node.inputs, *node.outputs) if value}
    return "quantisation has kernels only for float32" if types & {ir.DataType.FLOAT16, ir.DataType.BFLOAT16} else None


def _to_bytes(node: ir.Node, ctx: splice.Context) -> str | None:
    narrow = node.outputs[0].dtype in (ir.DataType.UINT8, ir.DataType.INT8)
    return _in_float32(node, ctx) if narrow else "quantisation has kernels only for 8 bits"


@rule("QuantizeLinear", check=_to_bytes)
@rule("QuantizeLinear", domain=MICROSOFT, check=_to_bytes)
def quantize(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    saturate: int = 1,
    output_dtype: int = 0,
) -> Tensor:
    dtype = zero.dtype if zero else "int8" if output_dtype == ir.DataType.INT8 else "uint8"
    return b.map(
        (x.load() / spread(b, scale, x, axis)).apply("quantize", spread(b, zero, x, axis), dtype=dtype), x.shape
    )


@rule("DequantizeLinear", (*BYTES, "int32"), check=_in_float32)
@rule("DequantizeLinear", (*BYTES, "int32"), domain=MICROSOFT, check=_in_float32)
def dequantize(
    b: Builder, x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, output_dtype: int = 0
) -> Tensor:
    y = b.map((x.load().cast("float32") - spread(b, zero, x, axis)) * spread(b, scale, x, axis), x.shape)
    b.dequantized[y] = Quantity(x, scale, zero, axis)
    return y


@rule("DynamicQuantizeLinear", outputs=3)
def dynamic_quantize(b: Builder, x: Tensor) -> list[Tensor]:
    rank = len(x.shape)

    def extreme(kind: str) -> Expr:
        rows = b.reduce(x, range(rank)[-1:], kind)  # First by rows, which threads can share.
        return b.scalar(b.reduce(rows, range(rank - 1), kind)).apply(kind, 0)

    low, high = extreme("min"), extreme("max")
    step = (high - low) / 255
    scale = b.map(step.apply("equal", 0, dtype="bool").where(step.like(1), step))
    zero = b.map((low.apply("neg") / scale.load()).apply("quantize", 0, dtype="uint8"))
    return [quantize(b, x, scale, zero), scale, zero]


def by_column(b: Builder, parameter: Tensor, y: Tensor) -> Expr:
    if len(parameter.shape) > 1 and product(parameter.shape[:-1]) != 1:  # Each matrix of a batch has its own.
        require_broadcast(parameter, (*y.shape[:-2], 1, y.shape[-1]))
        return parameter.load()
    return spread(b, b.reshape(parameter, (product(parameter.shape),)), y, -1)


@rule("MatMulInteger", BYTES)
def matmul_integer(
    b: Builder, a: Tensor, w: Tensor, a_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    return exact_product(b, a, w, a_zero, w_zero)


def requantized(b: Builder, total: Tensor, scale: Expr, y_scale: Tensor, y_zero: Tensor | None, dtype: str) -> Tensor:
    """The int32 `total` times `scale`, quantised."""
    factor, zero = b.operand(scale / b.scalar(y_scale)), b.operand(b.scalar(y_zero).cast("float32")) if y_zero else 0
    return b.map((total.load().cast("float32") * factor).apply("quantize", zero, dtype=dtype), total.shape)


@rule("QLinearMatMul", BYTES, check=_to_bytes)
def qlinear_matmul(b: Builder, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, w, w_scale, w_zero, y_scale, y_zero = inputs
    total = exact_product(b, a, w, a_zero, w_zero)
    scale = by_row(b, a_scale, a) * by_column(b, w_scale, total)
    return requantized(b, total, scale, y_scale, y_zero, y_zero.dtype)


@rule("MatMulIntegerToFloat", BYTES, domain=MICROSOFT, check=_in_float32)
def matmul_integer_to_float(b: Builder, a: Tensor, w: Tensor, a_scale: Tensor, w_scale: Tensor, *rest: Any) -> Tensor:
    a_zero, w_zero, bias = with_absent(rest, 3)
    total = exact_product(b, a, w, a_zero, w_zero)
    y = total.load().cast("float32") * b.operand(by_row(b, a_scale, a) * by_column(b, w_scale, total))
    return b.map(y + by_column(b, bias, total) if bias else y, total.shape)


@rule("DynamicQuantizeMatMul", domain=MICROSOFT, check=_in_float32)
def dynamic_quantize_matmul(b: Builder, a: Tensor, w: Tensor, scale: Tensor, *rest: Tensor | None) -> Tensor:
    quantized, a_scale, a_zero = dynamic_quantize(b, a)
    return matmul_integer_to_float(b, quantized, w, a_scale, scale, a_zero, *rest)


@rule("QGemm", BYTES, domain=MICROSOFT, max_inputs=9)
def quantized_gemm(b: Builder, *inputs: Any, alpha: float, transA: int, transB: int) -> Tensor:
    a, a_scale, a_zero, w, w_scale, w_zero, c, y_scale, y_zero = with_absent(inputs, 9)
    require(len(a.shape) == len(w.shape) == 2, "its factors must be matrices")
    a, w = b.transpose(a, (1, 0)) if transA else a, b.transpose(w, (1, 0)) if transB else w
    if c:
        require_broadcast(c, (a.shape[0], w.shape[1]))
    total = exact_product(b, a, w, a_zero, w_zero, c and c.load())
    scale, y_scale = number(alpha) * b.scalar(a_scale) * by_column(b, w_scale, total), y_scale or number(1).payload
    if y_zero:
        return requantized(b, total, scale, y_scale, y_zero, y_zero.dtype)
    return b.map(total.load().cast("float32") * b.operand(scale / b.scalar(y_scale)), total.shape)


@rule("ConvInteger", BYTES, constants=[1, 3], check=up_to_three_axes(1))
def conv_integer(
    b: Builder, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **window: Any
) -> Tensor:
    return exact_convolution(b, x, w, x_zero, w_zero, None, window)


@rule("QLinearConv", BYTES, constants=[3, 5], check=up_to_three_axes(3))
def qlinear_conv(b: Builder, *inputs: Any, **window: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = with_absent(inputs, 9)
    total = exact_convolution(b, x, w, x_zero, w_zero, bias, window)
    return requantized(b, total, b.scalar(x_scale) * spread(b, w_scale, total, 1), y_scale, y_zero, y_zero.dtype)
