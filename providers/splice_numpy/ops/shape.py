"""Operators that rearrange elements without computing."""

from __future__ import annotations

import math
from typing import Any, cast

import numpy as np

from splice_numpy.table import Array, axis_of, op, option_of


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
    dims = shape.ravel().tolist()
    if 0 in dims and not allowzero:
        dims = [dim or x.shape[i] for i, dim in enumerate(dims)]
    if dims and min(dims) < -1:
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


@op("Split")
def split(x: Array, split: Array | None = None, *, axis: int = 0, num_outputs: int) -> tuple[Array, ...]:
    length = x.shape[axis]
    if split is None or not split.size:  # The last chunk alone is smaller.
        return tuple(np.split(x, np.arange(1, num_outputs) * -(-length // num_outputs), axis))
    if split.sum() != length or split.min() < 0 or len(split) != num_outputs:
        raise ValueError(f"the sizes {split.tolist()} do not split {length} into {num_outputs} parts")
    return tuple(np.split(x, np.cumsum(split[:-1]).astype(np.int64), axis))


@op("Tile")
def tile_one_axis(x: Array, tiles: Array, axis: Array) -> Array:
    return tile(x, np.where(np.arange(x.ndim) == axis_of(int(axis.item()), x.ndim), int(tiles.item()), 1))


@op("Tile", since=6)
def tile(x: Array, repeats: Array) -> Array:
    return np.tile(x, repeats.reshape(x.ndim).tolist())


@op("Pad")
def pad(x: Array, pads: Array, value: Array | None = None, axes: Array | None = None, *, mode: str) -> Array:
    chosen = range(x.ndim) if axes is None else [axis_of(axis, x.ndim) for axis in axes.flat]
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[list(chosen)] = pads.reshape(2, len(chosen)).T
    if (widths.sum(1) + x.shape < 0).any():
        raise ValueError(f"the pads {pads.tolist()} remove more than there is")
    blank = "" if x.dtype.kind == "O" else 0
    fill = {"constant_values": blank if value is None or not value.size else value.reshape(())}
    extra: dict[str, Any] = option_of({"constant": fill, "reflect": {}, "edge": {}, "wrap": {}}, mode, "mode")

    def cropped(y: Array) -> Array:
        return y[tuple(slice(a, size - b) for (a, b), size in zip(np.maximum(-widths, 0), y.shape, strict=True))]

    if not x.ndim:
        return x
    if mode == "constant":  # A negative amount may reach into the other end's padding.
        return cropped(np.pad(x, np.maximum(widths, 0), **extra))
    return np.pad(cropped(x), np.maximum(widths, 0), cast(Any, mode))


@op("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    (n, c, h, w), b = x.shape, blocksize
    if option_of({"DCR": True, "CRD": False}, mode, "mode"):
        blocks = x.reshape(n, b, b, c // b**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, c // b**2, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, c // b**2, h * b, w * b)


@op("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    (n, c, h, w), b = x.shape, blocksize
    order = option_of({"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}, mode, "mode")
    return x.reshape(n, c, h // b, b, w // b, b).transpose(order).reshape(n, c * b * b, h // b, w // b)


@op("Trilu")
def trilu(x: Array, k: Array | None = None, *, upper: int) -> Array:
    diagonals = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    limit = 0 if k is None else k.item()
    return np.where(
        diagonals >= limit if upper else diagonals <= limit, x, np.array("" if x.dtype.kind == "O" else 0, x.dtype)
    )


@op("ReverseSequence")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int, time_axis: int) -> Array:
    y = np.moveaxis(x, (time_axis, batch_axis), (0, 1))
    times = np.arange(len(y))[:, None]
    y = y[np.where(times < lengths, lengths - 1 - times, times), np.arange(y.shape[1])]
    return np.moveaxis(y, (0, 1), (time_axis, batch_axis))
