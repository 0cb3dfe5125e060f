"""Kernels that deal in indices and sizes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from splice_fused.generate.code import Code, KernelRoutine, Status, share
from splice_fused.generate.combine import combiner
from splice_fused.generate.typed import Pointer, Val


class GatherArguments(NamedTuple):
    """A gather's arguments. Each of the target's `rows` is one index within one slice of the outer axis."""

    data: Pointer  # As [outer][size][inner], with the last axis dense.
    outer_stride: Val
    stride: Val
    size: Val
    inner: Val
    indices: Pointer
    positions: Val
    target: Pointer
    rows: Val
    blocks: Val


@dataclass(frozen=True)
class Gather(KernelRoutine):
    """Copies the rows that the indices number, and fails on an index that is out of range."""

    dtype: str
    index_dtype: str

    def emit(self, k: Code) -> None:
        a = k.arguments(GatherArguments)
        with k.positions(*share(a.rows, a.blocks, k.task), [a.positions]) as (row, (outer, position)):
            index = a.indices.view(self.index_dtype)[position].cast("int64")
            index = (index < 0).select(index + a.size, index)
            k.return_if((index < 0) | (index >= a.size), Status.BAD_INDEX)
            source = a.data.view(self.dtype) + outer * a.outer_stride + index * a.stride
            target = a.target.view(self.dtype) + row * a.inner
            k.either(
                a.inner.equals(1),
                lambda: target.store(source.load()),
                lambda: k.vectors(
                    0, a.inner, lambda i, mask: (target + i).store((source + i).load(k.lanes, mask), mask)
                ),
            )


@dataclass(frozen=True)
class Count(KernelRoutine):
    """Writes start, start + step, and so on. Arguments: target, count, start, step."""

    dtype: str

    def emit(self, k: Code) -> None:
        target, count, start, step = k.take().pointer(self.dtype), k.take(), k.take(), k.take()
        with k.loop(0, count) as i:
            target[i] = (start + i * step).cast(self.dtype)


@dataclass(frozen=True)
class Sizes(KernelRoutine):
    """Writes its own arguments to a tensor. Arguments: target, count, and that many values."""

    def emit(self, k: Code) -> None:
        target, count = k.take().pointer("int64"), k.take()
        with k.loop(0, count) as i:
            target[i] = k.parameters[0].pointer("int64")[i + 2]


@dataclass(frozen=True)
class Scatter(KernelRoutine):
    """Overwrites some rows of a matrix, or combines them with others, in order.

    Arguments: target, row numbers that are already checked, their count, the rows, and a row's length.
    """

    dtype: str
    kind: str

    def emit(self, k: Code) -> None:
        target, places, count = k.take().pointer(self.dtype), k.take().pointer("int64"), k.take()
        rows, length = k.take().pointer(self.dtype), k.take()

        def update(to: Pointer, source: Pointer, lanes: int = 0, mask: Val | None = None) -> None:
            value = source.load(lanes, mask)
            to.store(value if self.kind == "none" else combiner(self.kind).combine(to.load(lanes, mask), value), mask)

        with k.loop(0, count) as row:
            to, source = target + places[row] * length, rows + row * length
            k.either(
                length.equals(1),
                lambda: update(to, source),
                lambda: k.vectors(0, length, lambda i, mask: update(to + i, source + i, k.lanes, mask)),
            )


@dataclass(frozen=True)
class Running(KernelRoutine):
    """Writes running sums or extremes.

    Arguments: target and source as dense [outer][length][inner], and those three sizes.
    """

    dtype: str
    kind: str

    def emit(self, k: Code) -> None:
        target, source = k.take().pointer(self.dtype), k.take().pointer(self.dtype)
        outer, length, inner = k.take(), k.take(), k.take()
        with k.loop(0, outer * length) as row, k.loop(row * inner, (row + 1) * inner) as at:
            total = k.var(source[at])
            with k.when(row % length > 0):
                total.set(combiner(self.kind).combine(target[at - inner], total.get))
            target[at] = total.get
