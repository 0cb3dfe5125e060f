"""Attention, a few queries at a time, so that their scores never leave the cache."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from splice_fused.generate import bfloats, functions
from splice_fused.generate.code import Code, KernelRoutine, share, unravel
from splice_fused.generate.epilogue import Epilogue, Sink
from splice_fused.generate.tile import RowTiles
from splice_fused.generate.typed import Pointer, Val, iota, woven
from splice_fused.native.abi import TABLE_WIDTH

LOWEST = -3.4028234663852886e38
_INFINITY = 0x7F800000  # Its bits.
LINE = 16  # Floats in a cache line.
_MAX_PREFETCHED = 1 << 15  # Floats of one head's keys.


class Heads(NamedTuple):
    """Q, K or V as [batch][head][position][size]: its address and three strides. The last axis is dense."""

    data: Pointer
    batch: Val
    head: Val
    position: Val
    size: Val
    sharing: Val  # How many heads of the result read each of its heads.

    def at(self, batch: Val, head: Val) -> Pointer:
        return self.data + batch * self.batch + head // self.sharing * self.head

    def of_next_head(self) -> Heads:
        return self._replace(data=self.data + self.head)


class Ends(NamedTuple):
    """For each sequence and query, the first key from which on all are hidden. They may lie outside the keys."""

    data: Pointer
    batch: Val
    query: Val

    def among(self, k: Code, batch: Val, first: Val, end: Val, keys: Val) -> Val:
        """How many keys these queries need: at least one, so that there is a row of scores."""
        last = k.var(1)
        with k.loop(first, end) as query:
            last.set(last.get.at_least(self.data.view("int32")[batch * self.batch + query * self.query].cast("int64")))
        return last.get.at_most(keys)


class AttentionArguments(NamedTuple):
    """The first arguments. Then come Q, K and V, any ends, and the tiles that are 1, 2 and more vectors wide."""

    groups: Val
    group: Val  # Neighbouring heads that share K and V.
    queries: Val
    keys: Val
    blocks: Val
    score_row: Val  # Scratch holds a tile's rows of scores, then K transposed and V, both in panels.
    keys_offset: Val
    values_offset: Val
    queries_offset: Val  # And a tile's queries, if they are rounded.


@dataclass(frozen=True)
class Attention(KernelRoutine):
    """The attention kernel. A task is a share of the queries of one group of heads."""

    scores: Epilogue
    zeroed: str
    has_ends: bool
    paired: bool
    """Whether the tiles take pairs of bfloat16. Scores and their softmax are floats all the same."""
    epilogue: Epilogue

    def emit(self, k: Code) -> None:
        a, q, keys, values = k.arguments(AttentionArguments), k.arguments(Heads), k.arguments(Heads), k.arguments(Heads)
        ends = k.arguments(Ends) if self.has_ends else None
        tiles = k.stack(k.target.tile_vectors + 1, "int64")
        for vectors in range(k.target.tile_vectors):
            tiles[vectors + 1] = k.take()
        scores, sink = self.scores.bind(k), self.epilogue.bind(k)
        batch, group, block = unravel(k.task, [a.groups, a.blocks])
        keys, values = (each._replace(data=each.at(batch, group * a.group)) for each in (keys, values))
        if ends:
            a = a._replace(keys=ends.among(k, batch, k.int(0), a.queries, a.keys))
        task = _Task(k, a, q, keys, values, tiles, scores, sink, self.zeroed, self.paired)
        is_finite = task.pack()

        def needed(first: Val, end: Val) -> Val:
            """A hidden value counts 0 times, which leaves a trace only if it is not finite."""
            return is_finite.select(ends.among(k, batch, first, end, a.keys), a.keys) if ends else a.keys

        with k.loop(group * a.group, (group + 1) * a.group) as head:
            own = q._replace(data=q.at(batch, head))
            replace(task, q=own, scores=scores.at(batch, head), sink=sink.at(batch, head)).attend(block, needed)


@dataclass(frozen=True)
class _Task:
    """Emits one task's work, with K and V at its group. `attend` needs the other tensors at one head."""

    k: Code
    a: AttentionArguments
    q: Heads
    keys: Heads
    values: Heads
    tiles: Pointer
    scores: Sink
    sink: Sink
    zeroed: str
    paired: bool

    def pack(self) -> Val:
        """Pack K and V, and tell whether all values are finite."""
        width = self.k.target.tile_vectors * self.k.lanes
        self._pack_keys(self.k.scratch + self.a.keys_offset, width)
        return self._pack_values(self.k.scratch + self.a.values_offset, width)

    def attend(self, block: Val, needed: Callable[[Val, Val], Val]) -> None:
        """Attend a tile of queries at a time. Blocks take turns at them, since later queries may need more keys."""
        k, a, width = self.k, self.a, self.k.target.tile_vectors * self.k.lanes
        packed_keys, packed_values = k.scratch + a.keys_offset, k.scratch + a.values_offset
        depth, length = self._words(self.q.size), self._words(a.keys)
        max_rows = k.target.tile_rows(k.target.tile_vectors)
        tiles, table = RowTiles.of(a.queries, max_rows), k.stack(TABLE_WIDTH, "int64")
        sums, statistics = k.stack(max_rows * width), k.stack(max_rows * k.lanes)
        # Packing would wait for memory, so the next head's K and V are fetched bit by bit, if the cache has room.
        next_keys = (a.keys * self.keys.size > _MAX_PREFETCHED).select(k.int(0), a.keys)
        with k.loop(block, tiles.count, a.blocks) as tile:
            first = tiles.start(tile)
            count = tiles.start(tile + 1) - first
            seen = needed(first, first + count)

            def multiply(rows: Pointer, stride: Val, depth: Val, panel: Pointer, columns: Val) -> None:
                table.store(iota(k.builder, TABLE_WIDTH) * (stride * 4) + rows.address())
                k.call(self.tiles[columns // k.lanes], count, table, 1, depth, panel, sums, 0, panel, 0)

            queries, stride = self._queries(first, count)
            self._prefetch(self.q, tiles.start(tile + a.blocks), tiles.start(tile + a.blocks + 1))
            coming = share(next_keys, tiles.count, tile)
            with k.loop(0, seen, width) as start:
                columns, stop = self._panel_width(a.keys - start, width), (start + width).at_most(seen)
                multiply(queries, stride, depth, packed_keys + start * self._padded(depth), columns)
                with k.loop(0, count) as i:
                    self._score(
                        first + i,
                        start,
                        stop,
                        sums + i * columns,
                        k.scratch + i * a.score_row,
                        statistics + i * k.lanes,
                    )
            self._prefetch(self.keys.of_next_head(), *coming)
            self._softmax(count, seen, statistics)
            self._prefetch(self.values.of_next_head(), *coming)
            with k.loop(0, self.values.size, width) as start:
                columns = self._panel_width(self.values.size - start, width)
                multiply(k.scratch, a.score_row, self._words(seen), packed_values + start * length, columns)
                with k.loop(0, count) as i:
                    self._store(
                        first + i,
                        start,
                        (start + width).at_most(self.values.size),
                        sums + i * columns,
                        statistics[i * k.lanes],
                    )

    def _prefetch(self, heads: Heads, first: Val, end: Val) -> None:
        with self.k.loop(first, end) as position, self.k.loop(0, heads.size, LINE) as at:
            (heads.data + position * heads.position + at).prefetch(nearest=True)  # Zen 5 drops a burst of others.

    def _padded(self, size: Val) -> Val:
        return (size + (self.k.lanes - 1)) & -self.k.lanes

    def _panel_width(self, left: Val, width: int) -> Val:
        """The width of a panel with `left` columns to go. The last is no wider than it has to be."""
        return self._padded(left).at_most(width)

    def _words(self, count: Val) -> Val:
        """The words that so many numbers of a factor take."""
        return count.ceil_div(2) if self.paired else count

    def _vector(self, row: Pointer, size: Val, at: Val) -> Val:
        """A row of `size` floats as a factor, from the word `at` on. Zeros follow its end."""
        k = self.k
        if not self.paired:
            return (row + at).load(k.lanes, k.first_lanes(size - at))
        floats = [(row + i).load(k.lanes, k.first_lanes(size - i)) for i in (at * 2, at * 2 + k.lanes)]
        return bfloats.one_after_another(k.target, *floats)

    def _queries(self, first: Val, count: Val) -> tuple[Pointer, Val]:
        """A tile's queries as a left factor, and the stride of its rows."""
        k, q = self.k, self.q
        rows = q.data + first * q.position
        if not self.paired:
            return rows, q.position
        target, stride = k.scratch + self.a.queries_offset, self._padded(self._words(q.size))
        with k.loop(0, count) as i, k.loop(0, stride, k.lanes) as at:
            (target + i * stride + at).store(self._vector(rows + i * q.position, q.size, at))
        return target, stride

    def _pack_keys(self, target: Pointer, width: int) -> None:
        k, keys, count, depth = self.k, self.keys, self.a.keys, self._words(self.keys.size)
        with k.loop(0, count, k.lanes) as first, k.loop(0, depth, k.lanes) as at:
            start = first & -width
            rows = [keys.data + (first + i).at_most(count - 1) * keys.position for i in range(k.lanes)]
            columns = self._panel_width(count - start, width)
            where = target + start * self._padded(depth) + at * columns + (first - start)
            for i, vector in enumerate(woven([self._vector(row, keys.size, at) for row in rows])):
                (where + columns * i).store(vector)

    def _pack_values(self, target: Pointer, width: int) -> Val:
        k, values, length = self.k, self.values, self._words(self.a.keys)
        sizes = k.var(k.floats(0, "int32"))  # The largest. As integers, NaN is beyond infinity.

        def noted(vector: Val) -> Val:
            sizes.set(sizes.get.at_least(vector.bits("int32") & 0x7FFFFFFF))
            return vector

        with k.loop(0, length) as word, k.loop(0, values.size, k.lanes) as at:
            start, key = at & -width, word * 2 if self.paired else word
            row = values.data + key * values.position + at
            vector = noted(row.load(k.lanes, k.first_lanes(values.size - at)))
            if self.paired:
                left = (key + 1 < self.a.keys).select(values.size - at, 0)
                vector = bfloats.side_by_side(
                    k.target, vector, noted((row + values.position).load(k.lanes, k.first_lanes(left)))
                )
            (target + start * length + word * self._panel_width(values.size - start, width) + (at - start)).store(
                vector
            )
        return ~(sizes.get >= _INFINITY).any()

    def _score(self, query: Val, start: Val, stop: Val, products: Pointer, row: Pointer, peak: Pointer) -> None:
        """Store a query's scores for the keys from `start` to `stop` in `row`, and keep their running maximum in
        `peak`.

        Lanes beyond the last key get -inf, so that the softmax needs no mask.
        """
        k, formula = self.k, self.scores.at(query)
        highest = k.var((start > 0).select(peak.load(k.lanes), LOWEST if self.zeroed == "masked" else -math.inf))

        def store(at: Val, mask: Val | None) -> None:
            score = formula.value(at, mask, (products + (at - start)).load(k.lanes))
            where = row + at
            if mask is not None:
                score = mask.select(score, -math.inf)
            where.store(score)
            highest.set(highest.get.at_least(score))

        k.unrolled(start, stop, k.target.tile_vectors, store)
        peak.store(highest.get)

    def _softmax(self, count: Val, keys: Val, statistics: Pointer) -> None:
        """Turns scores into exponentials, perhaps rounded, and each row's vector of peaks into one over their sum.

        The loops are apart so that the rows' long chains of dependent steps overlap.
        """
        k = self.k

        @contextmanager
        def rows() -> Iterator[tuple[Pointer, Pointer]]:
            with k.loop(0, count) as i:
                yield k.scratch + i * self.a.score_row, statistics + i * k.lanes

        with rows() as (_, own):
            own.store(own.load(k.lanes).across(Val.at_least))
        with rows() as (row, own):
            highest, total = own.load(k.lanes), k.var(k.floats(0))
            with k.loop(0, keys, k.lanes) as at:
                power = functions.exp_nonpositive((row + at).load(k.lanes) - highest)
                stored = bfloats.rounded(k.target, power) if self.paired else power
                (row.view(stored.dtype) + at).store(stored)
                total.add(power)
            own.store(total.get)
        with rows() as (row, own):
            scale = 1 / own.load(k.lanes).across(operator.add).lane(0)
            if self.zeroed == "nan":
                with k.when(~scale.equals(scale)), k.loop(0, keys, k.lanes) as at:
                    (row + at).store(k.floats(0))
            own.store(counts(scale, self.zeroed).select(scale, 0))

    def _store(self, query: Val, start: Val, stop: Val, sums: Pointer, scale: Val) -> None:
        k, row = self.k, self.sink.at(query)
        k.vectors(start, stop, lambda at, mask: row.store(at, mask, (sums + (at - start)).load(k.lanes) * scale))


def counts(scale: Val, zeroed: str) -> Val:
    """Whether a row of the softmax counts, from one over the sum of its exponentials."""
    return scale < math.inf if zeroed == "nan" else ~scale.equals(math.inf)
