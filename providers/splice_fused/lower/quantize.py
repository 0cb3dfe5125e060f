"""Quantisation, and products of quantised numbers. Integer sums are exact."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

import splice
from splice import Unsupported, reading
from splice_fused import primitives as p
from splice_fused.expr import RESULT, Expr
from splice_fused.lower.builder import (
    Builder,
    axis_of,
    constant,
    contents,
    require,
    require_broadcast,
    require_shape,
    with_absent,
)
from splice_fused.lower.rules import BYTES, MICROSOFT, rule
from splice_fused.lower.windows import convolve, one_or_two_axes, per_channel
from splice_fused.primitives import Tensor
from splice_fused.sizes import product, same

_INTEGER_RESULT = RESULT.apply("bits", dtype="int32")


def _spread(b: Builder, parameter: Tensor | None, x: Tensor, axis: int) -> Expr:
    """A scale or zero point, per tensor or along an axis, as a float."""
    if parameter is None:
        return RESULT.like(0)
    if product(parameter.shape) == 1:
        return b.scalar(parameter).cast("float32")
    axis = axis_of(axis, len(x.shape))
    require_shape(parameter, x.shape[axis])
    return b.reshape(parameter, parameter.shape + (1,) * (len(x.shape) - 1 - axis)).load().cast("float32")


def _in_float32(node: ir.Node, ctx: splice.Context) -> str | None:
    types = {value.dtype for value in (*node.inputs, *node.outputs) if value}
    return "quantisation has kernels only for float32" if types & {ir.DataType.FLOAT16, ir.DataType.BFLOAT16} else None


def _to_bytes(node: ir.Node, ctx: splice.Context) -> str | None:
    narrow = node.outputs[0].dtype in (ir.DataType.UINT8, ir.DataType.INT8)
    return _in_float32(node, ctx) if narrow else "quantisation has kernels only for 8 bits"


@rule("QuantizeLinear", check=_to_bytes)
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
        (x.load() / _spread(b, scale, x, axis)).apply("quantize", _spread(b, zero, x, axis), dtype=dtype), x.shape
    )


@rule("DequantizeLinear", (*BYTES, "int32"), check=_in_float32)
def dequantize(
    b: Builder, x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, output_dtype: int = 0
) -> Tensor:
    return b.map((x.load().cast("float32") - _spread(b, zero, x, axis)) * _spread(b, scale, x, axis), x.shape)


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


def _centred(weights: Tensor, zero: Tensor | None, axis: int) -> NDArray[Any]:
    """The weights minus their zero points: themselves if those are 0."""
    assert weights.constant is not None
    zeros = contents(zero).reshape(-1) if zero else np.zeros(1, np.int8)
    require(len(zeros) in (1, weights.shape[axis]), "its zero points do not match the weights")
    if not zeros.any() and weights.dtype == "int8":
        return weights.constant
    centred = contents(weights).astype(np.int16) - zeros.reshape(-1, *[1] * (len(weights.shape) - 1 - axis))
    return centred.astype(np.int8) if -128 <= centred.min() <= centred.max() <= 127 else centred


def _column_sums(matrix: NDArray[Any], byte_products: str) -> NDArray[np.int32] | None:
    """The sum of each column, or None unless the CPU can multiply any bytes by the matrix exactly."""
    if not byte_products or matrix.dtype != np.int8 or len(matrix) % 8:
        return None
    with reading(matrix):
        if byte_products == "pairs":  # 255 times two neighbours of one sign must fit 16 bits.
            pairs = matrix[::2].astype(np.int16) + matrix[1::2]
            if pairs.max() > 128 or pairs.min() < -128:
                return None
        return matrix.sum(0, np.int32)


def _exact_product(b: Builder, a: Tensor, w: Tensor, a_zero: Tensor | None, w_zero: Tensor | None) -> Tensor:
    if len(a.shape) < 2 or len(w.shape) != 2 or product(w.shape) == 0:
        raise Unsupported("integer products have a kernel only for rows times one matrix")
    require(a.shape[-1] == w.shape[0], f"the shapes {list(a.shape)} and {list(w.shape)} cannot be multiplied")
    matrix = b.once("centred", lambda: _centred(w, w_zero, 1))
    sums = b.once("sums", lambda: _column_sums(matrix, b.byte_products))
    output = Tensor((*a.shape[:-1], w.shape[1]), "int32")
    zero = _by_row(b, a_zero, a) if a_zero else None
    if sums is None:
        left = b.map(a.load().cast("float32") - (zero.cast("float32") if zero else 0), a.shape)
        return b.add(
            p.Product([left, Tensor(w.shape, "float32", matrix)], output, exact=True, epilogue=_INTEGER_RESULT)
        )
    shift = zero.cast("int32") if zero else _INTEGER_RESULT.like(0)
    if a.dtype == "int8":
        a = b.map(a.load().apply("xor", -128).cast("uint8"))
        shift = shift + 128
    epilogue = _INTEGER_RESULT - shift * constant(sums).load()
    return b.add(p.Product([a, Tensor(w.shape, "int8", matrix)], output, exact=True, epilogue=epilogue))


def _by_row(b: Builder, parameter: Tensor, a: Tensor) -> Expr:
    if same(product(parameter.shape), 1):
        return b.scalar(parameter)
    column = b.reshape(parameter, (*parameter.shape, 1)) if len(parameter.shape) == 1 else parameter
    require_broadcast(column, (*a.shape[:-1], 1))
    return column.load()


def _by_column(b: Builder, parameter: Tensor, y: Tensor) -> Expr:
    return _spread(b, b.reshape(parameter, (product(parameter.shape),)), y, -1)


@rule("MatMulInteger", BYTES, constants=[1, 3])
def matmul_integer(
    b: Builder, a: Tensor, w: Tensor, a_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    return _exact_product(b, a, w, a_zero, w_zero)


def _requantized(b: Builder, total: Expr, scale: Expr, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    factor = b.map(scale / b.scalar(y_scale)).load()
    return b.map(
        (total.cast("float32") * factor).apply("quantize", b.scalar(y_zero).cast("float32"), dtype=y_zero.dtype)
    )


@rule("QLinearMatMul", BYTES, constants=[3, 5], check=_to_bytes)
def qlinear_matmul(b: Builder, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, w, w_scale, w_zero, y_scale, y_zero = inputs
    total = _exact_product(b, a, w, a_zero, w_zero)
    return _requantized(b, total.load(), _by_row(b, a_scale, a) * _by_column(b, w_scale, total), y_scale, y_zero)


@rule("MatMulIntegerToFloat", BYTES, domain=MICROSOFT, constants=[1, 5], check=_in_float32)
def matmul_integer_to_float(b: Builder, a: Tensor, w: Tensor, a_scale: Tensor, w_scale: Tensor, *rest: Any) -> Tensor:
    a_zero, w_zero, bias = with_absent(rest, 3)
    total = _exact_product(b, a, w, a_zero, w_zero)
    y = total.load().cast("float32") * b.map(_by_row(b, a_scale, a) * _by_column(b, w_scale, total)).load()
    return b.map(y + _by_column(b, bias, total) if bias else y, total.shape)


@rule("DynamicQuantizeMatMul", domain=MICROSOFT, constants=[1, 3], check=_in_float32)
def dynamic_quantize_matmul(b: Builder, a: Tensor, w: Tensor, scale: Tensor, *rest: Tensor | None) -> Tensor:
    quantized, a_scale, a_zero = dynamic_quantize(b, a)
    return matmul_integer_to_float(b, quantized, w, a_scale, scale, a_zero, *rest)


@rule("ConvInteger", BYTES, constants=[1, 3], check=one_or_two_axes(1))
def conv_integer(
    b: Builder, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **window: Any
) -> Tensor:
    image = b.map(x.load().cast("float32") - (b.scalar(x_zero).cast("float32") if x_zero else 0), x.shape)
    return convolve(
        b, image, Tensor(w.shape, "float32", b.once("centred", lambda: _centred(w, w_zero, 0))), window, exact=True
    )


@rule("QLinearConv", BYTES, constants=[3, 5], check=one_or_two_axes(3))
def qlinear_conv(b: Builder, *inputs: Tensor, **window: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    sums = conv_integer(b, x, w, x_zero, w_zero, **window)
    total = sums.load() + per_channel(b, bias[0], sums.shape) if bias else sums.load()
    return _requantized(b, total, b.scalar(x_scale) * _spread(b, w_scale, sums, 1), y_scale, y_zero)


def _in_whole_blocks(node: ir.Node, ctx: splice.Context) -> str | None:
    a, inputs = ctx.attributes(node), [*ctx.inputs(node), None, None]
    if a["bits"] not in (2, 4, 8) or a["block_size"] not in (16, 32, 64, 128, 256) or inputs[4]:
        return "MatMulNBits has a kernel only for 2, 4 or 8 bits in consecutive blocks of 16 to 256"
    return None


@rule(
    "MatMulNBits",
    domain=MICROSOFT,
    constants=[1, 2, 3],
    max_inputs=6,
    neutral={"weight_prepacked": 0},
    check=_in_whole_blocks,
)
def matmul_nbits(
    b: Builder, a: Tensor, *inputs: Any, K: int, N: int, block_size: int, bits: int, accuracy_level: int
) -> Tensor:
    """The product with the packed weights. `accuracy_level` only permits less precision, and is not used."""
    packed, scales, zeros, _, bias = with_absent(inputs, 5)
    blocks = -(-K // block_size)
    require(bool(a.shape) and a.shape[-1] == K > 0 and N > 0, f"its input {list(a.shape)} does not end in K, {K}")
    counts = [N * blocks * block_size * bits // 8, N * blocks]
    if zeros:
        counts.append(N * -(-blocks * bits // 8) if zeros.dtype == "uint8" else N * blocks)
    weights = [packed, scales, *filter(None, [zeros])]
    require(
        [product(each.shape) for each in weights] == counts and packed.dtype == "uint8",
        "its weights do not match K and N",
    )
    left = b.padded(a, len(a.shape) - 1, 0, blocks * block_size - K)
    y = b.add(p.BlockProduct([left, *weights], Tensor((*a.shape[:-1], N), "float32"), bits, block_size))
    return b.map(y.load() + _by_column(b, bias, y)) if bias else y
