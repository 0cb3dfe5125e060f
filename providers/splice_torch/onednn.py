"""Products on an x86 CPU through oneDNN, with weights packed once into the layout that its kernels read.

torch's own operators pack them on every call, and give matrices to MKL, which is half as fast on AMD's processors.
oneDNN's fused activations are not used: its Relu and Clip turn NaN into 0.
"""

from __future__ import annotations

import platform
from collections.abc import Sequence

import torch
from torch import Tensor

import splice

_ops = torch.ops.mkldnn


def has_type(dtype: torch.dtype | None) -> bool:
    """Whether oneDNN is there, and has kernels for the type on this CPU."""
    if platform.machine().lower() not in ("x86_64", "amd64") or not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return False
    if dtype == torch.bfloat16:
        return bool(_ops._is_mkldnn_bf16_supported())
    return dtype == torch.float32 or (dtype == torch.float16 and bool(_ops._is_mkldnn_fp16_supported()))


def packed_matrix(weights: Tensor) -> Tensor:
    """`weights` are [outputs, inputs]."""
    return _ops._reorder_linear_weight(weights.contiguous(), None)


def linear(x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    outputs, inputs = weights.shape
    if not x.ndim or x.shape[-1] != inputs:
        raise ValueError(f"an input of shape {list(x.shape)} does not match weights for {inputs} values")
    if not x.numel():
        return x.new_empty(*x.shape[:-1], outputs)
    if type(size := x.numel()) is int:
        splice.reserve(size // inputs * outputs * x.itemsize)
    if x.ndim == 1:
        return linear(x[None], weights, bias)[0]
    return _ops._linear_pointwise.default(x, weights, bias, "none", [], "")


def packed_filters(
    weights: Tensor, pads: Sequence[int], strides: Sequence[int], dilations: Sequence[int], group: int
) -> Tensor:
    return _ops._reorder_convolution_weight(weights, pads, strides, dilations, group, None)


def convolve(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    group: int,
) -> Tensor:
    """As `conv2d` and `conv3d`. The result is channels-last."""
    if not x.shape[0]:
        return torch.convolution(x, weights.to_dense(), bias, strides, pads, dilations, False, [0] * len(pads), group)
    return _ops._convolution_pointwise.default(x, weights, bias, pads, strides, dilations, group, "none", [], "")
