"""Operators that onnxruntime had before the standard did, by way of their standard forms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from splice_torch.ops.conv import conv_transpose
from splice_torch.ops.index import gather_nd, unique
from splice_torch.ops.resize import grid_sample
from splice_torch.ops.shape import Sizes, pad, range_, trilu
from splice_torch.table import MICROSOFT, Kind, axis_of, op

op("GatherND", Kind.MOVE, domain=MICROSOFT)(gather_nd)
op("GridSample", Kind.HEAVY, domain=MICROSOFT, floats=True, widen=True)(grid_sample)
op("Trilu", domain=MICROSOFT, sizes=[1])(trilu)


@op("ConvTransposeWithDynamicPads", Kind.HEAVY, domain=MICROSOFT, sizes=[2], floats=True)
def conv_transpose_with_dynamic_pads(
    x: Tensor,
    w: Tensor,
    pads: Sizes | None = None,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Sizes = (),
    kernel_shape: Sizes = (),
    output_padding: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "output_padding": output_padding}
    return conv_transpose(x, w, bias, auto_pad=auto_pad, group=group, pads=pads, strides=strides, **window)


@op("ExpandDims", Kind.MOVE, domain=MICROSOFT, sizes=[1])
def expand_dims(x: Tensor, axes: Sizes) -> Tensor:
    (axis,) = axes
    return x.unsqueeze(axis_of(axis, x.ndim + 1))


@op("Pad", Kind.GROW, domain=MICROSOFT, sizes=[1])
def pad_all_axes(x: Tensor, pads: Sizes, value: Tensor | None = None, *, mode: str) -> Tensor:
    return pad(x, pads, value, mode=mode)


@op("Range", Kind.GROW, domain=MICROSOFT, sizes=[0, 1, 2])
def range_by_one(
    start: Sequence[Any],
    limit: Sequence[Any],
    delta: Sequence[Any] | None = None,
    *,
    result_type: torch.dtype,
    device: torch.device,
) -> Tensor:
    return range_(start, limit, [1] if delta is None else delta, result_type=result_type, device=device)


@op("Unique", Kind.UNIQUE, domain=MICROSOFT)
def unique_in_order(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if x.ndim != 1:
        raise ValueError("it takes a vector")
    distinct, _, places, counts = unique(x, sorted=0)
    return distinct, places, counts
