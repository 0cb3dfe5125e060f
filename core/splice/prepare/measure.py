"""Move a Shape node to the earliest tensor that has its answer."""

from __future__ import annotations

import onnx_ir as ir

_SHAPE_KEEPING = {"Cast", "Exp", "Neg", "Relu", "ScatterElements", "ScatterND", "Sigmoid", "Softmax", "Sqrt", "Tanh"}


def measure_earliest(node: ir.Node) -> None:
    """Let a Shape read the first tensor that is bound to have that shape, so that it waits for less."""
    if node.domain or node.op_type != "Shape" or len(node.inputs) != 1:
        return
    while (value := node.inputs[0]) and value.const_value is None:
        producer = value.producer()
        if producer is None or producer.domain or producer.op_type not in _SHAPE_KEEPING:
            return
        node.replace_input_with(0, producer.inputs[0])
