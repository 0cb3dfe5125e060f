"""Attention, a few queries at a time, so that their scores never leave the cache."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from splice_fused.generate import bfloats, functions
from splice_fused.generate.code import Code, KernelRoutine, share, unravel
from splice_fused.generate.epilogue import Epilogue, Sink
from splice_fused.generate.tile import RowTiles
from splice_fused.generate.typed import Pointer, Val, iota, woven
from splice_fused.native.abi import TABLE_WIDTH

_LOWEST = -3.4028234663852886e38
_LINE = 16  # Floats in a cache line.
_MAX_PREFETCHED = 1 << 15  # Floats of one head's keys.
FEW_QUERIES = 2
"""Up to this many, as in decoding, K and V are read where they lie. More repay packing them."""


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


class AttentionArguments(NamedTuple):
    """The kernel's first arguments. After them come Q, K and V, and the tiles that are 1, 2 and more vectors wide."""

    heads: Val
    queries: Val
    keys: Val
    blocks: Val
    score_row: Val  # Scratch holds a tile's rows of scores, then K transposed and V, both in panels.
    keys_offset: Val
    values_offset: Val
    queries_offset: Val  # And a tile's queries, if they are rounded.


@dataclass(frozen=True)
class Attention(KernelRoutine):
    """The attention kernel. A task is a block of the queries of one head."""

    scores: Epilogue
    zeroed: str
    paired: bool
    """Whether the tiles take pairs of bfloat16. Scores and their softmax are floats all the same."""
    epilogue: Epilogue

    def emit(self, k: Code) -> None:
        a, q, keys, values = k.arguments(AttentionArguments), k.arguments(Heads), k.arguments(Heads), k.arguments(Heads)
        tiles = k.stack(k.target.tile_vectors + 1, "int64")
        for vectors in range(k.target.tile_vectors):
            tiles[vectors + 1] = k.take()
        scores, sink = self.scores.bind(k), self.epilogue.bind(k)
        batch, head, block = unravel(k.task, [a.heads, a.blocks])
        q, keys, values = (each._replace(data=each.at(batch, head)) for each in (q, keys, values))
        task = _Task(
            k, a, q, keys, values, tiles, scores.at(batch, head), sink.at(batch, head), self.zeroed, self.paired
        )
        k.either(a.queries > FEW_QUERIES, lambda: task.in_tiles(block), lambda: task.directly(block))


