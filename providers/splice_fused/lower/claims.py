"""Which nodes the provider takes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import onnx_ir as ir

import splice
from splice_fused.lower.rules import ANY, RULES
from splice_fused.lower.values import MOST_SIZES

_SIZE_TYPES = ("int64", "int32", "bool")


def claim(free: Sequence[ir.Node], ctx: splice.Context) -> Iterator[splice.Claim | splice.Decline]:
    reasons = {node: _objection(node, ctx) for node in free}
    # Every shape is settled before the native call. So whatever feeds a shape is either evaluated symbolically,
    # or left to another provider, whose result then arrives as an input.
    shapes: set[ir.Value | None] = set()
    for node in reversed(free):
        if reasons[node] or node.op_type in ("Shape", "Size"):
            continue
        rule, inputs = RULES[node.op_type], ctx.inputs(node)
        if not shapes.isdisjoint(node.outputs):
            if not rule.symbolic or not all(map(_may_hold_sizes, filter(None, (*inputs, *node.outputs)))):
                reasons[node] = "its result sets the shape of another tensor, which native code must know beforehand"
                continue
            shapes.update(inputs)
        shapes.update(value for i, value in enumerate(inputs) if i in rule.sizes)
    for node, reason in reasons.items():
        if reason:
            yield splice.Decline(node, reason)
        else:
            light = RULES[node.op_type].light or all(map(_holds_few_integers, node.outputs))
            yield splice.Claim([node], worthwhile=not light)


def _objection(node: ir.Node, ctx: splice.Context) -> str | None:
    rule = None if node.domain else RULES.get(node.op_type)
    if rule is None:
        return f"no kernel for {node.domain}{'.' * bool(node.domain)}{node.op_type}"
    if ctx.since_version(node) < rule.since:
        return f"no kernel for {node.op_type} before opset {rule.since}"
    inputs = ctx.inputs(node)
    for i, value in enumerate((*inputs, node.outputs[0])):
        if value is None:
            continue
        if not isinstance(value.type, ir.TensorType) or not value.dtype:
            return f"{value.name!r} is not known to be a tensor of a given type"
        if _dtype(value) not in (ANY if i else rule.dtypes):
            return f"no {_dtype(value)} kernel for {node.op_type}"
        if i in rule.constants and i < len(inputs) and ctx.constant(value) is None:
            return f"its input {value.name!r} is not a constant"
    if rule.outputs and any(value.uses() or value.is_graph_output() for value in node.outputs[rule.outputs :]):
        return f"only the first output of {node.op_type} has a kernel"
    if rule.keywords is not None:
        for name in node.attributes.keys() & ctx.attributes(node).keys() - set(rule.keywords):
            return f"no kernel for the attribute {name!r} of {node.op_type}"
    return rule.check(node, ctx) if rule.check else None


def _dtype(value: ir.Value) -> str:
    assert value.dtype
    return "string" if value.dtype == ir.DataType.STRING else value.dtype.numpy().name


def _static_size(value: ir.Value) -> int | None:
    return math.prod(value.shape.numpy()) if value.shape is not None and value.shape.is_static() else None


def _may_hold_sizes(value: ir.Value) -> bool:
    size = _static_size(value)
    small = value.shape is None or len(value.shape) < 2 if size is None else size <= MOST_SIZES
    return small and _dtype(value) in _SIZE_TYPES


def _holds_few_integers(value: ir.Value) -> bool:
    return bool(value.dtype) and _static_size(value) is not None and _may_hold_sizes(value)
