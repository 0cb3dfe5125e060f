"""The steps of an attention: for many queries, or for few. With open sizes it has both, and one has no tasks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from splice_fused import primitives as p
from splice_fused.callouts.blocking import MULTIPLIES_PER_TASK
from splice_fused.generate import attention, decoding
from splice_fused.generate.epilogue import Epilogue
from splice_fused.generate.formats import BFLOATS, PLAIN
from splice_fused.generate.tile import Tile
from splice_fused.layout.arguments import describe, named
from splice_fused.layout.schedule import Argument
from splice_fused.layout.stage import Stage, with_dense_rows
from splice_fused.layout.views import View
from splice_fused.sizes import Size, ceil_div, round_up, same, smaller

_Described = tuple[Epilogue, list[Argument]]


class _Operands(NamedTuple):
    heads: Sequence[View]
    """Q, K and V."""
    group: Size
    arguments: list[Argument]
    """Those of the three, and of any ends."""
    scores: _Described
    epilogue: _Described


def emit_attention(stage: Stage, op: p.Attention) -> None:
    q, keys, values = views = [stage.arranged(stage.view(tensor), with_dense_rows) for tensor in op.inputs]
    batch, heads, queries, _ = op.output.shape
    arguments: list[Argument] = []
    for view in views:
        strides = view.expand((batch, *view.shape[1:])).strides
        arguments += [view, *strides[:3], view.shape[3], heads // view.shape[1]]
    if op.ends:
        ends = stage.view(op.ends)
        arguments += [ends, *ends.strides]
    shape = (batch, heads, queries, keys.shape[2])
    nowhere = View(q.buffer, "float32", shape, (0, 0, 0, 1))  # The scores have no tensor.
    scores = describe(op.scores.formula(), [nowhere, *(stage.view(each).expand(shape) for each in op.scores.loads())])
    epilogue = stage.epilogue(op, stage.order_wanted(op.output), lambda view: view)
    group = heads // keys.shape[1] if same(keys.shape[1], values.shape[1]) else 1
    operands = _Operands(views, group, arguments, scores, epilogue)
    is_few = smaller(decoding.FEW_QUERIES // queries, 1)
    if not same(is_few, 0):
        _emit_for_few(stage, op, operands, is_few)
    if not same(is_few, 1):
        _emit_in_tiles(stage, op, operands, 1 - is_few)


def _emit_in_tiles(stage: Stage, op: p.Attention, operands: _Operands, is_wanted: Size) -> None:
    (q, keys, values), (batch, heads, queries, _), target = operands.heads, op.output.shape, stage.target
    count, groups, threads = keys.shape[2], heads // operands.group, stage.machine.threads
    rows, score_row = target.tile_rows(target.tile_vectors), round_up(count, target.lanes)
    values_offset = score_row * (rows + round_up(q.shape[3], target.lanes))
    queries_offset = values_offset + count * round_up(values.shape[3], target.lanes)
    paired = stage.machine.rounding == "operands"
    # Each block of queries packs K and V again, so there are only as many as it takes to give every thread some.
    wanted = smaller(stage.parts(batch * heads * queries * count * q.shape[3], MULTIPLIES_PER_TASK), 2 * threads)
    blocks = smaller(ceil_div(wanted, batch * groups), ceil_div(queries * operands.group, 4 * rows))
    arguments = named(
        attention.AttentionArguments,
        groups=groups,
        group=operands.group,
        queries=queries,
        keys=count,
        blocks=blocks,
        score_row=score_row,
        keys_offset=score_row * rows,
        values_offset=values_offset,
        queries_offset=queries_offset,
    )
    arguments += operands.arguments
    arguments += [Tile(vectors + 1, BFLOATS if paired else PLAIN) for vectors in range(target.tile_vectors)]
    (scores, score_arguments), (epilogue, epilogue_arguments) = operands.scores, operands.epilogue
    scratch = 4 * (queries_offset + (rows * round_up(q.shape[3], target.lanes) if paired else 0))
    routine = attention.Attention(scores, op.zeroed, op.ends is not None, paired, epilogue)
    tasks = is_wanted * batch * groups * blocks
    stage.step(routine, tasks, arguments + score_arguments + epilogue_arguments, is_wanted * scratch)


def _emit_for_few(stage: Stage, op: p.Attention, operands: _Operands, is_wanted: Size) -> None:
    (_, keys, values), (batch, heads, queries, _) = operands.heads, op.output.shape
    count, size, groups = keys.shape[2], values.shape[3], heads // operands.group
    chunks, part = ceil_div(count, decoding.CHUNK), decoding.HEADER + round_up(size, attention.LINE)
    parts = stage.fresh((is_wanted * batch * heads * queries * chunks * part,))
    (scores, score_arguments), (epilogue, epilogue_arguments) = operands.scores, operands.epilogue
    common: dict[str, Argument] = {"queries": queries, "chunks": chunks, "parts": parts, "part": part}
    arguments = named(decoding.PartArguments, groups=groups, group=operands.group, keys=count, **common)
    stage.step(
        decoding.Attention(scores, op.ends is not None),
        is_wanted * batch * groups * chunks,
        arguments + operands.arguments + score_arguments,
        4 * decoding.FEW_QUERIES * operands.group * decoding.CHUNK,
    )
    arguments = named(decoding.JoinArguments, heads=heads, size=size, **common)
    stage.step(decoding.JoinChunks(op.zeroed, epilogue), is_wanted * batch, arguments + epilogue_arguments, 4 * chunks)
