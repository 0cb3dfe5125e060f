"""Primitives whose steps depend on one another: recurrences, trees, an SVM's probabilities and running totals."""

from __future__ import annotations

from splice_fused import primitives as p
from splice_fused.generate import coupling, index, memory, recurrence, trees
from splice_fused.generate.tile import Tile
from splice_fused.layout.arguments import named
from splice_fused.layout.movement import dense_input, dense_output
from splice_fused.layout.panels import constant_panels
from splice_fused.layout.stage import Stage
from splice_fused.layout.words import word_panels
from splice_fused.sizes import ceil_div, product, round_up, smaller


def emit_recurrence(stage: Stage, op: p.Recurrence) -> None:
    inputs, r, bias, lengths, *initial = op.inputs
    assert r.constant is not None
    directions, _, hidden = r.constant.shape
    steps, batch = inputs.shape[:2]
    factor, integers = r.constant.reshape(directions, -1, hidden, hidden).swapaxes(2, 3), op.integers
    if integers:
        panels = word_panels(stage, factor, integers.left, narrow=True)
    else:
        panels = constant_panels(stage, "recurrent", [factor])
    rows = batch if integers else panels.format.tile_rows(stage.target, panels.vectors)
    arguments = named(
        recurrence.RecurrenceArguments,
        tile=Tile(panels.vectors, panels.format),
        inputs=dense_input(stage, inputs),
        weights=panels.view,
        bias=dense_input(stage, bias),
        lengths=dense_input(stage, lengths),
        first_h=dense_input(stage, initial[0]),
        first_c=dense_input(stage, initial[1]) if op.cell == "lstm" else 0,
        output=dense_output(stage, op),
        steps=steps,
        batch=batch,
        directions=directions,
        first_backward=op.first_backward,
        hidden=hidden,
        depth=panels.view.shape[3] * panels.format.unit,
        panel_size=panels.view.strides[2],
        task_rows=rows,
        scales=dense_input(stage, integers.scales) if integers else 0,
        weight_sums=dense_input(stage, integers.sums) if integers else 0,
    )
    scratch = 4 * recurrence.PLANES * rows * round_up(hidden, panels.vectors * stage.target.lanes)
    routine = recurrence.Recurrence(op.cell, panels.vectors, panels.format, integers.left if integers else "float32")
    stage.step(routine, directions * ceil_div(batch, rows), arguments, scratch)


def emit_memory(stage: Stage, op: p.Memory) -> None:
    queries, keys, factors, values, first, *rates = (dense_input(stage, tensor) for tensor in op.inputs)
    batch, tokens, heads, group, size = op.inputs[0].shape
    columns, width = op.inputs[3].shape[3], memory.VECTORS * stage.target.lanes
    arguments = named(
        memory.MemoryArguments,
        queries=queries,
        keys=keys,
        factors=factors,
        values=values,
        first=first,
        rates=rates[0] if rates else 0,
        output=dense_output(stage, op),
        batch=batch,
        tokens=tokens,
        heads=heads,
        group=group,
        size=size,
        columns=columns,
    )
    stage.step(memory.Memory(bool(rates)), batch * heads * ceil_div(columns, width), arguments, 4 * size * width)


def emit_trees(stage: Stage, op: p.Trees) -> None:
    features, roots, depths, nodes, votes = op.inputs
    rows, targets = op.output.shape
    blocks = smaller(rows, stage.parts(rows * roots.shape[0], 1024))
    arguments = named(
        trees.TreeArguments,
        features=dense_input(stage, features),
        width=features.shape[1],
        rows=rows,
        blocks=blocks,
        roots=stage.view(roots),
        depths=stage.view(depths),
        groups=depths.shape[0],
        nodes=stage.view(nodes),
        votes=stage.view(votes),
        padded=votes.shape[1],
        targets=targets,
        output=dense_output(stage, op),
    )
    stage.step(trees.Trees(), blocks, arguments, 8 * trees.ROWS_AT_ONCE * votes.shape[1])


def emit_coupling(stage: Stage, op: p.Coupling) -> None:
    rows, classes = op.output.shape
    blocks = smaller(rows, stage.parts(rows * classes * classes, 256))
    arguments = named(
        coupling.CouplingArguments,
        wins=dense_input(stage, op.inputs[0]),
        output=dense_output(stage, op),
        rows=rows,
        classes=classes,
        blocks=blocks,
    )
    stage.step(coupling.Coupling(), blocks, arguments, 8 * classes * (classes + 2))


def emit_running(stage: Stage, op: p.Running) -> None:
    shape, source = op.output.shape, dense_input(stage, op.inputs[0])
    sizes = product(shape[: op.axis]), shape[op.axis], product(shape[op.axis + 1 :])
    stage.step(index.Running(source.dtype, op.kind), 1, [dense_output(stage, op), source, *sizes])
