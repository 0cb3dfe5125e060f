"""Convolutions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from splice import window_axes
from splice_numpy.ops.windows import padded, taps
from splice_numpy.table import Array, op


@op("Conv", widen=True, blas=True)
def conv(x: Array, w: Array, bias: Array | None = None, *, group: int = 1, **window: Any) -> Array:
    if x.ndim != w.ndim or x.ndim < 3 or group < 1 or x.shape[1] != w.shape[1] * group or len(w) % group:
        raise ValueError(f"the input's channels do not match the weights in {group} group(s)")
    if list(window.get("kernel_shape") or w.shape[2:]) != list(w.shape[2:]):
        raise ValueError(f"kernel_shape {window['kernel_shape']} contradicts the weights")
    axes = window_axes(x.shape[2:], w.shape[2:], window)
    views = list(taps(padded(x, axes, 0), axes))
    batch, size, depth = len(x), views[0].shape[2:], math.prod(w.shape[1:])
    per_channel = (len(w),) + (1,) * len(size)
    if len(w) == group == x.shape[1]:  # Depthwise: too thin for a matrix product.
        y = np.zeros((batch, len(w), *size), x.dtype)
        for view, weight in zip(views, w.reshape(len(w), depth).T, strict=True):
            y += view * weight.reshape(per_channel)
    else:
        columns = views[0] if len(views) == 1 else np.stack(views, axis=2)
        y = w.reshape(group, len(w) // group, depth) @ columns.reshape(batch, group, depth, math.prod(size))
        y = y.reshape(batch, len(w), *size)
    if bias is not None:
        y += bias.reshape(per_channel)
    return y
