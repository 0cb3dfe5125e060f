"""Linear attention. The columns of a head's matrix are independent, so a task takes a few through all tokens."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from splice_fused.generate.code import Code, KernelRoutine, Var, unravel
from splice_fused.generate.typed import Pointer, Val

VECTORS = 4
"""Of columns in a task: as many sums as hide the latency of a multiplication."""


class MemoryArguments(NamedTuple):
    """Dense tensors, as the primitive has them."""

    queries: Pointer
    keys: Pointer
    factors: Pointer
    values: Pointer
    first: Pointer
    rates: Pointer
    output: Pointer
    batch: Val
    tokens: Val
    heads: Val
    group: Val
    size: Val
    columns: Val


@dataclass(frozen=True)
class Memory(KernelRoutine):
    """The kernel. Scratch holds its columns of the matrix."""

    corrects: bool
    """Whether a token writes only what the matrix lacks of its value."""

    def emit(self, k: Code) -> None:
        a, width = k.arguments(MemoryArguments), VECTORS * k.lanes
        item, head, block = unravel(k.task, [a.heads, a.columns.ceil_div(width)])
        starts = [block * width + i * k.lanes for i in range(VECTORS)]
        parts = [(start, k.first_lanes(a.columns - start)) for start in starts]
        own = (item * a.heads + head) * a.size * a.columns

        def row(i: Val) -> list[Pointer]:
            return [k.scratch + i * width + j * k.lanes for j in range(VECTORS)]

        def zeros() -> list[Var]:
            return [k.var(k.floats(0)) for _ in range(VECTORS)]

        with k.loop(0, a.size) as i:
            for place, (start, mask) in zip(row(i), parts, strict=True):
                place.store((a.first + own + i * a.columns + start).load(k.lanes, mask))
        with k.loop(0, a.tokens) as token:
            at = (item * a.tokens + token) * a.heads + head
            key, factors, held = a.keys + at * a.size, a.factors + at * a.size, zeros()
            written = [(a.values + at * a.columns + start).load(k.lanes, mask) for start, mask in parts]
            if self.corrects:
                with k.loop(0, a.size) as i:
                    weight = key[i] * factors[i]
                    for place, total in zip(row(i), held, strict=True):
                        total.set(place.load(k.lanes).fma(weight, total.get))
                written = [(value - total.get) * a.rates[at] for value, total in zip(written, held, strict=True)]
            with k.loop(0, a.size) as i:
                factor, weight = factors[i], key[i]
                for place, value in zip(row(i), written, strict=True):
                    place.store(value.fma(weight, place.load(k.lanes) * factor))
            with k.loop(at * a.group, (at + 1) * a.group) as query:
                totals = zeros()
                with k.loop(0, a.size) as i:
                    weight = a.queries[query * a.size + i]
                    for place, total in zip(row(i), totals, strict=True):
                        total.set(place.load(k.lanes).fma(weight, total.get))
                for total, (start, mask) in zip(totals, parts, strict=True):
                    (a.output + query * a.columns + start).store(total.get, mask)
        last = a.output + a.batch * a.tokens * a.heads * a.group * a.columns + own
        with k.loop(0, a.size) as i:
            for place, (start, mask) in zip(row(i), parts, strict=True):
                (last + i * a.columns + start).store(place.load(k.lanes), mask)
