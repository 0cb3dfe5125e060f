"""Sampling an image between its pixels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from splice import reserve
from splice_numpy.table import Array, op, option_of

_BLOCK = 2**15  # Elements at a time: a few such blocks fit in an L2 cache.


def cubic_weight(distance: Array, a: float) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return np.where(
        distance <= 1, near, np.where(distance < 2, a * (((distance - 5) * distance + 8) * distance - 4), 0)
    )


def _neighbours(at: Array, mode: str) -> list[tuple[Array, Array]]:
    """The pixels along one axis that contribute, with their weights."""
    if mode == "nearest":
        return [(np.rint(at), np.ones_like(at))]
    places = [np.floor(at) + i for i in ((-1, 0, 1, 2) if mode == "cubic" else (0, 1))]
    return [(p, cubic_weight(np.abs(p - at), -0.75) if mode == "cubic" else 1 - np.abs(p - at)) for p in places]


def interpolate(
    x: Array, places: Sequence[Array], mode: str = "linear", inward: Callable[[Array, int], Array] = lambda at, _: at
) -> Array:
    """Sample x, which is [batch, channel, ...], at one [batch, ...] array of coordinates per axis.

    A pixel that is still outside x after `inward` has moved it counts as 0.
    """
    sizes, channels = x.shape[2:], x.shape[1]
    batch = np.arange(len(x)).reshape(-1, *[1] * (places[0].ndim - 1))
    pixels = np.zeros((len(x) * math.prod(sizes) + 1, channels), np.result_type(x, np.float32))  # The last is outside.
    pixels[:-1] = np.moveaxis(x, 1, -1).reshape(len(pixels) - 1, channels)
    total = np.zeros((places[0].size, channels), pixels.dtype)
    step = max(_BLOCK // max(channels, 1), 1)
    for corner in itertools.product(*(_neighbours(at, mode) for at in places)):
        moved = [inward(at, size) for (at, _), size in zip(corner, sizes, strict=True)]
        inside = np.all([(at >= 0) & (at < size) for at, size in zip(moved, sizes, strict=True)], 0)
        rows = batch
        for at, size in zip(moved, sizes, strict=True):
            rows = rows * size + np.where(inside, at, 0).astype(np.intp)
        rows = np.where(inside, rows, -1).reshape(-1)
        weights = np.where(inside, math.prod(w for _, w in corner), 0).reshape(-1, 1)
        for start in range(0, len(rows), step):
            block = slice(start, start + step)
            terms = pixels.take(rows[block], 0)
            terms *= weights[block]
            total[block] += terms
    return np.moveaxis(total.reshape(*places[0].shape, channels), -1, 1).astype(x.dtype, copy=False)


@op("GridSample", widen=True)
def grid_sample(x: Array, grid: Array, *, mode: str, padding_mode: str, align_corners: int) -> Array:
    if len(grid) != len(x):
        raise ValueError("its grid and its image differ in their batch")
    modes = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic", "bicubic": "cubic"}
    mode, margin = option_of(modes, mode, "mode"), 0 if align_corners else 0.5

    def clamp(at: Array, size: int) -> Array:
        return np.clip(at, 0, size - 1)

    def reflect(at: Array, size: int) -> Array:
        span = size - 1 + 2 * margin
        return clamp(span - np.abs((at + margin) % (2 * span) - span) - margin, size) if span else at * 0

    inward = option_of(
        {"zeros": lambda at, _: at, "border": clamp, "reflection": reflect}, padding_mode, "padding_mode"
    )
    axes = zip(np.moveaxis(grid, -1, 0)[::-1], x.shape[2:], strict=True)
    places = [(at + 1) / 2 * (size - 1 + 2 * margin) - margin for at, size in axes]
    if mode != "cubic":
        places = list(map(inward, places, x.shape[2:]))
    return interpolate(x, places, mode, inward)


@op("AffineGrid", widen=True, blas=True)
def affine_grid(theta: Array, size: Array, *, align_corners: int) -> Array:
    """The standard's function body fails for a batch of one, whose axis it squeezes away."""
    batch, _, *sizes = size.tolist()
    if len(sizes) not in (2, 3) or theta.shape != (batch, len(sizes), len(sizes) + 1):
        raise ValueError("it takes a matrix [2, 3] for each image, or [3, 4] for each volume")
    rank = len(sizes)
    reserve(batch * math.prod(sizes) * rank * theta.itemsize)
    *outer, across = (np.linspace(-1, 1, n) if align_corners else (2 * np.arange(n) + 1) / n - 1 for n in sizes)
    # A row of the grid is the matrix's columns for y and z, each times its coordinate, and a part that all rows share.
    rows = np.ones((*sizes[:-1], rank), theta.dtype)
    parts = np.empty((batch, rank, sizes[-1], rank), theta.dtype)
    for i, places in enumerate(reversed(outer)):
        rows[..., i] = places.reshape(-1, *[1] * i)
        parts[:, i] = theta[:, None, :, i + 1]
    parts[:, -1] = theta[:, None, :, 0] * across[:, None] + theta[:, None, :, -1]
    return (rows.reshape(-1, rank) @ parts.reshape(batch, rank, sizes[-1] * rank)).reshape(batch, *sizes, rank)


