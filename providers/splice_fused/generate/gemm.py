"""Matrix products and direct convolution, which differ only in where a row of the left factor lies."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from splice_fused.generate.code import Code, KernelRoutine, share, unravel
from splice_fused.generate.epilogue import Epilogue
from splice_fused.generate.formats import Format
from splice_fused.generate.tile import RowTiles
from splice_fused.generate.typed import Pointer, Val, iota
from splice_fused.native.abi import FEW_ROWS, MAX_CHUNK_TAPS, TABLE_WIDTH


class GemmArguments(NamedTuple):
    """A product's first arguments.

    It has two batch axes, then rows by columns. The depth is `taps` runs of `run` consecutive floats.
    """

    tile: Val
    streaming_tile: Val  # For few rows. For more, narrow weights are first widened into scratch.
    left: Pointer
    left_outer: Val
    left_inner: Val
    left_row: Val
    weights: Pointer  # As [panel][depth][panel width]. Its strides count bytes.
    weights_outer: Val
    weights_inner: Val
    inner_batch: Val
    rows: Val
    columns: Val
    taps: Val
    run: Val
    row_blocks: Val
    column_blocks: Val
    columns_first: Val  # Whether consecutive tasks, which one thread takes, share columns rather than rows.
    chunk_taps: Val
    chunk_run: Val
    group: Val  # Panels that each tile of rows visits in turn.
    block_stride: Val  # Between the panels' partial sums in scratch; 0 if the depth is one chunk.
    sums_offset: Val  # Where in scratch they start.
    widened_offset: Val


class WindowArguments(NamedTuple):
    """The further arguments of a convolution, in which a row is an output pixel. Strides count floats."""

    padding: Pointer
    image_stride: Val
    y_stride: Val
    x_stride: Val
    height: Val
    width: Val
    out_height: Val
    out_width: Val
    taps_across: Val
    step_y: Val
    step_x: Val
    dilation_y: Val
    dilation_x: Val
    top: Val
    left: Val
    list_length: Val  # Of each of the three lists of pixels at the start of scratch.


class _Matrix:
    """The rows of a plain left factor."""

    def __init__(self, k: Code, left: Pointer, stride: Val) -> None:
        self._k, self._left, self._stride = k, left, stride

    def fill(self, table: Pointer, row: Val, first_tap: Val, taps: Val, offset: Val) -> None:
        """Write the addresses of a tile's rows, from `row` on, to its table."""
        first = self._left + row * self._stride + offset
        table.store(iota(self._k.builder, TABLE_WIDTH) * (self._stride * first.itemsize) + first.address())


class _Windows:
    """The rows of a convolution's left factor.

    It lists the corner of each pixel's window once per task, so that a tap costs a few vector instructions.
    """

    def __init__(self, k: Code, w: WindowArguments, image: Pointer, first: Val, end: Val) -> None:
        self._k, self._w, self._first = k, w, first
        self._lists = [k.scratch.view("int64") + w.list_length * i for i in range(3)]
        corners, ys, xs = self._lists
        with k.positions(first, end, [w.out_height, w.out_width]) as (row, (n, y, x)):
            i = row - first
            top, left = y * w.step_y - w.top, x * w.step_x - w.left
            ys[i], xs[i] = top, left
            corners[i] = (image + (n * w.image_stride + top * w.y_stride + left * w.x_stride)).address()

    def fill(self, table: Pointer, row: Val, first_tap: Val, taps: Val, offset: Val) -> None:
        """Write the addresses of a tile's pixels to its table, for each tap."""
        k, w = self._k, self._w
        corners, ys, xs = [(each + (row - self._first)).load(TABLE_WIDTH) for each in self._lists]
        down, across = k.var(0), k.var(first_tap)
        with k.loop(0, taps) as tap:
            with k.while_(lambda: across.get >= w.taps_across):
                across.add(-w.taps_across)
                down.add(1)
            dy, dx = down.get * w.dilation_y, across.get * w.dilation_x
            inside = (ys + dy >= 0) & (ys + dy < w.height) & (xs + dx >= 0) & (xs + dx < w.width)
            pixels = corners + (dy * w.y_stride + dx * w.x_stride + offset) * 4
            (table + tap * TABLE_WIDTH).store(inside.select(pixels, w.padding.address()))
            across.add(1)


