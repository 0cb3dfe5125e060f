"""Attention for one or two queries, as in decoding. Its time is that of reading K and V, once and where they lie.

Threads share the keys in chunks, and each chunk serves all the heads of its group. A chunk's part of a result is its
highest score, the sum of its exponentials, and its weighted values. A second step joins the parts.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from splice_fused.generate import functions
from splice_fused.generate.attention import LINE, LOWEST, Ends, Heads, counts
from splice_fused.generate.code import Code, KernelRoutine, unravel
from splice_fused.generate.epilogue import Epilogue, Sink
from splice_fused.generate.typed import Pointer, Val, lane_sums

FEW_QUERIES = 2
"""More than this many repay packing K and V."""
CHUNK = 256
"""Keys. It is fixed, so that results do not depend on the threads."""
HEADER = LINE
"""The floats of a part before its values."""

_STRIDE = 16  # Values that all the heads visit in turn. They stay in L1.
_AHEAD = 32  # Positions.
_VECTORS = 4


class PartArguments(NamedTuple):
    """The first step's first arguments. Then come Q, K and V, any ends, and the scores'."""

    groups: Val
    group: Val
    queries: Val
    keys: Val
    chunks: Val
    parts: Pointer  # As [batch][head][query][chunk][part].
    part: Val


@dataclass(frozen=True)
class Attention(KernelRoutine):
    """A task is a chunk of the keys of one group. Scratch holds a row of scores for each of its heads and queries."""

    scores: Epilogue
    has_ends: bool

    def emit(self, k: Code) -> None:
        a, q, keys, values = k.arguments(PartArguments), k.arguments(Heads), k.arguments(Heads), k.arguments(Heads)
        ends = k.arguments(Ends) if self.has_ends else None
        scores = self.scores.bind(k)
        batch, group, chunk = unravel(k.task, [a.groups, a.chunks])
        needed = ends.among(k, batch, k.int(0), a.queries, a.keys) if ends else a.keys
        first_head, start = group * a.group, chunk * CHUNK
        keys, values = (each._replace(data=each.at(batch, first_head)) for each in (keys, values))
        parts = a.parts + ((batch * a.groups * a.group + first_head) * a.queries * a.chunks + chunk) * a.part
        task = _Chunk(k, a, batch, first_head, start, (start + CHUNK).at_most(needed), parts)
        task.score(q, keys, values, scores)
        task.exponentiate()
        task.weigh(values)


@dataclass(frozen=True)
class _Chunk:
    k: Code
    a: PartArguments
    batch: Val
    first_head: Val
    start: Val
    stop: Val
    """It may be before `start`."""
    parts: Pointer

    @contextmanager
    def _rows(self) -> Iterator[tuple[Val, Val, Val]]:
        """Loop over the group's heads and queries, and give their number too."""
        with self.k.loop(0, self.a.group) as head, self.k.loop(0, self.a.queries) as query:
            yield head * self.a.queries + query, self.first_head + head, query

    def _scores(self, row: Val) -> Pointer:
        """The row's scores, by the keys' own numbers."""
        return self.k.scratch + (row * CHUNK - self.start)

    def _part(self, row: Val) -> Pointer:
        return self.parts + row * self.a.chunks * self.a.part

    def _prefetch(self, heads: Heads, first: Val, count: int, row: Val) -> None:
        """Ask for this row's share of so many positions, so that the requests are spread over the work."""
        with self.k.loop(row, count, self.a.group * self.a.queries) as i, self.k.loop(0, heads.size, LINE) as at:
            (heads.data + (first + i) * heads.position + at).prefetch(nearest=True)

    def score(self, q: Heads, keys: Heads, values: Heads, scores: Sink) -> None:
        k = self.k
        with k.loop(self.start, self.stop, k.lanes) as first, self._rows() as (row, head, query):
            ahead = first + _AHEAD
            k.either(
                ahead < self.stop,
                lambda: self._prefetch(keys, ahead, k.lanes, row),
                lambda: self._prefetch(values, self.start + ahead - self.stop, k.lanes, row),
            )
            own = q.at(self.batch, head) + query * q.position
            rows = [keys.data + (first + i).at_most(self.stop - 1) * keys.position for i in range(k.lanes)]
            totals = [k.var(k.floats(0)) for _ in rows]

            def add(at: Val, mask: Val | None) -> None:
                factor = (own + at).load(k.lanes, mask)
                for total, key in zip(totals, rows, strict=True):
                    total.set(factor.fma((key + at).load(k.lanes, mask), total.get))

            k.vectors(0, keys.size, add)
            mask = k.first_lanes(self.stop - first)
            score = scores.at(self.batch, head, query).value(first, mask, lane_sums([each.get for each in totals]))
            (self._scores(row) + first).store(mask.select(score, -math.inf))

    def exponentiate(self) -> None:
        k = self.k
        with self._rows() as (row, _, _):
            own, peak, total = self._scores(row), k.var(k.floats(-math.inf)), k.var(k.floats(0))
            with k.loop(self.start, self.stop, k.lanes) as at:
                peak.set(peak.get.at_least((own + at).load(k.lanes)))
            highest = peak.get.across(Val.at_least)
            with k.loop(self.start, self.stop, k.lanes) as at:
                power = functions.exp_nonpositive((own + at).load(k.lanes) - highest.at_least(LOWEST))
                (own + at).store(power)
                total.add(power)
            part = self._part(row)
            part[0], part[1] = highest.lane(0), total.get.across(operator.add).lane(0)
            with k.loop(HEADER, self.a.part, k.lanes) as at:
                (part + at).store(k.floats(0))

    def weigh(self, values: Heads) -> None:
        k, width = self.k, _VECTORS * self.k.lanes
        whole = values.size & -width
        with k.loop(self.start, self.stop, _STRIDE) as first, self._rows() as (row, _, _):
            self._prefetch(values, first + _AHEAD, _STRIDE, row)
            weights, sums, end = self._scores(row), self._part(row) + HEADER, (first + _STRIDE).at_most(self.stop)

            def add(at: Val, mask: Val | None, vectors: int = 1) -> None:
                columns = [at + i * k.lanes for i in range(vectors)]
                totals = [k.var(k.floats(0)) for _ in columns]
                with k.loop(first, end) as key:
                    for column, total in zip(columns, totals, strict=True):
                        value = (values.data + key * values.position + column).load(k.lanes, mask)
                        total.set(value.fma(weights[key], total.get))
                for column, total in zip(columns, totals, strict=True):
                    (sums + column).store((sums + column).load(k.lanes) + total.get)

            with k.loop(0, whole, width) as at:
                add(at, None, _VECTORS)
            k.vectors(whole, values.size, add)


