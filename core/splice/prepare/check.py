"""Check a node against its schema, so that providers see only nodes that are well formed."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import onnx
import onnx_ir as ir

from splice.errors import InvalidModel
from splice.operators.contrib import ContribSchema
from splice.operators.schemas import find_schema
from splice.system.wording import node_text

_Option = onnx.defs.OpSchema.FormalParameterOption
_KINDS = {"seq": "sequences", "map": "maps", "int": "integers", "bool": "booleans", "string": "strings"}


def check_node(node: ir.Node, opset: int) -> None:
    """Raise InvalidModel if the node breaks its schema; fill in the output types that its inputs imply."""
    schema = find_schema(node.domain, node.op_type, opset)
    if schema and (objection := _unwanted_sparse_input(node, schema)):
        verdict: str | list[ir.DataType | None] = objection
    elif isinstance(schema, ContribSchema):
        verdict = schema.objection(node) or schema.output_types(node)
    else:
        verdict = _standard_verdict(node, opset)
    if isinstance(verdict, str):
        raise InvalidModel(f"The model's {node_text(node)} {verdict}. Export the model again.")
    for value, dtype in zip(node.outputs, verdict, strict=False):
        if dtype:
            value.type = ir.TensorType(dtype)


def tensor_dtype(value: ir.Value) -> ir.DataType | None:
    return value.dtype if isinstance(value.type, ir.TensorType) else None


def _unwanted_sparse_input(node: ir.Node, schema: onnx.defs.OpSchema) -> str | None:
    for i, value in enumerate(node.inputs):
        if value and isinstance(value.type, ir.SparseTensorType):
            allowed = schema.inputs[min(i, len(schema.inputs) - 1)].types if schema.inputs else ()
            if not any(kind.startswith("sparse") for kind in allowed):
                return f"takes no sparse tensor, and gets {value.name!r}"
    return None


def _standard_verdict(node: ir.Node, opset: int) -> str | list[ir.DataType | None]:
    parts = node.attributes.get("num_outputs") if (node.domain, node.op_type) == ("", "Split") else None
    if parts is not None and parts.value != len(node.outputs):
        return f"has {len(node.outputs)} outputs, and its num_outputs is {parts.value}"
    return _judge(
        node.domain,
        node.op_type,
        opset,
        tuple(None if value is None else tensor_dtype(value) or ir.DataType.UNDEFINED for value in node.inputs),
        tuple(i for i, value in enumerate(node.inputs) if value and isinstance(value.type, ir.SequenceType)),
        len(node.outputs),
        tuple((name, int(attribute.type)) for name, attribute in node.attributes.items()),
    )


@lru_cache(maxsize=4096)
def _judge(
    domain: str,
    op_type: str,
    opset: int,
    inputs: tuple[ir.DataType | None, ...],
    sequences: tuple[int, ...],
    outputs: int,
    attributes: tuple[tuple[str, int], ...],
) -> str | list[ir.DataType | None]:
    """What is wrong with a node of this description, or else its output types as far as known."""
    schema = find_schema(domain, op_type, opset)
    if schema is None:
        return []
    if not schema.min_input <= len(inputs) <= schema.max_input:
        return f"has {len(inputs)} inputs, which opset {opset} does not allow"
    if not schema.min_output <= outputs <= schema.max_output:
        return f"has {outputs} outputs, which opset {opset} does not allow"
    declared: dict[str, Any] = dict(schema.attributes)
    given = dict(attributes)
    for name, attribute in declared.items():
        if attribute.required and name not in given:
            return f"lacks its attribute {name!r}"
    for name, kind in given.items():
        if name not in declared:
            return f"has the attribute {name!r}, which opset {opset} does not define"
        if kind != int(declared[name].type):
            return f"has an attribute {name!r} that is not of type {declared[name].type.name}"
    bound: dict[str, ir.DataType] = {}
    for i, dtype in enumerate(inputs):
        formal = schema.inputs[min(i, len(schema.inputs) - 1)]
        if dtype is None and formal.option != _Option.Optional:
            return f"lacks its input {formal.name!r}"
        got = "sequences" if i in sequences else dtype and _kind(f"tensor({dtype.name.lower()})")
        if got:
            kinds = _kinds(schema, i) | _kinds(onnx.defs.get_schema(op_type, domain), i)
            if got not in kinds:
                return f"takes {' or '.join(sorted(kinds))} as its input {formal.name!r}, and gets {got}"
        if dtype and formal.is_homogeneous and bound.setdefault(formal.type_str, dtype) != dtype:
            return f"mixes inputs of types {bound[formal.type_str].name.lower()} and {dtype.name.lower()}"
    formals = [schema.outputs[min(i, len(schema.outputs) - 1)] for i in range(outputs)]
    return [bound.get(formal.type_str) if formal.is_homogeneous else None for formal in formals]


def _kinds(schema: onnx.defs.OpSchema, position: int) -> set[str]:
    """The kinds of value that an input takes, such as "floats".

    Widths are not checked: real models use some that their opset did not have yet, and they run.
    """
    return set(map(_kind, schema.inputs[min(position, len(schema.inputs) - 1)].types)) if schema.inputs else set()


def _kind(type_text: str) -> str:
    return next((kind for word, kind in _KINDS.items() if word in type_text), "floats")
