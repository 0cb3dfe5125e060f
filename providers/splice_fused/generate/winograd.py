"""3x3 convolution by Winograd's F(2,3) and F(4,3): 2.25 and 4 times fewer multiplications.

A task transforms a block of input tiles, multiplies at each of the tile's points, and transforms back, all within
its own scratch. The transforms mix a tile's pixels, so an infinity, a NaN or the rounding error of an outlier would
reach outputs that it does not belong to. The kernel reports those, and the run is repeated without Winograd.

Integers are convolved exactly. A "channel" of their image is a word of two 16-bit numbers.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from splice_fused.generate.code import Code, KernelRoutine, share, unravel
from splice_fused.generate.dots import as_halves, as_words
from splice_fused.generate.epilogue import Epilogue, Sink
from splice_fused.generate.tile import RowTiles
from splice_fused.generate.transforms import Transform
from splice_fused.generate.typed import Pointer, Val, iota, literal
from splice_fused.native.abi import TABLE_WIDTH, Status

# An output's error is about 1e-6 of the largest in its tile. These ratios keep it near 1e-4 of the output's own size.
_OUTPUT_RATIO = 64
_INPUT_RATIO = 128
_BLANK = 4  # The size of a window of zeros, for that ratio. Its error then stays under 1e-3.


class WinogradArguments(NamedTuple):
    """The kernel's arguments, before those of its epilogue. Strides count floats."""

    tile: Val
    image: Pointer
    image_stride: Val
    y_stride: Val
    x_stride: Val
    height: Val
    width: Val
    channels: Val
    top: Val
    left: Val
    zeros: Pointer
    weights: Pointer  # As [panel][point][channel][panel width].
    out_height: Val
    out_width: Val
    columns: Val
    tiles: Val
    tile_blocks: Val
    column_blocks: Val
    # Scratch holds the transformed input as [point][tile][channel], then one panel's [point][tile][panel width].
    input_row: Val
    input_point: Val
    sums_point: Val


