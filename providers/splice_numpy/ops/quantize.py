"""Quantisation, and integer products. They are exact: sums of 8-bit products fit float64 with room to spare."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from splice_numpy.ops import activation, pool
from splice_numpy.ops.cast import convert
from splice_numpy.ops.conv import conv
from splice_numpy.ops.matmul import matmul
from splice_numpy.table import MICROSOFT, Array, axis_of, numpy_type, op, remembering


def _spread(parameter: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """A scale or zero point, per tensor, axis or block, so that it broadcasts to x."""
    if parameter.size == 1:
        return parameter.reshape(())
    if block_size:
        return parameter.take(np.arange(x.shape[axis]) // block_size, axis)
    return parameter.reshape(x.shape[axis], *[1] * (x.ndim - 1 - axis_of(axis, x.ndim)))


def _saturated(x: Array, dtype: np.dtype[Any]) -> Array:
    limits = ml_dtypes.iinfo(dtype)
    return convert(np.asarray(np.clip(x, limits.min, limits.max)), dtype)


@op("QuantizeLinear")
@op("QuantizeLinear", domain=MICROSOFT)
def quantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    saturate: int = 1,
    output_dtype: int = 0,
    precision: int = 0,
) -> Array:
    dtype = numpy_type(output_dtype or 2) if zero is None else zero.dtype
    scale_type = np.dtype(np.float32) if scale.dtype.itemsize == 1 else scale.dtype
    wide = numpy_type(precision) if precision else scale_type
    y = convert(x, wide) / convert(_spread(scale, x, axis, block_size), wide)
    y = y.astype(np.promote_types(y.dtype, np.float32))
    shift = 0 if zero is None else _spread(zero, x, axis, block_size).astype(np.float32)
    if "int" in dtype.name:
        return _saturated(np.rint(y) + shift, dtype)
    return convert(np.asarray(y + shift if np.any(shift) else y), dtype, saturate)


@op("DequantizeLinear")
@op("DequantizeLinear", domain=MICROSOFT)
def dequantize(
    x: Array, scale: Array, zero: Array | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Array:
    y = x.astype(np.float32)
    y = y if zero is None else y - _spread(zero, x, axis, block_size).astype(np.float32)
    y = y * _spread(scale, x, axis, block_size).astype(np.float32)
    return np.asarray(y).astype(numpy_type(output_dtype) if output_dtype else scale.dtype, copy=False)


@op("DynamicQuantizeLinear")
def dynamic_quantize(x: Array) -> tuple[Array, Array, Array]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.asarray((high - low) / 255 or 1, np.float32)
    zero = _saturated(np.rint(-low / scale), np.dtype(np.uint8))
    return quantize(x, scale, zero), scale, zero


def _centred(x: Array, zero: Array | None) -> Array:
    return x.astype(np.float64) if zero is None else x.astype(np.float64) - zero.astype(np.float64)


_centred_weights = remembering(_centred)


def _per_row(parameter: Array) -> Array:
    return parameter[:, None] if parameter.ndim == 1 and parameter.size > 1 else _plain(parameter)


def _plain(parameter: Array) -> Array:
    return parameter.reshape(()) if parameter.size == 1 else parameter


def _exact_product(a: Array, b: Array, a_zero: Array | None, b_zero: Array | None) -> Array:
    return np.asarray(matmul(_centred(a, a_zero if a_zero is None else _per_row(a_zero)), _centred_weights(b, b_zero)))


def _requantize(total: Array, scale: Array, y_scale: Array, y_zero: Array) -> Array:
    y = total.astype(np.float32) * (scale / _plain(y_scale).astype(np.float32))
    shift = _plain(y_zero).astype(np.float32)
    return (
        _saturated(np.rint(y) + shift, y_zero.dtype) if "int" in y_zero.dtype.name else convert(y + shift, y_zero.dtype)
    )


@op("MatMulInteger", blas=True)
def matmul_integer(a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Array:
    return _exact_product(a, b, a_zero, b_zero).astype(np.int64).astype(np.int32)


@op("QLinearMatMul", blas=True)
def qlinear_matmul(
    a: Array, a_scale: Array, a_zero: Array, b: Array, b_scale: Array, b_zero: Array, y_scale: Array, y_zero: Array
) -> Array:
    scale = _per_row(a_scale).astype(np.float32) * _plain(b_scale).astype(np.float32)
    return _requantize(_exact_product(a, b, a_zero, b_zero), scale, y_scale, y_zero)


@op("MatMulIntegerToFloat", domain=MICROSOFT, blas=True)
def matmul_integer_to_float(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
) -> Array:
    y = _exact_product(a, b, a_zero, b_zero).astype(np.float32) * (_per_row(a_scale) * _plain(b_scale))
    return (y if bias is None else y + bias).astype(a_scale.dtype, copy=False)


@op("DynamicQuantizeMatMul", domain=MICROSOFT, blas=True)
def dynamic_quantize_matmul(
    a: Array, b: Array, scale: Array, zero: Array | None = None, bias: Array | None = None
) -> Array:
    quantized, a_scale, a_zero = dynamic_quantize(a)
    return matmul_integer_to_float(quantized, b, a_scale, scale, a_zero, zero, bias)


@op("QGemm", domain=MICROSOFT, blas=True, max_inputs=9)
def qgemm(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    c: Array | None = None,
    y_scale: Array | None = None,
    y_zero: Array | None = None,
    *,
    alpha: float,
    transA: int,
    transB: int,
) -> Array:
    total = _exact_product(a.T if transA else a, b.T if transB else b, a_zero, b_zero) + (0 if c is None else c)
    scale = alpha * _plain(a_scale) * _plain(b_scale)
    y_scale = np.ones((), np.float32) if y_scale is None else y_scale
    if y_zero is None:
        return total.astype(np.float32) * (scale / _plain(y_scale))
    return _requantize(total, scale, y_scale, y_zero)


@op("ConvInteger", blas=True)
def conv_integer(
    x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None, **attributes: Any
) -> Array:
    weights = _centred(w, w_zero if w_zero is None else _spread(w_zero, w, 0))
    return conv(_centred(x, x_zero), weights, **attributes).astype(np.int64).astype(np.int32)


def _channels_first(function: Callable[[Array], Array], x: Array, channels_last: int) -> Array:
    return np.moveaxis(function(np.moveaxis(x, -1, 1)), 1, -1) if channels_last else function(x)


@op("QLinearConv", blas=True)
@op("QLinearConv", domain=MICROSOFT, blas=True)
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array | None = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Array:
    def run(image: Array) -> Array:
        total = conv_integer(image, w, x_zero, w_zero, **attributes)
        total = total if bias is None else total + _spread(bias, total, 1)
        return _requantize(total, _plain(x_scale) * _spread(w_scale, total, 1), y_scale, y_zero)

    return _channels_first(run, x, channels_last)


def _quantize_like(y: Array, like: Array, scale: Array, zero: Array | None = None) -> Array:
    return quantize(y, scale, np.zeros((), like.dtype) if zero is None else zero)


def _in_floats(function: Callable[..., Array], inputs: Sequence[Any], arity: int = 1, channels_last: int = 0) -> Array:
    """Apply a function of floats to quantised tensors. Each comes with its scale and zero point, and y's follow."""
    first, *rest = (dequantize(*inputs[3 * i : 3 * i + 3]) for i in range(arity))
    y = _channels_first(lambda x: function(x, *rest), first, channels_last)
    return _quantize_like(y, inputs[0], *inputs[3 * arity :])


