"""A prepared graph as a model again, which is what `optimized_model_filepath` saves."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from splice.model.source import Source
from splice.prepare.draft import Prepared


def folded_source(prepared: Prepared) -> Source:
    """The model with only the nodes that will run, and the constants that they read."""
    model = onnx.ModelProto()
    model.CopyFrom(prepared.source.skeleton)
    graph, constants, original = model.graph, prepared.context.constants, prepared.source.weights
    del graph.node[:], graph.value_info[:]
    graph.node.extend(map(ir.serde.serialize_node, prepared.graph.nodes))
    weights = {str(value.name): constants[value] for value in prepared.graph.inputs if value in constants}
    inputs = [info for info in graph.input if model.ir_version > 3 or info.name not in original]
    weights |= {info.name: original[info.name] for info in inputs if info.name in original}
    del graph.input[:]
    graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)  # Before that, every initializer had to be an input.
    return Source(model, weights)