@dataclass(frozen=True)
class Winograd(KernelRoutine):
    """The kernel for one transform. A task is a block of tiles by a block of panels."""

    transform: Transform
    vectors: int
    ragged: bool
    """Whether the channels end in a partial vector."""
    epilogue: Epilogue

    def emit(self, k: Code) -> None:
        a, sink = k.arguments(WinogradArguments), self.epilogue.bind(k)
        width, points = self.vectors * k.lanes, self.transform.span**2
        column_block, tile_block = unravel(k.task, [a.tile_blocks])
        first, end = share(a.tiles, a.tile_blocks, tile_block)
        first_panel, end_panel = share(a.columns.ceil_div(width), a.column_blocks, column_block)
        inputs, sums = k.scratch, k.scratch + a.input_point * points

        self._each_tile(k, a, first, end, lambda i, *at: self._spread(k, a, inputs + i * a.input_row, *at))
        groups, table = RowTiles.of(end - first, k.target.tile_rows(self.vectors)), k.stack(TABLE_WIDTH, "int64")
        pace, matrix = k.int(width * 4).ceil_div(groups.count), a.channels * width
        with k.loop(first_panel, end_panel) as panel:
            with k.loop(0, points) as point, k.loop(0, groups.count) as group:
                row, weights = groups.start(group), a.weights + (panel * points + point) * matrix
                source = inputs + point * a.input_point + row * a.input_row
                table.store(iota(k.builder, TABLE_WIDTH) * (a.input_row * 4) + source.address())
                ahead = (weights + matrix).address() + group * a.channels * pace
                target = sums + point * a.sums_point + row * width
                k.call(a.tile, groups.start(group + 1) - row, table, 1, a.channels, weights, target, 0, ahead, pace)
            self._each_tile(k, a, first, end, lambda i, *at: self._collect(k, a, sums + i * width, sink, panel, *at))

    def _each_tile(self, k: Code, a: WinogradArguments, first: Val, end: Val, body: Callable[..., None]) -> None:
        """Call `body` with each tile's index in the block, its image and its first output pixel."""
        size = self.transform.size
        down, across = a.out_height.ceil_div(size), a.out_width.ceil_div(size)
        with k.positions(first, end, [down, across]) as (tile, (n, y, x)):
            body(tile - first, n, y * size, x * size)

    def _pixels(self, k: Code, a: WinogradArguments, n: Val, y: Val, x: Val) -> Pointer:
        """The addresses of the tile's input pixels, in rows of TABLE_WIDTH. Those outside the image are zeros."""
        span = self.transform.span
        pixels, xs = k.stack(span * TABLE_WIDTH, "int64"), iota(k.builder, TABLE_WIDTH) + (x - a.left)
        addresses = xs * (a.x_stride * 4) + (a.image + n * a.image_stride).address()
        for i in range(span):
            line = y - a.top + i
            inside = (xs >= 0) & (xs < ((line >= 0) & (line < a.height)).select(a.width, 0))
            (pixels + i * TABLE_WIDTH).store(inside.select(addresses + line * a.y_stride * 4, a.zeros.address()))
        return pixels

    def _spread(self, k: Code, a: WinogradArguments, target: Pointer, n: Val, y: Val, x: Val) -> None:
        """Transform the input of the tile at (n, y, x), and store it by point."""
        span, pixels = self.transform.span, self._pixels(k, a, n, y, x)
        with k.loop(0, a.channels, k.lanes) as channel:
            mask = k.first_lanes(a.channels - channel) if self.ragged else None

            def load(i: int, j: int) -> Val:
                words = (pixels[i * TABLE_WIDTH + j].pointer() + channel).load(k.lanes, mask)
                return as_halves(words) if self.transform.exact else words

            def store(i: int, j: int, value: Val) -> None:
                words = as_words(value) if self.transform.exact else value
                (target + channel + a.input_point * (i * span + j)).store(words)

            self.transform.inputs(load, store)

    def _collect(
        self, k: Code, a: WinogradArguments, sums: Pointer, sink: Sink, panel: Val, n: Val, y: Val, x: Val
    ) -> None:
        """Transform one panel's sums for the tile at (n, y, x) back, and store them unless they are spoilt."""
        size, width = self.transform.size, self.vectors * k.lanes
        results = k.stack(size * size * width)
        rows, columns = (a.out_height - y).at_most(size), (a.out_width - x).at_most(size)
        stop = (panel * width + width).at_most(a.columns)

        def transform_back(offset: Val, dtype: str) -> list[Val]:
            values: list[Val] = []

            def load(i: int, j: int) -> Val:
                return (sums.view(dtype) + offset + a.sums_point * (i * self.transform.span + j)).load(k.lanes)

            def keep(i: int, j: int, value: Val) -> None:
                (results.view(dtype) + offset + (i * size + j) * width).store(value)
                values.append(value)

            self.transform.outputs(load, keep)
            return values

        def result(i: Val, j: Val) -> Pointer:
            return results + (i * size + j) * width

        def store(i: Val, j: Val) -> None:
            pixel = (n * a.out_height + y + i) * a.out_width + x + j
            sink.at(pixel).store_range(panel * width, stop, result(i, j), self.vectors)

        if self.transform.exact:
            with k.loop(0, width, k.lanes) as offset:
                transform_back(offset, "int32")
            with k.loop(0, rows) as i, k.loop(0, columns) as j:
                store(i, j)
            return
        squares = k.var(k.floats(0))
        with k.loop(0, width, k.lanes) as offset:
            squares.add(_sum_of_squares(transform_back(offset, "float32")))
        mean_square = squares.get.across(Val.__add__) * (1 / (size * size * width))
        k.return_if(~(mean_square.lane(0) < math.inf), Status.INEXACT)
        faint, floor = k.var(literal(k.builder, 0, "bool")), mean_square * (1 / _OUTPUT_RATIO**2)
        with k.loop(0, rows) as i, k.loop(0, columns) as j:
            sample = result(i, j).load(k.lanes)
            faint.set(faint.get | ~(sample * sample >= floor).any())
            store(i, j)
        with k.when(faint.get):
            self._report_outlier(k, a, self._pixels(k, a, n, y, x), rows, columns)

    def _report_outlier(self, k: Code, a: WinogradArguments, pixels: Pointer, rows: Val, columns: Val) -> None:
        """Return INEXACT if the tile has an input that dwarfs all those in some output's window.

        A faint output has harmless causes too, such as a blank margin, so the inputs decide.
        """
        span, zero = self.transform.span, literal(k.builder, 0, "float32")
        sizes, largest = k.stack(span * span), k.var(zero)
        with k.loop(0, span) as i, k.loop(0, span) as j:
            pixel, size = pixels[i * TABLE_WIDTH + j].pointer(), k.var(k.floats(0))
            with k.loop(0, a.channels, k.lanes) as channel:
                values = (pixel + channel).load(k.lanes, k.first_lanes(a.channels - channel) if self.ragged else None)
                size.set(size.get.at_least(values.call("fabs")))
            sizes[i * span + j] = size.get.across(Val.at_least).lane(0)
            largest.set(largest.get.at_least(sizes[i * span + j]))
        with k.loop(0, rows) as i, k.loop(0, columns) as j:
            window = k.var(zero)
            with k.loop(i, i + 3) as row, k.loop(j, j + 3) as column:
                window.set(window.get.at_least(sizes[row * span + column]))
            usual = window.get.equals(0).select(zero.like(_BLANK), window.get)
            k.return_if(largest.get > usual * _INPUT_RATIO, Status.INEXACT)


def _sum_of_squares(values: list[Val]) -> Val:
    halves = [values[0] * values[0], values[1] * values[1]]  # Two chains of additions, which overlap.
    for place, value in enumerate(values[2:]):
        halves[place % 2] = value.fma(value, halves[place % 2])
    return halves[0] + halves[1]