@dataclass(frozen=True)
class _Task:
    """Emits one task's work, with every tensor already at the task's head."""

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

    def directly(self, block: Val) -> None:
        """Attend one query at a time, reading K and V where they lie."""
        k, keys, values, row = self.k, self.keys, self.values, self.k.scratch
        with k.loop(*share(self.a.queries, self.a.blocks, block)) as query:
            q = self.q.data + query * self.q.position
            with k.loop(0, self.a.keys) as key:
                total, own = k.var(k.floats(0)), keys.data + key * keys.position
                k.vectors(
                    0,
                    keys.size,
                    lambda i, m: total.set((q + i).load(k.lanes, m).fma((own + i).load(k.lanes, m), total.get)),
                )
                row[key] = total.get.across(operator.add).lane(0)
            statistics = k.stack(k.lanes)
            self._score(query, k.int(0), self.a.keys, row, row, statistics)
            self._softmax(k.int(1), statistics, rounding=False)
            scale, width = statistics.load(), k.target.tile_vectors * k.lanes
            with k.loop(0, values.size, width) as start:
                columns = [start + offset for offset in range(0, width, k.lanes)]
                masks = [k.first_lanes(values.size - at) for at in columns]
                totals = [k.var(k.floats(0)) for _ in columns]
                with k.loop(0, self.a.keys) as key:
                    for at, mask, total in zip(columns, masks, totals, strict=True):
                        value = (values.data + key * values.position + at).load(k.lanes, mask)
                        total.set(value.fma(row[key], total.get))
                sums = k.stack(width)
                for i, total in enumerate(totals):
                    (sums + i * k.lanes).store(total.get)
                self._store(query, start, (start + width).at_most(values.size), sums, scale)

    def in_tiles(self, block: Val) -> None:
        """Pack K and V, and then attend a tile of queries at a time."""
        k, a, width = self.k, self.a, self.k.target.tile_vectors * self.k.lanes
        packed_keys, packed_values = k.scratch + a.keys_offset, k.scratch + a.values_offset
        self._pack_keys(packed_keys, width)
        self._pack_values(packed_values, width)
        depth, length = self._words(self.q.size), self._words(a.keys)
        max_rows = k.target.tile_rows(k.target.tile_vectors)
        tiles, table = RowTiles.of(a.queries, max_rows), k.stack(TABLE_WIDTH, "int64")
        sums, statistics = k.stack(max_rows * width), k.stack(max_rows * k.lanes)
        # Packing would wait for memory, so the next head's K and V are fetched bit by bit, if the cache has room.
        next_keys = (a.keys * self.keys.size > _MAX_PREFETCHED).select(k.int(0), a.keys)
        with k.loop(*share(tiles.count, a.blocks, block)) as tile:
            first = tiles.start(tile)
            count = tiles.start(tile + 1) - first

            def multiply(rows: Pointer, stride: Val, depth: Val, panel: Pointer, columns: Val) -> None:
                table.store(iota(k.builder, TABLE_WIDTH) * (stride * 4) + rows.address())
                k.call(self.tiles[columns // k.lanes], count, table, 1, depth, panel, sums, 0, panel, 0)

            queries, stride = self._queries(first, count)
            self._prefetch(self.q, first + count, first + count + max_rows)
            coming = share(next_keys, tiles.count, tile)
            with k.loop(0, a.keys, width) as start:
                columns, stop = self._panel_width(a.keys - start, width), (start + width).at_most(a.keys)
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
            self._softmax(count, statistics, self.paired)
            self._prefetch(self.values.of_next_head(), *coming)
            with k.loop(0, self.values.size, width) as start:
                columns = self._panel_width(self.values.size - start, width)
                multiply(k.scratch, a.score_row, length, packed_values + start * length, columns)
                with k.loop(0, count) as i:
                    self._store(
                        first + i,
                        start,
                        (start + width).at_most(self.values.size),
                        sums + i * columns,
                        statistics[i * k.lanes],
                    )

    def _prefetch(self, heads: Heads, first: Val, end: Val) -> None:
        with self.k.loop(first, end) as position, self.k.loop(0, heads.size, _LINE) as at:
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

    def _pack_values(self, target: Pointer, width: int) -> None:
        k, values, length = self.k, self.values, self._words(self.a.keys)
        with k.loop(0, length) as word, k.loop(0, values.size, k.lanes) as at:
            start, key = at & -width, word * 2 if self.paired else word
            row = values.data + key * values.position + at
            vector = row.load(k.lanes, k.first_lanes(values.size - at))
            if self.paired:
                left = (key + 1 < self.a.keys).select(values.size - at, 0)
                vector = bfloats.side_by_side(
                    k.target, vector, (row + values.position).load(k.lanes, k.first_lanes(left))
                )
            (target + start * length + word * self._panel_width(values.size - start, width) + (at - start)).store(
                vector
            )

    def _score(self, query: Val, start: Val, stop: Val, products: Pointer, row: Pointer, peak: Pointer) -> None:
        """Store a query's scores for the keys from `start` to `stop` in `row`, and keep their running maximum in
        `peak`.

        Lanes beyond the last key get -inf, so that the softmax needs no mask.
        """
        k, formula = self.k, self.scores.at(query)
        highest = k.var((start > 0).select(peak.load(k.lanes), _LOWEST if self.zeroed == "masked" else -math.inf))

        def store(at: Val, mask: Val | None) -> None:
            score = formula.value(at, mask, (products + (at - start)).load(k.lanes))
            where = row + at
            if mask is not None:
                score = mask.select(score, -math.inf)
            where.store(score)
            highest.set(highest.get.at_least(score))

        k.unrolled(start, stop, k.target.tile_vectors, store)
        peak.store(highest.get)

    def _softmax(self, count: Val, statistics: Pointer, rounding: bool) -> None:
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
            with k.loop(0, self.a.keys, k.lanes) as at:
                power = functions.exp_nonpositive((row + at).load(k.lanes) - highest)
                stored = bfloats.rounded(k.target, power) if rounding else power
                (row.view(stored.dtype) + at).store(stored)
                total.add(power)
            own.store(total.get)
        with rows() as (row, own):
            scale = 1 / own.load(k.lanes).across(operator.add).lane(0)
            if self.zeroed == "nan":
                with k.when(~scale.equals(scale)), k.loop(0, self.a.keys, k.lanes) as at:
                    (row + at).store(k.floats(0))
            kept = scale < math.inf if self.zeroed == "nan" else ~scale.equals(math.inf)
            own.store(kept.select(scale, 0))

    def _store(self, query: Val, start: Val, stop: Val, sums: Pointer, scale: Val) -> None:
        k, row = self.k, self.sink.at(query)
        k.vectors(start, stop, lambda at, mask: row.store(at, mask, (sums + (at - start)).load(k.lanes) * scale))
