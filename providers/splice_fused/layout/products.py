"""Matrix products."""

from __future__ import annotations

from splice_fused import primitives as p
from splice_fused.callouts.blocking import Blocking, Blocks
from splice_fused.generate import gemm
from splice_fused.generate.epilogue import Epilogue
from splice_fused.generate.formats import DOUBLE, PLAIN
from splice_fused.generate.tile import Tile
from splice_fused.layout.arguments import named
from splice_fused.layout.panels import Panels, constant_panels, packed_at_run_time
from splice_fused.layout.rows import emit_dots
from splice_fused.layout.schedule import Argument, Machine
from splice_fused.layout.stage import Stage, with_dense_rows
from splice_fused.layout.views import View
from splice_fused.layout.words import as_words, pair_panels, word_format, word_panels
from splice_fused.native.abi import FEW_ROWS
from splice_fused.sizes import Size, computed, product, same

_DOT_OVERHEAD = 64  # Steps of the depth that a tile makes while a dot product starts and ends.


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
    elif left.dtype == "uint16":
        panels = pair_panels(stage, arrays)
    elif op.exact:
        panels = word_panels(stage, arrays[0], left.dtype, narrow=True)
    else:
        panels = constant_panels(stage, "matrix", arrays, narrow=True, roundable=op.roundable)
    left = as_words(stage, left) if left.itemsize < 4 else left
    epilogue = stage.epilogue(op, order, lambda view: view.reshape((outer, inner, rows, columns)))
    emit_gemm(stage, left, panels, epilogue)


def takes_pairs(machine: Machine, op: p.Primitive) -> bool:
    """Whether it is a product of floats by constant matrices, which the register tile computes."""
    if not isinstance(op, p.Product) or op.inputs[0].dtype != "float32" or _is_slim(op, machine.target.lanes):
        return False
    return op.roundable and op.inputs[1].constant is not None and all(same(size, 1) for size in op.inputs[1].shape[:-2])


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
    blocking = Blocking(width, tile_rows, form.unit, form.is_narrow, bool(window), taps, left.itemsize)
    tasks, scratch, list_length, *rest = computed(
        blocking, stage.machine.threads, outer * inner, rows, run, panels.columns
    )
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
        **dict(zip(Blocks._fields[3:], rest, strict=True)),
    )
    if window:
        arguments += named(gemm.WindowArguments, **window, list_length=list_length)
    description, operands = epilogue
    stage.step(gemm.Gemm(panels.vectors, form, bool(window), description), tasks, arguments + operands, scratch)
