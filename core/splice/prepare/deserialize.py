"""Build an onnx-ir graph from a loaded model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from splice.errors import InvalidModel
from splice.model.names import node_names
from splice.model.source import Source, functions_of, graphs_of
from splice.model.weights import detach_constants
from splice.operators.contrib.schema import MICROSOFT
from splice.prepare.context import GraphContext
from splice.prepare.draft import Draft
from splice.runtime.members import Member
from splice.runtime.plan import Withheld
from splice.runtime.ports import Dims
from splice.runtime.settings import Settings
from splice.system.wording import listed


def draft_of(
    source: Source,
    shapes: Mapping[str, Dims | None],
    outputs: Sequence[str],
    settings: Settings,
    *,
    members: Sequence[Member] = (),
    folder: Member | None = None,
    resized: bool = False,
    is_body: bool = False,
    withheld: Sequence[Withheld] = (),
) -> Draft:
    """The model before any pass. `shapes` names the values that will be fed; other initializers are constants."""
    model, weights = _deserialize(source)
    graph = model.graph
    warnings: list[str] = []
    ctx = GraphContext(
        **asdict(settings), opsets=_opsets(model, warnings), functions=functions_of(source.skeleton), withheld=withheld
    )
    values = {value.name: value for value in (*graph.inputs, *(value for node in graph for value in node.outputs))}
    wanted = [values[name] for name in outputs]
    draft = Draft(graph, values, wanted, list(graph), ctx, members, folder, resized, is_body, warnings=warnings)
    for name in weights.keys() - shapes.keys():
        draft.make_constant(values[name], weights[name])
    for name, dims in shapes.items():
        values[name].shape = None if dims is None else ir.Shape([None if dim == "?" else dim for dim in dims])
    return draft


def readable_copy(source: Source) -> onnx.ModelProto:
    """The skeleton as onnx-ir can read it, with a name for each node and an input for each weight."""
    proto = onnx.ModelProto()
    proto.CopyFrom(source.skeleton)
    graph = proto.graph
    for node, name in zip(graph.node, node_names(graph.node), strict=True):
        node.name = name
    for each in graphs_of(graph):  # onnx-ir has no type for maps.
        for info in (*each.input, *each.output, *each.value_info):
            if not info.type.HasField("tensor_type") and "map_type" in str(info.type):
                info.ClearField("type")
    # As graph inputs, initializers become values without their data passing through a proto again.
    defined = {value.name for value in graph.input}
    graph.input.extend(onnx.ValueInfoProto(name=name) for name in source.weights if name not in defined)
    return proto


def ir_model(proto: onnx.ModelProto) -> ir.Model:
    try:
        return ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InvalidModel(f"The model is malformed: {cause}") from error


def _deserialize(source: Source) -> tuple[ir.Model, dict[str, NDArray[Any]]]:
    """The model and its weights. Constant nodes, which are half of some graphs, become weights too."""
    proto = readable_copy(source)
    del proto.functions[:]
    _check_names(proto.graph)
    constants = detach_constants(proto.graph)
    proto.graph.input.extend(onnx.ValueInfoProto(name=name) for name in constants)
    return ir_model(proto), {**source.weights, **constants}


def _check_names(graph: onnx.GraphProto) -> None:
    """Raise unless each tensor that the graph uses is defined once."""
    defined = {value.name for value in graph.input}
    for name in (name for node in graph.node for name in node.output if name):
        if name in defined:
            raise InvalidModel(f"The tensor {name!r} is defined twice. Give each tensor a name of its own.")
        defined.add(name)
    used = {*(name for node in graph.node for name in node.input if name), *(value.name for value in graph.output)}
    if missing := sorted(used - defined):
        raise InvalidModel(f"The graph uses {listed(missing)}, which no input, initializer or node defines.")


def _opsets(model: ir.Model, warnings: list[str]) -> dict[str, int]:
    opsets = {"" if domain == "ai.onnx" else domain: version for domain, version in model.opset_imports.items()}
    if opsets.get("", 0) > onnx.defs.onnx_opset_version():
        raise InvalidModel(
            f"The model uses opset {opsets['']}, and the installed onnx knows opsets up to "
            f"{onnx.defs.onnx_opset_version()}. Upgrade onnx, or export the model for an older opset."
        )
    if "" not in opsets and model.ir_version < 3:
        warnings.append("The model names no opset; opset 1 is assumed.")
        opsets[""] = 1
    opsets.setdefault(MICROSOFT, 1)  # It has one version, and onnxruntime asks for no import.
    return opsets
