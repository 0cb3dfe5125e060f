"""Quantisation, and the operators on quantised tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from splice import window_axes
from splice_torch.ops import integer
from splice_torch.ops.conv import average_pool
from splice_torch.ops.integer import arranged_filters, arranged_weights
from splice_torch.ops.windows import windows
from splice_torch.table import MICROSOFT, Kind, axis_of, op
from splice_torch.types import torch_type


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point, per tensor, axis or block, so that it broadcasts to x."""
    if parameter.numel() == 1:
        return parameter.reshape(())
    if block_size:
        return parameter.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return parameter.reshape(x.shape[axis], *[1] * (x.ndim - 1 - axis_of(axis, x.ndim)))


def _saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@op("QuantizeLinear")
@op("QuantizeLinear", domain=MICROSOFT)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    saturate: int = 1,
    output_dtype: int = 0,
) -> Tensor:
    y = (x.to(scale.dtype) / _spread(scale, x, axis, block_size)).float().round()
    if zero is None:
        return _saturated(y, torch_type(output_dtype or 2))
    return _saturated(y + _spread(zero, x, axis, block_size), zero.dtype)


@op("DequantizeLinear")
@op("DequantizeLinear", domain=MICROSOFT)
def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    y = x.float() if zero is None else x.float() - _spread(zero, x, axis, block_size).float()
    return (y * _spread(scale, x, axis, block_size).float()).to(
        torch_type(output_dtype) if output_dtype else scale.dtype
    )


