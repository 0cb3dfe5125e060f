"""Convolutions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from splice import transposed_window_axes, window_axes
from splice_numpy.ops.activation import activate
from splice_numpy.ops.sample import interpolate
from splice_numpy.ops.windows import overlap_add, padded, taps
from splice_numpy.table import MICROSOFT, Array, op


@op("Conv", widen=True, blas=True)
def conv(x: Array, w: Array, bias: Array | None = None, *, group: int = 1, **window: Any) -> Array:
    if x.ndim != w.ndim or x.ndim < 3 or group < 1 or x.shape[1] != w.shape[1] * group or len(w) % group:
        raise ValueError(f"the input's channels do not match the weights in {group} group(s)")
    if list(window.get("kernel_shape") or w.shape[2:]) != list(w.shape[2:]):
        raise ValueError(f"kernel_shape {window['kernel_shape']} contradicts the weights")
    axes = window_axes(x.shape[2:], w.shape[2:], window)
    views = list(taps(padded(x, axes, 0), axes))
    batch, size = len(x), views[0].shape[2:]
    depth = math.prod(w.shape[1:])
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


@op("FusedConv", domain=MICROSOFT, widen=True, blas=True)
def fused_conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    **attributes: Any,
) -> Array:
    y = conv(x, w, bias, **attributes)
    return activate(y if residual is None else y + residual, activation, activation_params)


@op("ConvTranspose", widen=True, blas=True)
def conv_transpose(x: Array, w: Array, bias: Array | None = None, *, group: int, **window: Any) -> Array:
    if x.ndim != w.ndim or x.ndim < 3 or x.shape[1] != len(w):
        raise ValueError("the input's channels do not match the weights")
    axes, sizes = transposed_window_axes(x.shape[2:], w.shape[2:], window)
    batch, depth = len(x), len(w) // group
    factor = w.reshape(group, depth, math.prod(w.shape[1:])).swapaxes(1, 2)
    columns = factor @ x.reshape(batch, group, depth, math.prod(x.shape[2:]))
    y = overlap_add(columns.reshape(batch, group * w.shape[1], math.prod(w.shape[2:]), *x.shape[2:]), axes, sizes)
    return y if bias is None else y + bias.reshape(-1, *[1] * len(sizes))


@op("Col2Im", widen=True)
def col2im(x: Array, image_shape: Array, block_shape: Array, **window: Any) -> Array:
    image_shape, block_shape = image_shape.ravel(), block_shape.ravel()
    axes = window_axes(image_shape.tolist(), block_shape.tolist(), window)
    count = int(block_shape.prod())
    columns = x.reshape(len(x), x.shape[1] // count, count, *(axis.output for axis in axes))
    return overlap_add(columns, axes, image_shape.tolist())


@op("DeformConv", widen=True, blas=True)
def deform_conv(
    x: Array,
    w: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    group: int,
    offset_group: int,
    **window: Any,
) -> Array:
    axes = window_axes(x.shape[2:], w.shape[2:], window)
    batch, rank = len(x), len(axes)
    count = math.prod(w.shape[2:])
    size = [axis.output for axis in axes]
    grid = np.indices([*w.shape[2:], *size]).reshape(2 * rank, count, *size)
    shifts = offset.reshape(batch * offset_group, count, rank, *size)
    places = [grid[i] * a.dilation + grid[rank + i] * a.stride - a.before + shifts[:, :, i] for i, a in enumerate(axes)]
    pixels, shifted, channels = math.prod(size), x.shape[1] // offset_group, w.shape[1]
    images = x.reshape(batch * offset_group, shifted, *x.shape[2:])
    # Taps and channels come last, where sampling leaves them, so that the columns are not transposed.
    columns = np.moveaxis(interpolate(images, [np.moveaxis(at, 1, -1) for at in places]), 1, -1)
    if mask is not None:
        columns = columns * np.moveaxis(mask.reshape(batch * offset_group, count, *size, 1), 1, -2)
    columns = np.moveaxis(columns.reshape(batch, offset_group, pixels, count, shifted), 1, 3)
    columns = np.moveaxis(columns.reshape(batch, pixels, count, group, channels), 3, 1)
    filters = w.reshape(len(w), channels, count).swapaxes(1, 2).reshape(group, len(w) // group, count * channels)
    y = filters @ columns.reshape(batch, group, pixels, count * channels).swapaxes(2, 3)
    y = y.reshape(batch, len(w), *size)
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)
