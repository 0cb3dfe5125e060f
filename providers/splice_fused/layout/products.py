"""Matrix products, and how any product is cut into blocks."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from splice_fused import primitives as p
from splice_fused.generate import gemm
from splice_fused.generate.epilogue import Epilogue
from splice_fused.generate.formats import DOUBLE, PLAIN
from splice_fused.generate.target import l2_bytes
from splice_fused.generate.tile import FEW_ROWS, TABLE_WIDTH, Tile
from splice_fused.layout.arguments import named
from splice_fused.layout.panels import Panels, block_panels, constant_panels, packed_at_run_time
from splice_fused.layout.rows import emit_dots
from splice_fused.layout.schedule import Argument
from splice_fused.layout.stage import Stage, with_dense_rows
from splice_fused.layout.steps import TASKS_PER_THREAD
from splice_fused.layout.views import View
from splice_fused.layout.words import as_words, word_format, word_panels
from splice_fused.sizes import Size, ceil_div, computed, product, round_up, same

MULTIPLIES_PER_TASK = 1 << 18  # A few microseconds.
CHUNK = 512  # Of the depth: long enough to hide a tile's start and end, short enough for its rows to stay in L1.
_DOT_OVERHEAD = 64  # Steps of the depth that a tile makes while a dot product starts and ends.
MAX_TILES = 48  # In a block of rows.


def emit_product(stage: Stage, op: p.Product) -> None:
    if _is_slim(op, stage.target.lanes):
        emit_dots(stage, op)
        return
    left, factors = stage.view(op.inputs[0]), op.inputs[1:]
    *batch, rows, columns = op.output.shape
    depth, order = factors[0].shape[-2], list(range(len(op.output.shape)))
    left = left.expand((*batch, rows, depth))
    arrays = [each.constant for each in factors if each.constant is not None]
    outer: Size
    inner: Size
    if all(same(size, 1) for size in factors[0].shape[:-2]):  # One right factor: all the batches are just more rows.
        outer, inner, rows = 1, 1, product(batch) * rows
        arrays = [array.reshape(array.shape[-2:])[None, None] for array in arrays]
    else:
        outer, inner, arrays = product(batch[:-1]), batch[-1], []
        order = stage.order_wanted(op.output)
    left = stage.arranged(left, lambda view: with_dense_rows(view.reshape((outer, inner, rows, depth))))
    if not arrays:
        right = stage.view(factors[0])
        right = right if same(outer * inner, 1) else right.expand((*batch, depth, columns))
        panels = _packed(stage, stage.arranged(right, lambda view: view.reshape((outer, inner, depth, columns))))
    elif op.exact:
        panels = word_panels(stage, arrays[0], left.dtype, narrow=True)
    else:
        panels = constant_panels(stage, "matrix", arrays, narrow=True)
    left = as_words(stage, left) if op.exact else left
    epilogue = stage.epilogue(op, order, lambda view: view.reshape((outer, inner, rows, columns)))
    emit_gemm(stage, left, panels, epilogue)


def _is_slim(op: p.Product, lanes: int) -> bool:
    """Whether its columns are so few, and its depth so long, that dot products beat the register tile."""
    depth, columns = op.inputs[1].shape[-2:]
    if op.exact or len(op.inputs) > 2 or not isinstance(columns, int) or columns > max(lanes // 8, 2):
        return False
    return not isinstance(depth, int) or depth >= _DOT_OVERHEAD * columns


def _packed(stage: Stage, right: View) -> Panels:
    """A right factor that is no constant. One of integers has 16 bits and an even depth."""
    if right.dtype != "int16":
        return packed_at_run_time(stage, right, DOUBLE if right.dtype == "float64" else PLAIN)
    words = as_words(stage, right.transpose((0, 1, 3, 2))).transpose((0, 1, 3, 2))
    return packed_at_run_time(stage, words, word_format(stage.target, right.dtype))


def emit_block_product(stage: Stage, op: p.BlockProduct) -> None:
    left, rows = stage.view(op.inputs[0]), product(op.output.shape[:-1])
    left = stage.arranged(left, lambda view: with_dense_rows(view.reshape((1, 1, rows, view.shape[-1]))))
    epilogue = stage.epilogue(op, range(len(op.output.shape)), lambda v: v.reshape((1, 1, rows, op.output.shape[-1])))
    emit_gemm(stage, left, block_panels(stage, op), epilogue)


class _Blocks(NamedTuple):
    """How a product is cut up. The fields from `row_blocks` on are those of `gemm.GemmArguments`."""

    tasks: int
    scratch: int
    list_length: int
    row_blocks: int
    column_blocks: int
    columns_first: int
    chunk_taps: int
    chunk_run: int
    group: int
    block_stride: int
    sums_offset: int
    widened_offset: int


@dataclass(frozen=True)
class _Blocking:
    """Cuts a product up, once its sizes are known."""

    threads: int
    width: int
    tile_rows: int
    unit: int
    narrow: bool
    windows: bool
    taps: int
    itemsize: int

    @lru_cache(maxsize=1024)  # noqa: B019  Equal instances share the results, and hold nothing else.
    def __call__(self, batches: int, rows: int, run: int, columns: int) -> _Blocks:
        width, depth = self.width, run * self.taps
        panels, tiles = ceil_div(columns, width), ceil_div(rows, self.tile_rows)
        # With few rows nothing is used twice, and whole panels make one stream through memory.
        longest = CHUNK if rows > FEW_ROWS or self.windows else depth
        chunk_run = round_up(ceil_div(run, ceil_div(run, longest)), self.unit)
        chunk_taps = max(min(longest // run, self.taps, gemm.MAX_TAPS), 1)
        chunk = chunk_run * chunk_taps

        # A quarter of the L2 cache each for a block's rows, its partial sums, and the weights in use and on their way.
        quarter = l2_bytes() // 4 // self.itemsize
        group = 1 if chunk < depth else max(quarter // 2 // (chunk * width), 1)
        row_blocks = ceil_div(tiles, min(max(quarter // (chunk * self.tile_rows), 1), MAX_TILES))
        block_rows = ceil_div(tiles, row_blocks) * self.tile_rows
        column_blocks = ceil_div(panels, max(quarter // (block_rows * width), 1)) if chunk < depth else 1

        # Threads split whichever factor is larger, so that each reads only its share of that one.
        work = batches * max(rows, 8) * depth * panels * width  # Fetching a weight takes as long as 8 uses of it.
        parts = ceil_div(min(work // MULTIPLIES_PER_TASK + 1, self.threads * TASKS_PER_THREAD), batches)
        parts = parts if self.threads > 1 else 1
        threads, columns_first = min(parts, self.threads), columns > rows
        if columns_first:
            column_blocks = _block_count(column_blocks, ceil_div(parts, row_blocks), threads, panels)
        row_blocks = _block_count(row_blocks, ceil_div(parts, column_blocks), 1 if columns_first else threads, tiles)
        if not columns_first:
            column_blocks = _block_count(column_blocks, ceil_div(threads, row_blocks), 1, panels)

        # Scratch holds three int64 lists of the windows' pixels, the partial sums, and the widened weights.
        list_length = round_up(block_rows + TABLE_WIDTH, TABLE_WIDTH) if self.windows else 0
        sums_offset = list_length * 6
        block_stride = block_rows * width if chunk < depth else 0
        widened_offset = sums_offset + max(block_stride * ceil_div(panels, column_blocks), self.tile_rows * width)
        widened = min(group, panels) * chunk * width if self.narrow and rows > FEW_ROWS else 0
        return _Blocks(
            tasks=batches * row_blocks * column_blocks,
            scratch=self.itemsize * (widened_offset + widened),
            list_length=list_length,
            row_blocks=row_blocks,
            column_blocks=column_blocks,
            columns_first=int(columns_first),
            chunk_taps=chunk_taps,
            chunk_run=chunk_run,
            group=group,
            block_stride=block_stride,
            sums_offset=sums_offset,
            widened_offset=widened_offset,
        )


def _block_count(needed: int, wanted: int, multiple: int, limit: int) -> int:
    """As many blocks as the cache needs or the threads want, rounded up to `multiple`, and `limit` at most."""
    return min(round_up(max(needed, wanted), multiple), limit)


def emit_gemm(
    stage: Stage,
    left: View,
    panels: Panels,
    epilogue: tuple[Epilogue, list[Argument]],
    taps: int = 1,
    window: dict[str, Argument] | None = None,
) -> None:
    """Add the step of a product or a direct convolution.

    `left` is [outer][inner][row][run]. With a window, its rows are pixels and their stride does not count.
    """
    outer, inner, rows, run = left.shape
    form = panels.format
    tile = Tile(panels.vectors, form.widened)
    width, tile_rows = panels.vectors * stage.target.lanes, form.tile_rows(stage.target, panels.vectors)
    blocking = _Blocking(
        stage.machine.threads, width, tile_rows, form.unit, form.is_narrow, bool(window), taps, left.itemsize
    )
    tasks, scratch, list_length, *rest = computed(blocking, outer * inner, rows, run, panels.columns)
    many = isinstance(rows, int) and rows > FEW_ROWS
    outer_stride, inner_stride = panels.view.expand((outer, inner, *panels.view.shape[2:])).strides[:2]
    arguments = named(
        gemm.GemmArguments,
        tile=tile,
        streaming_tile=tile if window or many else Tile(panels.vectors, form, streaming=True),
        left=left,
        left_outer=left.strides[0],
        left_inner=left.strides[1],
        left_row=left.strides[2],
        weights=panels.view,
        weights_outer=outer_stride * panels.view.itemsize,
        weights_inner=inner_stride * panels.view.itemsize,
        inner_batch=inner,
        rows=rows,
        columns=panels.columns,
        taps=taps,
        run=run,
        **dict(zip(_Blocks._fields[3:], rest, strict=True)),
    )
    if window:
        arguments += named(gemm.WindowArguments, **window, list_length=list_length)
    description, operands = epilogue
    stage.step(gemm.Gemm(panels.vectors, form, bool(window), description), tasks, arguments + operands, scratch)
