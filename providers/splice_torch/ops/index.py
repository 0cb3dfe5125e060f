"""Operators that select elements by position."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from splice.errors import Unsupported
from splice_torch.faults import positions
from splice_torch.table import Kind, axis_of, op, option_of

Sizes = Sequence[int]
_MAX_RANK = 64  # numpy's. torch would make a tensor of any rank.


def _within(place: int, size: int) -> int:
    if place < 0:
        return place + size if place + size >= 0 else 0
    return place if place <= size else size


@op("Slice", Kind.MOVE, sizes=[1, 2, 3, 4])
def slice_(x: Tensor, starts: Sizes, ends: Sizes, axes: Sizes | None = None, steps: Sizes | None = None) -> Tensor:
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        axis = axis_of(axis, x.ndim)
        size = x.shape[axis]
        if step == 1:  # Without `range`, which would fix a size that is a symbol.
            first, last = _within(start, size), _within(end, size)
            x = x.narrow(axis, first, last - first if last > first else 0)
            continue
        taken = range(size)[max(start, -size) : end : step]
        forward = taken[:: 1 if step > 0 else -1]  # torch has no negative strides.
        if len(taken) < 2 or abs(step) == 1:
            x = x.narrow(axis, forward[0] if taken else 0, len(taken))
        else:
            x = x[(slice(None),) * axis + (slice(forward[0], forward[-1] + 1, abs(step)),)]
        x = x.flip(axis) if step < 0 else x
    return x


@op("Gather", Kind.MOVE, literals=[1])
def gather(x: Tensor, indices: Tensor | int, *, axis: int) -> Tensor:
    axis = axis_of(axis, x.ndim)
    if isinstance(indices, int):
        return x.select(axis, indices)
    if x.ndim + indices.ndim - 1 > _MAX_RANK:
        raise ValueError(f"its result would have more than {_MAX_RANK} axes")
    places = positions(indices, x.shape[axis])
    if places.ndim == 1:
        return x.index_select(axis, places)
    picked = x.index_select(axis, places.reshape(-1))
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@op("GatherElements", Kind.MOVE)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return x.gather(axis_of(axis, x.ndim), positions(indices, x.shape[axis]))


def _rows(x: Tensor, indices: Tensor, batch_dims: int = 0) -> tuple[Tensor, Tensor]:
    """x with the indexed axes made one, and each index as one number."""
    count = batch_dims + indices.shape[-1]
    if count > x.ndim or x.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise ValueError("the indices do not match the data")
    flat = torch.arange(math.prod(x.shape[:batch_dims]), device=x.device)
    flat = flat.reshape(x.shape[:batch_dims] + (1,) * (indices.ndim - 1 - batch_dims))
    for column, size in zip(indices.unbind(-1), x.shape[batch_dims:], strict=False):
        flat = flat * size + positions(column, size)
    return x.reshape(math.prod(x.shape[:count]), *x.shape[count:]), flat.expand(indices.shape[:-1]).reshape(-1)


@op("GatherND", Kind.MOVE)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    rows, flat = _rows(x, indices, batch_dims)
    return rows.index_select(0, flat).reshape(indices.shape[:-1] + rows.shape[1:])


def _scattered(x: Tensor, axis: int, places: Tensor, updates: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return x.scatter(axis, places, updates)
    if x.dtype == torch.bool or (reduction == "mean" and not x.is_floating_point()):
        raise Unsupported(f"torch has no exact {reduction} of {x.dtype}")
    names = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}
    return x.scatter_reduce(axis, places, updates, option_of(names, reduction, "reduction"))


@op("Scatter")
@op("ScatterElements")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none") -> Tensor:
    if updates.shape != indices.shape:
        raise ValueError("its updates do not match its indices")
    return _scattered(x, axis_of(axis, x.ndim), positions(indices, x.shape[axis]), updates, reduction)


@op("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    rows, flat = _rows(x, indices)
    if updates.shape != indices.shape[:-1] + rows.shape[1:]:
        raise ValueError("its updates do not match its indices")
    updates = updates.reshape(flat.shape[0], *rows.shape[1:])
    places = flat.reshape(-1, *[1] * (rows.ndim - 1)).expand(updates.shape)
    return _scattered(rows, 0, places, updates, reduction).reshape(x.shape)


@op("TensorScatter")
def tensor_scatter(cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str) -> Tensor:
    size, rows = cache.shape[axis], update.movedim(axis, 1)
    places = torch.arange(rows.shape[1], device=cache.device)[None] + (0 if starts is None else starts[:, None])
    wraps = option_of({"linear": False, "circular": True}, mode, "mode")
    places = places % size if wraps and size else positions(places, size)  # A GPU asserts on a write to no rows.
    places = places.reshape(places.shape + (1,) * (rows.ndim - 2)).expand(rows.shape)
    return cache.movedim(axis, 1).scatter(1, places, rows).movedim(1, axis)


@op("NonZero", Kind.UNIQUE)
def non_zero(x: Tensor) -> Tensor:
    return x.nonzero().T


@op("Compress", Kind.UNIQUE)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return gather(x.reshape(-1) if axis is None else x, condition.nonzero()[:, 0], axis=axis or 0)


@op("OneHot", Kind.GROW, sizes=[1])
def one_hot(indices: Tensor, depth: Sequence[Any], values: Tensor, *, axis: int) -> Tensor:
    count, whole = int(depth[0]), indices.long()
    hot = torch.where(whole < 0, whole + count, whole)[..., None] == torch.arange(count, device=indices.device)
    return torch.where(hot.movedim(-1, axis), values[1], values[0])


def _ranks(x: Tensor) -> Tensor:
    """For each element of a vector, how many distinct values are smaller. All NaNs are one value, the largest."""
    # A GPU sorts floats by their bits, so equal ones must look alike.
    keys = torch.where(x.isnan(), math.nan, x + 0.0) if x.is_floating_point() else x.long()
    ordered, order = keys.sort()
    differs = (ordered[1:] != ordered[:-1]) & ~ordered[:-1].isnan()
    return torch.zeros_like(order).scatter(0, order[1:], differs.cumsum(0))


@op("Unique", Kind.UNIQUE)
def unique(x: Tensor, *, sorted: int, axis: int | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis_of(axis, x.ndim))
    count = x.shape[axis]
    inverse = _ranks(x.detach().movedim(axis, 0).reshape(-1))
    if not x.numel():
        inverse = inverse.new_zeros(count)
    elif x.numel() > count:
        inverse = inverse.reshape(count, -1).unique(dim=0, return_inverse=True)[1]  # type: ignore[no-untyped-call]
    counts = inverse.bincount()
    first = torch.full_like(counts, count).scatter_reduce(0, inverse, torch.arange(count, device=x.device), "amin")
    if not sorted:
        first, order = first.sort()
        inverse, counts = order.argsort()[inverse], counts[order]
    return x.index_select(axis, first), first, inverse, counts
