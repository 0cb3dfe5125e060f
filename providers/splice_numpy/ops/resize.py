"""Resize and Upsample, one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from splice_numpy.ops.sample import cubic_weight
from splice_numpy.table import Array, axis_of, choose, op

_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _coordinates(mode: str, size: int, output: int, scale: float, crop: tuple[float, float]) -> Array:
    """Where in the input each output lies."""
    i, (start, end) = np.arange(output), crop
    half_pixel = (i + 0.5) / scale - 0.5
    along = i / (output - 1) if output > 1 else np.full(output, 0.5)
    places = {
        "half_pixel": half_pixel,
        "half_pixel_symmetric": half_pixel + size / 2 * (1 - output / (scale * size)),
        "pytorch_half_pixel": half_pixel * (output > 1),
        "tf_half_pixel_for_nn": half_pixel + 0.5,
        "align_corners": along * (size - 1) * (output > 1),
        "asymmetric": i / scale,
        "tf_crop_and_resize": (start + along * (end - start)) * (size - 1),
    }
    at = choose(places, mode, "coordinate_transformation_mode")
    # A scale is only a float32, so a coordinate that misses a tie by no more than that is the tie.
    return np.where(np.isclose(at, np.rint(2 * at) / 2, rtol=1.2e-7, atol=1e-7), np.rint(2 * at) / 2, at)


def _blend(
    x: Array, axis: int, at: Array, weight: Callable[[Array], Array], reach: float, exclude_outside: int
) -> Array:
    places = np.floor(at).astype(np.int64) + np.arange(1 - math.ceil(reach), math.ceil(reach) + 1)[:, None]
    weights = weight(np.abs(places - at))
    if exclude_outside:
        weights = weights * ((places >= 0) & (places < x.shape[axis]))
    weights = (weights / weights.sum(0)).astype(x.dtype).reshape(*places.shape, *[1] * (x.ndim - 1 - axis))
    terms = (x.take(place, axis, mode="clip") * w for place, w in zip(places, weights, strict=True) if w.any())
    return np.asarray(sum(terms))


@op("Resize", since=11, widen=True)
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str = "floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Array:
    chosen = [axis_of(axis, x.ndim) for axis in axes or range(x.ndim)]
    before, cropping = (
        np.array([x.shape[axis] for axis in chosen]),
        coordinate_transformation_mode == "tf_crop_and_resize",
    )
    crops = roi.reshape(2, len(chosen)).T if cropping and roi is not None and roi.size else [(0, 1)] * len(chosen)
    if sizes is not None and sizes.size:
        after, factors = sizes.reshape(len(chosen)), sizes / before
        policies: dict[str, Any] = {"stretch": None, "not_larger": np.min, "not_smaller": np.max}
        if pick := choose(policies, keep_aspect_ratio_policy, "keep_aspect_ratio_policy"):
            factors = np.full(len(chosen), pick(factors))
            after = np.floor(factors * before + 0.5)
    elif scales is not None and scales.size and (scales > 0).all():
        factors = scales.reshape(len(chosen)).astype(np.float64)
        after = np.floor(scales * before.astype(np.float32))
    else:
        raise ValueError("it needs sizes, or positive scales")

    kernels = {"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2}
    reach = choose(kernels, mode, "mode")
    y, outside = x if not reach or x.dtype.kind == "f" else x.astype(np.float64), np.array(False)
    for axis, output, scale, crop in reversed(list(zip(chosen, after.astype(int), factors, crops, strict=True))):
        size = x.shape[axis]
        if not output or (output == size and scale == 1 and not cropping):
            y = y if output == size else y.take(np.arange(0), axis)
            continue
        at = _coordinates(coordinate_transformation_mode, size, output, scale, crop)
        if reach:
            narrowing = min(scale, 1) if antialias else 1

            def weight(distance: Array, narrowing: float = narrowing) -> Array:
                distance = distance * narrowing
                return np.maximum(1 - distance, 0) if reach == 1 else cubic_weight(distance, cubic_coeff_a)

            y = _blend(y, axis, at, weight, reach / narrowing, exclude_outside)
        else:
            y = y.take(choose(_NEAREST, nearest_mode, "nearest_mode")(at).astype(np.int64), axis, mode="clip")
        if cropping:
            outside = outside | ((at < 0) | (at > size - 1)).reshape(-1, *[1] * (x.ndim - 1 - axis))
    y = np.where(outside, np.array(extrapolation_value).astype(y.dtype), y) if cropping else y
    if y.dtype != x.dtype:
        y = np.clip(np.rint(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max).astype(x.dtype)
    return y


@op("Resize", since=10, widen=True)
@op("Upsample", since=7, widen=True)
def upsample(x: Array, scales: Any, *, mode: str) -> Array:
    """Opset 7 has the scales as an attribute. A nearest pixel is rounded down to enlarge, and up to shrink."""
    factors = np.asarray(scales, np.float32)
    for nearest, part in (("ceil", np.minimum(factors, 1)), ("floor", np.maximum(factors, 1))):
        x = resize(x, None, part, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=nearest)
    return x


@op("Upsample", widen=True)
def upsample_image(x: Array, *, height_scale: float, width_scale: float, mode: str) -> Array:
    return upsample(x, [1, 1, height_scale, width_scale], mode=mode)
