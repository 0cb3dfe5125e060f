"""A node's graph attribute as a model of its own, so that it is prepared and partitioned like any other."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from splice.errors import InvalidModel
from splice.model.source import Source
from splice.model.weights import detach_weights
from splice.prepare.context import GraphContext
from splice.prepare.order import captures
from splice.system.wording import node_text

_CARRIED_FROM = {"Loop": 2, "Scan": 0}  # From this position on, a body's inputs have the types of the node's.


def body_source(outer: Source, node: ir.Node, attribute: str, ctx: GraphContext) -> tuple[Source, Sequence[ir.Value]]:
    """The model, and the captured values that follow the body's own inputs. Captured constants become weights."""
    body = node.attributes[attribute].as_graph()
    model = onnx.ModelProto(
        ir_version=outer.skeleton.ir_version,
        opset_import=outer.skeleton.opset_import,
        functions=outer.skeleton.functions,
    )
    try:
        model.graph.CopyFrom(ir.serde.serialize_graph(body))
    except ir.serde.SerdeError as error:
        raise InvalidModel(f"The subgraph {attribute!r} of {node_text(node)} is malformed. Export it again.") from error
    weights = detach_weights(model.graph, None)
    formals = [info for info in model.graph.input if info.name not in weights]
    if node.op_type in _CARRIED_FROM:
        first = _CARRIED_FROM[node.op_type]
        for info, value in zip(formals[first:][::-1], node.inputs[::-1], strict=False):
            if value and value.type and not info.HasField("type"):
                info.type.CopyFrom(ir.serde.serialize_value(ir.Value(name="", type=value.type)).type)
    captured = []
    for value in captures(body):
        if (array := ctx.constant(value)) is not None:
            weights[str(value.name)] = array
        else:
            captured.append(value)
            model.graph.input.append(ir.serde.serialize_value(value))
    return Source(model, weights), captured