@op("QLinearAdd", domain=MICROSOFT, max_inputs=8)
def qlinear_add(*inputs: Array | None) -> Array:
    return _in_floats(np.add, inputs, arity=2)


@op("QLinearMul", domain=MICROSOFT, max_inputs=8)
def qlinear_mul(*inputs: Array | None) -> Array:
    return _in_floats(np.multiply, inputs, arity=2)


@op("QLinearSigmoid", domain=MICROSOFT, max_inputs=5)
def qlinear_sigmoid(*inputs: Array | None) -> Array:
    return _in_floats(activation.sigmoid, inputs)


@op("QLinearLeakyRelu", domain=MICROSOFT, max_inputs=5)
def qlinear_leaky_relu(*inputs: Array | None, alpha: float) -> Array:
    return _in_floats(partial(activation.leaky_relu, alpha=alpha), inputs)


@op("QLinearSoftmax", domain=MICROSOFT, max_inputs=5)
def qlinear_softmax(*inputs: Array | None, axis: int, opset: int) -> Array:
    softmax = activation.softmax if opset >= 13 else partial(activation.flattened, activation.softmax)
    return _in_floats(partial(softmax, axis=axis), inputs)


@op("QLinearAveragePool", domain=MICROSOFT, max_inputs=5)
def qlinear_average_pool(*inputs: Array | None, channels_last: int, count_include_pad: int, **window: Any) -> Array:
    """As in onnxruntime, and unlike in AveragePool, `count_include_pad` also counts the taps that `ceil_mode` adds."""
    average = pool.whole_window_means if count_include_pad else pool.average_pool
    return _in_floats(partial(average, **window), inputs, channels_last=channels_last)


@op("QLinearGlobalAveragePool", domain=MICROSOFT, max_inputs=5)
def qlinear_global_average_pool(*inputs: Array | None, channels_last: int) -> Array:
    return _in_floats(pool.global_average_pool, inputs, channels_last=channels_last)


@op("QLinearReduceMean", domain=MICROSOFT, max_inputs=5)
def qlinear_reduce_mean(*inputs: Array | None, axes: list[int], keepdims: int) -> Array:
    return _in_floats(lambda x: x.mean(tuple(axes), keepdims=bool(keepdims)), inputs)


@op("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(scale: Array, zero: Array, *inputs: Array, axis: int) -> Array:
    return quantize(
        np.concatenate([dequantize(*inputs[i : i + 3]) for i in range(0, len(inputs), 3)], axis), scale, zero
    )


@op("QLinearWhere", domain=MICROSOFT, max_inputs=9)
def qlinear_where(condition: Array, *inputs: Array) -> Array:
    return quantize(np.where(condition, dequantize(*inputs[:3]), dequantize(*inputs[3:6])), *inputs[6:])
