"""Col2Im, one axis at a time, as sums of shifted slices."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

from splice import Unsupported, WindowAxis, window_axes
from splice_fused.lower.builder import Builder, require
from splice_fused.lower.rules import rule
from splice_fused.primitives import Tensor
from splice_fused.sizes import ceil_div, fixed, product

# These bound the number of steps.
_MAX_OVERLAP = 8
_MAX_STRIDE = 32


def _shifted_sum(b: Builder, columns: Tensor, shifts: dict[int, int], length: int) -> Tensor:
    """From [plane, tap, row, window, rest] to [plane, 1, row, length, rest]. A tap's windows start at its shift."""
    planes, _, rows, windows, rest = columns.shape
    count = fixed(windows)
    borders = {min(max(at, 0), length) for shift in shifts.values() for at in (shift, shift + count)}
    pieces = []
    for start, end in pairwise(sorted({0, length, *borders})):  # The same taps cover all of a piece.
        terms = [
            b.slice(b.slice(columns, 1, tap, 1), 3, start - shift, end - start).load()
            for tap, shift in shifts.items()
            if shift <= start < shift + count
        ]
        pieces.append(b.map(sum(terms[1:], terms[0])) if terms else b.full(0, (planes, 1, rows, end - start, rest)))
    return b.concat(pieces, 3)


def _folded(b: Builder, columns: Tensor, axis: WindowAxis, size: int) -> Tensor:
    """One sum for each offset within the stride, interleaved to `size` pixels."""
    if axis.stride > _MAX_STRIDE:
        raise Unsupported("no kernel for so long a stride")
    planes, _, rows, _, rest = columns.shape
    length, phases = fixed(ceil_div(size, axis.stride)), []
    for phase in range(axis.stride):
        places = (divmod(tap * axis.dilation - axis.before - phase, axis.stride) for tap in range(axis.kernel))
        shifts = {tap: shift for tap, (shift, offset) in enumerate(places) if not offset}
        if len(shifts) > _MAX_OVERLAP:
            raise Unsupported("no kernel for so many windows over one pixel")
        phases.append(b.reshape(_shifted_sum(b, columns, shifts, length), (planes, rows, length, 1, rest)))
    return b.slice(b.reshape(b.concat(phases, 3), (planes, rows, length * axis.stride, rest)), 2, 0, size)


@rule("Col2Im", constants=[1, 2])
def col2im(b: Builder, x: Tensor, image_shape: Tensor, block_shape: Tensor, **window: Any) -> Tensor:
    sizes, kernel = b.ints(image_shape), b.ints(block_shape)
    if len(x.shape) != 3 or len(sizes) != len(kernel) or min([*sizes, *kernel], default=0) < 1 or product(x.shape) == 0:
        raise Unsupported("no kernel for an empty or malformed image")
    axes = window_axes(sizes, kernel, window)
    outputs = [axis.output for axis in axes]
    channels, spare = divmod(fixed(x.shape[1]), math.prod(kernel))
    require(not spare and x.shape[2] == math.prod(outputs), f"its input {list(x.shape)} does not suit the windows")
    y = x
    for i, (axis, size) in enumerate(zip(axes, sizes, strict=True)):
        rows, rest = math.prod([*kernel[i + 1 :], *sizes[:i]]), math.prod(outputs[i + 1 :])
        y = _folded(b, b.reshape(y, (x.shape[0] * channels, axis.kernel, rows, axis.output, rest)), axis, size)
    return b.reshape(y, (x.shape[0], channels, *sizes))
