"""Operators that measure, make or rearrange tensors without computing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splice_torch.faults import positions
from splice_torch.memory import from_array
from splice_torch.table import Kind, axis_of, op, option_of
from splice_torch.types import HALVES, torch_type

Sizes = Sequence[int]


@lru_cache(maxsize=4096)
def _on_host(sizes: int | tuple[int, ...]) -> Tensor:
    with torch.inference_mode(False):
        return from_array(np.array(sizes, np.int64))


@op("Shape", Kind.MEASURE)
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return _on_host(x.shape[start:end])


@op("Size", Kind.MEASURE)
def size(x: Tensor) -> Tensor:
    return _on_host(x.numel())


@op("ConstantOfShape", Kind.GROW, sizes=[0])
def constant_of_shape(shape: Sizes, *, value: NDArray[Any] | None = None, device: torch.device) -> Tensor:
    fill = from_array(np.zeros((), np.float32) if value is None else value)
    return torch.full(shape, fill.item(), dtype=fill.dtype, device=device)


@op("Range", Kind.GROW, sizes=[0, 1, 2])
def range_(*bounds: Sequence[Any], stash_type: int = 1, result_type: torch.dtype, device: torch.device) -> Tensor:
    (start,), (limit,), (step,) = bounds
    wide = torch.float32 if result_type in HALVES else result_type
    if wide.is_floating_point:
        count = math.ceil(float(np.float32(limit - start) if wide == torch.float32 else limit - start) / step)
    else:
        count = -((start - limit) // step)
        if step == 1 and type(start) is int and start == 0:
            return torch.arange(max(count, 0), dtype=wide, device=device)
    return (torch.arange(max(count, 0), dtype=wide, device=device) * step + start).to(result_type)


@op("EyeLike", Kind.MOVE)
def eye_like(x: Tensor, *, k: int, dtype: int = 0) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    return (columns - rows[:, None] == k).to(torch_type(dtype) if dtype else x.dtype)


@op("Identity", Kind.MOVE)
def identity(x: Tensor) -> Tensor:
    return x


@op("Reshape", Kind.MOVE, sizes=[1])
def reshape(x: Tensor, shape: Sizes, *, allowzero: int = 0) -> Tensor:
    return x.reshape(shape if allowzero or all(shape) else [dim or x.shape[i] for i, dim in enumerate(shape)])


@op("Flatten", Kind.MOVE)
def flatten(x: Tensor, *, axis: int) -> Tensor:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze", Kind.MOVE, sizes=[1])
def squeeze(x: Tensor, axes: Sizes | None = None) -> Tensor:
    if any(x.shape[axis] != 1 for axis in axes or ()):
        raise ValueError(f"the axes {axes} of the shape {list(x.shape)} are not all of size 1")
    return x.squeeze(tuple(axes)) if axes else x.squeeze()


@op("Unsqueeze", Kind.MOVE, sizes=[1])
def unsqueeze(x: Tensor, axes: Sizes) -> Tensor:
    if len(axes) == 1:
        return x.unsqueeze(axes[0])
    ordered = sorted({axis_of(axis, x.ndim + len(axes)) for axis in axes})
    if len(ordered) < len(axes):
        raise ValueError(f"an axis is repeated in {axes}")
    for axis in ordered:
        x = x.unsqueeze(axis)
    return x


@op("Transpose", Kind.MOVE)
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or tuple(range(x.ndim))[::-1])


@op("Expand", Kind.GROW, sizes=[1])
def expand(x: Tensor, shape: Sizes) -> Tensor:
    own = [1] * (len(shape) - x.ndim) + list(x.shape)
    asked = [1] * (x.ndim - len(shape)) + list(shape)
    if any(size < 0 for size in asked):
        raise ValueError(f"the shape {shape} has a negative size")
    return x.expand([size if wanted == 1 else wanted for size, wanted in zip(own, asked, strict=True)])


def broadcasts_to(shape: Sizes, target: Sizes) -> bool:
    if shape == target:
        return True
    return len(shape) <= len(target) and all(n == 1 or n == m for n, m in zip(shape[::-1], target[::-1], strict=False))


@op("Concat", Kind.MOVE)
def concat(*inputs: Tensor, axis: int = 1) -> Tensor:
    if len({x.ndim for x in inputs}) > 1:  # torch lets an empty vector pass.
        raise ValueError("the inputs differ in rank")
    return torch.cat(inputs, axis)


@op("Split", Kind.MOVE, since=2, sizes=[1])
def split(x: Tensor, sizes: Sizes | None = None, *, axis: int = 0, num_outputs: int) -> tuple[Tensor, ...]:
    if not sizes:  # The last chunk alone is smaller.
        return x.tensor_split([i * -(-x.shape[axis] // num_outputs) for i in range(1, num_outputs)], axis)
    if len(sizes) != num_outputs:
        raise ValueError(f"the sizes {sizes} are not those of {num_outputs} parts")
    return x.split_with_sizes(sizes, axis)


@op("Tile", Kind.GROW, since=6, sizes=[1])
def tile(x: Tensor, repeats: Sizes) -> Tensor:
    if len(repeats) != x.ndim:
        raise ValueError(f"there are {len(repeats)} repeats for {x.ndim} dimensions")
    return x.repeat(repeats)


def padded(x: Tensor, widths: Sequence[tuple[int, int]], fill: float = 0) -> Tensor:
    """x padded around its trailing axes. A negative width cuts, also into the other end's padding."""
    flat = [width for pair in reversed(widths) for width in pair]
    if not any(flat):
        return x
    if min(flat) >= 0:
        return torch.constant_pad_nd(x, flat, fill)
    if max(flat) > 0:
        x = torch.constant_pad_nd(x, [max(width, 0) for width in flat], fill)
    return torch.constant_pad_nd(x, [min(width, 0) for width in flat])


