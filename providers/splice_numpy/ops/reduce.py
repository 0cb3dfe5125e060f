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
    if dtype.kind == "b":
        return False
    return np.iinfo(dtype).min if dtype.kind in "iu" else -np.inf


def highest(dtype: np.dtype[Any]) -> Any:
    if dtype.kind == "b":
        return True
    return np.iinfo(dtype).max if dtype.kind in "iu" else np.inf


def _reduction(name: str, function: Callable[[Array, Axes], Array]) -> None:
    """Register a reduction. `function` keeps the reduced axes."""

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


def _log_sum_exp(x: Array, axes: Axes) -> Array:
    x = x if x.dtype.kind == "f" else x.astype(np.float64)
    peak = x.max(axes, keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)
    return np.log(_sum(np.exp(x - peak), axes)) + peak


_reduction("ReduceLogSumExp", _log_sum_exp)
_reduction("ReduceLogSum", lambda x, axes: np.log(_sum(x, axes)))
_reduction("ReduceL1", lambda x, axes: _sum(np.abs(x), axes))
_reduction("ReduceL2", lambda x, axes: np.sqrt(_sum(x * x, axes)))
_reduction("ReduceSumSquare", lambda x, axes: _sum(x * x, axes))
_reduction("ReduceProd", lambda x, axes: x.prod(axes, x.dtype, keepdims=True))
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


_MIN_ROW = 256  # From here on a call for each row costs less than numpy's walk down each column.


def _accumulated(function: np.ufunc, x: Array) -> Array:
    """The running results along the first axis."""
    if math.prod(x.shape[1:]) < _MIN_ROW or abs(x.strides[0]) == x.itemsize:
        return function.accumulate(x, dtype=x.dtype)
    y = np.empty_like(x)
    y[:1] = x[:1]
    for before, row, result in zip(y, x[1:], y[1:], strict=False):
        function(before, row, result)
    return y


def _running(name: str, function: np.ufunc) -> None:
    @op(name, widen=True)
    def run(x: Array, axis: Array, *, exclusive: int, reverse: int) -> Array:
        along = axis_of(axis.item(), x.ndim)
        y = _accumulated(function, np.moveaxis(x, along, 0)[:: -1 if reverse else 1])
        if exclusive:
            y = np.concatenate([np.full_like(y[:1], function.identity), y[:-1]])
        return np.moveaxis(y[:: -1 if reverse else 1], 0, along)


_running("CumSum", np.add)
_running("CumProd", np.multiply)


@op("TopK", widen=True)
def top_k(x: Array, k: Array, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    """The k largest or smallest values, and their indices. Among equal values the lower index comes first."""
    length = x.shape[axis]
    if not 0 <= k.item() <= length:
        raise ValueError(f"k is {k.item()}, for an axis of size {length}")
    if largest:  # Negating would overflow integers.
        order = length - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(x, axis, kind="stable")
    indices = order.take(np.arange(k.item()), axis).astype(np.int64)
    return np.take_along_axis(x, indices, axis), indices
