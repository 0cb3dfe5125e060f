"""Operators that early versions of the standard had as experiments."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from splice_numpy.ops.index import slice_
from splice_numpy.table import Array, op


@op("Affine", widen=True)
def affine(x: Array, *, alpha: float, beta: float) -> Array:
    return alpha * x + beta


@op("Scale", widen=True)
def scaled(x: Array, *, scale: float) -> Array:
    return scale * x


@op("ScaledTanh", widen=True)
def scaled_tanh(x: Array, *, alpha: float = 1, beta: float = 1) -> Array:
    return alpha * np.tanh(beta * x)


@op("ParametricSoftplus", widen=True)
def parametric_softplus(x: Array, *, alpha: float = 1, beta: float = 1) -> Array:
    return alpha * np.logaddexp(beta * x, 0)


@op("ImageScaler", widen=True)
def image_scaler(x: Array, *, scale: float, bias: Sequence[float] = ()) -> Array:
    if x.ndim != 4 or len(bias) not in (0, x.shape[1]):
        raise ValueError("it takes images of four axes, and a bias for each channel")
    return scale * x + np.array(bias or [0], x.dtype)[:, None, None]


@op("Crop")
def crop(x: Array, *, border: Sequence[int], scale: Sequence[int] = ()) -> Array:
    if x.ndim != 4 or len(border) != 4 or len(scale) not in (0, 2):
        raise ValueError("it takes images of four axes, four borders, and a scale of two numbers")
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    if min(*border, height, width) < 0 or top + height > x.shape[2] or left + width > x.shape[3]:
        raise ValueError("the part to keep does not lie within the image")
    return x[:, :, top : top + height, left : left + width]


@op("DynamicSlice")
def dynamic_slice(x: Array, starts: Array, ends: Array, axes: Array | None = None) -> Array:
    return slice_(x, starts, ends, axes)
