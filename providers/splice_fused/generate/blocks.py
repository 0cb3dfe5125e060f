"""Products with weights that are quantised in blocks, computed in integers.

The left factor is rounded to signed bytes, with a scale for each block of each row. A block's products are then summed
exactly, and only that sum is scaled as a float.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, Literal, NamedTuple

from splice_fused.generate.code import Code, KernelRoutine, Var, share, unravel
from splice_fused.generate.dots import add_dot, byte_pairs, widened_pairs
from splice_fused.generate.epilogue import Epilogue
from splice_fused.generate.functions import from_bfloat16
from splice_fused.generate.tile import RowTiles
from splice_fused.generate.typed import Pointer, Val
from splice_fused.native.abi import FEW_ROWS
from splice_fused.native.target import Target

VECTORS = 2
"""The width of a panel. Each sum takes two registers, one of integers and one of floats."""

_SMALLEST_BLOCK = 16
_RUN = 32  # Of the depth. So many products of a byte and four bits can be summed in pairs of 16 bits.
_ROUNDER = 1.5 * 2.0**23  # A small float plus this has the nearest integer in its low bits.
_TINY = 1e-30
_AHEAD = 4096  # Bytes of weights: what memory delivers within its latency, and some more.


@dataclass(frozen=True)
class Blocks:
    """The encoding of both factors.

    A block of a panel is words of `bits`-bit numbers, low bits first; a scale for each column; and, unless it is
    `centred`, a float offset for each. A block of a row is its bytes, in the order in which a word's numbers are
    unpacked; its scale; and what the weights' zero points make of its sum.
    """

    bits: int
    size: int
    centred: bool
    """Whether every zero point is half of the range."""
    scales: Literal["float32", "bfloat16", "float16"] = "float32"

    @property
    def fields(self) -> int:
        """The numbers in a byte."""
        return 8 // self.bits

    @property
    def row_words(self) -> int:
        return self.size // 4 + 2

    @property
    def column_bytes(self) -> int:
        return self.size // self.fields + (4 if self.scales == "float32" else 2) + (0 if self.centred else 4)


def tile_rows(target: Target) -> int:
    """It leaves registers for the weights, packed and unpacked."""
    return (target.registers - 2 * VECTORS) // (2 * VECTORS) - target.registers // 32


class RoundArguments(NamedTuple):
    """Rows of floats, and where their blocks go."""

    source: Pointer
    source_row: Val
    target: Pointer
    rows: Val
    blocks: Val  # In a row.
    tasks: Val


@dataclass(frozen=True)
class RoundBlocks(KernelRoutine):
    """Rounds a left factor. A block that is not finite gets NaN for its scale."""

    form: Blocks

    def emit(self, k: Code) -> None:
        a, form = k.arguments(RoundArguments), self.form
        with k.positions(*share(a.rows * a.blocks, a.tasks, k.task), [a.blocks]) as (index, (row, block)):
            self._round(a.source + row * a.source_row + block * form.size, a.target + index * form.row_words)

    def _round(self, source: Pointer, target: Pointer) -> None:
        form, lanes = self.form, _SMALLEST_BLOCK
        vectors = [(source + at).load(lanes) for at in range(0, form.size, lanes)]
        sizes = (x.bits("int32") & 0x7FFFFFFF for x in vectors)  # As integers, NaN is the largest.
        peak = reduce(Val.at_least, sizes).across(Val.at_least).bits("float32")
        factor, word = 127 / peak.at_least(_TINY), 4 * form.fields
        numbers = [(x * factor + _ROUNDER).bits("int32") << 24 >> 24 for x in vectors]
        order = [
            start + byte * form.fields + field
            for start in range(0, lanes, word)
            for field in range(form.fields)
            for byte in range(4)
        ]
        for i, each in enumerate(numbers):
            (target.view("int8") + i * lanes).store(each.permuted(order).cast("int8"))
        largest, total = peak.lane(0), reduce(operator.add, numbers).across(operator.add).lane(0)
        scale = largest.at_least(_TINY) * (1 / 127) + (largest - largest)
        target[form.size // 4] = scale
        zero_term = (total * -(1 << form.bits - 1)).bits("float32") if form.centred else total.cast("float32") * scale
        target[form.size // 4 + 1] = zero_term


@dataclass(frozen=True)
class BlockTile:
    """Some rows times one panel. Parameters: how many rows, the first, the blocks in a row, the panel, the sums."""

    form: Blocks
    parameters: ClassVar[int] = 5

    def emit(self, k: Code) -> None:
        for rows in range(tile_rows(k.target), 0, -1):
            wanted = k.parameters[0].equals(rows)
            with k.when(wanted):
                self._emit_rows(k, rows)
            k.return_if(wanted, 0)

    def _emit_rows(self, k: Code, rows: int) -> None:
        form, (_, left, blocks, panel, sums), width = self.form, k.parameters, VECTORS * k.lanes
        totals = [[k.var(k.floats(0)) for _ in range(VECTORS)] for _ in range(rows)]
        with k.loop(0, blocks) as block:
            weights = panel.pointer("uint8") + block * (width * form.column_bytes)
            inputs = [left.pointer() + (blocks * row + block) * form.row_words for row in range(rows)]
            if rows <= FEW_ROWS:
                for offset in range(0, width * form.column_bytes, 64):
                    (weights + (offset + _AHEAD)).prefetch(nearest=True)
            self._add_block(k, weights, inputs, totals)
        for i, total in enumerate(total for row in totals for total in row):
            (sums.pointer() + i * k.lanes).store(total.get)

    def _add_block(self, k: Code, weights: Pointer, inputs: list[Pointer], totals: list[list[Var]]) -> None:
        form, width, run = self.form, VECTORS * k.lanes, min(self.form.size, _RUN)
        ends = [row + form.size // 4 for row in inputs]
        starts = [end[1].spread(k.lanes) if form.centred else k.floats(0) for end in ends]
        exact = [[k.var(start) for _ in range(VECTORS)] for start in starts]
        if form.size == run:
            self._add_run(k, run, weights, inputs, exact)
        else:
            with k.loop(0, form.size // run) as at:
                part = weights + at * (run // form.fields * width)
                self._add_run(k, run, part, [row + at * (run // 4) for row in inputs], exact)
        after = weights + form.size // form.fields * width
        scales = [self._scale(k, after, i) for i in range(VECTORS)]
        offsets = (weights + (form.column_bytes - 4) * width).view("float32")
        for end, own, sums in zip(ends, totals, exact, strict=True):
            for i, (total, whole) in enumerate(zip(own, sums, strict=True)):
                total.set(whole.get.bits("int32").cast("float32").fma(scales[i] * end[0], total.get))
                if not form.centred:
                    total.set((offsets + i * k.lanes).load(k.lanes).fma(end[1], total.get))

    def _add_run(self, k: Code, depth: int, weights: Pointer, inputs: list[Pointer], exact: list[list[Var]]) -> None:
        form, kind = self.form, k.target.byte_products
        pairs: dict[Var, Val] = {}
        for word in range(depth // form.fields // 4):
            packed = [(weights.view("int32") + (word * VECTORS + i) * k.lanes).load(k.lanes) for i in range(VECTORS)]
            for field in range(form.fields):
                columns = [self._unpacked(each, field) for each in packed]
                for row, sums in zip(inputs, exact, strict=True):
                    numbers = row[word * form.fields + field].spread(k.lanes)
                    for total, column in zip(sums, columns, strict=True):
                        if kind != "pairs":
                            total.set(add_dot(k.target, kind, column, numbers, total.get))
                        else:
                            products = byte_pairs(column, numbers)
                            pairs[total] = pairs[total] + products if total in pairs else products
        for total, halves in pairs.items():
            total.set((total.get.bits("int32") + widened_pairs(halves)).bits("float32"))

    def _unpacked(self, words: Val, field: int) -> Val:
        bits = self.form.bits
        return (words if bits == 8 else (words >> field * bits) & (0x01010101 * (2**bits - 1))).bits("float32")

    def _scale(self, k: Code, scales: Pointer, vector: int) -> Val:
        if self.form.scales == "bfloat16":
            return from_bfloat16((scales.view("uint16") + vector * k.lanes).load(k.lanes))
        return (scales.view(self.form.scales) + vector * k.lanes).load(k.lanes).cast("float32")


class BlockGemmArguments(NamedTuple):
    """The kernel's first arguments."""

    tile: Val
    left: Pointer
    row_words: Val
    weights: Pointer
    panel_bytes: Val
    blocks: Val
    rows: Val
    columns: Val
    row_blocks: Val
    column_blocks: Val
    group: Val  # Panels that stay in the cache while all the rows visit them.


