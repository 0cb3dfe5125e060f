"""Maps, reductions and normalisations."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from splice_fused import primitives as p
from splice_fused.generate import rows
from splice_fused.layout.arguments import describe, named
from splice_fused.layout.maps import emit_formula
from splice_fused.layout.stage import Arrange, Stage, with_dense_rows
from splice_fused.layout.views import View, merged
from splice_fused.layout.windows import reduce_columns
from splice_fused.sizes import Size, product, round_up, smaller


def emit_map(stage: Stage, op: p.Map) -> None:
    """Add a map's step. Its output is laid out like the operand that spans most of it, so a chain changes no layout."""
    operands = stage.operands(op)
    model = max(operands, key=View.span, default=None)
    output = stage.place(op, model.order() if model else range(len(op.output.shape)))
    emit_formula(stage, op.epilogue.formula(), [output, *operands])


def emit_normalize(stage: Stage, op: p.Normalize) -> None:
    source = stage.view(op.inputs[0])
    order, arrange = _axes_last(source, op.axes)
    operands = [stage.arranged(view, arrange, order) for view in stage.operands(op)]
    source = stage.arranged(source, lambda view: with_dense_rows(arrange(view)), order)
    output = stage.place(op, order, lambda view: with_dense_rows(arrange(view)))
    scratch = round_up(source.shape[-1], stage.target.lanes) * source.itemsize if op.kind == "softmax" else 0
    _emit_rows(stage, op, op.kind, [source, output, *operands], op.epsilon, scratch)


def emit_reduce(stage: Stage, op: p.Reduce) -> None:
    source = stage.view(op.inputs[0])
    empty = product(source.shape) == 0
    if not empty and source.dtype != "float64" and reduce_columns(stage, op, source):
        return
    order, arrange = _axes_last(source, op.axes)
    operands = [stage.arranged(view, arrange, order) for view in stage.operands(op)]
    if empty:  # The rows have no terms, and nothing is read.
        rows_shape = (*(source.shape[axis] for axis in order if axis not in op.axes), 0)
        source = View(source.buffer, source.dtype, rows_shape, (0,) * len(rows_shape))
    else:
        source = stage.arranged(source, lambda view: with_dense_rows(arrange(view)), order)
    _emit_rows(stage, op, op.kind, [source, stage.place(op, order, arrange), *operands])


def emit_dots(stage: Stage, op: p.Product) -> None:
    """A product as one dot product for each element, where the columns would leave most of a vector empty."""
    left, right = map(stage.view, op.inputs)
    shape, rank = (*op.output.shape, left.shape[-1]), len(right.shape)
    left = stage.arranged(left, with_dense_rows)
    right = stage.arranged(right.transpose([*range(rank - 2), rank - 1, rank - 2]), with_dense_rows)

    def with_axis(view: View, at: int) -> View:
        shape, strides = (*view.shape[:at], 1, *view.shape[at:]), (*view.strides[:at], 0, *view.strides[at:])
        return View(view.buffer, view.dtype, shape, strides, view.offset)

    factors = [with_axis(left, -1).expand(shape), with_axis(right, -2).expand(shape)]
    operands, output = stage.operands(op), stage.place(op, range(len(op.output.shape)))
    _emit_rows(stage, op, "dot", [*factors, *(with_axis(view, len(view.shape)) for view in (output, *operands))])


def _axes_last(source: View, axes: Sequence[int]) -> tuple[list[int], Arrange]:
    """An order with `axes` innermost, and the arrangement that makes them one axis."""
    order = sorted(source.order(), key=lambda axis: axis in axes)
    split = len(order) - len(axes)

    def arrange(view: View) -> View | None:
        view = view.transpose(order)
        columns = View(view.buffer, view.dtype, view.shape[split:], view.strides[split:])
        flat = columns.reshape([product(columns.shape)])
        if flat is None:
            return None
        shape, strides = view.shape[:split] + flat.shape, view.strides[:split] + flat.strides
        return View(view.buffer, view.dtype, shape, strides, view.offset)

    return order, arrange


def _emit_rows(
    stage: Stage, op: p.Computation, kind: str, views: Sequence[View], epsilon: float = 0, scratch: Size = 0
) -> None:
    """Add a step that works along the last axis. `views` are the inputs, the output and the epilogue's operands."""
    source, *rest = merged(views, keep=1)
    other = [rest.pop(0)] if kind == "dot" else []
    *outer, columns = source.shape
    epilogue, arguments = describe(op.epilogue.formula(), rest)
    count = product(outer)
    blocks = smaller(count, stage.parts(count * columns * 3))
    sizes = named(rows.RowArguments, rows=count, columns=columns, row_blocks=blocks, column_blocks=1)
    epsilon_bits = int(np.float32(epsilon).view(np.int32))
    factor = [argument for view in other for argument in (view, *view.strides[:-1])]
    arguments = [*sizes, *outer[1:], source, *source.strides[:-1], epsilon_bits, *factor, *arguments]
    stage.step(rows.Rows(kind, source.dtype, epilogue), blocks, arguments, scratch)
