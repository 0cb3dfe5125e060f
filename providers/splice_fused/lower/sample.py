"""Sampling an image between its pixels."""

from __future__ import annotations

import itertools
import math
from functools import reduce
from typing import Any

from splice import Unsupported, option_of
from splice_fused import primitives as p
from splice_fused.expr import Expr
from splice_fused.generate.regions import MAX_SAMPLES
from splice_fused.lower.builder import Builder, number, require
from splice_fused.lower.rules import rule
from splice_fused.primitives import Tensor
from splice_fused.sizes import Size, product

_MAX_SIDE = 2**24  # A float holds each position.
_PIXELS_PER_POINT = 8  # Turning so many channels-last costs as much as one point read where it lies.


@rule("RoiAlign")
def roi_align(
    b: Builder,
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
    ways = {"half_pixel": (0.5, -math.inf), "output_half_pixel": (0.0, 1.0)}
    shift, min_extent = option_of(ways, coordinate_transformation_mode, "mode")
    kind: Any = option_of({"avg": "mean", "max": "max"}, mode, "mode")
    require(len(x.shape) == 4 and len(images.shape) == 1, "it takes a batch of images, and a list of their numbers")
    require(rois.shape == (images.shape[0], 4), f"it needs a box for each of {images.shape[0]} numbers")
    require(min(output_height, output_width) >= 0, "its output's size is negative")
    if product(x.shape) == 0 or sampling_ratio > MAX_SAMPLES:
        raise Unsupported("no kernel for an empty image, or for so many samples")
    boxes = b.map(rois.load() * number(spatial_scale) - shift)
    output = Tensor((rois.shape[0], x.shape[1], output_height, output_width), "float32")
    return b.add(p.Regions([x, boxes, images], output, kind, max(sampling_ratio, 0), min_extent))


def _neighbours(b: Builder, at: Expr, size: Size, nearest: bool) -> list[tuple[Expr, Expr]]:
    """The pixels along one axis that contribute, with their weights. One outside the image is at -1."""
    place = b.map(at.apply("round" if nearest else "floor")).load()
    limit, fraction = b.operand(b.size(size).cast("float32")), at - place
    taps = [(place, place.like(1))] if nearest else [(place, place.like(1) - fraction), (place + 1, fraction)]
    return [((pixel < limit).where(pixel.apply("max", -1), -1), weight) for pixel, weight in taps]


@rule(
    "GridSample",
    neutral={"mode": {"nearest", "linear", "bilinear"}, "padding_mode": {"zeros", "border"}},
)
def grid_sample(b: Builder, x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int) -> Tensor:
    """A weighted sum of gathers, one for each corner."""
    rank = len(x.shape) - 2
    require(len(grid.shape) == rank + 2 > 2 and grid.shape[-1] == rank, "its grid does not match the image's axes")
    require(grid.shape[0] == x.shape[0], "its grid and its image differ in their batch")
    batch, channels, *sides = x.shape
    if rank > 3 or product(x.shape) == 0 or any(side > _MAX_SIDE for side in sides):
        raise Unsupported("no kernel for an empty or a very large image")
    margin, points, taps = 0.0 if align_corners else 0.5, grid.shape[:-1], []
    for axis, side in enumerate(sides):
        last = b.operand(b.size(side - 1).cast("float32"))
        at = (b.reshape(b.slice(grid, rank + 1, rank - 1 - axis, 1), points).load() + 1) / 2
        at = at * b.operand(last + 2 * margin) - margin
        at = at.apply("max", 0).apply("min", last) if padding_mode == "border" else at
        taps.append(_neighbours(b, b.map(at).load(), side, mode == "nearest"))
    area, total = product(sides), None
    if channels > 1 and product(points) * _PIXELS_PER_POINT > batch * area:  # Then whole pixels are gathered.
        source = b.reshape(b.transpose(x, [0, *range(2, rank + 2), 1]), (batch * area, channels))
        starts = b.reshape(b.map(b.count(batch) * b.size(area)), (batch, *[1] * rank))
    else:
        source = b.reshape(x, (product(x.shape),))
        starts = b.reshape(b.map(b.count(batch * channels) * b.size(area)), (batch, *[1] * rank, channels))
    for corner in itertools.product(*taps):
        index = b.size(0)
        for (pixel, _), side in zip(corner, sides, strict=True):
            index = index * b.size(side) + pixel.apply("max", 0).cast("int32").cast("int64")
        offsets = b.reshape(b.map(index, points), (*points, 1) if len(source.shape) == 1 else points)
        value = b.gather(source, b.map(starts.load() + offsets.load())).load()
        inside = reduce(lambda a, c: a.apply("and", c), (pixel.like(-1) < pixel for pixel, _ in corner))
        weight = b.map(inside.where(reduce(Expr.__mul__, (each for _, each in corner)), -1), points)
        factor = b.reshape(weight, (*points, 1)).load()
        term = (factor < 0).where(value.like(0), value * factor)
        total = term if total is None else total + term
    assert total
    return b.transpose(b.map(total, (*points, channels)), [0, rank + 1, *range(1, rank + 1)])
