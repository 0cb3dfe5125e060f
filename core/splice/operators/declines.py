"""Whether a table's entry can run a node."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx_ir import DataType, Node

from splice.contract import Context
from splice.operators.entry import ANY_KEYWORD, Limits, OpEntry
from splice.operators.schemas import all_attributes, is_standard, schema_defaults

Obstacle = tuple[str, dict[str, Any]]
"""A key of REASONS, and the values for its template."""


def first_obstacle(entry: OpEntry, node: Node, ctx: Context) -> Obstacle | None:
    """What keeps the entry's function from running the node, apart from the entry's own `check`."""
    return (
        _in_values(entry._limits, node, ctx)
        or _in_unnamed_attributes(entry, node, ctx)
        or _in_signature(entry, node, ctx)
        or _in_extensions(entry._limits, node, ctx)
    )


def _in_values(limits: Limits, node: Node, ctx: Context) -> Obstacle | None:
    inputs = ctx.inputs(node)
    if limits.types is not None and inputs and inputs[0]:
        dtype = inputs[0].dtype
        if dtype and dtype.numpy() not in limits.types:
            return "types", {"type": "string" if dtype == DataType.STRING else dtype.numpy().name}
    for position in limits.constants:
        value = inputs[position] if position < len(inputs) else None
        if value and ctx.constant(value) is None:
            return "constants", {"name": value.name}
    if limits.max_outputs is not None and len(node.outputs) > limits.max_outputs:
        for value in node.outputs[limits.max_outputs :]:
            if value.uses() or value.is_graph_output():
                return "max_outputs", {"limit": limits.max_outputs, "next": limits.max_outputs + 1}
    return None


def _in_unnamed_attributes(entry: OpEntry, node: Node, ctx: Context) -> Obstacle | None:
    """An attribute that the function does not take must have its neutral value, or else the schema's default."""
    if ANY_KEYWORD in entry.keywords:
        return None
    for name in node.attributes:
        if name not in entry.keywords and name in ctx.attributes(node):
            defaults = schema_defaults(node.domain, node.op_type, ctx.since_version(node))
            harmless = (entry._limits.neutral or {}).get(name, defaults.get(name))
            if not _is_among(ctx.attributes(node)[name], harmless):
                return "attribute", {"name": name}
    return None


def _in_signature(entry: OpEntry, node: Node, ctx: Context) -> Obstacle | None:
    """A node outside the standard may have no schema to check it, so it must fit the function's signature."""
    parameters = entry._parameters
    if not parameters.exact or is_standard(node):
        return None
    attributes = all_attributes(node, ctx)
    count = 0 if entry.factory else len(ctx.inputs(node))
    filled = parameters.positional[:count]
    for name in filled:
        if name in node.attributes and name not in parameters.positional_only:
            return "attribute", {"name": name}
    for name in parameters.required:
        if name not in filled and name not in attributes:
            is_input = name in parameters.positional and not entry.factory
            return ("inputs", {"count": count}) if is_input else ("required", {"name": name})
    if count > len(parameters.positional) and not parameters.variadic:
        return "inputs", {"count": count}
    return None


def _in_extensions(limits: Limits, node: Node, ctx: Context) -> Obstacle | None:
    """The later inputs and the switches by which a node asks for more than the function does."""
    if limits.max_inputs is not None and len(ctx.inputs(node)) > limits.max_inputs:
        return "max_inputs", {"limit": limits.max_inputs}
    for name, value in (limits.neutral or {}).items():
        if name in ctx.attributes(node) and not _is_among(ctx.attributes(node)[name], value):
            return "neutral", {"name": name, "value": sorted(value, key=repr) if isinstance(value, set) else value}
    return None


def _is_among(setting: Any, allowed: Any) -> bool:
    """Whether an attribute has the allowed value, or one of them if `allowed` is a set."""
    return any(np.array_equal(setting, each) for each in (allowed if isinstance(allowed, set) else [allowed]))