@dataclass(frozen=True)
class Gemm(KernelRoutine):
    """The kernel of products and direct convolutions.

    A task is a block of rows by a block of panels. Its rows' chunk of the depth stays in the L2 cache.
    """

    vectors: int
    format: Format
    windows: bool
    epilogue: Epilogue

    def emit(self, k: Code) -> None:
        a = k.arguments(GemmArguments)
        window = k.arguments(WindowArguments) if self.windows else None
        sink = self.epilogue.bind(k)
        width, table = self.vectors * k.lanes, k.stack(MAX_CHUNK_TAPS * TABLE_WIDTH, "int64")

        outer, inner, block = unravel(k.task, [a.inner_batch, a.row_blocks * a.column_blocks])
        by_columns = a.columns_first > 0
        major, minor = unravel(block, [by_columns.select(a.row_blocks, a.column_blocks)])
        tiles = RowTiles.of(a.rows, self.format.tile_rows(k.target, self.vectors))
        first_tile, end_tile = share(tiles.count, a.row_blocks, by_columns.select(minor, major))
        first_panel, end_panel = share(a.columns.ceil_div(width), a.column_blocks, by_columns.select(major, minor))
        first_row, sink = tiles.start(first_tile), sink.at(outer, inner)
        left = a.left.view(self.format.word) + outer * a.left_outer + inner * a.left_inner
        weights = a.weights.view("uint8") + outer * a.weights_outer + inner * a.weights_inner
        rows = _Windows(k, window, left, first_row, tiles.start(end_tile)) if window else _Matrix(k, left, a.left_row)

        def size(depth: Val) -> Val:
            """The bytes that `depth` steps of a panel take."""
            return depth // self.format.unit * self.format.unit_bytes(width)

        first_sums = k.scratch.view(self.format.word) + a.sums_offset
        panel_size, many = size(a.taps * a.run), a.rows > (0 if self.windows else FEW_ROWS)
        step_bytes = math.ceil(self.format.unit_bytes(width) / self.format.unit)
        pace = k.int(step_bytes).ceil_div((end_tile - first_tile).at_least(1))

        with k.loop(0, a.taps, a.chunk_taps) as tap, k.loop(0, a.run, a.chunk_run) as offset:
            taps, run = (a.taps - tap).at_most(a.chunk_taps), (a.run - offset).at_most(a.chunk_run)
            done = tap * a.run + offset
            last = (done + taps * run).equals(a.taps * a.run)
            with k.loop(first_panel, end_panel, a.group) as group:
                group_end = (group + a.group).at_most(end_panel)
                # From each panel's weights to those that will be used in its place in the next round.
                onward = (group_end < end_panel).select(
                    a.group * panel_size,
                    last.select(
                        (end_panel - group) * panel_size - size(done),
                        (first_panel - group) * panel_size + size(taps * run),
                    ),
                )
                widened = k.scratch + a.widened_offset
                if self.format.is_narrow:
                    with k.when(many), k.loop(group, group_end) as panel:
                        target = widened + (panel - group) * taps * run * width
                        self.format.widen(
                            k, weights + panel * panel_size + size(done), taps * run, self.vectors, target
                        )
                with k.loop(first_tile, end_tile) as tile:
                    row = tiles.start(tile)
                    count = tiles.start(tile + 1) - row
                    rows.fill(table, row, tap, taps, offset)
                    partial = (a.block_stride > 0).select((row - first_row) * width, 0)
                    with k.loop(group, group_end) as panel:
                        chunk = weights + panel * panel_size + size(done)
                        sums = first_sums + (panel - first_panel) * a.block_stride + partial
                        ahead = (chunk + onward).address() + (tile - first_tile) * taps * run * pace
                        with k.when(last), k.loop(0, count) as i:
                            sink.at(row + i).prefetch(panel * width, width)
                        routine, source = many.select(a.tile, a.streaming_tile), chunk.address()
                        if self.format.is_narrow:
                            source = many.select((widened + (panel - group) * taps * run * width).address(), source)
                        k.call(routine, count, table, taps, run, source, sums, done, ahead, pace)
                        with k.when(last), k.loop(0, count) as i:
                            stop = (panel * width + width).at_most(a.columns)
                            sink.at(row + i).store_range(panel * width, stop, sums + i * width, self.vectors)


class PackArguments(NamedTuple):
    """The right factor as [outer][inner][depth][column], and where its panels go."""

    source: Pointer
    outer_stride: Val
    inner_stride: Val
    depth_stride: Val
    column_stride: Val
    target: Pointer
    inner_batch: Val
    depth: Val
    columns: Val


@dataclass(frozen=True)
class Pack(KernelRoutine):
    """Copies a right factor that is known only at run time into panels, one per task, padded with zeros."""

    vectors: int
    strided: bool
    dtype: str

    def emit(self, k: Code) -> None:
        a = k.arguments(PackArguments)
        width = self.vectors * k.lanes
        outer, inner, panel = unravel(k.task, [a.inner_batch, a.columns.ceil_div(width)])
        source = a.source.view(self.dtype) + outer * a.outer_stride + inner * a.inner_stride
        target = a.target.view(self.dtype) + k.task * a.depth * width
        with k.loop(0, width, k.lanes) as offset:
            column = panel * width + offset
            mask = k.first_lanes(a.columns - column)
            with k.loop(0, a.depth) as i:
                where = source + i * a.depth_stride + column * a.column_stride
                (target + i * width + offset).store(
                    where.load(k.lanes, mask, a.column_stride if self.strided else None)
                )
