"""What the rewriters add their nodes with."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from splice.system.imports import imported

if TYPE_CHECKING:
    from onnx_ir import Graph, Value

SLICE_WITH_INPUTS = 10  # The opset.


def added(graph: Graph, name: str, op_type: str, inputs: list[Value], **attributes: Any) -> Value:
    """The result of a new last node. Both have that name."""
    node = imported("onnx_ir").node(op_type, inputs, attributes, name=name)
    node.outputs[0].name = name  # The library would make up a name that a body may have too.
    graph.append(node)
    return node.outputs[0]


def added_number(graph: Graph, name: str, number: int) -> Value:
    """A new constant: a vector of one int64."""
    return added(graph, name, "Constant", [], value=imported("onnx_ir").tensor(np.array([number], np.int64)))
