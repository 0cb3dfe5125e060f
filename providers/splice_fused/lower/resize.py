"""Resize and Upsample: repetition where that is all they do, and else gathers along one axis at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

import splice
from splice import Unsupported
from splice_fused.callouts.resizing import TAPS, Scaled, Taps
from splice_fused.expr import Expr
from splice_fused.lower.builder import Builder, axis_of, contents, require
from splice_fused.lower.index import repeated
from splice_fused.lower.rules import rule
from splice_fused.primitives import Tensor
from splice_fused.sizes import Size, computed, product, same

_PROBED_SIZES = (1, 2, 7)


def _repeats(places: Taps, times: int) -> bool:
    """Whether enlarging an axis `times` times only repeats each element.

    A few small sizes tell: only align_corners maps the pixels of a larger image otherwise than those of a small one.
    """
    attributes = places.attributes
    if attributes["mode"] != "nearest" or attributes.get("coordinate_transformation_mode") == "align_corners":
        return False
    return all(np.array_equal(places(n, n * times)[0], np.arange(n * times) // times) for n in _PROBED_SIZES)


def _resized(b: Builder, x: Tensor, scales: Any, sizes: Sequence[Size] | None, attributes: dict[str, Any]) -> Tensor:
    rank = len(x.shape)
    chosen = [axis_of(axis, rank) for axis in attributes.pop("axes", None) or range(rank)]
    wanted = list(sizes) if sizes else [float(each) for each in np.ravel(scales)]
    require(len(wanted) == len(chosen) == len(set(chosen)), "it needs one size or one scale for each axis")
    require(attributes["mode"] in TAPS, f"its mode must be one of {list(TAPS)}")
    if product(x.shape) == 0 or not all(0 < each < 2**24 for each in wanted):
        raise Unsupported("no kernel for resizing from or to nothing")
    times: list[Size] = [1] * rank
    gathered = []
    for axis, target in zip(chosen, wanted, strict=True):
        size = x.shape[axis]
        scale = target if isinstance(target, float) else None
        way = Taps(attributes, scale, weights=False)
        if not isinstance(target, float):
            output = target
        elif target.is_integer():
            output = size * int(target)
        else:
            (output,) = computed(Scaled(target), size)
        require(output > 0, "an axis is resized to nothing")
        whole = next((n for n in (1, 2, 3, 4, 8, 16) if same(size * n, output) and scale in (None, n)), 0)
        if whole == 1 or (whole and b.once(f"repeats {axis} {whole}", partial(_repeats, way, whole))):
            times[axis] = whole
        else:
            gathered.append((axis, way, output))
    if gathered:
        order = [0, *range(2, rank), 1] if rank > 2 else list(range(rank))  # So that images stay channels-last.
        x = b.transpose(x, order)
        for axis, way, output in reversed(gathered):
            x = _gathered(b, x, order.index(axis), way, output)
        x = b.transpose(x, np.argsort(order).tolist())
    return repeated(b, x, times, inner=True) if not all(same(n, 1) for n in times) else x


def _gathered(b: Builder, x: Tensor, axis: int, way: Taps, output: Size) -> Tensor:
    """x resized along one axis, as a weighted sum of a gather for each tap."""
    count = TAPS[way.attributes["mode"]]
    places, weights = (
        b.table(make, [x.shape[axis], output], Tensor((count, output), dtype))
        for make, dtype in ((way, "int64"), (replace(way, weights=True), "float32"))
    )
    taps = [b.gather(x, b.reshape(b.slice(places, 0, i, 1), (output,)), axis) for i in range(count)]
    along = (output, *[1] * (len(x.shape) - 1 - axis))
    terms = [tap.load() * b.reshape(b.slice(weights, 0, i, 1), along).load() for i, tap in enumerate(taps)]
    # A weight of 0 would make a NaN of an infinity that the output does not depend on.
    return taps[0] if count == 1 else b.map(reduce(Expr.__add__, terms).apply("finite"), taps[0].shape)


_NEUTRAL = {"antialias": 0, "keep_aspect_ratio_policy": "stretch"}


def _plain(node: ir.Node, ctx: splice.Context) -> str | None:
    scales = (*ctx.inputs(node), None, None)[2 if ctx.since_version(node) >= 11 else 1]
    if scales and ctx.constant(scales) is None:
        return "its scales are not a constant"
    if ctx.attributes(node).get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return "no kernel for cropping"
    return None


@rule("Resize", since=10, sizes=[3], neutral=_NEUTRAL, check=_plain)
def resize(b: Builder, x: Tensor, *inputs: Tensor | None, **attributes: Any) -> Tensor:
    if b.version >= 11:
        inputs = inputs[1:]  # The region of interest, which matters only for cropping.
    scales, sizes = (*inputs, None, None)[:2]
    return _resized(b, x, contents(scales) if scales else [], b.sizes(sizes) if sizes else None, attributes)


@rule("Upsample", since=7, check=_plain)
def upsample(b: Builder, x: Tensor, scales: Any, *, mode: str) -> Tensor:
    """Resize by scales, which opset 7 has as an attribute."""
    return _resized(b, x, contents(scales) if isinstance(scales, Tensor) else scales, None, {"mode": mode})
