"""Operators that rearrange elements without computing."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from splice_numpy.table import Array, axis_of, op


@op("Identity")
def identity(x: Any) -> Any:
    return x


@op("Shape")
def shape(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@op("Size")
def size(x: Array) -> Array:
    return np.array(x.size, np.int64)


@op("Reshape")
def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    dims = [x.shape[i] if dim == 0 and not allowzero else dim for i, dim in enumerate(shape.reshape(-1).tolist())]
    if min(dims, default=0) < -1:
        raise ValueError(f"the shape {dims} has a size below -1")
    return x.reshape(dims)


@op("Flatten")
def flatten(x: Array, *, axis: int) -> Array:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze")
def squeeze(x: Array, axes: Array | None = None) -> Array:
    return x.squeeze(None if axes is None or not axes.size else tuple(axes.flat))


@op("Unsqueeze")
def unsqueeze(x: Array, axes: Array) -> Array:
    return np.expand_dims(x, tuple(axes.flat))


@op("Transpose")
def transpose(x: Array, *, perm: list[int] | None = None) -> Array:
    return x.transpose(perm)


@op("Expand")
def expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.flat)))


@op("Concat")
def concat(*inputs: Array, axis: int = 1) -> Array:
    return np.concatenate(inputs, axis)


@op("Split", since=2)
def split(x: Array, split: Array | None = None, *, axis: int, num_outputs: int) -> tuple[Array, ...]:
    length = x.shape[axis]
    if split is None or not split.size:  # The last chunk alone is smaller.
        return tuple(np.split(x, np.arange(1, num_outputs) * -(-length // num_outputs), axis))
    if split.sum() != length or split.min() < 0 or len(split) != num_outputs:
        raise ValueError(f"the sizes {split.tolist()} do not split {length} into {num_outputs} parts")
    return tuple(np.split(x, np.cumsum(split[:-1]).astype(np.int64), axis))
