"""How a product is cut into blocks."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from splice_fused.native.abi import FEW_ROWS, MAX_CHUNK_TAPS, TABLE_WIDTH
from splice_fused.native.cpu import l2_bytes
from splice_fused.sizes import ceil_div, round_up

TASKS_PER_THREAD = 4  # Enough for a thread that is ahead to relieve one that is behind.
MULTIPLIES_PER_TASK = 1 << 18  # A few microseconds.
CHUNK = 512  # Of the depth: long enough to hide a tile's start and end, short enough for its rows to stay in L1.
MAX_TILES = 48  # In a block of rows.


class Blocks(NamedTuple):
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
class Blocking:
    """Cuts a product up, once its sizes are known."""

    width: int
    tile_rows: int
    unit: int
    narrow: bool
    windows: bool
    taps: int
    itemsize: int

    @lru_cache(maxsize=1024)  # noqa: B019  Equal instances share the results, and hold nothing else.
    def __call__(self, threads: int, batches: int, rows: int, run: int, columns: int) -> Blocks:
        width, depth = self.width, run * self.taps
        panels, tiles = ceil_div(columns, width), ceil_div(rows, self.tile_rows)
        # With few rows nothing is used twice, and whole panels make one stream through memory.
        longest = CHUNK if rows > FEW_ROWS or self.windows else depth
        chunk_run = round_up(ceil_div(run, ceil_div(run, longest)), self.unit)
        chunk_taps = max(min(longest // run, self.taps, MAX_CHUNK_TAPS), 1)
        chunk = chunk_run * chunk_taps

        # A quarter of the L2 cache each for a block's rows, its partial sums, and the weights in use and on their way.
        quarter = l2_bytes() // 4 // self.itemsize
        group = 1 if chunk < depth else max(quarter // 2 // (chunk * width), 1)
        row_blocks = ceil_div(tiles, min(max(quarter // (chunk * self.tile_rows), 1), MAX_TILES))
        block_rows = ceil_div(tiles, row_blocks) * self.tile_rows
        column_blocks = ceil_div(panels, max(quarter // (block_rows * width), 1)) if chunk < depth else 1

        # Threads split whichever factor is larger, so that each reads only its share of that one.
        work = batches * max(rows, 8) * depth * panels * width  # Fetching a weight takes as long as 8 uses of it.
        parts = ceil_div(min(work // MULTIPLIES_PER_TASK + 1, threads * TASKS_PER_THREAD), batches)
        parts = parts if threads > 1 else 1
        threads, columns_first = min(parts, threads), columns > rows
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
        widened = min(group, panels) * chunk * width if self.narrow and (rows > FEW_ROWS or self.windows) else 0
        return Blocks(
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
