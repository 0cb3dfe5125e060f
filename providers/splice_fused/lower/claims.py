"""Which nodes the provider takes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

import splice
from splice_fused.lower.builder import type_name
from splice_fused.lower.rules import ANY, RULES
from splice_fused.lower.values import MAX_SIZES

_SIZE_TYPES = ("int64", "int32", "bool")


def claim(free: Sequence[ir.Node], ctx: splice.Context) -> Iterator[splice.Claim | splice.Decline]:
    reasons = {node: _objection(node, ctx) for node in free}
    # Every shape is settled before the native call. So whatever feeds a shape is either evaluated symbolically,
    # or left to another provider, whose result then arrives as an input.
    shapes: set[ir.Value | None] = set()
    measured = _made_of_shapes(free, reasons, ctx)
    for node in reversed(free):
        if reasons[node] or node.op_type in ("Shape", "Size"):
            continue
        rule, inputs = RULES[node.domain, node.op_type], ctx.inputs(node)
        if not shapes.isdisjoint(node.outputs):
            values = (value for value in (*inputs, *node.outputs) if value and value not in measured)
            if not rule.symbolic or not all(map(_may_hold_sizes, values)):
                reasons[node] = "its result sets the shape of another tensor, which native code must know beforehand"
                continue
            shapes.update(inputs)
        shapes.update(value for i, value in enumerate(inputs) if i in rule.sizes)
    for node, reason in reasons.items():
        if reason:
            yield splice.Decline(node, reason)
        else:
            light = RULES[node.domain, node.op_type].light or all(map(_holds_few_integers, node.outputs))
            yield splice.Claim([node], worthwhile=not light)


def _made_of_shapes(free: Sequence[ir.Node], reasons: dict[ir.Node, str | None], ctx: splice.Context) -> set[ir.Value]:
    """They are lists of sizes even where inference has lost track, or a Cast has made floats of them."""
    measured: set[ir.Value] = set()
    for node in (node for node in free if not reasons[node]):
        inputs = [value for value in ctx.inputs(node) if value]
        listed = all(
            value in measured or (ctx.constant(value) is not None and _may_hold_sizes(value)) for value in inputs
        )
        whole = all(
            _dtype(value) in _SIZE_TYPES for value in (inputs if node.op_type == "Cast" else (*inputs, node.outputs[0]))
        )
        small = len(node.outputs[0].shape or ()) < 2 or node.op_type not in ("Expand", "ConstantOfShape")
        if node.op_type in ("Shape", "Size") or (
            RULES[node.domain, node.op_type].symbolic and listed and whole and small
        ):
            measured.update(node.outputs)
    return measured


def _objection(node: ir.Node, ctx: splice.Context) -> str | None:
    rule = RULES.get((node.domain, node.op_type))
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
        return f"output {rule.outputs + 1} of {node.op_type} has no kernel"
    if rule.keywords is not None:
        for name in node.attributes.keys() & ctx.attributes(node).keys() - set(rule.keywords):
            if not np.array_equal(ctx.attributes(node)[name], _default(node, name, ctx)):
                return f"no kernel for the attribute {name!r} of {node.op_type}"
        if missing := [name for name in rule.required if name not in ctx.attributes(node)]:
            return f"it lacks the attribute {missing[0]!r}"
    if not rule.arity[0] <= len(inputs) <= rule.arity[1] or None in inputs[: rule.arity[0]]:
        return f"no kernel for {node.op_type} with these {len(inputs)} inputs"
    return rule.check(node, ctx) if rule.check else None


def _default(node: ir.Node, name: str, ctx: splice.Context) -> Any:
    """Without a schema, 0 means off."""
    if not onnx.defs.has(node.op_type, ctx.since_version(node), node.domain):
        return 0 if name != "causal" else 1
    attribute = onnx.defs.get_schema(node.op_type, ctx.since_version(node), node.domain).attributes[name]
    return onnx.helper.get_attribute_value(attribute.default_value) if attribute.default_value.type else None


def _dtype(value: ir.Value) -> str:
    assert value.dtype
    return type_name(value.dtype)


def _static_size(value: ir.Value) -> int | None:
    return math.prod(value.shape.numpy()) if value.shape is not None and value.shape.is_static() else None


def _may_hold_sizes(value: ir.Value) -> bool:
    size = _static_size(value)
    small = value.shape is None or len(value.shape) < 2 if size is None else size <= MAX_SIZES
    return small and _dtype(value) in _SIZE_TYPES


def _holds_few_integers(value: ir.Value) -> bool:
    return bool(value.dtype) and _static_size(value) is not None and _may_hold_sizes(value)