class JoinArguments(NamedTuple):
    """The second step's first arguments."""

    heads: Val
    queries: Val
    chunks: Val
    parts: Pointer
    part: Val
    size: Val


@dataclass(frozen=True)
class JoinChunks(KernelRoutine):
    """A task is one sequence. Scratch holds a weight for each chunk."""

    zeroed: str
    epilogue: Epilogue

    def emit(self, k: Code) -> None:
        a, sink = k.arguments(JoinArguments), self.epilogue.bind(k)
        with k.loop(0, a.heads) as head, k.loop(0, a.queries) as query:
            parts = a.parts + ((k.task * a.heads + head) * a.queries + query) * a.chunks * a.part
            scale = self._weigh(k, a, parts)
            is_kept, row = counts(scale, self.zeroed), sink.at(k.task, head, query)

            def store(at: Val, mask: Val | None) -> None:
                total = k.var(k.floats(0))
                with k.loop(0, a.chunks) as chunk:
                    total.set((parts + chunk * a.part + HEADER + at).load(k.lanes).fma(k.scratch[chunk], total.get))
                row.store(at, mask, is_kept.select(total.get * scale, 0))

            k.short_vectors(0, a.size, store)

    def _weigh(self, k: Code, a: JoinArguments, parts: Pointer) -> Val:
        """Note each chunk's weight, and give one over the sum of all exponentials."""
        peak, total = k.var(k.floats(LOWEST if self.zeroed == "masked" else -math.inf)), k.var(k.floats(0))
        with k.loop(0, a.chunks) as chunk:
            peak.set(peak.get.at_least(parts[chunk * a.part]))
        with k.loop(0, a.chunks) as chunk:
            weight = functions.exp_nonpositive(peak.get.like(parts[chunk * a.part]) - peak.get)
            k.scratch[chunk] = weight.lane(0)
            total.set(weight.fma(parts[chunk * a.part + 1], total.get))
        return 1 / total.get.lane(0)
