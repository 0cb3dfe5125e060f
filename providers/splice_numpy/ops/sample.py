"""Sampling an image between its pixels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from splice_numpy.table import Array, op, option_of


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
    batch, sizes = np.arange(len(x)).reshape(-1, *[1] * (places[0].ndim - 1)), x.shape[2:]
    pixels, total = np.moveaxis(x, 1, -1), np.zeros((*places[0].shape, x.shape[1]), np.result_type(x, np.float32))
    for corner in itertools.product(*(_neighbours(at, mode) for at in places)):
        moved = [inward(at, size) for (at, _), size in zip(corner, sizes, strict=True)]
        inside = np.all([(at >= 0) & (at < size) for at, size in zip(moved, sizes, strict=True)], 0)
        values = pixels[(batch, *(np.where(inside, at, 0).astype(np.intp) for at in moved))]
        total += np.where(inside[..., None], values * np.asarray(math.prod(w for _, w in corner))[..., None], 0)
    return np.moveaxis(total, -1, 1).astype(x.dtype, copy=False)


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
    def pooled(image: Array, first: float, last: float, bins: int) -> Array:
        """Pools the last axis, and makes it the first."""
        edges = np.arange(bins + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / bins)
        pixels = np.arange(image.shape[-1]) - first
        member = (pixels >= np.floor(edges[:-1, None])) & (pixels < np.ceil(edges[1:, None]))
        return np.stack([image[..., mask].max(-1, initial=-np.inf) for mask in member])

    y = np.zeros((len(rois), x.shape[1], *pooled_shape), x.dtype)
    corners = np.trunc(rois[:, 1:] * spatial_scale + np.copysign(0.5, rois[:, 1:]))
    for result, image, (left, top, right, bottom) in zip(y, rois[:, 0].astype(int), corners, strict=True):
        peaks = pooled(pooled(x[image], left, right, pooled_shape[1]), top, bottom, pooled_shape[0])
        result[...] = np.moveaxis(np.where(peaks == -np.inf, 0, peaks), 2, 0)
    return y
