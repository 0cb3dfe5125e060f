"""Operators that select elements by position."""

from __future__ import annotations

import numpy as np

from splice_numpy.table import Array, axis_of, op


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
    return np.asarray(np.take(x, indices, axis_of(axis, x.ndim)), x.dtype)
