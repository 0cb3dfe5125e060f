"""Matrix products, and how any product is cut into blocks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice_fused import primitives as p
from splice_fused.generate import gemm
from splice_fused.generate.epilogue import Epilogue
from splice_fused.generate.target import Target, l2_bytes
from splice_fused.generate.tile import TABLE_WIDTH, Tile
from splice_fused.layout.schedule import Argument
from splice_fused.layout.stage import Stage, named, with_dense_rows
from splice_fused.layout.views import View, dense
from splice_fused.layout.weights import fill_panels
from splice_fused.sizes import Size, ceil_div, hint, larger, product, round_up, same, smaller

MULTIPLIES_PER_TASK = 1 << 18  # A few microseconds.
CHUNK = 512  # Of the depth: long enough to hide a tile's start and end, short enough for its rows to stay in L1.
MOST_TILES = 48  # In a block of rows.


def panel_vectors(target: Target, columns: Size) -> int:
    """The width of tile that wastes least. A narrower one loads more per multiplication."""
    if not isinstance(columns, int):
        return target.tile_vectors

    def cost(vectors: int) -> float:
        return -(-columns // (vectors * target.lanes)) * (vectors + 0.3)

    return min(range(target.tile_vectors, 0, -1), key=cost)


@dataclass(frozen=True)
class Panels:
    """A right factor as [outer][inner][panel][depth][width]."""

    view: View
    vectors: int
    columns: Size


def constant_panels(stage: Stage, source: NDArray[Any], form: object, factor: NDArray[Any]) -> Panels:
    """`factor` is a view of `source` as [outer][inner][depth, in any number of axes][column]."""
    vectors = panel_vectors(stage.target, columns := factor.shape[-1])
    width = vectors * stage.target.lanes
    shape = (*factor.shape[:2], -(-columns // width), int(np.prod(factor.shape[2:-1])), width)

    def fill(panels: NDArray[Any]) -> None:
        for batch in np.ndindex(shape[:2]):
            fill_panels(panels[batch], factor[batch])

    return Panels(dense(stage.machine.weights.packed(source, form, shape, fill), shape, "float32"), vectors, columns)


def _panels(stage: Stage, right: View) -> Panels:
    for axis in (0, 1):  # What is broadcast is packed once.
        right = right.slice(axis, 0, 1) if same(right.strides[axis], 0) else right
    if (array := stage.constant(right)) is not None:
        return constant_panels(stage, array, "matrix", array)
    outer, inner, depth, columns = right.shape
    vectors = panel_vectors(stage.target, columns)
    width = vectors * stage.target.lanes
    target = stage.fresh((outer, inner, ceil_div(columns, width), depth, width))
    arguments = named(
        gemm.PackArguments,
        source=right,
        outer_stride=right.strides[0],
        inner_stride=right.strides[1],
        depth_stride=right.strides[2],
        column_stride=right.strides[3],
        target=target,
        inner_batch=inner,
        depth=depth,
        columns=columns,
    )
    stage.step(gemm.Pack(vectors, not right.has_dense_rows()), product(target.shape[:3]), arguments)
    return Panels(target, vectors, columns)


def emit_product(stage: Stage, op: p.Product) -> None:
    left, right = map(stage.view, op.inputs)
    *batch, rows, columns = op.output.shape
    depth, order = right.shape[-2], list(range(len(op.output.shape)))
    left = left.expand((*batch, rows, depth))
    outer: Size
    inner: Size
    if all(same(size, 1) for size in right.shape[:-2]):  # One right factor: all the batches are just more rows.
        outer, inner, rows = 1, 1, product(batch) * rows
        right = stage.arranged(right, lambda view: view.reshape((1, 1, depth, columns)))
    else:
        outer, inner = product(batch[:-1]), batch[-1]
        right = stage.arranged(
            right.expand((*batch, depth, columns)), lambda v: v.reshape((outer, inner, depth, columns))
        )
        user = stage.sole_user(op.output)
        if isinstance(user, p.Transpose) and len(order) <= 4 and user.order[-1] == order[-1]:
            order = list(user.order)  # Write the heads of an attention side by side, as their reader wants them.
    left = stage.arranged(left, lambda view: with_dense_rows(view.reshape((outer, inner, rows, depth))))
    panels = _panels(stage, right)
    epilogue = stage.epilogue(op, order, lambda view: view.reshape((outer, inner, rows, columns)))
    emit_gemm(stage, left, panels, epilogue)


def emit_gemm(
    stage: Stage,
    left: View,
    panels: Panels,
    epilogue: tuple[Epilogue, list[Argument]],
    taps: int = 1,
    window: dict[str, Argument] | None = None,
) -> None:
    """`left` is [outer][inner][row][run]. With a window, its rows are pixels and their stride does not count."""
    outer, inner, rows, run = left.shape
    width, tile_rows = panels.vectors * stage.target.lanes, stage.target.tile_rows(panels.vectors)
    count, tiles, depth = panels.view.shape[2], ceil_div(rows, tile_rows), run * taps

    # A quarter of the L2 cache each for a block's rows, its partial sums, and the weights in use and on their way.
    quarter = l2_bytes() // 4 // 4
    chunk_run = ceil_div(run, ceil_div(run, CHUNK))
    chunk_taps = larger(smaller(CHUNK // run, min(taps, gemm.MOST_TAPS)), 1)
    chunk = chunk_run * chunk_taps
    chunked = smaller(depth - chunk, 1)  # 0 or 1.
    block_tiles = smaller(quarter // (chunk * tile_rows), MOST_TILES)
    group = 1 + (1 - chunked) * larger(quarter // 2 // (chunk * width) - 1, 0)
    row_blocks = ceil_div(tiles, block_tiles)
    block_rows = ceil_div(tiles, row_blocks) * tile_rows
    column_blocks = 1 + chunked * (ceil_div(count, larger(quarter // (block_rows * width), 1)) - 1)

    # Threads split whichever factor is larger, so that each reads only its share of that one.
    batches, columns_first = outer * inner, hint(panels.columns) > hint(rows)
    parts = ceil_div(stage.parts(batches * rows * depth * count * width, MULTIPLIES_PER_TASK), batches)
    threads = smaller(parts, stage.machine.threads)
    if columns_first:
        column_blocks = _blocks(column_blocks, ceil_div(parts, row_blocks), threads, count)
    row_blocks = _blocks(row_blocks, ceil_div(parts, column_blocks), 1 if columns_first else threads, tiles)
    if not columns_first:
        column_blocks = _blocks(column_blocks, ceil_div(threads, row_blocks), 1, count)

    list_length = round_up(block_rows + TABLE_WIDTH, TABLE_WIDTH) if window else 0
    sums_offset, block_stride = list_length * 6, chunked * block_rows * width
    outer_stride, inner_stride = panels.view.expand((outer, inner, *panels.view.shape[2:])).strides[:2]
    arguments = named(
        gemm.GemmArguments,
        tile=Tile(panels.vectors),
        left=left,
        left_outer=left.strides[0],
        left_inner=left.strides[1],
        left_row=left.strides[2],
        weights=panels.view,
        weights_outer=outer_stride,
        weights_inner=inner_stride,
        inner_batch=inner,
        rows=rows,
        columns=panels.columns,
        taps=taps,
        run=run,
        row_blocks=row_blocks,
        column_blocks=column_blocks,
        columns_first=int(columns_first),
        chunk_taps=chunk_taps,
        chunk_run=chunk_run,
        group=group,
        block_stride=block_stride,
        sums_offset=sums_offset,
    )
    if window:
        arguments += named(gemm.WindowArguments, **window, list_length=list_length)
    scratch = sums_offset + larger(block_stride * ceil_div(count, column_blocks), tile_rows * width)
    routine = gemm.Gemm(panels.vectors, bool(window), epilogue[0])
    stage.step(routine, batches * row_blocks * column_blocks, arguments + epilogue[1], scratch * 4)


def _blocks(least: Size, wanted: Size, multiple: Size, most: Size) -> Size:
    return smaller(ceil_div(larger(least, wanted), multiple) * multiple, most)
