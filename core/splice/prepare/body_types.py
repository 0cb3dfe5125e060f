"""The types of the results of an If, a Loop or a Scan whose body does not declare them."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import onnx_ir as ir

from splice.errors import InvalidModel
from splice.prepare.check import check_node
from splice.prepare.infer import Inference
from splice.prepare.order import bodies


def type_results(node: ir.Node, inference: Inference, opsets: Mapping[str, int]) -> None:
    """Fill in those that inference has left open. The body stays as it is, since it is prepared by itself later."""
    if node.domain or node.op_type not in ("If", "Loop", "Scan") or all(value.type for value in node.outputs):
        return
    given = [value.type if value else None for value in node.inputs]
    if node.op_type == "Loop":
        given[:2] = ir.TensorType(ir.DataType.INT64), ir.TensorType(ir.DataType.BOOL)
    ranks: list[list[int | None]] = []
    for body in bodies(node):
        values = [*body.inputs, *(value for inner in body for value in inner.outputs)]
        before = [(value.type, value.shape) for value in values]
        for formal, kind in zip(body.inputs[::-1], given[::-1], strict=False):
            formal.type = formal.type or kind
        for inner in body:
            if inner.domain in opsets and not all(value.type for value in inner.outputs):
                with contextlib.suppress(InvalidModel):
                    check_node(inner, opsets[inner.domain])
                    inference.infer(inner)
        for value, result in zip(node.outputs, body.outputs[1 if node.op_type == "Loop" else 0 :], strict=False):
            if value.type is None and isinstance(result.type, ir.TensorType):
                value.type = result.type
        ranks.append([None if result.shape is None else len(result.shape) for result in body.outputs])
        for value, (kind, shape) in zip(values, before, strict=True):
            value.type, value.shape = kind, shape
    if node.op_type == "If":
        for value, *both in zip(node.outputs, *ranks, strict=False):
            if value.shape is None and len(set(both)) == 1 and both[0] is not None:
                value.shape = ir.Shape([None] * both[0])
