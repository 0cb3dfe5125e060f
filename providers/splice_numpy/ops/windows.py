"""Sliding windows, shared by convolution and pooling."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from splice import WindowAxis
from splice_numpy.table import Array


def trailing(x: Array, slices: Sequence[slice]) -> Array:
    return x[(slice(None),) * (x.ndim - len(slices)) + tuple(slices)]


def padded(x: Array, axes: Sequence[WindowAxis], fill: float) -> Array:
    """x with enough around its trailing axes for every tap of every window."""
    lead, sizes = x.shape[: -len(axes)], x.shape[-len(axes) :]
    spans = tuple(
        max(axis.before + size, (axis.output - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1)
        for axis, size in zip(axes, sizes, strict=True)
    )
    if spans == sizes:
        return x
    result = np.full(lead + spans, fill, x.dtype)
    trailing(result, [slice(axis.before, axis.before + size) for axis, size in zip(axes, sizes, strict=True)])[...] = x
    return result


def taps(x: Array, axes: Sequence[WindowAxis]) -> Iterator[Array]:
    """For each position in the kernel, a view of what it reads from the padded x for all outputs."""
    for position in itertools.product(*(range(axis.kernel) for axis in axes)):
        starts = [k * axis.dilation for k, axis in zip(position, axes, strict=True)]
        yield trailing(x, [slice(i, i + a.output * a.stride, a.stride) for i, a in zip(starts, axes, strict=True)])


def overlap_add(columns: Array, axes: Sequence[WindowAxis], sizes: Sequence[int]) -> Array:
    """The transpose of `taps`: add [batch, channel, tap, *outputs] into an image of `sizes`."""
    image = padded(np.zeros((*columns.shape[:2], *sizes), columns.dtype), axes, 0)
    for i, view in enumerate(taps(image, axes)):
        view += columns[:, :, i]
    return trailing(image, [slice(axis.before, axis.before + size) for axis, size in zip(axes, sizes, strict=True)])
