"""Which nodes the provider takes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

import splice
from splice_fused.lower.builder import type_name
from splice_fused.lower.rules import Traits, table
from splice_fused.lower.values import MAX_SIZES

_SIZE_TYPES = ("int64", "int32", "bool")


def claim(free: Sequence[ir.Node], ctx: splice.Context) -> Iterator[splice.Claim | splice.Decline]:
    reasons = {node: table.objection(node, ctx) for node in free}
    taken: dict[ir.Node, Traits] = {node: table.find(node, ctx).traits for node in free if not reasons[node]}
    # Every shape is settled before the native call. So whatever feeds a shape is either evaluated symbolically,
    # or left to another provider, whose result then arrives as an input.
    shapes: set[ir.Value | None] = set()
    measured = _made_of_shapes(taken, ctx)
    for node, traits in reversed(taken.items()):
        if node.op_type in ("Shape", "Size"):
            continue
        inputs = ctx.inputs(node)
        if not shapes.isdisjoint(node.outputs):
            values = (value for value in (*inputs, *node.outputs) if value and value not in measured)
            if not traits.symbolic or not all(map(_may_hold_sizes, values)):
                reasons[node] = "its result sets the shape of another tensor, which native code must know beforehand"
                continue
            shapes.update(inputs)
        shapes.update(value for i, value in enumerate(inputs) if i in traits.sizes)
    for node, reason in reasons.items():
        if reason:
            yield splice.Decline(node, reason)
        else:
            light = taken[node].light or all(map(_holds_few_integers, node.outputs))
            yield splice.Claim([node], worthwhile=not light)


def _made_of_shapes(taken: Mapping[ir.Node, Traits], ctx: splice.Context) -> set[ir.Value]:
    """The values that are computed from shapes and small constants alone.

    They are lists of sizes even where inference has lost track, or a Cast has made floats of them.
    """
    measured: set[ir.Value] = set()
    for node, traits in taken.items():
        inputs = [value for value in ctx.inputs(node) if value]
        listed = all(
            value in measured or (ctx.constant(value) is not None and _may_hold_sizes(value)) for value in inputs
        )
        whole = all(
            _dtype(value) in _SIZE_TYPES for value in (inputs if node.op_type == "Cast" else (*inputs, node.outputs[0]))
        )
        small = len(node.outputs[0].shape or ()) < 2 or node.op_type not in ("Expand", "ConstantOfShape")
        if node.op_type in ("Shape", "Size") or (traits.symbolic and listed and whole and small):
            measured.update(node.outputs)
    return measured


def _dtype(value: ir.Value) -> str:
    assert value.dtype
    return type_name(value.dtype)


def _static_size(value: ir.Value) -> int | None:
    return math.prod(value.shape.numpy()) if value.shape is not None and value.shape.is_static() else None


def _may_hold_sizes(value: ir.Value) -> bool:
    size = _static_size(value)
    is_list = value.shape is None or len(value.shape) < 2
    small = is_list if size is None else size <= MAX_SIZES
    return small and _dtype(value) in _SIZE_TYPES


def _holds_few_integers(value: ir.Value) -> bool:
    return bool(value.dtype) and _static_size(value) is not None and _may_hold_sizes(value)