@op("Pad", Kind.GROW, since=2, sizes=[1, 3], literals=[2])
def pad(x: Tensor, pads: Sizes, value: Tensor | float | None = None, axes: Sizes | None = None, *, mode: str) -> Tensor:
    chosen = range(x.ndim) if axes is None else [axis_of(axis, x.ndim) for axis in axes]
    given = dict(zip(chosen, zip(pads[: len(chosen)], pads[len(chosen) :], strict=True), strict=True))
    widths = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    if mode == "constant":
        if isinstance(value, Tensor) and not value.numel():
            value = None
        if isinstance(value, Tensor) or abs(value or 0) > 2**53:  # torch passes the fill as a double.
            inside = padded(torch.ones_like(x, dtype=torch.bool), widths)
            return torch.where(
                inside, padded(x, widths), value.reshape(()) if isinstance(value, Tensor) else value or 0
            )
        return padded(x, widths, value or 0)
    x = padded(x, [(min(before, 0), min(after, 0)) for before, after in widths])
    for axis, (before, after) in enumerate(widths):
        if before > 0 or after > 0:
            if not (length := x.shape[axis]):
                raise ValueError(f"axis {axis} is empty, so it can be padded only with a constant")
            at = torch.arange(-max(before, 0), length + max(after, 0), device=x.device)
            last = length - 1
            ways = {
                "edge": lambda at=at, last=last: at.clamp(0, last),
                "wrap": lambda at=at, last=last: at % (last + 1),
                "reflect": lambda at=at, last=last: last - (at % max(2 * last, 1) - last).abs(),
            }
            x = x.index_select(axis, option_of(ways, mode, "mode")())
    return x


@op("DepthToSpace", Kind.MOVE)
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, c, h, w), b = x.shape, blocksize
    dims, order = option_of(
        {"DCR": ((b, b, c // b**2), (0, 3, 4, 1, 5, 2)), "CRD": ((c // b**2, b, b), (0, 1, 4, 2, 5, 3))}, mode, "mode"
    )
    return x.reshape(n, *dims, h, w).permute(order).reshape(n, c // b**2, h * b, w * b)


@op("SpaceToDepth", Kind.MOVE)
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, c, h, w), b = x.shape, blocksize
    blocks = x.reshape(n, c, h // b, b, w // b, b)
    order = option_of({"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}, mode, "mode")
    return blocks.permute(order).reshape(n, c * b * b, h // b, w // b)


@op("Trilu", sizes=[1])
def trilu(x: Tensor, k: Sizes | None = None, *, upper: int) -> Tensor:
    (offset,) = [0] if k is None else k
    reach = sum(x.shape[-2:])
    return (torch.triu if upper else torch.tril)(x, min(max(offset, -reach), reach))


@op("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    y = x.movedim((time_axis, batch_axis), (0, 1))
    times, rows = (torch.arange(size, device=x.device) for size in y.shape[:2])
    lengths, times = positions(lengths, y.shape[0] + 1, from_end=False), times[:, None]
    return y[torch.where(times < lengths, lengths - 1 - times, times), rows].movedim((0, 1), (time_axis, batch_axis))