@op("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.aminmax() if x.numel() else x.new_zeros(2)
    low, high = low.clamp(max=0), high.clamp(min=0)
    scale = (high - low) / x.new_full((), 255)  # With a Python number, CUDA would multiply by the reciprocal.
    scale = torch.where(scale == 0, 1, scale)
    zero = _saturated((-low / scale).round(), torch.uint8)
    return quantize(x, scale, zero), scale, zero


def _plain(parameter: Tensor) -> Tensor:
    return parameter.reshape(()) if parameter.numel() == 1 else parameter


def _per_row(parameter: Tensor) -> Tensor:
    return parameter[:, None] if parameter.ndim == 1 and parameter.numel() > 1 else _plain(parameter)


@op("MatMulInteger", Kind.HEAVY, arrange=arranged_weights(1, 3))
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return integer.product(
        a, b, None if a_zero is None else _per_row(a_zero), None if b_zero is None else _plain(b_zero)
    )


def _requantize(total: Tensor, scale: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    return _saturated((total.float() * (scale / _plain(y_scale).float())).round() + _plain(y_zero), y_zero.dtype)


@op("QLinearMatMul", Kind.HEAVY, arrange=arranged_weights(3, 5))
def qlinear_matmul(*inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    scale = _per_row(a_scale).float() * _plain(b_scale).float()
    return _requantize(matmul_integer(a, b, a_zero, b_zero), scale, y_scale, y_zero)


@op("MatMulIntegerToFloat", Kind.HEAVY, domain=MICROSOFT, arrange=arranged_weights(1, 5))
def matmul_integer_to_float(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, *rest: Tensor | None) -> Tensor:
    a_zero, b_zero, bias = (*rest, None, None, None)[:3]
    y = matmul_integer(a, b, a_zero, b_zero).float() * (_per_row(a_scale) * _plain(b_scale))
    return (y if bias is None else y + bias).to(a_scale.dtype)


@op("DynamicQuantizeMatMul", Kind.HEAVY, domain=MICROSOFT, arrange=arranged_weights(1, 3))
def dynamic_quantize_matmul(a: Tensor, b: Tensor, scale: Tensor, *rest: Tensor | None) -> Tensor:
    quantized, a_scale, a_zero = dynamic_quantize(a)
    return matmul_integer_to_float(quantized, b, a_scale, scale, a_zero, *rest)


@op("QGemm", Kind.HEAVY, domain=MICROSOFT, max_inputs=9, arrange=arranged_weights(3, 5, transposed="transB"))
def qgemm(*inputs: Any, alpha: float, transA: int, transB: int) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, *rest = inputs
    c, y_scale, y_zero = (*rest, None, None, None)[:3]
    total = matmul_integer(a.mT if transA else a, b.mT if transB else b, a_zero, b_zero)
    total = total if c is None else total.long() + c
    scale = alpha * _plain(a_scale) * _plain(b_scale)
    y_scale = scale.new_ones(()) if y_scale is None else y_scale
    return total.float() * (scale / _plain(y_scale)) if y_zero is None else _requantize(total, scale, y_scale, y_zero)


@op("ConvInteger", Kind.HEAVY, arrange=arranged_filters(1, 3))
def conv_integer(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **window: Any
) -> Tensor:
    x_zero, w_zero = (None if zero is None else _plain(zero) for zero in (x_zero, w_zero))
    return integer.convolution(x, w, x_zero, w_zero, **window)


def _channels_first(function: Callable[[Tensor], Tensor], x: Tensor, channels_last: int) -> Tensor:
    return function(x.movedim(-1, 1)).movedim(1, -1) if channels_last else function(x)


@op("QLinearConv", Kind.HEAVY, arrange=arranged_filters(3, 5))
@op("QLinearConv", Kind.HEAVY, domain=MICROSOFT, arrange=arranged_filters(3, 5))
def qlinear_conv(*inputs: Tensor, channels_last: int = 0, **window: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs

    def run(image: Tensor) -> Tensor:
        total = conv_integer(image, w, x_zero, w_zero, **window)
        total = total + _spread(bias[0], total, 1) if bias else total
        return _requantize(total, _plain(x_scale) * _spread(w_scale, total, 1), y_scale, y_zero)

    return _channels_first(run, x, channels_last)


def _in_floats(
    function: Callable[..., Tensor], inputs: Sequence[Any], arity: int = 1, channels_last: int = 0
) -> Tensor:
    """Apply a function of floats to quantised tensors. Each comes with its scale and zero point, and y's follow."""
    first, *rest = (dequantize(*inputs[3 * i : 3 * i + 3]) for i in range(arity))
    y = _channels_first(lambda x: function(x, *rest), first, channels_last)
    scale, zero = inputs[3 * arity], (*inputs, None)[3 * arity + 1]
    return quantize(y, scale, inputs[0].new_zeros(()) if zero is None else zero)


@op("QLinearAdd", domain=MICROSOFT, max_inputs=8)
def qlinear_add(*inputs: Tensor | None) -> Tensor:
    return _in_floats(torch.add, inputs, arity=2)


@op("QLinearMul", domain=MICROSOFT, max_inputs=8)
def qlinear_mul(*inputs: Tensor | None) -> Tensor:
    return _in_floats(torch.mul, inputs, arity=2)


@op("QLinearSigmoid", domain=MICROSOFT, max_inputs=5)
def qlinear_sigmoid(*inputs: Tensor | None) -> Tensor:
    return _in_floats(torch.sigmoid, inputs)


@op("QLinearLeakyRelu", domain=MICROSOFT, max_inputs=5)
def qlinear_leaky_relu(*inputs: Tensor | None, alpha: float) -> Tensor:
    return _in_floats(partial(functional.leaky_relu, negative_slope=alpha), inputs)


@op("QLinearSoftmax", domain=MICROSOFT, max_inputs=5)
def qlinear_softmax(*inputs: Tensor | None, axis: int, opset: int) -> Tensor:
    def softmax(x: Tensor) -> Tensor:
        along = axis_of(axis, x.ndim)
        return x.softmax(along) if opset >= 13 else x.flatten(along).softmax(-1).reshape(x.shape)

    return _in_floats(softmax, inputs)


def _whole_window_means(x: Tensor, *, kernel_shape: list[int], **window: Any) -> Tensor:
    sums = windows(x, window_axes(x.shape[2:], kernel_shape, window)).sum(tuple(range(-len(kernel_shape), 0)))
    return sums / math.prod(kernel_shape)


@op("QLinearAveragePool", Kind.HEAVY, domain=MICROSOFT, max_inputs=5)
def qlinear_average_pool(*inputs: Tensor | None, channels_last: int, count_include_pad: int, **window: Any) -> Tensor:
    """As in onnxruntime, and unlike in AveragePool, `count_include_pad` also counts the taps that `ceil_mode` adds."""
    average = _whole_window_means if count_include_pad else average_pool
    return _in_floats(partial(average, **window), inputs, channels_last=channels_last)


def _means(x: Tensor, axes: Sequence[int], keepdims: int = 1) -> Tensor:
    return x.mean(tuple(axes), keepdim=bool(keepdims)) if axes else x  # torch takes no axes to mean all.


@op("QLinearGlobalAveragePool", domain=MICROSOFT, max_inputs=5)
def qlinear_global_average_pool(*inputs: Tensor | None, channels_last: int) -> Tensor:
    return _in_floats(lambda x: _means(x, range(2, x.ndim)), inputs, channels_last=channels_last)


@op("QLinearReduceMean", domain=MICROSOFT, max_inputs=5)
def qlinear_reduce_mean(*inputs: Tensor | None, axes: list[int], keepdims: int) -> Tensor:
    return _in_floats(partial(_means, axes=axes, keepdims=keepdims), inputs)


@op("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    return quantize(torch.cat([dequantize(*inputs[i : i + 3]) for i in range(0, len(inputs), 3)], axis), scale, zero)


@op("QLinearWhere", domain=MICROSOFT, max_inputs=9)
def qlinear_where(condition: Tensor, *inputs: Tensor) -> Tensor:
    return quantize(torch.where(condition, dequantize(*inputs[:3]), dequantize(*inputs[3:6])), *inputs[6:])
