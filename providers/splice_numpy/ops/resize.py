"""Resize and Upsample, one axis at a time."""

from __future__ import annotations

from typing import Any

import numpy as np

from splice import resize_axes
from splice_numpy.table import Array, op


@op("Resize", since=11, widen=True)
def resize(
    x: Array, roi: Array | None = None, scales: Array | None = None, sizes: Array | None = None, **attributes: Any
) -> Array:
    y, outside = x, np.array(False)
    for each in resize_axes(x.shape, attributes, roi=roi, scales=scales, sizes=sizes):
        along = (-1, *[1] * (x.ndim - 1 - each.axis))
        if each.weights is None:
            y = y.take(each.places[0], each.axis)
        else:
            y = y if y.dtype.kind == "f" else y.astype(np.float64)
            taps = zip(each.places, each.weights.astype(y.dtype), strict=True)
            y = np.asarray(sum(y.take(places, each.axis) * weights.reshape(along) for places, weights in taps))
        if each.outside is not None:
            outside = outside | each.outside.reshape(along)
    if outside.any():
        y = np.where(outside, np.array(attributes["extrapolation_value"]).astype(y.dtype), y)
    if y.dtype != x.dtype:
        y = np.clip(np.rint(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max).astype(x.dtype)
    return y


@op("Resize", since=10, widen=True)
@op("Upsample", since=7, widen=True)
def upsample(x: Array, scales: Any, *, mode: str) -> Array:
    """Resize by scales alone. In opset 7 they arrive as an attribute."""
    return resize(x, None, scales, mode=mode)


@op("Upsample", widen=True)
def upsample_image(x: Array, *, height_scale: float, width_scale: float, mode: str) -> Array:
    return upsample(x, [1, 1, height_scale, width_scale], mode=mode)
