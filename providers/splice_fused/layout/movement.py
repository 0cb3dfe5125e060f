"""Primitives that only move data, most of them by addressing alone."""

from __future__ import annotations

from splice_fused import primitives as p
from splice_fused.generate import index
from splice_fused.layout.arguments import named
from splice_fused.layout.maps import emit_copy
from splice_fused.layout.schedule import Argument
from splice_fused.layout.stage import Stage, concat_parts, with_dense_rows
from splice_fused.layout.views import Buffer, View, dense
from splice_fused.sizes import Shape, product, same, smaller


def emit_reshape(stage: Stage, op: p.Reshape) -> None:
    source = stage.view(op.inputs[0])
    result = source.reshape(op.output.shape)
    if result is None:
        order = _keeping_innermost(source, op.output.shape)
        emit_copy(stage, source, stage.place(op, order, lambda view: view.reshape(source.shape)))
    else:
        stage.bind(op.output, result)


def _keeping_innermost(source: View, shape: Shape) -> list[int]:
    """An order for the copy. If the innermost axis survives the reshape, as an image's channels do, it stays so."""
    order, in_memory = list(range(len(shape))), source.order()
    last = next((axis for axis in reversed(in_memory) if same(source.strides[axis], 1)), in_memory[0])
    for axis, size in enumerate(shape):
        if same(size, source.shape[last]) and same(product(shape[:axis]), product(source.shape[:last])):
            moved = [*order[:axis], *order[axis + 1 :], axis]
            return moved if dense(source.buffer, shape, source.dtype, moved).reshape(source.shape) else order
    return order


def emit_transpose(stage: Stage, op: p.Transpose) -> None:
    stage.bind(op.output, stage.view(op.inputs[0]).transpose(op.order))


def emit_expand(stage: Stage, op: p.Expand) -> None:
    stage.bind(op.output, stage.view(op.inputs[0]).expand(op.output.shape))


def emit_slice(stage: Stage, op: p.Slice) -> None:
    view = stage.view(op.inputs[0])
    for axis, (start, count, step) in enumerate(zip(op.starts, op.output.shape, op.steps, strict=True)):
        view = view.slice(axis, start, count, step)
    stage.bind(op.output, view)


def emit_concat(stage: Stage, op: p.Concat) -> None:
    sources = [stage.view(tensor) for tensor in op.inputs]
    whole = stage.place(op, max(sources, key=View.span).order())
    for source, part in zip(sources, concat_parts(op, whole), strict=True):
        if not same(source.shape[op.axis], 0):  # Without a guard, so that a decoder's empty cache is no special case.
            emit_copy(stage, source, part)


def emit_gather(stage: Stage, op: p.Gather) -> None:
    data, indices = map(stage.view, op.inputs)
    outer, size, inner = product(data.shape[: op.axis]), data.shape[op.axis], product(data.shape[op.axis + 1 :])
    count = product(indices.shape[op.axis :] if op.batched else indices.shape)
    if size != 0:
        data = stage.arranged(data, lambda view: with_dense_rows(view.reshape((outer, size, inner))))
    blocks = smaller(outer * count, stage.parts(outer * count * inner))
    arguments = named(
        index.GatherArguments,
        data=data,
        outer_stride=data.strides[0],
        stride=data.strides[1] if size != 0 else 0,
        size=size,
        inner=inner,
        indices=stage.arranged(indices, _flat),
        indices_stride=count if op.batched else 0,
        positions=count,
        target=dense_output(stage, op),
        rows=outer * count,
        blocks=blocks,
    )
    stage.step(index.Gather(data.dtype, indices.dtype), blocks, arguments)


def emit_lookup(stage: Stage, op: p.Lookup) -> None:
    source, count = stage.view(op.inputs[1]), product(op.output.shape)
    order = source.order()

    def in_memory_order(view: View) -> View | None:
        return _flat(view.transpose(order))

    table, source = dense_input(stage, op.inputs[0]), stage.arranged(source, in_memory_order, order)
    blocks = stage.parts(count)
    stage.step(index.Lookup(), blocks, [stage.place(op, order, in_memory_order), source, table, count, blocks])


def emit_scatter(stage: Stage, op: p.Scatter) -> None:
    data, places, rows = op.inputs
    target = dense_output(stage, op)
    emit_copy(stage, stage.view(data), stage.view(op.output))
    if places.shape[0] != 0:
        arguments: list[Argument] = [
            target,
            dense_input(stage, places),
            places.shape[0],
            dense_input(stage, rows),
            data.shape[1],
        ]
        stage.step(index.Scatter(data.dtype, op.kind), 1, arguments)


def emit_table(stage: Stage, op: p.Table) -> None:
    stage.schedule.tables[op] = buffer = Buffer(0, external=True)
    stage.bind(op.output, dense(buffer, op.output.shape, op.output.dtype))


def emit_sizes(stage: Stage, op: p.Sizes) -> None:
    stage.step(index.Sizes(), 1, [dense_output(stage, op), len(op.values), *op.values])


def emit_count(stage: Stage, op: p.Count) -> None:
    stage.step(index.Count(op.output.dtype), 1, [dense_output(stage, op), op.output.shape[0], op.start, op.step])


def _flat(view: View) -> View | None:
    return with_dense_rows(view.reshape([product(view.shape)]))


def dense_input(stage: Stage, tensor: p.Tensor) -> View:
    """The tensor as one dense vector, copied if need be."""
    return stage.arranged(stage.view(tensor), _flat)


def dense_output(stage: Stage, op: p.Primitive) -> View:
    """Place the primitive's output, and return it as one dense vector."""
    return stage.place(op, range(len(op.output.shape)), _flat)
