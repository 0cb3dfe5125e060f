"""The register tile: the inner loop of every product and convolution."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from splice_fused.generate.code import Code, Var
from splice_fused.generate.typed import Pointer, Val

TABLE_WIDTH = 8
"""Addresses per tap in a tile's table: the most rows that a tile has."""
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
    parameters: ClassVar[int] = 9

    def emit(self, k: Code) -> None:
        for rows in range(k.target.tile_rows(self.vectors), 0, -1):
            wanted = k.parameters[0].equals(rows)
            with k.when(wanted):
                self._emit_rows(k, rows)
            k.return_if(wanted, 0)

    def _emit_rows(self, k: Code, rows: int) -> None:
        _, table, taps, depth, first_weights, sums_address, resume, first_ahead, pace = k.parameters
        width, sums = self.vectors * k.lanes, sums_address.pointer()
        totals = [[k.var(k.floats(0)) for _ in range(self.vectors)] for _ in range(rows)]
        slots = [(total, i * k.lanes) for i, total in enumerate(total for row in totals for total in row)]
        with k.when(resume > 0):
            for total, offset in slots:
                total.set((sums + offset).load(k.lanes))

        weights, ahead = k.var(first_weights), k.var(first_ahead)
        period = min(_UNROLL, max(1, _BYTES_PER_PREFETCH // (4 * width)))
        whole = depth & -_UNROLL
        with k.loop(0, taps) as tap:
            inputs = [table.pointer("int64")[tap * TABLE_WIDTH + row].pointer() for row in range(rows)]
            with k.loop(0, whole, _UNROLL) as i:
                for step in range(_UNROLL):
                    _step(k, totals, [row + i + step for row in inputs], weights.get.pointer() + step * width)
                    if step % period == 0:
                        ahead.get.pointer().prefetch()
                        ahead.add(pace * period)
                weights.add(_UNROLL * width * 4)
            with k.loop(whole, depth) as i:
                _step(k, totals, [row + i for row in inputs], weights.get.pointer())
                weights.add(width * 4)
        for total, offset in slots:
            (sums + offset).store(total.get)


def _step(k: Code, totals: list[list[Var]], inputs: list[Pointer], weights: Pointer) -> None:
    columns = [(weights + i * k.lanes).load(k.lanes) for i in range(len(totals[0]))]
    for row, where in zip(totals, inputs, strict=True):
        value = where.load().spread(k.lanes)
        for total, column in zip(row, columns, strict=True):
            total.set(value.fma(column, total.get))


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