@dataclass(frozen=True)
class BlockGemm(KernelRoutine):
    """The product of a rounded left factor and quantised weights. A task is a block of rows by a block of panels."""

    epilogue: Epilogue

    def emit(self, k: Code) -> None:
        a, sink = k.arguments(BlockGemmArguments), self.epilogue.bind(k)
        width, max_rows = VECTORS * k.lanes, tile_rows(k.target)
        sums, tiles = k.stack(max_rows * width), RowTiles.of(a.rows, max_rows)
        row_block, column_block = unravel(k.task, [a.column_blocks])
        first_panel, end_panel = share(a.columns.ceil_div(width), a.column_blocks, column_block)
        with (
            k.loop(first_panel, end_panel, a.group) as group,
            k.loop(*share(tiles.count, a.row_blocks, row_block)) as tile,
        ):
            row = tiles.start(tile)
            count = tiles.start(tile + 1) - row
            with k.loop(group, (group + a.group).at_most(end_panel)) as panel:
                with k.loop(0, count) as i:
                    sink.at(row + i).prefetch(panel * width, width)
                weights = a.weights.view("uint8") + panel * a.panel_bytes
                k.call(a.tile, count, a.left + row * a.row_words, a.blocks, weights, sums)
                stop = (panel * width + width).at_most(a.columns)
                with k.loop(0, count) as i:
                    sink.at(row + i).store_range(panel * width, stop, sums + i * width, VECTORS)
