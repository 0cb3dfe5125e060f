"""Steps that evaluate a formula, or copy, over any strided views."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from splice_fused.expr import Formula, Line
from splice_fused.generate import rows
from splice_fused.layout.arguments import describe, named
from splice_fused.layout.schedule import Argument
from splice_fused.layout.steps import ELEMENTS_PER_TASK, Scheduler, parts
from splice_fused.layout.views import Buffer, View, dense, merged
from splice_fused.sizes import Size, ceil_div, inlined, larger, product, same, same_shape, smaller


def emit_formula(scheduler: Scheduler, formula: Formula, views: Sequence[View]) -> None:
    """Evaluate the formula for every element of `views[0]`, in memory order. The other views are its operands."""
    order = views[0].order()
    views = merged([view.transpose(order) for view in views])
    *outer, columns = views[0].shape
    interleaved = 1  # Rows that share cache lines, and so stay with one thread.
    if isinstance(columns, int) and 0 < columns * 2 <= scheduler.target.lanes and not same(outer[-1], 1):
        swap = [*range(len(outer) - 1), len(outer), len(outer) - 1]  # Strided vectors beat nearly empty ones.
        views, interleaved = [view.transpose(swap) for view in views], columns
        *outer, columns = views[0].shape
    epilogue, arguments = describe(formula, views)
    # Maps that differ only in which operands all rows share are one routine.
    epilogue = replace(epilogue, tensors=tuple(replace(each, per_row=True) for each in epilogue.tensors))
    if interleaved in (2, 4) and len(outer) > 1 and same_shape(views[0].strides[-2:], (1, interleaved)):
        count = product(outer[:-1])
        blocks = smaller(count, scheduler.parts(count * columns * interleaved))
        sizes = named(rows.RowArguments, rows=count, columns=columns, row_blocks=blocks, column_blocks=1)
        scheduler.step(rows.Weave(interleaved, epilogue), blocks, [*sizes, *outer[1:-1], *arguments])
        return
    count = product(outer)
    tasks, row_blocks, column_blocks = inlined(_map_blocks, scheduler.machine.threads, count, columns, interleaved)
    sizes = named(rows.RowArguments, rows=count, columns=columns, row_blocks=row_blocks, column_blocks=column_blocks)
    scheduler.step(rows.Map(epilogue), tasks, [*sizes, *outer[1:], *arguments])


def _map_blocks(threads: Size, rows: Size, columns: Size, interleaved: Size) -> tuple[Size, Size, Size]:
    """A map's number of tasks, of row blocks and of column blocks. There is no task if there is no element."""
    elements = rows * columns
    if same(threads, 1):
        return smaller(elements, 1), 1, 1
    wanted = parts(threads, elements, ELEMENTS_PER_TASK)
    row_blocks = larger(smaller(rows // interleaved, wanted), 1)
    column_blocks = ceil_div(wanted, row_blocks)
    return smaller(elements, 1) * row_blocks * column_blocks, row_blocks, column_blocks


def emit_copy(scheduler: Scheduler, source: View, target: View) -> None:
    """Copy `source` to `target`, unless they are the same memory."""
    if not source.is_same(target) and not _emit_turn(scheduler, source, target):
        _emit_plain_copy(scheduler, source, target)


def _emit_plain_copy(scheduler: Scheduler, source: View, target: View) -> None:
    emit_formula(scheduler, (Line("load", source.dtype, (), 0),), [target, source])


def _emit_turn(scheduler: Scheduler, source: View, target: View) -> bool:
    """Copy by transposing squares in registers, and return whether that was possible.

    It is if the two views are dense along different axes, both of which fill at least half a vector.
    """
    order, lanes = target.order(), scheduler.target.lanes
    target, source = merged([target.transpose(order), source.transpose(order)])
    *outer, last = range(len(source.shape))
    across = next((axis for axis in outer if same(source.strides[axis], 1)), None)
    if across is None or source.dtype != "float32" or not target.has_dense_rows() or same(source.strides[last], 0):
        return False
    count, columns = source.shape[across], source.shape[last]
    if _is_short(columns, lanes) and across < last - 1 and not _is_short(count, lanes):
        return _emit_turn_and_weave(scheduler, source, target)
    if _is_short(count, lanes) or _is_short(columns, lanes):
        return False
    outer.remove(across)
    extents = [source.shape[axis] for axis in outer] or [1]
    strips = product(extents) * ceil_div(count, lanes)
    blocks = smaller(strips, scheduler.parts(strips * columns * lanes))
    arguments: list[Argument] = [strips, blocks, *extents[1:], count, columns]
    for view, axis in ((target, across), (source, last)):
        leading = [view.strides[each] for each in outer] or [0]
        arguments += [view, *leading, view.strides[axis]]
    scheduler.step(rows.Turn(len(extents)), blocks, arguments)
    return True


def _emit_turn_and_weave(scheduler: Scheduler, source: View, target: View) -> bool:
    """Copy to a target whose last axis is short, as after upsampling, by way of a buffer that has it outermost.

    That takes a long axis before it, which makes the first copy a plain turn. Returns whether there is one.
    """
    *outer, last = range(len(source.shape))
    if _is_short(source.shape[last - 1], scheduler.target.lanes):
        return False
    between = dense(Buffer(product(source.shape) * source.itemsize), source.shape, source.dtype, [last, *outer])
    emit_copy(scheduler, source, between)
    _emit_plain_copy(scheduler, between, target)
    return True


def _is_short(size: Size, lanes: int) -> bool:
    return isinstance(size, int) and 2 * size < lanes
