"""Which nodes of a partition compute 16-bit floats in float32."""

from __future__ import annotations

from collections.abc import Container, Iterable

from onnx_ir import DataType, Node, TensorType, Value

from splice.contract import Context
from splice.operators.schemas import is_standard

HALVES = (DataType.FLOAT16, DataType.BFLOAT16)

# These lose nothing in either width, so an embedding table or a cache that only passes through is not widened.
_EXACT = {
    *("Cast", "CastLike", "Compress", "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements"),
    *("GatherND", "Identity", "Pad", "Reshape", "Shape", "Size", "Slice", "SpaceToDepth", "Split", "Squeeze"),
    *("TensorScatter", "Tile", "Transpose", "Unsqueeze", "Where"),
}


def widened_nodes(nodes: Iterable[Node], ctx: Context, excepted: Container[Node] = ()) -> set[Node]:
    """Those of a partition's nodes that are to get their float16 and bfloat16 inputs as float32.

    Their results then stay float32. A provider gives all other nodes, and the partition's outputs, the types that the
    values declare. So a value is rounded only where a Cast asks for it, and where it leaves the partition.

    excepted: nodes that the provider runs in 16 bits.
    """
    widened: set[Node] = set()
    for node in nodes:
        halves = [value for value in ctx.inputs(node) if value and value.dtype in HALVES]
        if not halves or node in excepted or not _takes_float32(node, ctx):
            continue
        is_exact = is_standard(node) and node.op_type in _EXACT
        if not is_exact or any(_is_unrounded(value, widened) for value in halves):
            widened.add(node)
    return widened


def _is_unrounded(value: Value, widened: Container[Node]) -> bool:
    producer = value.producer()
    return producer is not None and producer in widened and producer.op_type != "Cast"


def _takes_float32(node: Node, ctx: Context) -> bool:
    values = [*filter(None, ctx.inputs(node)), *(value for value in node.outputs if value.name)]
    if not all(isinstance(value.type, TensorType) and value.dtype != DataType.STRING for value in values):
        return False
    if any(attribute.type == attribute.type.GRAPH for attribute in node.attributes.values()):
        return False
    if node.op_type == "CastLike":
        return node.outputs[0].dtype not in HALVES
    return node.op_type not in ("BitCast", "QuantizeLinear")  # The type is part of what they mean.
