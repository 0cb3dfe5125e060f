"""Quantisation, and integer products. GPUs have no general one, and float64 holds sums of 8-bit products exactly."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from splice_torch.ops.conv import conv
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


@op("MatMulInteger", Kind.HEAVY)
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    left = a.double() if a_zero is None else a.double() - _per_row(a_zero)
    return (left @ (b.double() if b_zero is None else b.double() - _plain(b_zero))).long().int()


def _requantize(total: Tensor, scale: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    return _saturated((total.float() * (scale / _plain(y_scale).float())).round() + _plain(y_zero), y_zero.dtype)


@op("QLinearMatMul", Kind.HEAVY)
def qlinear_matmul(*inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    scale = _per_row(a_scale).float() * _plain(b_scale).float()
    return _requantize(matmul_integer(a, b, a_zero, b_zero), scale, y_scale, y_zero)


@op("MatMulIntegerToFloat", Kind.HEAVY, domain=MICROSOFT)
def matmul_integer_to_float(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, *rest: Tensor | None) -> Tensor:
    a_zero, b_zero, bias = (*rest, None, None, None)[:3]
    y = matmul_integer(a, b, a_zero, b_zero).float() * (_per_row(a_scale) * _plain(b_scale))
    return (y if bias is None else y + bias).to(a_scale.dtype)


@op("DynamicQuantizeMatMul", Kind.HEAVY, domain=MICROSOFT)
def dynamic_quantize_matmul(a: Tensor, b: Tensor, scale: Tensor, *rest: Tensor | None) -> Tensor:
    quantized, a_scale, a_zero = dynamic_quantize(a)
    return matmul_integer_to_float(quantized, b, a_scale, scale, a_zero, *rest)


@op("ConvInteger", Kind.HEAVY)
def conv_integer(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **window: Any
) -> Tensor:
    image = x.double() if x_zero is None else x.double() - _plain(x_zero)
    weights = w.double() if w_zero is None else w.double() - _spread(w_zero, w, 0)
    return conv(image, weights, **window).round().long().int()  # cuDNN may convolve by transforms, which round.


@op("QLinearConv", Kind.HEAVY)
def qlinear_conv(*inputs: Tensor, **window: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    total = conv_integer(x, w, x_zero, w_zero, **window)
    total = total + _spread(bias[0], total, 1) if bias else total
    return _requantize(total, _plain(x_scale) * _spread(w_scale, total, 1), y_scale, y_zero)
