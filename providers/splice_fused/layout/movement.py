"""Primitives that only move data, most of them by addressing alone."""

from __future__ import annotations

from splice_fused import primitives as p
from splice_fused.generate import index
from splice_fused.layout.stage import Stage, concat_parts, emit_copy, named, with_dense_rows
from splice_fused.layout.views import View
from splice_fused.sizes import product, smaller


def emit_reshape(stage: Stage, op: p.Reshape) -> None:
    source = stage.view(op.inputs[0])
    result = source.reshape(op.output.shape)
    if result is None:
        target = stage.place(op, range(len(op.output.shape)), lambda view: _flat(view) and view.reshape(source.shape))
        emit_copy(stage, source, target)
    else:
        stage.bind(op.output, result)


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
    whole = stage.place(op, sources[0].order())
    for source, part in zip(sources, concat_parts(op, whole), strict=True):
        if source.shape[op.axis] != 0:
            emit_copy(stage, source, part)


def emit_gather(stage: Stage, op: p.Gather) -> None:
    data, indices = map(stage.view, op.inputs)
    outer, size, inner = product(data.shape[: op.axis]), data.shape[op.axis], product(data.shape[op.axis + 1 :])
    count = product(indices.shape)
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
        positions=count,
        target=_place_flat(stage, op),
        rows=outer * count,
        blocks=blocks,
    )
    stage.step(index.Gather(data.dtype, indices.dtype), blocks, arguments)


def emit_sizes(stage: Stage, op: p.Sizes) -> None:
    stage.step(index.Sizes(), 1, [_place_flat(stage, op), len(op.values), *op.values])


def emit_count(stage: Stage, op: p.Count) -> None:
    stage.step(index.Count(op.output.dtype), 1, [_place_flat(stage, op), op.output.shape[0], op.start, op.step])


def _flat(view: View) -> View | None:
    return with_dense_rows(view.reshape([product(view.shape)]))


def _place_flat(stage: Stage, op: p.Primitive) -> View:
    return stage.place(op, range(len(op.output.shape)), _flat)
