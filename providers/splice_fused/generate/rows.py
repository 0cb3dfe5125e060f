"""Kernels that go row by row: maps, and what needs a statistic of each row (reductions, softmax, norms).

Rows are counted over any number of leading axes. Their arguments start with RowArguments, then the extents of
all those axes but the first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from splice_fused.generate import doubles, functions
from splice_fused.generate.code import Code, KernelRoutine, Var, share, unravel
from splice_fused.generate.combine import SUM, TERMS_PER_BLOCK, Combiner, combiner
from splice_fused.generate.epilogue import Epilogue, Sink
from splice_fused.generate.typed import Pointer, Val, woven

_CHUNK = 64  # Columns are shared out in multiples of this, so that no two threads write one cache line.
_CHAINS = 4  # Sums of a dot product that grow side by side, since each addition waits for the last.


class RowArguments(NamedTuple):
    """The size of the work, and the blocks that it is cut into."""

    rows: Val
    columns: Val
    row_blocks: Val
    column_blocks: Val


@contextmanager
def _each_row(k: Code, a: RowArguments, extents: list[Val], block: Val) -> Iterator[list[Val]]:
    with k.positions(*share(a.rows, a.row_blocks, block), extents) as (_, indices):
        yield indices


@dataclass(frozen=True)
class Map(KernelRoutine):
    """The kernel that only evaluates its epilogue. A task is a block of rows by a block of columns."""

    epilogue: Epilogue

    def emit(self, k: Code) -> None:
        a, extents = k.arguments(RowArguments), [k.take() for _ in range(self.epilogue.rank - 1)]
        sink = self.epilogue.bind(k)
        row_block, column_block = unravel(k.task, [a.column_blocks])
        first, end = share(a.columns.ceil_div(_CHUNK), a.column_blocks, column_block)
        with _each_row(k, a, extents, row_block) as indices:
            row, stop = sink.at(*indices), (end * _CHUNK).at_most(a.columns)
            usually_few = self.epilogue.tensors[0].dtype in ("int64", "bool")  # Indices and masks.
            (k.short_vectors if usually_few else k.vectors)(first * _CHUNK, stop, row.store)


@dataclass(frozen=True)
class Weave(KernelRoutine):
    """A map whose output interleaves each `ways` rows, element by element, as upsampling does.

    A row of its arguments stands for so many of the epilogue's.
    """

    ways: int
    epilogue: Epilogue

    def emit(self, k: Code) -> None:
        a, extents = k.arguments(RowArguments), [k.take() for _ in range(self.epilogue.rank - 2)]
        sink = self.epilogue.bind(k)
        with _each_row(k, a, extents, k.task) as indices:
            rows = sink.at(*indices)

            def store(column: Val, mask: Val | None) -> None:
                values = woven([rows.at(k.int(way)).value(column, mask) for way in range(self.ways)])
                for i, value in enumerate(values):
                    start = column * self.ways + i * k.lanes
                    inside = None if mask is None else k.first_lanes(a.columns * self.ways - start)
                    (rows.bases[0] + start).store(value, inside)

            k.vectors(0, a.columns, store)


@dataclass(frozen=True)
class _Row:
    """One row of the input, and where its results go."""

    k: Code
    data: Pointer
    length: Val
    sink: Sink

    @property
    def real(self) -> str:
        """The type that it is computed in."""
        return "float64" if self.data.dtype == "float64" else "float32"

    def load(self, column: Val, mask: Val | None) -> Val:
        return (self.data + column).load(self.k.lanes, mask).cast(self.real)

    def fold(self, how: Combiner, term: Callable[[Val, Val], Val] = lambda x, _: x) -> Val:
        """Combine `term(vector, column)` over the row. The result stands in every lane."""
        k, block = self.k, TERMS_PER_BLOCK * self.k.lanes
        total = k.var(k.floats(how.neutral, self.real))
        with k.loop(0, self.length, block) as start:
            part = k.var(k.floats(how.neutral, self.real))

            def add(column: Val, mask: Val | None) -> None:
                value = term(self.load(column, mask), column)
                part.set(how.combine(part.get, value if mask is None else mask.select(value, how.neutral)))

            k.vectors(start, (start + block).at_most(self.length), add)
            total.set(how.combine(total.get, part.get))
        return total.get.across(how.combine)

    def mean(self, term: Callable[[Val, Val], Val] = lambda x, _: x) -> Val:
        return self.fold(SUM, term) / self.length.cast(self.real)

    def write(self, result: Callable[[Val, Val], Val]) -> None:
        """Store `result(vector, column)` for each vector of the row, through the epilogue."""

        def store(column: Val, mask: Val | None) -> None:
            self.sink.store(column, mask, result(self.load(column, mask), column))

        self.k.vectors(0, self.length, store)


_PEAK = Combiner(-math.inf, Val.at_least)  # It may miss a NaN, which the sum of the exponentials then carries.


def _softmax(row: _Row) -> None:
    k, peak, powers = row.k, row.fold(_PEAK), row.k.scratch.view(row.real)
    exp = doubles.exp if row.real == "float64" else functions.exp_nonpositive

    def power(x: Val, column: Val) -> Val:
        value = exp((x - peak).at_most(0))
        (powers + column).store(value)
        return value

    scale = 1 / row.fold(SUM, power)
    row.write(lambda _, column: (powers + column).load(k.lanes) * scale)


def _log_softmax(row: _Row) -> None:
    """x - peak - log(sum), with the peak's own 1 kept out of the sum, so that a result near 0 keeps its digits."""
    peak = row.fold(_PEAK)
    exp, log = (doubles.exp, doubles.log) if row.real == "float64" else (functions.exp_nonpositive, functions.log)
    peaks = row.fold(SUM, lambda x, _: (x - peak).equals(0).cast(row.real))
    rest = row.fold(SUM, lambda x, _: (x - peak >= 0).select(x.like(0), exp(x - peak)))
    shift = functions.log1p(rest + (peaks - 1), log)
    row.write(lambda x, _: x - peak - shift)


