"""Einsum, quantised convolutions, and the operators of detectors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from splice.testing.recipes.draw import SUMS, Constant, Draw, Variant, ints, recipe


def _number(value: float) -> Constant:
    return Constant(np.array(value, np.float32))


@recipe("Einsum", tolerance=SUMS)
def _einsum(d: Draw) -> Iterator[Variant]:
    shapes: dict[str, list[tuple[int, ...]]] = {
        "ij,jk->ik": [(19, 7), (7, 35)],
        "bihd,bjhd->bhij": [(2, 7, 3, 5), (2, 9, 3, 5)],
        "...ij,j...->i...": [(2, 5, 5), (5, 2)],
        "ba,cb": [(5, 5), (5, 5)],
        "i,j->ji": [(3,), (19,)],
        "ijk->ki": [(5, 5, 5)],
        "ii->i": [(5, 5)],
        "ij,jk,kl->li": [(3, 2), (2, 2), (2, 3)],
    }
    for equation, operands in shapes.items():
        if d.is_float or d.dtype.itemsize >= 4:
            yield Variant(equation, [d(*shape) for shape in operands], {"equation": equation})


_CONVOLUTIONS: dict[str, tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]] = {
    "ragged": ((2, 19, 9, 11), (35, 19, 3, 3), {"pads": [1, 0, 2, 1]}),
    "three channels": ((1, 3, 19, 17), (17, 3, 5, 5), {"pads": [2] * 4, "strides": [2, 2]}),
    "pointwise": ((1, 24, 7, 9), (19, 24, 1, 1), {}),
    "groups": ((1, 10, 7, 9), (6, 5, 3, 3), {"group": 2, "dilations": [2, 1]}),
    "depthwise": ((1, 19, 9, 11), (19, 1, 3, 3), {"group": 19, "pads": [1] * 4}),
    "one axis": ((2, 5, 19), (7, 5, 3), {"pads": [1, 1]}),
}


@recipe("ConvInteger")
def _integer_convolution(d: Draw) -> Iterator[Variant]:
    low, high = d.limits
    for label, (image, filters, window) in _CONVOLUTIONS.items():
        weights = Constant(d(*filters, low=low, high=high))
        yield Variant(label, [d(*image, low=low, high=high), weights, d(low=low, high=high)], window)


@recipe("QLinearConv")
def _quantized_convolution(d: Draw) -> Iterator[Variant]:
    """Its scales are powers of two, so that no order of multiplying them rounds."""
    if not d.is_integer:
        return
    low, high = d.limits
    for label, (image, filters, window) in _CONVOLUTIONS.items():
        weights = Constant(d.rng.integers(-128, 128, filters).astype(np.int8))
        scales = Constant(np.exp2(-d.rng.integers(7, 10, filters[0])).astype(np.float32))
        bias = Constant(d.rng.integers(-999, 999, filters[0]).astype(np.int32))
        x: list[Any] = [d(*image, low=low, high=high), _number(2**-5), Constant(d())]
        y = [_number(2**-3), Constant(d(low=100, high=120))]
        yield Variant(label, [*x, weights, scales, Constant(np.zeros(filters[0], np.int8)), *y, bias], window)


@recipe("NonMaxSuppression")
def _suppression(d: Draw) -> Iterator[Variant]:
    """Its boxes have whole coordinates, so that no overlap is within rounding of the limit."""
    boxes, scores = d(2, 67, 4, low=1, high=12).round(), d(2, 3, 67)
    yield Variant("ragged", [boxes, scores, ints(19), _number(0.417), _number(0.5)])
    yield Variant("centres", [boxes, scores, np.array([99]), _number(0.417)], {"center_point_box": 1})
    yield Variant("none is good enough", [boxes, scores, ints(5), _number(0.417), _number(9)])


@recipe("RoiAlign", tolerance=SUMS)
def _regions(d: Draw) -> Iterator[Variant]:
    rois = d.of(0.25, 1.5, 7.75, 6.25, -3.25, -2.25, 2.5, 3.5, 5.25, 4.25, 14.5, 12.75).reshape(3, 4)
    for ratio in (0, 2):
        settings = {"output_height": 3, "output_width": 2, "sampling_ratio": ratio}
        yield Variant(f"sampling ratio {ratio}", [d(2, 19, 9, 11), rois, np.array([1, 0, 1])], settings, since=16)


@recipe("GridSample", tolerance=SUMS)
def _grid(d: Draw) -> Iterator[Variant]:
    if d.is_float:
        for padding, corners in (("zeros", 0), ("border", 1), ("reflection", 0)):
            inputs = [d(2, 5, 7, 9), d(2, 3, 19, 2, low=-1.3, high=1.3)]
            yield Variant(padding, inputs, {"padding_mode": padding, "align_corners": corners})
