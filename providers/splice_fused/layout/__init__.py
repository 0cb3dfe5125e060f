"""Give each tensor a place in memory, and turn each primitive into steps.

Images are stored channels-last and weights in panels as wide as the register tile. Reshape, Transpose, Slice and
Expand only change strides, and a Concat's inputs are written straight into their part of it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from splice_fused import primitives as p
from splice_fused.layout import (
    attention,
    blocks,
    branches,
    convs,
    movement,
    products,
    rows,
    selection,
    sequential,
    windows,
)
from splice_fused.layout.maps import emit_copy
from splice_fused.layout.rounding import round_factors
from splice_fused.layout.schedule import Machine, Schedule
from splice_fused.layout.stage import Stage
from splice_fused.layout.views import dense
from splice_fused.layout.work import PER_ELEMENT, PER_STEP, work
from splice_fused.sizes import product

_EMITTERS: dict[type, Callable[[Stage, Any], None]] = {
    p.Map: rows.emit_map,
    p.Normalize: rows.emit_normalize,
    p.Reduce: rows.emit_reduce,
    p.Product: products.emit_product,
    p.BlockProduct: blocks.emit_block_product,
    p.RoundedBlocks: blocks.emit_rounded_blocks,
    p.Attention: attention.emit_attention,
    p.Recurrence: sequential.emit_recurrence,
    p.Memory: sequential.emit_memory,
    p.Trees: sequential.emit_trees,
    p.Coupling: sequential.emit_coupling,
    p.Best: selection.emit_best,
    p.Suppression: selection.emit_suppression,
    p.Regions: selection.emit_regions,
    p.Running: sequential.emit_running,
    p.Scatter: movement.emit_scatter,
    p.Table: movement.emit_table,
    p.Conv: convs.emit_conv,
    p.Pool: windows.emit_pool,
    p.Gather: movement.emit_gather,
    p.Lookup: movement.emit_lookup,
    p.Concat: movement.emit_concat,
    p.Choice: branches.emit_choice,
    p.Sizes: movement.emit_sizes,
    p.Count: movement.emit_count,
    p.Reshape: movement.emit_reshape,
    p.Transpose: movement.emit_transpose,
    p.Expand: movement.emit_expand,
    p.Slice: movement.emit_slice,
}


def lay_out(flow: p.Flow, machine: Machine) -> Schedule:
    """The steps that compute a flow. A result that could not be written in its place is copied there at the end."""
    if machine.rounding == "operands":
        round_factors(flow, lambda op: products.takes_pairs(machine, op) or convs.takes_pairs(machine, op))
    stage, paths = Stage(flow, machine), branches.paths(flow)
    for primitive in flow.primitives:
        stage.node, stage.primitive = primitive.node, primitive
        stage.conditions = [(stage.view(flag), wanted) for flag, wanted in paths.get(primitive, ())]
        count, earlier = product(primitive.output.shape), len(stage.schedule.steps)
        if count == 0:  # So no kernel ever meets an empty output.
            stage.bind(primitive.output, stage.fresh(primitive.output.shape, primitive.output.dtype))
        else:
            _EMITTERS[type(primitive)](stage, primitive)
        if len(stage.schedule.steps) > earlier:
            stage.schedule.work += work(primitive, count)
        stage.finish(primitive)
    overwritten = set(stage.schedule.inputs)
    stage.node, stage.primitive, stage.conditions = "the copy of a result", None, []
    for tensor, buffer in zip(flow.outputs, stage.schedule.outputs, strict=True):
        if (count := product(tensor.shape)) != 0 and buffer not in overwritten:
            stage.schedule.work += PER_ELEMENT * count
            emit_copy(stage, stage.view(tensor), dense(buffer, tensor.shape, tensor.dtype))
    stage.schedule.work += PER_STEP * (len(stage.schedule.steps) + 1)
    return stage.schedule
