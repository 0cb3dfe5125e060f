"""Choose how the size of a node's result is told."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from splice.contract import Context
from splice.operators.meters import Meter, Question
from splice.operators.schemas import is_standard

# These are left to onnx's own inference, which takes 0.1 ms for each new shape.
_BY_SHAPES = {
    *("AveragePool", "Conv", "ConvInteger", "ConvTranspose", "DeformConv", "Einsum", "GatherND", "Gemm", "GridSample"),
    *("LpPool", "MaxPool", "MaxRoiPool", "Multinomial", "QLinearConv", "QLinearMatMul", "RandomNormal"),
    *("RandomUniform", "RoiAlign"),
}
_BY_VALUES = {
    *("AffineGrid", "BlackmanWindow", "CenterCropPad", "Col2Im", "DFT", "HammingWindow", "HannWindow", "MaxUnpool"),
    *("MelWeightMatrix", "OneHot", "Pad", "Resize", "STFT", "Upsample"),
}


def meter_of(node: ir.Node, ctx: Context) -> Meter:
    dtype = node.outputs[0].dtype if node.outputs else None
    width, attributes, version = dtype.numpy().itemsize if dtype else 4, ctx.attributes(node), ctx.since_version(node)
    in_first_form = "broadcast" in attributes or (node.op_type == "Tile" and version == 1)
    if node.domain or not is_standard(node) or (in_first_form and node.op_type != "Gemm"):
        return Meter("", 0, width, None)
    asked = node.op_type in _BY_SHAPES or node.op_type in _BY_VALUES
    return Meter(node.op_type, attributes.get("axis", 0), width, _question(node, ctx) if asked else None)


def _question(node: ir.Node, ctx: Context) -> Question:
    proto = onnx.NodeProto(
        op_type=node.op_type,
        input=[str(i) if value else "" for i, value in enumerate(node.inputs)],
        output=[f"y{i}" for i in range(len(node.outputs))],
        attribute=map(ir.serde.serialize_attribute, node.attributes.values()),
    )
    starts_with_data = len(ctx.inputs(node)) > 1 and node.op_type != "MelWeightMatrix"
    return Question(
        node=proto.SerializeToString(),
        since_version=ctx.since_version(node),
        types=[int((value and value.dtype) or ir.DataType.FLOAT) for value in node.inputs],
        scalars=[bool(value and value.shape is not None and not len(value.shape)) for value in node.inputs],
        first_with_sizes=int(starts_with_data) if node.op_type in _BY_VALUES else None,
    )
