"""Sliding windows written out, and the operators that put their elements back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from splice import WindowAxis, transposed_window_axes, window_axes
from splice_torch.faults import positions
from splice_torch.ops.shape import padded
from splice_torch.table import Kind, op


def windows(x: Tensor, axes: Sequence[WindowAxis], fill: float = 0) -> Tensor:
    """What each window reads of x, [batch, channel, ...], as [batch, channel, *outputs, *kernel]."""
    reaches = [(a.kernel - 1) * a.dilation + 1 for a in axes]
    spans = [max(a.output - 1, 0) * a.stride + reach for a, reach in zip(axes, reaches, strict=True)]
    sides = zip(axes, spans, x.shape[2:], strict=True)
    y = padded(x, [(a.before, max(span - size - a.before, 0)) for a, span, size in sides], fill)
    for axis, (a, reach) in enumerate(zip(axes, reaches, strict=True), 2):
        y = y.unfold(axis, reach, a.stride)[..., :: a.dilation].narrow(axis, 0, a.output)
    return y


def places_of_maxima(x: Tensor, maxima: Tensor, axes: Sequence[WindowAxis], storage_order: int) -> Tensor:
    """MaxPool's indices: where in all of x each window first has its maximum, or a NaN."""
    area = math.prod(x.shape[2:])
    places = torch.arange(area, device=x.device)
    if storage_order:
        places = places.reshape(x.shape[2:][::-1]).permute(tuple(reversed(range(len(axes)))))
    else:
        places = places.reshape(x.shape[2:])
    values, places = windows(x, axes).flatten(x.ndim), windows(places[None, None], axes, -1).flatten(x.ndim)
    hits = ((values == maxima[..., None]) | values.isnan()) & (places >= 0)
    first = places.expand(hits.shape).gather(-1, hits.to(torch.uint8).argmax(-1, keepdim=True))[..., 0]
    planes = torch.arange(x.shape[0] * x.shape[1], device=x.device).reshape(*x.shape[:2], *[1] * len(axes))
    return first.clamp(min=0) + area * planes


@op("MaxUnpool", Kind.GROW, sizes=[2])
def max_unpool(
    x: Tensor, indices: Tensor, shape: Sequence[int] | None = None, *, kernel_shape: list[int], **window: Any
) -> Tensor:
    if indices.numel() != x.numel():
        raise ValueError("it needs an index for each element")
    inferred = (*x.shape[:2], *transposed_window_axes(x.shape[2:], kernel_shape, window)[1])
    y = x.new_zeros(inferred if shape is None else shape)
    return y.flatten().scatter(0, positions(indices, y.numel()).flatten(), x.flatten()).reshape(y.shape)


@op("Col2Im", Kind.HEAVY, sizes=[1, 2], widen=True)
def col2im(x: Tensor, image_shape: Sequence[int], block_shape: Sequence[int], **window: Any) -> Tensor:
    """Adds along one axis at a time, which takes the sum of the block's sides in steps, and not their product."""
    axes = window_axes(image_shape, block_shape, window)
    if x.ndim != 3:
        raise ValueError("it takes columns of three axes")
    y = x.reshape(x.shape[0], x.shape[1] // math.prod(block_shape), *block_shape, *(a.output for a in axes))
    for a, size in zip(axes, image_shape, strict=True):
        taps = y.movedim(-len(axes), -1)  # Finished axes go to the end, so the next is always in this place.
        total = x.new_zeros(*taps.shape[:2], *taps.shape[3:-1], a.before + size + a.after)
        for tap in range(a.kernel):
            start = tap * a.dilation
            total[..., start : start + a.output * a.stride : a.stride].add_(taps[:, :, tap])
        y = total.narrow(-1, a.before, size)
    return y
