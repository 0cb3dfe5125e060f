"""Replace a node that no provider takes whole by the nodes of its function."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir

from splice.errors import InvalidModel
from splice.model.names import node_names
from splice.model.source import FunctionKey, Source, function_key, graphs_of
from splice.operators.contrib import CONTRIB_SCHEMAS, ContribSchema
from splice.operators.schemas import find_schema, form_of, schema_defaults
from splice.system.wording import node_text

Functions = Mapping[FunctionKey, onnx.FunctionProto]
"""A model's own functions."""

_DEFAULT_DOMAINS = ("", "ai.onnx")
_OPSET_IF_NONE = 21  # For a model without standard operators. It is the first that has every quantised type.


def may_have_function(node: ir.Node, opset: int, local: Functions) -> bool:
    schema: Any = find_schema(node.domain, node.op_type, opset)
    if function_key(node) in local:
        return True
    if isinstance(schema, ContribSchema):
        return schema.has_body
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def function_of(node: ir.Node, opset: int, local: Functions) -> onnx.FunctionProto | None:
    """The node's function: the model's own, else the schema's. `opset` is that of the node's domain.

    Some schemas can give one only once the input types are known.
    """
    if (key := function_key(node)) in local:
        return local[key]
    schema: Any = find_schema(node.domain, node.op_type, opset)
    if schema is None:
        return None
    if isinstance(schema, ContribSchema):
        attributes = {**schema_defaults(node.domain, node.op_type, opset), **form_of(node, opset).attributes}
        return schema.body_of(node, attributes, _standard_opset(node, local))
    if versions := [v for v in schema.function_opset_versions if v <= opset]:
        data = schema.get_function_with_opset_version(max(versions))
    elif versions := [v for v in schema.context_dependent_function_opset_versions if v <= opset]:
        if any(value and value.type is None for value in node.inputs):
            return None
        types = [ir.serde.serialize_value(value).type if value else onnx.TypeProto() for value in node.inputs]
        try:
            data = schema.get_context_dependent_function_with_opset_version(
                max(versions), ir.serde.serialize_node(node).SerializeToString(), [t.SerializeToString() for t in types]
            )
        except (RuntimeError, ValueError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise InvalidModel(f"The model's {node_text(node)} breaks its schema: {error}") from None
    else:
        return None
    function = onnx.FunctionProto.FromString(data)
    function.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.type)
    return function if function.node else None


def _standard_opset(node: ir.Node, local: Functions) -> int:
    """The opset that standard operators will have in the node's graph, even if its model imports none yet."""
    assert node.graph is not None
    imported = list(node.graph.opset_imports.items())
    if not any(domain in _DEFAULT_DOMAINS for domain, _ in imported):
        if any(not each.domain for each in node.graph):  # A model so old that opset 1 is assumed.
            return 1
        imported = [(each.domain, each.version) for function in local.values() for each in function.opset_import]
    return next((version for domain, version in imported if domain in _DEFAULT_DOMAINS), _OPSET_IF_NONE)


def namesakes(local: Functions) -> Functions:
    """The model's functions that share a name, such as Scale, with an operator that the standard does not define."""
    return {key: function for key, function in local.items() if not key[0] and key[:2] in CONTRIB_SCHEMAS}


def without_calls(source: Source, functions: Functions) -> Source:
    """The model with every call of these functions in its main graph inlined."""
    while functions:
        nodes = source.skeleton.graph.node
        named = zip(node_names(nodes), map(function_key, nodes), strict=True)
        calls = {name: functions[key] for name, key in named if key in functions}
        if not calls:
            break
        source = inline(source, calls)
    return source


def inline(source: Source, functions: Mapping[str, onnx.FunctionProto]) -> Source:
    """The model with some nodes replaced by their functions. `functions` is keyed by the nodes' names."""
    model = onnx.ModelProto()
    model.CopyFrom(source.skeleton)
    del model.graph.node[:]
    taken = {*source.weights, *(value.name for value in model.graph.input)}
    taken.update(name for graph in graphs_of(source.skeleton.graph) for node in graph.node for name in node.output)
    imported = {opset.domain for opset in model.opset_import}
    for node, name in zip(source.skeleton.graph.node, node_names(source.skeleton.graph.node), strict=True):
        if name not in functions:
            model.graph.node.append(node)
            model.graph.node[-1].name = name
            continue
        model.graph.node.extend(_instantiate(functions[name], node, name, taken))
        model.opset_import.extend(each for each in functions[name].opset_import if each.domain not in imported)
        imported.update(opset.domain for opset in model.opset_import)
    return replace(source, skeleton=model)


def _instantiate(
    function: onnx.FunctionProto, call: onnx.NodeProto, prefix: str, taken: set[str]
) -> Iterator[onnx.NodeProto]:
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise InvalidModel(f"Node {prefix!r} has more inputs or outputs than its function {call.op_type}.")
    names = {"": "", **dict.fromkeys(function.input, ""), **dict(zip(function.input, call.input, strict=False))}
    settings = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}

    def rename(name: str) -> str:
        if name not in names:
            names[name] = f"{prefix}/{name}"
            while names[name] in taken:
                names[name] += "_"
            taken.add(names[name])
        return names[name]

    def adapt(nodes: Sequence[onnx.NodeProto]) -> None:
        for node in nodes:
            node.input[:] = list(map(rename, node.input))
            node.output[:] = list(map(rename, node.output))
            for attribute in list(node.attribute):
                if attribute.ref_attr_name and attribute.ref_attr_name not in settings:
                    node.attribute.remove(attribute)
                elif attribute.ref_attr_name:  # A graph from the caller keeps the caller's names.
                    name = attribute.name
                    attribute.CopyFrom(settings[attribute.ref_attr_name])
                    attribute.name = name
                elif attribute.HasField("g"):
                    body = attribute.g
                    for values in (body.input, body.output, body.value_info, body.initializer):
                        for value in values:
                            value.name = rename(value.name)
                    adapt(body.node)

    passed_on = []
    for formal, actual in zip(function.output, call.output, strict=False):
        if actual and formal in names:  # An input, or another output, under a second name.
            passed_on.append(onnx.helper.make_node("Identity", [names[formal]], [actual], f"{prefix}/{formal}"))
        elif actual:
            names[formal] = actual
    copy = onnx.FunctionProto()
    copy.CopyFrom(function)
    adapt(copy.node)
    for node, name in zip(copy.node, node_names(copy.node), strict=True):
        node.name = f"{prefix}/{name}"
        yield node
    yield from passed_on
