"""The step of an attention: its blocks of queries, its scratch and its arguments."""

from __future__ import annotations

from splice_fused import primitives as p
from splice_fused.callouts.blocking import MULTIPLIES_PER_TASK
from splice_fused.generate import attention
from splice_fused.generate.formats import BFLOATS, PLAIN
from splice_fused.generate.tile import Tile
from splice_fused.layout.arguments import describe, named
from splice_fused.layout.stage import Stage, with_dense_rows
from splice_fused.layout.views import View
from splice_fused.sizes import ceil_div, round_up, smaller


def emit_attention(stage: Stage, op: p.Attention) -> None:
    q, keys, values = (stage.arranged(stage.view(tensor), with_dense_rows) for tensor in op.inputs)
    batch, heads, queries, _ = op.output.shape
    count, target = keys.shape[2], stage.target
    rows, score_row = target.tile_rows(target.tile_vectors), round_up(count, target.lanes)
    values_offset = score_row * (rows + round_up(q.shape[3], target.lanes))
    queries_offset = values_offset + count * round_up(values.shape[3], target.lanes)
    paired = stage.machine.rounding == "operands"
    # Each block of queries packs K and V again, so there are only as many as it takes to give every thread some.
    wanted = smaller(
        stage.parts(batch * heads * queries * count * q.shape[3], MULTIPLIES_PER_TASK), 2 * stage.machine.threads
    )
    blocks = smaller(ceil_div(wanted, batch * heads), ceil_div(queries, 4 * rows))
    arguments = named(
        attention.AttentionArguments,
        heads=heads,
        queries=queries,
        keys=count,
        blocks=blocks,
        score_row=score_row,
        keys_offset=score_row * rows,
        values_offset=values_offset,
        queries_offset=queries_offset,
    )
    for view in (q, keys, values):
        strides = view.expand((batch, *view.shape[1:])).strides
        arguments += [view, *strides[:3], view.shape[3], heads // view.shape[1]]
    arguments += [Tile(vectors + 1, BFLOATS if paired else PLAIN) for vectors in range(target.tile_vectors)]
    shape = (batch, heads, queries, count)
    nowhere = View(q.buffer, "float32", shape, (0, 0, 0, 1))  # The scores have no tensor.
    operands = [stage.view(tensor).expand(shape) for tensor in op.scores.loads()]
    scores, score_arguments = describe(op.scores.formula(), [nowhere, *operands])
    epilogue, epilogue_arguments = stage.epilogue(op, stage.order_wanted(op.output), lambda view: view)
    scratch = 4 * (queries_offset + (rows * round_up(q.shape[3], target.lanes) if paired else 0))
    routine = attention.Attention(scores, op.zeroed, paired, epilogue)
    stage.step(routine, batch * heads * blocks, arguments + score_arguments + epilogue_arguments, scratch)
