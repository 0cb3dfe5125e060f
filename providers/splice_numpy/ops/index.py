"""Operators that select elements by position."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from splice_numpy.table import Array, axis_of, op, option_of


@op("Slice")
def slice_(x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None) -> Array:
    chosen = range(starts.size) if axes is None else axes.flat
    strides = [1] * starts.size if steps is None else steps.flat
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(chosen, starts.flat, ends.flat, strides, strict=True):
        # Going backwards from before the first element, ONNX starts at that element where Python takes none.
        key[axis_of(axis, x.ndim)] = slice(max(int(start), -x.shape[axis]), int(end), int(step))
    return x[tuple(key)]


@op("Gather")
def gather(x: Array, indices: Array, *, axis: int) -> Array:
    if x.ndim + indices.ndim - 1 > 64:  # np.take does not check, and crashes.
        raise ValueError("the result would have over 64 axes")
    return np.asarray(np.take(x, indices, axis_of(axis, x.ndim)), x.dtype)


def _element_key(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    if indices.ndim != x.ndim:
        raise ValueError("the indices must have as many dimensions as the data")
    key: list[Array] = list(np.indices(indices.shape, sparse=True))
    key[axis_of(axis, x.ndim)] = indices
    return tuple(key)


@op("GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int) -> Array:
    return x[_element_key(x, indices, axis)]


@op("GatherND")
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return np.asarray(x[(*batches, *np.moveaxis(indices, -1, 0))], x.dtype)


def _scattered(x: Array, key: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    if reduction == "mean":  # Python's integers cannot overflow.
        wide = object if x.dtype.kind in "iu" else np.float64
        total = _scattered(x.astype(wide), key, updates.astype(wide), "add")
        count = _scattered(np.ones(x.shape, np.int64), key, np.ones(updates.shape, np.int64), "add")
        return (total // count if wide is object else total / count).astype(x.dtype)
    y = x.copy()
    functions: dict[str, Any] = {"none": None, "add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
    if function := option_of(functions, reduction, "reduction"):
        function.at(y, key, updates)
    else:
        y[key] = updates
    return y


@op("Scatter")
@op("ScatterElements")
def scatter_elements(x: Array, indices: Array, updates: Array, *, axis: int, reduction: str = "none") -> Array:
    return _scattered(x, _element_key(x, indices, axis), updates, reduction)


@op("ScatterND")
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    if updates.shape != indices.shape[:-1] + x.shape[indices.shape[-1] :]:
        raise ValueError("its updates do not match its indices")
    return _scattered(x, tuple(np.moveaxis(indices, -1, 0)), updates, reduction)


@op("TensorScatter")
def tensor_scatter(cache: Array, update: Array, starts: Array | None = None, *, axis: int, mode: str) -> Array:
    y = cache.copy()
    places = np.arange(update.shape[axis]) + (0 if starts is None else starts[:, None])
    if option_of({"linear": False, "circular": True}, mode, "mode"):
        places %= cache.shape[axis]
    np.moveaxis(y, axis, 1)[np.arange(len(y))[:, None], places] = np.moveaxis(update, axis, 1)
    return y


@op("Compress")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    return np.compress(condition, x, axis)


@op("NonZero")
def non_zero(x: Array) -> Array:
    return np.argwhere(x).T.astype(np.int64)


@op("OneHot")
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int) -> Array:
    count, whole = int(depth.item()), indices.astype(np.int64)
    hot = np.where(whole < 0, whole + count, whole)[..., None] == np.arange(count)
    return values[np.moveaxis(hot, -1, axis).astype(np.intp)]


def _distinct(items: Array) -> tuple[Array, Array, Array]:
    """For a vector's sorted distinct values: where each first is, which one each item is, and how many there are."""
    _, inverse, counts = np.unique(items, return_inverse=True, return_counts=True)
    first = np.full(len(counts), len(items))
    np.minimum.at(first, inverse, np.arange(len(items)))  # np.unique would find these by a slow, stable sort.
    return first, inverse, counts


def _first_places(items: Array) -> Array:
    """For each number of a vector, where it first occurs. Hashing finds most, and the collisions are sorted."""
    bits = max(len(items), 1).bit_length() + 1
    keys = (items + items.dtype.type(0)).view(f"u{items.itemsize}")  # The sum makes -0.0 and 0.0 one key.
    slots = (keys * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits)).view(np.int64)
    table = np.empty(2**bits, np.intp)
    table[slots[::-1]] = np.arange(len(items) - 1, -1, -1)  # The last assignment to a slot stays.
    places = table.take(slots)
    collided = np.flatnonzero(items.take(places) != items)
    first, inverse, _ = _distinct(items[collided])
    places[collided] = collided[first][inverse]
    return places


def _distinct_in_order(items: Array) -> tuple[Array, Array, Array]:
    """As `_distinct`, in the order in which the values first occur."""
    places = _first_places(items)
    first = np.flatnonzero(places == np.arange(len(items)))
    ranks = np.empty(len(items), np.intp)
    ranks[first] = np.arange(len(first))
    inverse = ranks.take(places)
    return first, inverse, np.bincount(inverse)


@op("Unique", widen=True)
def unique(x: Array, *, sorted: int, axis: int | None = None) -> tuple[Array, ...]:
    items = x.reshape(-1) if axis is None else np.moveaxis(x, axis, 0)
    hashed = not sorted and items.ndim == 1 and items.dtype.kind in "iuf"
    if items.ndim == 1:
        first, inverse, counts = _distinct_in_order(items) if hashed else _distinct(items)
    else:
        codes = np.unique(items, return_inverse=True)[1].reshape(len(items), math.prod(items.shape[1:]))
        _, first, inverse, counts = np.unique(codes, True, True, True, axis=0)
    if not sorted and not hashed:
        order = np.argsort(first)
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order))
        first, inverse, counts = first[order], ranks[inverse], counts[order]
    y = np.moveaxis(items[first], 0, axis or 0)
    return y, *(each.astype(np.int64, copy=False) for each in (first, inverse.ravel(), counts))
