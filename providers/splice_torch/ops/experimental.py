"""Operators that early versions of the standard had as experiments."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from splice_torch.ops.activation import softplus
from splice_torch.ops.index import slice_
from splice_torch.ops.shape import Sizes
from splice_torch.staging import staged
from splice_torch.table import Kind, op


@op("Affine", floats=True, widen=True)
def affine(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return alpha * x + beta


@op("Scale", floats=True, widen=True)
def scaled(x: Tensor, *, scale: float) -> Tensor:
    return scale * x


@op("ScaledTanh", floats=True, widen=True)
def scaled_tanh(x: Tensor, *, alpha: float = 1, beta: float = 1) -> Tensor:
    return alpha * (beta * x).tanh()


@op("ParametricSoftplus", floats=True, widen=True)
def parametric_softplus(x: Tensor, *, alpha: float = 1, beta: float = 1) -> Tensor:
    return alpha * softplus(beta * x)


@op("ImageScaler", floats=True, widen=True)
def image_scaler(x: Tensor, *, scale: float, bias: Sequence[float] = ()) -> Tensor:
    if x.ndim != 4 or len(bias) not in (0, x.shape[1]):
        raise ValueError("it takes images of four axes, and a bias for each channel")
    return scale * x + staged(np.array(bias or [0], np.float32), x.device)[:, None, None]


@op("Crop", Kind.MOVE)
def crop(x: Tensor, *, border: Sizes, scale: Sizes = ()) -> Tensor:
    if x.ndim != 4 or len(border) != 4 or len(scale) not in (0, 2):
        raise ValueError("it takes images of four axes, four borders, and a scale of two numbers")
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    if min(*border, height, width) < 0 or top + height > x.shape[2] or left + width > x.shape[3]:
        raise ValueError("the part to keep does not lie within the image")
    return x[:, :, top : top + height, left : left + width]


@op("DynamicSlice", Kind.MOVE, sizes=[1, 2, 3])
def dynamic_slice(x: Tensor, starts: Sizes, ends: Sizes, axes: Sizes | None = None) -> Tensor:
    return slice_(x, starts, ends, axes)
