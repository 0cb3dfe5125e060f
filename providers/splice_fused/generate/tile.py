"""The register tile: the inner loop of every product and convolution."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from splice_fused.generate.code import Code
from splice_fused.generate.formats import PLAIN, Format
from splice_fused.generate.typed import Pointer, Val
from splice_fused.native.abi import FEW_ROWS, TABLE_WIDTH

_UNROLL = 2
_BYTES_PER_PREFETCH = 256  # Of weights used. With four tiles to a panel, that asks for every line of the next one.
_STREAMS = 4  # One core reads a tenth faster from several places at once.
_IN_FLIGHT = 4096  # Bytes, over all streams: what memory delivers within its latency, and some more.

Advance = Callable[[Pointer, list[Pointer]], None]
"""Multiplies one unit of weights by the rows from the given places on."""


@dataclass(frozen=True)
class Tile:
    """sums[row] (+)= the sum over taps and i < depth of table[tap][row][i] * weights[tap][i].

    The table holds each row's address, so one routine serves matrices, strided and padded windows, and Winograd.
    A row of `weights` or `sums` is `vectors` registers wide. Meanwhile the tile prefetches from `ahead`, moving on
    by `pace` bytes per step of depth, so that cold weights arrive while earlier ones are being used.

    Parameters: rows, table, taps, depth, weights, sums, whether to add to the sums, ahead, pace.
    """

    vectors: int
    format: Format = PLAIN
    streaming: bool = False
    """Whether it is the variant for FEW_ROWS and one tap, which prefetches its own weights and ignores `ahead`."""
    parameters: ClassVar[int] = 9

    def emit(self, k: Code) -> None:
        max_rows = FEW_ROWS if self.streaming else self.format.tile_rows(k.target, self.vectors)
        for rows in range(max_rows, 0, -1):
            wanted = k.parameters[0].equals(rows)
            with k.when(wanted):
                self._emit_rows(k, rows)
            k.return_if(wanted, 0)

    def _emit_rows(self, k: Code, rows: int) -> None:
        sums, resume = k.parameters[5].pointer(self.format.word), k.parameters[6] > 0
        totals = [[k.var(k.floats(0, self.format.word)) for _ in range(self.vectors)] for _ in range(rows)]
        slots = [(total, sums + i * k.lanes) for i, total in enumerate(total for row in totals for total in row)]
        with k.when(resume):
            for total, where in slots:
                total.set(where.load(k.lanes))
        blocks = self.format.kind == "blocks"  # Unpacking them takes so long that the CPU does not read ahead unasked.
        plain = k.target.prefers_one_stream and not blocks
        streams = 1 if plain or blocks else _STREAMS
        distance = _IN_FLIGHT // streams if self.streaming and not plain else 0

        def advance(weights: Pointer, inputs: list[Pointer]) -> None:
            self.format.multiply(k, weights, inputs, totals, distance)

        if self.streaming:
            self._stream(k, rows, streams, advance)
        else:
            self._walk(k, rows, advance)
        for total, where in slots:
            where.store(total.get)

    def _walk(self, k: Code, rows: int, advance: Advance) -> None:
        """Go through the taps and the depth in order, prefetching from `ahead`."""
        _, table, taps, depth, first_weights, _, _, first_ahead, pace = k.parameters
        unit, unit_bytes = self.format.unit, self.format.unit_bytes(self.vectors * k.lanes)
        weights, ahead = k.var(first_weights), k.var(first_ahead)

        def units(inputs: list[Pointer], start: Val, count: int) -> None:
            period = min(count, max(1, _BYTES_PER_PREFETCH // unit_bytes))
            for i in range(count):
                advance(weights.get.pointer("uint8") + i * unit_bytes, [row + start + i for row in inputs])
                if i % period == 0:
                    ahead.get.pointer().prefetch()
                    ahead.add(pace * (period * unit))
            weights.add(count * unit_bytes)

        # Rows are dealt out evenly, so all but the smallest products use only the two tallest tiles.
        unroll = _UNROLL if unit == 1 and rows >= self.format.tile_rows(k.target, self.vectors) - 1 else 1
        whole = depth & -unroll
        with k.loop(0, taps) as tap:
            inputs = [table.pointer("int64")[tap * TABLE_WIDTH + row].pointer(self.format.word) for row in range(rows)]
            with k.loop(0, whole, unroll * unit) as i:
                units(inputs, i, unroll)
            if unroll > 1:
                with k.loop(whole, depth) as i:
                    units(inputs, i, 1)

    def _stream(self, k: Code, rows: int, streams: int, advance: Advance) -> None:
        """Go through the depth at several places at once."""
        _, table, _, depth, weights, *_ = k.parameters
        inputs, units = (
            [table.pointer("int64")[row].pointer(self.format.word) for row in range(rows)],
            depth // self.format.unit,
        )

        def at(unit: Val) -> None:
            start = weights.pointer("uint8") + unit * self.format.unit_bytes(self.vectors * k.lanes)
            advance(start, [row + unit * self.format.unit for row in inputs])

        length = units // streams
        with k.loop(0, length) as i:
            for stream in range(streams):
                at(i + length * stream)
        if streams > 1:
            with k.loop(length * streams, units) as i:
                at(i)


@dataclass(frozen=True)
class RowTiles:
    """Rows dealt out to as few tiles as possible, evenly: a tile of one or two rows would wait for its weights."""

    count: Val
    min_rows: Val
    longer: Val
    """How many tiles, the first ones, have one row more."""

    @staticmethod
    def of(rows: Val, max_rows: Val | int) -> RowTiles:
        count = rows.ceil_div(max_rows)
        return RowTiles(count, rows // count, rows % count)

    def start(self, tile: Val) -> Val:
        """The tile's first row."""
        return tile * self.min_rows + tile.at_most(self.longer)
