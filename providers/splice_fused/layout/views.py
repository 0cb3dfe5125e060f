"""Strided views of buffers. Offsets and strides count elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice_fused.sizes import Shape, Size, hint, same, same_shape


@dataclass(eq=False)
class Buffer:
    """A block of memory, whose address is chosen later."""

    size: Size
    """Its length in bytes."""
    array: NDArray[Any] | None = None
    """The memory of a constant, in C order."""
    external: bool = False
    """Whether it is a constant, a feed or an output, and so not the arena's."""


@dataclass(eq=False, slots=True)
class View:
    """A tensor's place in a buffer. It is never changed."""

    buffer: Buffer
    dtype: str
    shape: Shape
    strides: Shape
    offset: Size = 0

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    def is_same(self, other: View) -> bool:
        """Whether the two are known to put every element at the same address."""
        return (
            self.buffer is other.buffer
            and same(self.offset, other.offset)
            and same_shape(self.shape, other.shape)
            and all(same(n, 1) or same(a, b) for n, a, b in zip(self.shape, self.strides, other.strides, strict=True))
        )

    def has_dense_rows(self) -> bool:
        return same(self.strides[-1], 1) or same(self.shape[-1], 1)

    def span(self) -> tuple[int, bool]:
        """A sort key: the greater, the better this view's layout suits a tensor that is computed from it."""
        return sum(not same(stride, 0) for stride in self.strides), not self.buffer.external

    def order(self) -> list[int]:
        """Axes from outermost to innermost in memory. Those without extent in memory keep their position."""
        order = list(range(len(self.shape)))
        moving = [axis for axis in order if not same(self.shape[axis], 1) and not same(self.strides[axis], 0)]
        # An open size may be 1 now and larger later. It then ties with the axis outside it, and loses to it.
        inside = {
            a: any(same(self.strides[a] * self.shape[a], self.strides[b]) for b in moving if b != a) for a in moving
        }
        ranked = sorted(moving, key=lambda a: (-abs(hint(self.strides[a])), inside[a] and hint(self.shape[a]) == 1))
        for position, axis in zip(moving, ranked, strict=True):
            order[position] = axis
        return order

    def transpose(self, order: Sequence[int]) -> View:
        shape, strides = tuple([self.shape[i] for i in order]), tuple([self.strides[i] for i in order])
        return View(self.buffer, self.dtype, shape, strides, self.offset)

    def expand(self, shape: Shape) -> View:
        """Lowering has checked that the shapes broadcast."""
        if shape is self.shape:
            return self
        lead = len(shape) - len(self.shape)
        kept = zip(self.shape, self.strides, shape[lead:], strict=True)
        strides = (0 if same(size, 1) or size != wanted else stride for size, stride, wanted in kept)
        return View(self.buffer, self.dtype, shape, (0,) * lead + tuple(strides), self.offset)

    def slice(self, axis: int, start: Size, count: Size, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return replace(
            self, shape=tuple(shape), strides=tuple(strides), offset=self.offset + start * self.strides[axis]
        )

    def reshape(self, shape: Sequence[Size]) -> View | None:
        """The same elements in another shape of equal size, or None if that would take a copy."""
        sizes, (strides,) = merge_axes(self.shape, [self.strides])
        runs = list(zip(sizes, strides, strict=True))
        result: list[Size] = []
        filled: Size = 1
        for size in reversed(shape):
            if len(runs) > 1 and same(filled, runs[-1][0]):
                runs.pop()
                filled = 1
            result.append(filled * (runs[-1][1] if runs else 1))
            filled *= size
        if len(runs) > 1:
            return None
        return View(self.buffer, self.dtype, tuple(shape), tuple(result[::-1]), self.offset)


def dense(buffer: Buffer, shape: Shape, dtype: str, order: Sequence[int] | None = None) -> View:
    """A view without gaps. `order` lists its axes from outermost to innermost."""
    strides: list[Size] = [1] * len(shape)
    stride: Size = 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = stride
        stride *= shape[axis]
    return View(buffer, dtype, shape, tuple(strides))


def merge_axes(shape: Sequence[Size], strides: Sequence[Sequence[Size]]) -> tuple[list[Size], list[list[Size]]]:
    """Drop axes of size 1, and join neighbours that all the stride lists walk through evenly."""
    sizes: list[Size] = []
    kept: list[list[Size]] = [[] for _ in strides]
    for axis, size in enumerate(shape):
        if same(size, 1):
            continue
        if sizes and all(same(new[-1], old[axis] * size) for new, old in zip(kept, strides, strict=True)):
            size *= sizes.pop()
            for new in kept:
                new.pop()
        sizes.append(size)
        for new, old in zip(kept, strides, strict=True):
            new.append(old[axis])
    return sizes, kept


def merged(views: Sequence[View], keep: int = 0) -> list[View]:
    """Views of one shape with as few axes as possible, but at least two. The last `keep` axes stay as they are."""
    split = len(views[0].shape) - keep
    sizes, all_strides = merge_axes(views[0].shape[:split], [view.strides[:split] for view in views])
    missing = max(2 - keep - len(sizes), 0)
    result = []
    for view, leading in zip(views, all_strides, strict=True):
        shape = (*[1] * missing, *sizes, *view.shape[split:])
        strides = (*[0] * missing, *leading, *view.strides[split:])
        result.append(View(view.buffer, view.dtype, shape, strides, view.offset))
    return result
