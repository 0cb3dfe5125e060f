"""Operators that read images at places which are data: regions of interest, and deformed windows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from splice import reserve, window_axes
from splice_torch.faults import positions
from splice_torch.memory import fetch
from splice_torch.staging import staged
from splice_torch.table import MICROSOFT, Kind, op, option_of

_ELEMENTS_ON_CPU = 1 << 20  # Of a temporary, which then stays in the last level of cache.
_ELEMENTS_ON_GPU = 1 << 26


def _pixels(x: Tensor) -> Tensor:
    """A row of channels for each pixel of each image."""
    return x.movedim(1, -1).flatten(0, -2).contiguous()


def _blended(pixels: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Weighted sums of the pixels that the last axis of `rows` lists. The terms are never stored."""
    shape = (*rows.shape[:-1], pixels.shape[1])
    if 0 in shape:
        return pixels.new_zeros(shape)
    weights = weights.to(pixels.dtype).flatten(0, -2)
    return functional.embedding_bag(rows.flatten(0, -2), pixels, mode="sum", per_sample_weights=weights).reshape(shape)


def _divided(x: Tensor, count: int) -> Tensor:
    return x / x.new_full((), count)  # With a Python number, CUDA would multiply by the reciprocal.


def _crossed(down: Tensor, across: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """From the taps of each axis, [region, bin, tap], those of the plane: [region, row, column, tap]."""
    return combine(down[:, :, None, :, None], across[:, None, :, None, :]).flatten(3)


def _pixel_rows(x: Tensor, images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The rows of `_pixels(x)` that each bin of each region reads."""
    return _crossed((images[:, None, None] * x.shape[2] + rows) * x.shape[3], columns, torch.add)


def _check_regions(x: Tensor, boxes: Tensor, images: Tensor) -> None:
    if x.ndim != 4 or images.ndim != 1 or boxes.shape != (images.shape[0], 4):
        raise ValueError("it takes images [batch, channels, height, width], boxes [n, 4] and batch indices [n]")


def _pooled_by_size(
    x: Tensor,
    bins: Sequence[int],
    sizes: Sequence[Sequence[int]],
    tap_elements: int,
    pool: Callable[[Tensor, int, int], Tensor],
) -> Tensor:
    """Pool regions whose bins differ in size. A region with empty bins gives zeros.

    pool: from some regions' numbers, and the height and width that their bins share, to [region, row, column, channel].
    tap_elements: the temporaries that `pool` needs for each unit of a bin's area.
    """
    groups: dict[tuple[int, int], list[int]] = {}
    for region, (height, width) in enumerate(sizes):
        if min(height, width) > 0:
            groups.setdefault((height, width), []).append(region)
    y = x.new_zeros(len(sizes), *bins, x.shape[1])
    for (height, width), members in groups.items():
        elements = math.prod(bins) * height * width * max(tap_elements, 1)
        if x.is_cpu:
            reserve(elements * x.element_size())
        step = max((_ELEMENTS_ON_CPU if x.is_cpu else _ELEMENTS_ON_GPU) // elements, 1)
        regions = staged(torch.tensor(members, device="cpu"), x.device)
        for first in range(0, len(members), step):
            part = regions[first : first + step]
            y.index_copy_(0, part, pool(part, height, width))
    return y.movedim(-1, 1)


def _aligned_taps(start: Tensor, length: Tensor, bins: int, count: int, size: int) -> tuple[Tensor, Tensor]:
    """RoiAlign's pixels and weights along one axis, each [region, bin, tap]. A bin has `count` samples of two taps."""
    bin_numbers, samples = (torch.arange(n, dtype=torch.float64, device=start.device) for n in (bins, count))
    steps = bin_numbers[:, None] + _divided(samples + 0.5, count)
    at = start[:, None, None] + _divided(steps * length[:, None, None], bins)
    inward = at.clamp(0, size - 1)
    low, fraction = inward.nan_to_num().long(), inward.frac()
    weights = torch.stack([1 - fraction, fraction], -1) * ((at >= -1) & (at <= size))[..., None]
    return torch.stack([low, low + 1], -1).clamp(max=size - 1).flatten(2), weights.flatten(2).to(start.dtype)


@op("RoiAlign", Kind.UNIQUE, floats=True, widen=True)
def roi_align(
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:
    """It waits for the device only without a `sampling_ratio`, since a region's size then decides on its samples."""
    shift, min_extent = option_of(
        {"half_pixel": (0.5, -math.inf), "output_half_pixel": (0, 1)}, coordinate_transformation_mode, "mode"
    )
    takes_maximum = option_of({"avg": False, "max": True}, mode, "mode")
    _check_regions(x, rois, images)
    bins = output_height, output_width
    if min(bins) < 1 or (rois.shape[0] and 0 in x.shape[2:]):
        raise ValueError("its images and its output must have a height and a width of 1 or more")
    pixels, images = _pixels(x), positions(images, x.shape[0])
    corners = rois.to(x.dtype) * spatial_scale - shift
    starts, extents = corners[:, :2].flip(1), (corners[:, 2:] - corners[:, :2]).clamp(min=min_extent).flip(1)
    if sampling_ratio > 0:
        samples = [[sampling_ratio, sampling_ratio]] * rois.shape[0]
    else:
        per_bin = fetch(extents.detach()) / torch.tensor(bins, device="cpu")
        samples = [[math.ceil(down), math.ceil(across)] for down, across in per_bin.tolist()]

    def pool(regions: Tensor, height: int, width: int) -> Tensor:
        start, extent = starts[regions], extents[regions]
        rows, down = _aligned_taps(start[:, 0], extent[:, 0], output_height, height, x.shape[2])
        columns, across = _aligned_taps(start[:, 1], extent[:, 1], output_width, width, x.shape[3])
        taps = _pixel_rows(x, images[regions], rows, columns)
        if takes_maximum:
            return (functional.embedding(taps, pixels) * _crossed(down, across, torch.mul)[..., None]).amax(3)
        return _blended(pixels, taps, _crossed(down / height, across / width, torch.mul))

    # A sample has four taps. Each needs a copy of its pixel, or else just an index and a weight.
    return _pooled_by_size(x, bins, samples, 4 * (x.shape[1] if takes_maximum else 3), pool)


def _bin_bounds(first: Tensor, last: Tensor, bins: int, size: int) -> tuple[Tensor, Tensor]:
    """MaxRoiPool's first pixel and count of pixels along one axis, each [region, bin]."""
    width = _divided((last - first + 1).clamp(min=1).float(), bins)
    edges = torch.arange(bins + 1, dtype=torch.float32, device=first.device) * width[:, None]
    start, end = (
        (first[:, None] + edge).clamp(0, size).nan_to_num().long()
        for edge in (edges[:, :-1].floor(), edges[:, 1:].ceil())
    )
    return start, (end - start).clamp(min=0)


def _bin_members(start: Tensor, count: Tensor, taps: int) -> Tensor:
    """The pixels of each bin, with its last one repeated to make `taps`. An empty bin gets some other pixel."""
    steps = torch.arange(taps, device=start.device)
    return (start[..., None] + torch.minimum(steps, count[..., None] - 1)).clamp(min=0)


@op("MaxRoiPool", Kind.UNIQUE, floats=True, widen=True)
def max_roi_pool(x: Tensor, rois: Tensor, *, pooled_shape: list[int], spatial_scale: float) -> Tensor:
    if x.ndim != 4 or rois.shape[1:] != (5,) or len(pooled_shape) != 2 or min(pooled_shape) < 1:
        raise ValueError("it takes images of four axes, regions [n, 5], and a pooled_shape of two positive numbers")
    boxes = rois[:, 1:].detach()
    corners = (boxes * spatial_scale + torch.full_like(boxes, 0.5).copysign(boxes)).trunc().double()
    finite = corners.isfinite().all(1)
    pixels, images = _pixels(x), positions(torch.where(finite, rois[:, 0], 0), x.shape[0])
    tops, heights = _bin_bounds(corners[:, 1], corners[:, 3], pooled_shape[0], x.shape[2])
    lefts, widths = _bin_bounds(corners[:, 0], corners[:, 2], pooled_shape[1], x.shape[3])

    def pool(regions: Tensor, height: int, width: int) -> Tensor:
        down, across = heights[regions], widths[regions]
        rows, columns = _bin_members(tops[regions], down, height), _bin_members(lefts[regions], across, width)
        peaks = functional.embedding(_pixel_rows(x, images[regions], rows, columns), pixels).amax(3)
        empty = _crossed(down[..., None], across[..., None], torch.mul) == 0
        return peaks.masked_fill(empty | (peaks == -math.inf), 0)

    sizes = torch.stack([heights.amax(1), widths.amax(1)], 1) * finite[:, None]
    return _pooled_by_size(x, pooled_shape, sizes.tolist(), x.shape[1], pool)


def _crop_taps(start: Tensor, end: Tensor, count: int, size: int, nearest: bool) -> tuple[Tensor, Tensor, Tensor]:
    """CropAndResize's pixels and weights along one axis, and whether they lie in the image: [box, sample, tap]."""
    start, end, last = start[:, None], end[:, None], size - 1
    if count == 1:
        at = (start + end) / 2 * last
    else:  # The edges are not stepped to, or rounding could take them out of the image.
        steps = torch.arange(1, count - 1, dtype=start.dtype, device=start.device)
        between = start * last + steps * _divided((end - start) * last, count - 1)
        at = torch.cat([start * last, between, end * last], 1)
    inside = ((at >= 0) & (at <= last))[..., None]
    at = torch.where(inside, at[..., None], 0)
    if nearest:
        return at.long() + (at.frac() >= 0.5), torch.ones_like(at), inside
    return torch.cat([at.floor(), at.ceil()], 2).long(), torch.cat([1 - at.frac(), at.frac()], 2), inside


@op("CropAndResize", Kind.HEAVY, domain=MICROSOFT, sizes=[3], floats=True, widen=True)
def crop_and_resize(
    x: Tensor, boxes: Tensor, images: Tensor, crop_size: Sequence[int], *, extrapolation_value: float, mode: str
) -> Tensor:
    nearest = option_of({"bilinear": False, "nearest": True}, mode.lower(), "mode")
    _check_regions(x, boxes, images)
    if len(crop_size) != 2 or min(crop_size) < 1:
        raise ValueError(f"crop_size must be a height and a width of 1 or more, but is {crop_size}")
    images = positions(images, x.shape[0], from_end=False)
    if 0 in x.shape[2:]:
        return x.new_full((boxes.shape[0], x.shape[1], *crop_size), extrapolation_value)
    rows, down, rows_inside = _crop_taps(boxes[:, 0], boxes[:, 2], crop_size[0], x.shape[2], nearest)
    columns, across, columns_inside = _crop_taps(boxes[:, 1], boxes[:, 3], crop_size[1], x.shape[3], nearest)
    y = _blended(_pixels(x), _pixel_rows(x, images, rows, columns), _crossed(down, across, torch.mul))
    return torch.where(_crossed(rows_inside, columns_inside, torch.logical_and), y, extrapolation_value).movedim(-1, 1)


def _interpolated(x: Tensor, places: Sequence[Tensor]) -> Tensor:
    """Linear samples of x as [batch, sample, channel], at a [batch, sample] of coordinates per axis. Outside is 0."""
    pixels = functional.pad(_pixels(x), (0, 0, 0, 1))  # The last is outside.
    rows = torch.arange(x.shape[0], device=x.device)[:, None, None]
    weights, inside = torch.ones_like(rows, dtype=x.dtype), torch.ones_like(rows, dtype=torch.bool)
    for at, size in zip(places, x.shape[2:], strict=True):  # Each axis doubles the corners.
        low = at.floor()
        pair = torch.stack([low, low + 1], -1)[..., None, :]
        within = (pair >= 0) & (pair < size)
        rows = (rows[..., None] * size + torch.where(within, pair, 0).long()).flatten(2)
        weights = (weights[..., None] * (1 - (pair - at[..., None, None]).abs())).flatten(2)
        inside = (inside[..., None] & within).flatten(2)
    return _blended(pixels, torch.where(inside, rows, pixels.shape[0] - 1), torch.where(inside, weights, 0))


@op("DeformConv", Kind.HEAVY, floats=True, widen=True)
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    **window: Any,
) -> Tensor:
    if x.ndim != w.ndim or x.ndim < 3 or min(group, offset_group) < 1 or x.shape[1] != w.shape[1] * group:
        raise ValueError(f"the input's channels do not match the weights in {group} group(s)")
    axes = window_axes(x.shape[2:], w.shape[2:], window)
    batch, rank, outputs = x.shape[0], len(axes), [a.output for a in axes]
    planes, taps, area = batch * offset_group, math.prod(w.shape[2:]), math.prod(outputs)
    shifts = offset.reshape(planes, *w.shape[2:], rank, *outputs)
    places = []
    for i, a in enumerate(axes):
        in_kernel = torch.arange(a.kernel, device=x.device).reshape(a.kernel, *[1] * (2 * rank - 1 - i))
        in_output = torch.arange(a.output, device=x.device).reshape(a.output, *[1] * (rank - 1 - i))
        at = shifts.select(1 + rank, i) + (in_kernel * a.dilation + in_output * a.stride - a.before)
        places.append(at.reshape(planes, taps, area).mT.flatten(1))
    shifted = x.shape[1] // offset_group
    columns = _interpolated(x.reshape(planes, shifted, *x.shape[2:]), places)
    columns = columns.reshape(batch, offset_group, area, taps, shifted)
    if mask is not None:
        columns = columns * mask.reshape(batch, offset_group, taps, area).mT[..., None]
    # Taps and channels stay last, where sampling leaves them, so that single groups need no copy.
    columns = columns.movedim(1, 3).reshape(batch, area, taps, group, w.shape[1]).movedim(3, 1).flatten(3)
    filters = w.flatten(2).mT.reshape(group, w.shape[0] // group, taps * w.shape[1])
    y = (filters @ columns.mT).reshape(batch, w.shape[0], *outputs)
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)