def _bin_taps(start: float, length: float, bins: int, ratio: int, size: int) -> tuple[Array, Array]:
    """For RoiAlign along one axis: pixels and weights as [bin, sample, 2]."""
    count = ratio if ratio > 0 else max(math.ceil(length / bins), 0)
    at = start + (np.arange(bins)[:, None] + (np.arange(count) + 0.5) / max(count, 1)) * length / bins
    low, fraction = np.divmod(np.clip(at, 0, size - 1), 1)
    weights = np.stack([1 - fraction, fraction], -1) * ((at >= -1) & (at <= size))[..., None]
    return np.minimum(np.stack([low, low + 1], -1), size - 1).astype(np.intp), weights


@op("RoiAlign", widen=True)
def roi_align(
    x: Array,
    rois: Array,
    images: Array,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Array:
    shift, min_extent = option_of(
        {"half_pixel": (0.5, -np.inf), "output_half_pixel": (0, 1)}, coordinate_transformation_mode, "mode"
    )
    y = np.zeros((len(rois), x.shape[1], output_height, output_width), x.dtype)
    for result, (left, top, right, bottom), image in zip(y, rois * spatial_scale - shift, images, strict=True):
        rows, down = _bin_taps(top, max(bottom - top, min_extent), output_height, sampling_ratio, x.shape[2])
        columns, across = _bin_taps(left, max(right - left, min_extent), output_width, sampling_ratio, x.shape[3])
        if rows.size and columns.size:
            terms = x[image][:, rows][..., columns] * down[..., None, None, None] * across
            within, samples = (2, 3, 5, 6), rows.shape[1] * columns.shape[1]
            result[...] = (
                terms.max(within) if option_of({"avg": 0, "max": 1}, mode, "mode") else terms.sum(within) / samples
            )
    return y


@op("MaxRoiPool", widen=True)
def max_roi_pool(x: Array, rois: Array, *, pooled_shape: list[int], spatial_scale: float) -> Array:
    def pooled(image: Array, first: int, last: int, bins: int) -> Array:
        """Pools the first axis, and makes it the second."""
        edges = np.arange(bins + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / bins)
        peaks = np.empty((bins, *image.shape[1:]), image.dtype)
        for peak, (start, end) in zip(peaks, itertools.pairwise(edges.tolist()), strict=True):
            members = image[max(first + math.floor(start), 0) : max(first + math.ceil(end), 0)]
            np.maximum.reduce(members, 0, out=peak, initial=-np.inf)
        return peaks.swapaxes(0, 1)

    pixels = np.ascontiguousarray(x.transpose(0, 2, 3, 1))
    y = np.zeros((len(rois), x.shape[1], *pooled_shape), x.dtype)
    corners = np.trunc(rois[:, 1:] * spatial_scale + np.copysign(0.5, rois[:, 1:]))
    for result, image, box in zip(y, rois[:, 0].astype(int), corners.tolist(), strict=True):
        if all(map(math.isfinite, box)):
            left, top, right, bottom = map(int, box)
            start = max(left, 0)
            strip = pixels[image, :, start : max(left, right, 0) + 2]  # Rounding may take the last bin one further.
            peaks = pooled(pooled(strip, top, bottom, pooled_shape[0]), left - start, right - start, pooled_shape[1])
            result[...] = peaks.transpose(2, 0, 1)
    y[y == -np.inf] = 0
    return y
