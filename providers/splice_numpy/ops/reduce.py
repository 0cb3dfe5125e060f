"""Reductions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from splice_numpy.ops.arithmetic import divide
from splice_numpy.table import Array, axis_of, op

Axes = tuple[int, ...]


def lowest(dtype: np.dtype[Any]) -> Any:
    return False if dtype.kind == "b" else np.iinfo(dtype).min if dtype.kind in "iu" else -np.inf


def highest(dtype: np.dtype[Any]) -> Any:
    return True if dtype.kind == "b" else np.iinfo(dtype).max if dtype.kind in "iu" else np.inf


def _reduction(name: str, function: Callable[[Array, Axes], Array]) -> None:
    """`function` keeps the reduced axes."""

    @op(name, widen=True)
    def run(x: Array, axes: Array | None = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Array:
        chosen = () if axes is None else tuple({axis_of(axis, x.ndim) for axis in axes.flat})
        chosen = chosen if chosen or noop_with_empty_axes else tuple(range(x.ndim))
        result = np.asarray(function(x, chosen)).astype(x.dtype, copy=False)
        return result if keepdims else result.squeeze(chosen)


def _sum(x: Array, axes: Axes) -> Array:
    return x.sum(axes, x.dtype, keepdims=True)


def _mean(x: Array, axes: Axes) -> Array:
    total = x.sum(axes, keepdims=True)
    return divide(total, np.array(math.prod(x.shape[axis] for axis in axes), total.dtype))


_reduction("ReduceSum", _sum)
_reduction("ReduceMean", _mean)
_reduction("ReduceMax", lambda x, axes: x.max(axes, keepdims=True, initial=lowest(x.dtype)))
_reduction("ReduceMin", lambda x, axes: x.min(axes, keepdims=True, initial=highest(x.dtype)))


def _position(name: str, find: Callable[..., Array]) -> None:
    @op(name)
    def run(x: Array, *, axis: int, keepdims: int, select_last_index: int = 0) -> Array:
        if select_last_index:
            return np.asarray(x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=bool(keepdims)), np.int64)
        return np.asarray(find(x, axis, keepdims=bool(keepdims)), np.int64)


_position("ArgMax", np.argmax)
_position("ArgMin", np.argmin)
