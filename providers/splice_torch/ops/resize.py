"""Resize, Upsample and grids. torch's interpolation has other coordinates, so Resize uses the core's taps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from splice import resize_axes
from splice.errors import Unsupported
from splice_torch.staging import staged
from splice_torch.table import Kind, op, option_of

Numbers = Sequence[float] | None


_FACTORS = (1, 2, 4, 8, 16, 32)  # Powers of two, with which torch's coordinates are exact.
_REPEATING = {
    ("asymmetric", "floor"),
    *product(("half_pixel", "pytorch_half_pixel"), ("round_prefer_floor", "round_prefer_ceil")),
}


def _doubled(x: Tensor, scales: Numbers, sizes: Numbers, attributes: Mapping[str, Any]) -> Tensor | None:
    """The result by torch's own kernel, if an image only grows by powers of two, as in a feature pyramid."""
    given = sizes or scales or ()
    is_plain = not attributes.get("axes") and attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if not (is_plain and x.ndim == len(given) == 4 and x.is_floating_point() and x.numel()) or (sizes and scales):
        return None
    units = x.shape if sizes else [1] * 4
    factors = [next((n for n in _FACTORS if n * unit == each), 0) for unit, each in zip(units, given, strict=True)]
    way = attributes.get("coordinate_transformation_mode", "asymmetric"), attributes.get("nearest_mode", "floor")
    if factors[:2] != [1, 1] or not all(factors) or attributes["mode"] != "nearest" or way not in _REPEATING:
        return None
    return functional.interpolate(x, scale_factor=(float(factors[2]), float(factors[3])))


@op("Resize", Kind.HEAVY, since=11, sizes=[1, 2, 3], widen=True)
def resize(x: Tensor, roi: Numbers = None, scales: Numbers = None, sizes: Numbers = None, **attributes: Any) -> Tensor:
    if (doubled := _doubled(x, scales, sizes, attributes)) is not None:
        return doubled
    axes = resize_axes(
        list(map(int, x.shape)), attributes, roi=roi, scales=scales, sizes=sizes and list(map(int, sizes))
    )
    y, outside = x, np.array(False)
    for each in axes:
        along, places = (-1, *[1] * (x.ndim - 1 - each.axis)), staged(each.places, x.device)
        if each.weights is None:
            y = y.index_select(each.axis, places[0])
        elif not x.is_floating_point():
            raise Unsupported("torch interpolates floats only")
        else:
            taps = zip(places, staged(each.weights, x.device).to(x.dtype), strict=True)
            y = reduce(torch.add, [y.index_select(each.axis, at) * weights.reshape(along) for at, weights in taps])
        if each.outside is not None:
            outside = outside | each.outside.reshape(along)
    return y.masked_fill(staged(outside, x.device), attributes["extrapolation_value"]) if outside.any() else y


@op("Resize", Kind.HEAVY, since=10, sizes=[1], widen=True)
@op("Upsample", Kind.HEAVY, since=7, sizes=[1], widen=True)
def upsample(x: Tensor, scales: Numbers, *, mode: str) -> Tensor:
    return resize(x, None, scales, mode=mode)


@op("GridSample", Kind.HEAVY, floats=True, widen=True)
def grid_sample(x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int) -> Tensor:
    names = {
        "nearest": "nearest",
        "linear": "bilinear",
        "bilinear": "bilinear",
        "cubic": "bicubic",
        "bicubic": "bicubic",
    }
    name = option_of(names, mode, "mode")
    if x.ndim not in ((4,) if name == "bicubic" else (4, 5)) or not x.numel():
        raise Unsupported(f"torch has no {name} sampling of a tensor of shape {list(x.shape)}")
    return functional.grid_sample(x, grid.to(x.dtype), name, padding_mode, bool(align_corners))


@op("AffineGrid", Kind.GROW, sizes=[1], floats=True, widen=True)
def affine_grid(theta: Tensor, size: Sequence[int], *, align_corners: int) -> Tensor:
    batch, _, *sizes = size
    if len(sizes) not in (2, 3) or theta.shape != (batch, len(sizes), len(sizes) + 1):
        raise ValueError("it takes a matrix [2, 3] for each image, or [3, 4] for each volume")
    columns = theta.reshape(batch, *[1] * len(sizes), len(sizes), len(sizes) + 1)
    grid = columns[..., -1]
    for i, count in enumerate(reversed(sizes)):
        steps = torch.arange(count, dtype=theta.dtype, device=theta.device)
        places = 2 * steps / max(count - 1, 1) - 1 if align_corners else (2 * steps + 1) / count - 1
        grid = grid + columns[..., i] * places.reshape(count, *[1] * (i + 1))
    return grid