def _normalize(row: _Row, epsilon: Val, centre: bool) -> None:
    mean = row.mean() if centre else row.k.floats(0)
    scale = 1 / (row.mean(lambda x, _: (x - mean) * (x - mean)) + epsilon).call("sqrt")
    row.write(lambda x, _: (x - mean) * scale)


def _dot(row: _Row, other: Pointer) -> Val:
    k, stretch = row.k, _CHAINS * row.k.lanes
    totals, whole = [k.var(k.floats(0, row.real)) for _ in range(_CHAINS)], row.length & -stretch

    def add(column: Val, mask: Val | None, total: Var = totals[0]) -> None:
        total.set(row.load(column, mask).fma((other + column).load(k.lanes, mask), total.get))

    with k.loop(0, whole, stretch) as start:
        for i, total in enumerate(totals):
            add(start + i * k.lanes, None, total)
    k.vectors(whole, row.length, add)
    return reduce(Val.__add__, (total.get for total in totals)).across(Val.__add__)


def _at(start: Pointer, strides: list[Val], indices: list[Val]) -> Pointer:
    for index, stride in zip(indices, strides, strict=True):
        start += index * stride
    return start


@dataclass(frozen=True)
class Rows(KernelRoutine):
    """The kernel of reductions, softmax, norms and dot products. A task is a block of rows.

    After the extents come the input's address, its stride for each leading axis, and the bits of epsilon. For
    the kind `dot`, the other factor's address and strides follow.
    """

    kind: str
    dtype: str
    epilogue: Epilogue

    def emit(self, k: Code) -> None:
        a, extents = k.arguments(RowArguments), [k.take() for _ in range(self.epilogue.rank - 1)]
        data, strides = k.take().pointer(self.dtype), [k.take() for _ in range(self.epilogue.rank)]
        epsilon = k.take().cast("int32").bits("float32")
        other = (k.take().pointer(self.dtype), [k.take() for _ in strides]) if self.kind == "dot" else None
        sink = self.epilogue.bind(k)
        with _each_row(k, a, extents, k.task) as indices:
            row = _Row(k, _at(data, strides, indices), a.columns, sink.at(*indices))
            if other:
                row.sink.store_first(_dot(row, _at(*other, indices)))
            elif self.kind == "softmax":
                _softmax(row)
            elif self.kind == "log_softmax":
                _log_softmax(row)
            elif self.kind in ("layer", "rms"):
                _normalize(row, epsilon, centre=self.kind == "layer")
            else:
                result = row.mean() if self.kind == "mean" else row.fold(combiner(self.kind))
                row.sink.store_first(result)


@dataclass(frozen=True)
class Turn(KernelRoutine):
    """Copies matrices whose source has dense columns and whose target dense rows, by squares in registers.

    Arguments: the number of strips of rows and of blocks of them; the extents of the leading axes but the first; rows
    and columns; then for target and source the address, the leading strides, and the stride that is not 1.
    """

    leading: int

    def emit(self, k: Code) -> None:
        strips, blocks, extents = k.take(), k.take(), [k.take() for _ in range(self.leading - 1)]
        rows, columns = k.take(), k.take()
        sides = [(k.take().pointer(), [k.take() for _ in range(self.leading)], k.take()) for _ in range(2)]
        with k.positions(*share(strips, blocks, k.task), [*extents, rows.ceil_div(k.lanes)]) as (_, (*indices, strip)):
            (target, row_stride), (source, column_stride) = (
                (base + reduce(Val.__add__, map(Val.__mul__, indices, strides)), stride)
                for base, strides, stride in sides
            )
            first, square = strip * k.lanes, k.stack(k.lanes * k.lanes)
            source, target, count = source + first, target + first * row_stride, (rows - first).at_most(k.lanes)
            whole = count.equals(k.lanes).select(columns & -k.lanes, 0)
            with k.loop(0, whole, k.lanes) as start:
                vectors = [(source + (start + i) * column_stride).load(k.lanes) for i in range(k.lanes)]
                for i, row in enumerate(woven(vectors)):
                    (target + row_stride * i + start).store(row)
            with k.loop(whole, columns, k.lanes) as start:
                places = [source + (start + i).at_most(columns - 1) * column_stride for i in range(k.lanes)]
                for i, row in enumerate(woven([each.load(k.lanes, k.first_lanes(count)) for each in places])):
                    (square + i * k.lanes).store(row)
                with k.loop(0, count) as at:
                    row = (square + at * k.lanes).load(k.lanes)
                    k.store_part(target + at * row_stride + start, row, columns - start)
