"""Operators that onnxruntime had before the standard did, by way of their standard forms."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from splice import reserve
from splice_numpy.ops.conv import conv_transpose
from splice_numpy.ops.create import range_
from splice_numpy.ops.index import gather_nd, unique
from splice_numpy.ops.sample import grid_sample
from splice_numpy.ops.shape import pad, trilu
from splice_numpy.table import MICROSOFT, Array, axis_of, op

op("GatherND", domain=MICROSOFT)(gather_nd)
op("GridSample", domain=MICROSOFT, widen=True)(grid_sample)
op("Trilu", domain=MICROSOFT)(trilu)


@op("ConvTransposeWithDynamicPads", domain=MICROSOFT, widen=True, blas=True)
def conv_transpose_with_dynamic_pads(
    x: Array,
    w: Array,
    pads: Array | None = None,
    bias: Array | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Sequence[int] = (),
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    window = {
        "dilations": dilations,
        "kernel_shape": kernel_shape,
        "output_padding": output_padding,
        "strides": strides,
        "pads": () if pads is None else pads.ravel().tolist(),
    }
    given = {name: setting for name, setting in window.items() if setting}
    return conv_transpose(x, w, bias, auto_pad=auto_pad, group=group, **given)


@op("ExpandDims", domain=MICROSOFT)
def expand_dims(x: Array, axis: Array) -> Array:
    return np.expand_dims(x, axis_of(axis.item(), x.ndim + 1))


@op("Pad", domain=MICROSOFT)
def pad_all_axes(x: Array, pads: Array, value: Array | None = None, *, mode: str) -> Array:
    sizes = np.add(x.shape, pads.reshape(2, x.ndim).sum(0, np.float64))
    reserve(int(sizes.clip(0).prod()) * x.itemsize)
    return pad(x, pads, value, mode=mode)


@op("Range", domain=MICROSOFT)
def range_by_one(start: Array, limit: Array, delta: Array | None = None) -> Array:
    step = np.ones_like(start) if delta is None else delta
    if step.item():
        reserve(int((limit.item() - start.item()) / step.item()) * start.itemsize)
    return range_(start, limit, step)


@op("Unique", domain=MICROSOFT, widen=True)
def unique_in_order(x: Array) -> tuple[Array, Array, Array]:
    if x.ndim != 1:
        raise ValueError("it takes a vector")
    distinct, _, places, counts = unique(x, sorted=0)
    return distinct, places, counts
