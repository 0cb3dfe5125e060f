"""Pooling."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from splice import WindowAxis, window_axes
from splice_numpy.ops.reduce import lowest
from splice_numpy.ops.windows import padded, taps
from splice_numpy.table import Array, op


@op("MaxPool", widen=True)
def max_pool(x: Array, *, kernel_shape: list[int], storage_order: int = 0, **window: Any) -> Array:
    axes = window_axes(x.shape[2:], kernel_shape, window)
    return reduce(np.maximum, taps(padded(x, axes, lowest(x.dtype)), axes))


@op("AveragePool", widen=True)
def average_pool(x: Array, *, kernel_shape: list[int], count_include_pad: int = 0, **window: Any) -> Array:
    axes = window_axes(x.shape[2:], kernel_shape, window)
    counted, counting = x.shape[2:], axes
    if count_include_pad:
        counted = tuple(axis.before + size + axis.after for axis, size in zip(axes, counted, strict=True))
        counting = [replace(axis, before=0) for axis in axes]
    return _window_sums(x, axes) / _window_sums(np.ones(counted, x.dtype), counting)


def _window_sums(x: Array, axes: list[WindowAxis]) -> Array:
    return reduce(np.add, taps(padded(x, axes, 0), axes))


@op("GlobalAveragePool", widen=True)
def global_average_pool(x: Array) -> Array:
    return x.sum(tuple(range(2, x.ndim)), keepdims=True) / math.prod(x.shape[2:])


@op("GlobalMaxPool", widen=True)
def global_max_pool(x: Array) -> Array:
    return x.max(tuple(range(2, x.ndim)), keepdims=True, initial=-np.inf)
