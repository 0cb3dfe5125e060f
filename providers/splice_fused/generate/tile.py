"""The register tile: the inner loop of every product and convolution."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from splice_fused.generate.code import Code, Var
from splice_fused.generate.formats import PLAIN, Format
from splice_fused.generate.typed import Pointer, Val

TABLE_WIDTH = 8
"""Addresses per tap in a tile's table: the most rows that a tile has."""
FEW_ROWS = 3
"""Up to this many, a product is bound by memory, and narrow weights are widened in registers."""
_STREAM_DISTANCE = 4096  # Bytes: what memory delivers within its latency, and some more.
_UNROLL = 4
_BYTES_PER_PREFETCH = 256  # Of weights used. With four tiles to a panel, that asks for every line of the next one.


@dataclass(frozen=True)
class Tile:
    """sums[row] (+)= the sum over taps and i < depth of table[tap][row][i] * weights[tap][i].

    The table holds each row's address, so one routine serves matrices, strided and padded windows, and Winograd.
    A row of `weights` or `sums` is `vectors` registers wide. Meanwhile the tile prefetches from `ahead`, moving on
    by `pace` bytes per step of depth, so that cold weights arrive while earlier ones are being used.
    """

    vectors: int
    format: Format = PLAIN
    exact: bool = False
    """The floats are integers. One call's sums stay exact, and `sums` holds int32."""
    parameters: ClassVar[int] = 9

    def emit(self, k: Code) -> None:
        most = k.target.tile_rows(self.vectors)
        for rows in range(min(most, FEW_ROWS) if self.format.is_narrow else most, 0, -1):
            wanted = k.parameters[0].equals(rows)
            with k.when(wanted):
                self._emit_rows(k, rows)
            k.return_if(wanted, 0)

    def _emit_rows(self, k: Code, rows: int) -> None:
        _, table, taps, depth, first_weights, sums_address, resume, first_ahead, pace = k.parameters
        form, sums = self.format, sums_address.pointer()
        totals = [[k.var(k.floats(0)) for _ in range(self.vectors)] for _ in range(rows)]
        slots = [(total, sums + i * k.lanes) for i, total in enumerate(total for row in totals for total in row)]
        if not self.exact:
            with k.when(resume > 0):
                for total, where in slots:
                    total.set(where.load(k.lanes))

        weights, ahead, unit_bytes = k.var(first_weights), k.var(first_ahead), form.unit_bytes(self.vectors * k.lanes)

        def units(inputs: list[Pointer], start: Val, count: int) -> None:
            for unit in range(count):
                at = [row + start + unit for row in inputs]
                form.read(
                    k,
                    weights.get.pointer("uint8") + unit * unit_bytes,
                    self.vectors,
                    partial(self._step, k, totals, at),
                )
                if rows <= FEW_ROWS:  # Each weight is used once, so all that matters is to keep memory busy.
                    for offset in range(-unit * unit_bytes % 64, unit_bytes, 64):
                        (weights.get.pointer("uint8") + (unit * unit_bytes + offset + _STREAM_DISTANCE)).prefetch()
                elif unit % (period := min(count, max(1, _BYTES_PER_PREFETCH // unit_bytes))) == 0:
                    ahead.get.pointer().prefetch()
                    ahead.add(pace * period)
            weights.add(count * unit_bytes)

        unroll = _UNROLL if form.unit == 1 else 1
        whole = depth & -unroll
        with k.loop(0, taps) as tap:
            inputs = [table.pointer("int64")[tap * TABLE_WIDTH + row].pointer() for row in range(rows)]
            with k.loop(0, whole, unroll * form.unit) as i:
                units(inputs, i, unroll)
            if unroll > 1:
                with k.loop(whole, depth) as i:
                    units(inputs, i, 1)
        for total, where in slots:
            if self.exact:
                before = (resume > 0).select(where.view("int32").load(k.lanes), 0)
                total.set((total.get.cast("int32") + before).bits("float32"))
            where.store(total.get)

    def _step(self, k: Code, totals: list[list[Var]], inputs: list[Pointer], i: Val | int, columns: list[Val]) -> None:
        for row, where in zip(totals, inputs, strict=True):
            value = where[i].spread(k.lanes)
            for total, column in zip(row, columns, strict=True):
                total.set(self.format.accumulate(value, column, total.get))


@dataclass(frozen=True)
class RowTiles:
    """Rows dealt out to as few tiles as possible, evenly: a tile of one or two rows would wait for its weights."""

    count: Val
    least: Val
    longer: Val

    @staticmethod
    def of(rows: Val, most: int) -> RowTiles:
        count = rows.ceil_div(most)
        return RowTiles(count, rows // count, rows % count)

    def start(self, tile: Val) -> Val:
        return tile * self.least + tile.at_most(self.longer)
