"""Reductions."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from splice_torch.ops.arithmetic import divide
from splice_torch.table import axis_of, op
from splice_torch.types import highest, lowest

Sizes = list[int]


def _reduction(name: str, function: Callable[[Tensor, Sizes], Tensor], floats: bool = False) -> None:
    """Register a reduction. `function` drops the reduced axes, of which there is at least one."""

    @op(name, sizes=[1], widen=True, floats=floats)
    def run(x: Tensor, axes: Sizes | None = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Tensor:
        chosen = sorted({axis_of(axis, x.ndim) for axis in axes or (() if noop_with_empty_axes else range(x.ndim))})
        y = (function(x, chosen) if chosen else function(x[None], [0])).to(x.dtype)
        return y.reshape([1 if axis in chosen else size for axis, size in enumerate(x.shape)]) if keepdims else y


def _mean(x: Tensor, axes: Sizes) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes)
    return divide(x.sum(axes), x.new_full((), math.prod(x.shape[axis] for axis in axes), dtype=torch.int64))


def _product(x: Tensor, axes: Sizes) -> Tensor:
    for axis in reversed(axes):
        x = x.prod(axis)
    return x


def _extreme(find: Callable[..., Tensor], blank: Callable[[torch.dtype], float]) -> Callable[[Tensor, Sizes], Tensor]:
    def run(x: Tensor, axes: Sizes) -> Tensor:
        if x.numel():
            return find(x, axes)
        return x.new_full([size for axis, size in enumerate(x.shape) if axis not in axes], blank(x.dtype))

    return run


_reduction("ReduceSum", lambda x, axes: x.sum(axes))
_reduction("ReduceL1", lambda x, axes: x.abs().sum(axes))
_reduction("ReduceSumSquare", lambda x, axes: (x * x).sum(axes))
_reduction("ReduceL2", lambda x, axes: (x * x).sum(axes).sqrt(), floats=True)
_reduction("ReduceLogSum", lambda x, axes: x.sum(axes).log(), floats=True)
_reduction("ReduceLogSumExp", lambda x, axes: x.logsumexp(axes), floats=True)
_reduction("ReduceProd", _product)
_reduction("ReduceMean", _mean)
_reduction("ReduceMax", _extreme(torch.amax, lowest))
_reduction("ReduceMin", _extreme(torch.amin, highest))


def _position(name: str, find: Callable[..., Tensor]) -> None:
    @op(name)
    def run(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        last = x.shape[axis] - 1
        return last - find(x.flip(axis), axis, bool(keepdims)) if select_last_index else find(x, axis, bool(keepdims))


_position("ArgMax", torch.argmax)
_position("ArgMin", torch.argmin)


def _running(name: str, function: Callable[..., Tensor], identity: int) -> None:
    @op(name, sizes=[1], widen=True)
    def run(x: Tensor, axis: Sizes, *, exclusive: int, reverse: int) -> Tensor:
        (along,) = axis
        along = axis_of(along, x.ndim)
        length = x.shape[along]
        y = function(x.flip(along) if reverse else x, along).to(x.dtype)
        if exclusive and length:
            y = torch.cat([torch.full_like(y.narrow(along, 0, 1), identity), y.narrow(along, 0, length - 1)], along)
        return y.flip(along) if reverse else y


_running("CumSum", torch.cumsum, 0)
_running("CumProd", torch.cumprod, 1)


@op("TopK", sizes=[1])
def top_k(x: Tensor, k: Sizes, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    """TopK by a stable sort. Among equal values the lower index comes first, which torch.topk does not promise."""
    values, indices = x.sort(dim=axis, descending=bool(largest), stable=True)
    (count,) = k
    return values.narrow(axis, 0, count), indices.narrow(axis, 0, count)
