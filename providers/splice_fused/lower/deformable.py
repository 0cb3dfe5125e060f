"""Deformable convolution, as a weighted sum of gathers and a product."""

from __future__ import annotations

import itertools
from typing import Any

import onnx_ir as ir

import splice
from splice import Unsupported, WindowAxis, window_axes
from splice_fused.expr import Expr
from splice_fused.lower.builder import Builder, constant, contents, number, require, require_shape
from splice_fused.lower.products import matmul
from splice_fused.lower.rules import rule
from splice_fused.lower.windows import per_channel
from splice_fused.primitives import Tensor
from splice_fused.sizes import Size, fixed, product

_MAX_PLACE = 2**22  # A float holds the sum of a few such positions.


def _on_images(node: ir.Node, ctx: splice.Context) -> str | None:
    weights = ctx.constant(node.inputs[1]) if node.inputs[1] else None
    suits = weights is not None and weights.ndim == 4 and weights.size
    return None if suits else "DeformConv has a kernel only for 2-D images and constant weights"


def _taps(b: Builder, axis: WindowAxis, index: int, shifts: Tensor, side: Size) -> list[tuple[Expr, Expr]]:
    """The two pixels along one axis that each point lies between, with their weights.

    Points are [batch, down, across, kernel row, kernel column, offset group]. Pixels count from 1, and 0 is outside.
    """
    if max(axis.output * axis.stride, axis.kernel * axis.dilation, axis.before, side) > _MAX_PLACE:
        raise Unsupported("no kernel for so large an image or window")
    start = b.count(axis.output, 4 - index, dtype="float32") * number(axis.stride)
    start += b.count(axis.kernel, 2 - index, dtype="float32") * number(axis.dilation)
    start -= b.operand(b.size(axis.before).cast("float32"))
    whole = b.map(shifts.load().apply("floor")).load()
    low, fraction = b.map(start + whole).load(), shifts.load() - whole
    taps = []
    for pixel, weight in ((low, fraction.like(1) - fraction), (low + 1, fraction)):
        inside = (pixel.like(-1) < pixel).apply("and", pixel < b.operand(b.size(side).cast("float32")))
        taps.append((inside.where(pixel + 1, 0).cast("int32").cast("int64"), inside.where(weight, 0)))
    return taps


@rule("DeformConv", constants=[1], check=_on_images, neutral={"group": 1})
def deform_conv(
    b: Builder,
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    offset_group: int,
    **window: Any,
) -> Tensor:
    filters, channels, *kernel = map(fixed, w.shape)
    require(len(x.shape) == 4 and x.shape[1] == channels, "the input's channels do not match the weights")
    require(offset_group > 0 and channels % offset_group == 0, "its offset groups do not divide the channels")
    batch, _, height, width = x.shape
    if product(x.shape) == 0:
        raise Unsupported("no kernel for an empty image")
    down, across = window_axes(x.shape[2:], kernel, window)
    size, count = (down.output, across.output), offset_group * kernel[0] * kernel[1]
    points = (batch, *size, *kernel, offset_group)

    def by_point(tensor: Tensor) -> Tensor:
        return b.transpose(b.reshape(tensor, (batch, offset_group, *kernel, *size)), (0, 4, 5, 2, 3, 1))

    require_shape(offset, batch, 2 * count, *size)
    if mask:
        require_shape(mask, batch, count, *size)
    vertical, horizontal = (by_point(b.slice(offset, 1, i, count, 2)) for i in range(2))
    pixels = b.padded(b.padded(b.transpose(x, (0, 2, 3, 1)), 1, 1, 0), 2, 1, 0)
    rows = b.reshape(pixels, (product(pixels.shape[:-1]) * offset_group, channels // offset_group))
    terms, flat = [], product(points)
    corners = itertools.product(_taps(b, down, 0, vertical, height), _taps(b, across, 1, horizontal, width))
    for (row, row_weight), (column, column_weight) in corners:
        place = (b.count(batch, 5) * b.size(height + 1) + row) * b.size(width + 1) + column
        numbers = b.map(place * b.size(offset_group) + b.count(offset_group), points)
        weight = row_weight * column_weight
        weights = b.map(weight * by_point(mask).load() if mask else weight, points)
        terms.append(b.gather(rows, b.reshape(numbers, (flat,))).load() * b.reshape(weights, (flat, 1)).load())
    depth = kernel[0] * kernel[1] * channels
    columns = b.reshape(b.map(sum(terms[1:], terms[0])), (batch * product(size), depth))
    matrix = b.once("matrix", lambda: constant(contents(w).transpose(2, 3, 1, 0).reshape(depth, filters)))
    y = b.transpose(b.reshape(matmul(b, columns, matrix), (batch, *size, filters)), (0, 3, 1, 2))
    return b.map(y.load() + per_channel(b, bias, y.shape)) if bias else y
