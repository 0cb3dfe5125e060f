"""Kernels that deal in indices and sizes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from splice_fused.generate.code import Code, KernelRoutine, share
from splice_fused.generate.combine import combiner
from splice_fused.generate.typed import Pointer, Val
from splice_fused.native.abi import Status

_UNROLL = 8


class GatherArguments(NamedTuple):
    """A gather's arguments. Each of the target's `rows` is one index within one slice of the outer axis."""

    data: Pointer  # As [outer][size][inner], with the last axis dense.
    outer_stride: Val
    stride: Val
    size: Val
    inner: Val
    indices: Pointer
    indices_stride: Val  # From one slice's to the next's. It is 0 if they share them.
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
        first, end = share(a.rows, a.blocks, k.task)
        with k.loop(first // a.positions, end.ceil_div(a.positions)) as outer:
            data, done = a.data.view(self.dtype) + outer * a.outer_stride, outer * a.positions
            indices = a.indices.view(self.index_dtype) + outer * a.indices_stride

            def each(copy: Callable[[Pointer, Val], None]) -> None:
                with k.loop((first - done).at_least(0), (end - done).at_most(a.positions)) as position:
                    index = indices[position].cast("int64")
                    index += (index >> 63) & a.size
                    k.return_if(index.is_outside(a.size), Status.BAD_INDEX)
                    copy(data + index * a.stride, done + position)

            def element(source: Pointer, row: Val) -> None:
                a.target.view(self.dtype)[row] = source.load()

            def whole_row(source: Pointer, row: Val) -> None:
                target = a.target.view(self.dtype) + row * a.inner
                k.vectors(0, a.inner, lambda i, mask: (target + i).store((source + i).load(k.lanes, mask), mask))

            k.either(a.inner.equals(1), lambda: each(element), lambda: each(whole_row))


@dataclass(frozen=True)
class Lookup(KernelRoutine):
    """Translates bytes by a table. Arguments: target, source, table, count, and the number of blocks."""

    def emit(self, k: Code) -> None:
        target, source, table = (k.take().pointer("uint8") for _ in range(3))
        first, end = share(k.take(), k.take(), k.task)
        whole = end - (end - first) % _UNROLL

        def translate(at: Val) -> None:
            target[at] = table[source[at].cast("int64")]

        with k.loop(first, whole, _UNROLL) as start:
            for i in range(_UNROLL):
                translate(start + i)
        with k.loop(whole, end) as at:
            translate(at)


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
    """Writes running sums, products or extremes.

    Arguments: target and source as dense [outer][length][inner], and those three sizes.
    """

    dtype: str
    kind: str

    def emit(self, k: Code) -> None:
        target, source = k.take().pointer(self.dtype), k.take().pointer(self.dtype)
        outer, length, inner = k.take(), k.take(), k.take()
        combine = combiner(self.kind).combine

        def one_by_one(first: Val) -> None:
            total = k.var(source[first])
            target[first] = total.get
            with k.loop(first + 1, first + length) as at:
                total.set(combine(total.get, source[at]))
                target[at] = total.get

        def row_by_row(first: Val) -> None:
            def add(at: Val, mask: Val | None) -> None:
                total = k.var((source + at).load(k.lanes, mask))
                with k.when(row > first):
                    total.set(combine((target + (at - inner)).load(k.lanes, mask), total.get))
                (target + at).store(total.get, mask)

            with k.loop(first, first + length * inner, inner) as row:
                k.short_vectors(row, row + inner, add)

        with k.loop(0, outer * length * inner, length * inner) as first:
            k.either(inner.equals(1), lambda: one_by_one(first), lambda: row_by_row(first))
