"""Pooling."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from splice import WindowAxis, transposed_window_axes, window_axes
from splice_numpy.ops.reduce import lowest
from splice_numpy.ops.windows import padded, taps
from splice_numpy.table import Array, op


@op("MaxPool", widen=True)
def max_pool(
    x: Array, *, kernel_shape: list[int], num_outputs: int, storage_order: int = 0, **window: Any
) -> tuple[Array, ...]:
    axes = window_axes(x.shape[2:], kernel_shape, window)
    values = list(taps(padded(x, axes, lowest(x.dtype)), axes))
    y = reduce(np.maximum, values)
    if num_outputs == 1:
        return (y,)
    area = math.prod(x.shape[2:])
    places = np.arange(area).reshape(x.shape[2:], order="F" if storage_order else "C")
    indices = np.zeros(y.shape, np.int64)
    for value, place in reversed(list(zip(values, taps(padded(places, axes, -1), axes), strict=True))):
        indices = np.where(((value == y) | (value != value)) & (place >= 0), place, indices)  # The first one wins.
    return y, indices + area * np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(axes))


@op("MaxUnpool")
def max_unpool(
    x: Array, indices: Array, output_shape: Array | None = None, *, kernel_shape: list[int], **window: Any
) -> Array:
    shape = (*x.shape[:2], *transposed_window_axes(x.shape[2:], kernel_shape, window)[1])
    y = np.zeros(shape if output_shape is None else output_shape.tolist(), x.dtype)
    y.reshape(-1)[indices.reshape(-1)] = x.reshape(-1)
    return y


@op("LpPool", widen=True)
def lp_pool(x: Array, *, kernel_shape: list[int], p: float, **window: Any) -> Array:
    return _window_sums(np.abs(x) ** p, window_axes(x.shape[2:], kernel_shape, window)) ** (1 / p)


@op("GlobalLpPool", widen=True)
def global_lp_pool(x: Array, *, p: float) -> Array:
    return (np.abs(x) ** p).sum(tuple(range(2, x.ndim)), keepdims=True) ** (1 / p)


@op("AveragePool", widen=True)
def average_pool(x: Array, *, kernel_shape: list[int], count_include_pad: int = 0, **window: Any) -> Array:
    axes = window_axes(x.shape[2:], kernel_shape, window)
    counted, counting = x.shape[2:], axes
    if count_include_pad:
        counted = tuple(axis.before + size + axis.after for axis, size in zip(axes, counted, strict=True))
        counting = [replace(axis, before=0) for axis in axes]
    return _window_sums(x, axes) / _window_sums(np.ones(counted, x.dtype), counting)


def whole_window_means(x: Array, *, kernel_shape: list[int], **window: Any) -> Array:
    return _window_sums(x, window_axes(x.shape[2:], kernel_shape, window)) / math.prod(kernel_shape)


def _window_sums(x: Array, axes: list[WindowAxis]) -> Array:
    return reduce(np.add, taps(padded(x, axes, 0), axes))


@op("GlobalAveragePool", widen=True)
def global_average_pool(x: Array) -> Array:
    return x.sum(tuple(range(2, x.ndim)), keepdims=True) / math.prod(x.shape[2:])


@op("GlobalMaxPool", widen=True)
def global_max_pool(x: Array) -> Array:
    return x.max(tuple(range(2, x.ndim)), keepdims=True, initial=-np.inf)
