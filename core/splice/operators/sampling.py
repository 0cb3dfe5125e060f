"""Which inputs make each output of a Resize or Upsample, resolved once for every provider."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from splice.errors import InvalidArgument
from splice.runtime.budget import reserve

Array = NDArray[Any]
Choice = TypeVar("Choice")

_PART = 1 << 15  # The taps that are worked out at once. Their temporaries fit a second-level cache.
_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class ResizeAxis:
    """Along `axis`, output `o` is the sum over taps `t` of input `places[t, o]` times `weights[t, o]`."""

    axis: int
    places: Array
    """[tap, output]: the positions that are read, all within the input."""
    weights: Array | None
    """[tap, output]: the weight of each. None if there is one tap, which is copied."""
    outside: Array | None
    """Which outputs take `extrapolation_value` instead."""


def resize_axes(
    shape: Sequence[int],
    attributes: Mapping[str, Any],
    *,
    roi: ArrayLike | None = None,
    scales: ArrayLike | None = None,
    sizes: ArrayLike | None = None,
) -> list[ResizeAxis]:
    """How a Resize or Upsample samples each axis that it changes, last axis first.

    Without `coordinate_transformation_mode`, opset 10's rules hold.
    """
    if not all(-len(shape) <= axis < len(shape) for axis in attributes.get("axes") or ()):
        raise InvalidArgument(f"the axes {attributes['axes']} are out of range for {len(shape)} dimensions.")
    chosen = [axis % len(shape) for axis in attributes.get("axes") or range(len(shape))]
    mapping = attributes.get("coordinate_transformation_mode", "asymmetric")
    cropping = mapping == "tf_crop_and_resize"
    crops = _numbers(roi if cropping else None, "roi", 2 * len(chosen))
    crops = np.repeat([0, 1], len(chosen)) if crops is None else crops
    outputs, factors = _outputs(np.array([shape[axis] for axis in chosen]), attributes, scales, sizes)
    reach = _choose({"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2}, attributes.get("mode", "nearest"), "mode")
    axes = []
    for axis, output, scale, crop in zip(chosen, outputs, factors, crops.reshape(2, -1).T, strict=True):
        size = shape[axis]
        if output == size and (not output or (scale == 1 and not cropping)):
            continue
        if output < 0 or not size:
            raise InvalidArgument(f"axis {axis}, of size {size}, cannot be resized to {output}.")
        axes.append(_sampled(axis, size, output, scale, crop, reach if output else 0, attributes))
    return axes[::-1]


def _sampled(
    axis: int, size: int, output: int, scale: float, crop: Array, reach: int, attributes: Mapping[str, Any]
) -> ResizeAxis:
    """One axis's tables. They can be larger than the result, so they are reserved, and filled a part at a time."""
    mapping = attributes.get("coordinate_transformation_mode", "asymmetric")
    rounding = attributes.get("nearest_mode", "ceil" if scale < 1 else "floor")
    narrowing = min(scale, 1) if attributes.get("antialias") else 1
    taps = 2 * math.ceil(reach / narrowing) if reach else 1
    reserve(taps * output * (16 if reach else 8))
    places = np.empty((taps, output), np.int64)
    weights = np.empty((taps, output)) if reach else None
    outside = np.empty(output, bool) if mapping == "tf_crop_and_resize" else None
    step = max(_PART // taps, 1)
    for start in range(0, output, step):
        part = slice(start, start + step)
        at = _coordinates(mapping, np.arange(*part.indices(output)), size, output, scale, crop)
        if weights is None:
            places[0, part] = _choose(_NEAREST, rounding, "nearest_mode")(at)
        else:
            places[:, part], weights[:, part] = _taps(at, size, reach, narrowing, attributes)
        if outside is not None:
            outside[part] = (at < 0) | (at > size - 1)
    if weights is not None and not (used := weights.any(1)).all():
        places, weights = places[used], weights[used]
    return ResizeAxis(axis, places.clip(0, size - 1, out=places), weights, outside)


def _choose(options: Mapping[str, Choice], key: str, name: str) -> Choice:
    if key not in options:
        raise InvalidArgument(f"{name} must be one of {list(options)}, but is {key!r}.")
    return options[key]


def _numbers(given: ArrayLike | None, name: str, count: int) -> Array | None:
    if given is None or not np.size(given):
        return None
    if np.size(given) != count:
        raise InvalidArgument(f"{name} must have {count} numbers, but has {np.size(given)}.")
    return np.reshape(given, count)


def _outputs(
    before: Array, attributes: Mapping[str, Any], scales: ArrayLike | None, sizes: ArrayLike | None
) -> tuple[list[int], Array]:
    if (after := _numbers(sizes, "sizes", len(before))) is not None:
        factors = after / np.maximum(before, 1)
        policies: dict[str, Any] = {"stretch": None, "not_larger": np.min, "not_smaller": np.max}
        if pick := _choose(policies, attributes.get("keep_aspect_ratio_policy", "stretch"), "keep_aspect_ratio_policy"):
            factors = np.full(len(before), pick(factors))
            after = np.floor(factors * before + 0.5)
        return list(map(int, after)), factors
    given = _numbers(scales, "scales", len(before))
    if given is None or not (np.isfinite(given) & (given > 0)).all():
        raise InvalidArgument("it needs sizes, or positive scales.")
    given = given.astype(np.float32)
    return list(map(int, given * before.astype(np.float32))), given.astype(np.float64)


def _coordinates(mode: str, i: Array, size: int, output: int, scale: float, crop: Array) -> Array:
    """Where in the input the outputs `i` lie."""
    start, end = crop
    half_pixel = (i + 0.5) / scale - 0.5
    along = i / (output - 1) if output > 1 else np.full(output, 0.5)
    places = {
        "half_pixel": half_pixel,
        "half_pixel_symmetric": half_pixel + size / 2 * (1 - output / (scale * size)),
        "pytorch_half_pixel": half_pixel if output > 1 else np.zeros(output),
        "tf_half_pixel_for_nn": half_pixel + 0.5,
        "align_corners": along * (size - 1) if output > 1 else np.zeros(output),
        "asymmetric": i / scale,
        "tf_crop_and_resize": (start + along * (end - start)) * (size - 1),
    }
    at = _choose(places, mode, "coordinate_transformation_mode")
    # A scale is only a float32, so a coordinate that misses a tie by no more than that is the tie.
    ties = np.rint(2 * at) / 2
    return np.where(np.abs(at - ties) <= 1e-7 + 1.2e-7 * np.abs(ties), ties, at)


def _taps(at: Array, size: int, reach: int, narrowing: float, attributes: Mapping[str, Any]) -> tuple[Array, Array]:
    span = math.ceil(reach / narrowing)
    places = np.floor(at).astype(np.int64) + np.arange(1 - span, span + 1)[:, None]
    d = np.abs(places - at) * narrowing
    if reach == 1:
        weights = np.maximum(1 - d, 0)
    else:
        a = attributes.get("cubic_coeff_a", -0.75)
        near = ((a + 2) * d - (a + 3)) * d**2 + 1
        far = a * (((d - 5) * d + 8) * d - 4)
        weights = np.select([d <= 1, d < 2], [near, far], 0)
    if attributes.get("exclude_outside"):
        weights = np.where((places >= 0) & (places < size), weights, 0)
    with np.errstate(invalid="ignore"):
        return places, weights / weights.sum(0)
