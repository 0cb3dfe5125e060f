"""Which calls compute in another float type than their values declare."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from onnx_ir import Value

import splice
from splice_torch.calls import Call
from splice_torch.memory import CPU, from_array
from splice_torch.passes import onednn
from splice_torch.table import Kind, widened
from splice_torch.types import NARROW_FLOATS, declared_type

_MATRIX_PRODUCTS = {"Einsum", "FusedGemm", "FusedMatMul", "Gemm", "Linear", "MatMul"}
_PRODUCTS = {
    *_MATRIX_PRODUCTS,
    *("Attention", "Conv", "ConvTranspose", "FusedConv", "GroupQueryAttention", "MatMulNBits", "MultiHeadAttention"),
}
# These take their statistics in float32 whatever they are given.
_NORMS = {
    "BatchNormalization",
    *("EmbedLayerNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization"),
    *("RMSNormalization", "SimplifiedLayerNormalization", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
}
# These round at most once, and their results are about as large as their inputs.
_GLUE = {
    *("Add", "BiasGelu", "Clip", "Concat", "DepthToSpace", "Dropout", "Expand", "FastGelu", "Flatten", "Gather"),
    *("Gelu", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "MaxPool", "Mul", "Neg", "Pad", "PRelu"),
    *("QuickGelu", "Relu", "Reshape", "Sigmoid", "Slice", "SpaceToDepth", "Split", "Squeeze", "Sub", "Swish", "Tanh"),
    *("Tile", "Transpose", "Unsqueeze", "Where", "RotaryEmbedding"),
}


def widening(
    calls: Sequence[Call], partition: splice.Partition, ctx: splice.Context, device: torch.device
) -> list[Call]:
    """The calls, with those marked that compute 16-bit floats in float32. A GPU multiplies them as they are."""
    excepted = {call.node for call in calls if call.traits.kind is Kind.HEAVY and device != CPU}
    nodes = splice.widened_nodes(partition.nodes, ctx, excepted)
    return [replace(call, floats=torch.float32) if call.node in nodes else call for call in calls]


def lowered(calls: Sequence[Call], ctx: splice.Context, low: torch.dtype, device: torch.device) -> list[Call]:
    """The calls, with those marked that compute in the 16-bit type `low`.

    Those are the products, and the glue on the way from one product to the next. So a mask, a loss or a detector's
    coordinates never have 16 bits, and neither has the sum within a norm or a softmax.
    """
    on_the_way = _leading_to_products(calls)
    counts: set[Value] = set()  # Floats that are made of whole numbers, as positions are.
    rounded: set[Value] = set()  # What has been rounded, or will be for a product in any case.
    marked = []
    for call in calls:
        floats = _floats(call)
        variables = [value for value in floats if ctx.constant(value) is None]
        if call.operator in _PRODUCTS:
            chosen = call.operator not in _MATRIX_PRODUCTS or not _makes_angles(call, counts)
        else:
            is_glue = call.operator in _GLUE and len(set(variables)) == len(variables)  # A square may overflow.
            follows = bool(variables) and rounded.issuperset(variables) and not on_the_way.isdisjoint(call.outputs)
            chosen = follows and (is_glue or _is_one_kernel_norm(call))
            if call.operator not in ("Gather", "Mask", *_NORMS) and counts.issuperset(variables):
                counts.update(call.outputs)
        if chosen and floats and _can_lower(call, ctx, low):
            call = _in_type(call, low, device)
            rounded.update(call.outputs)
        elif call.operator in _NORMS:
            rounded.add(call.outputs[0])
        marked.append(call)
    return marked


def _floats(call: Call) -> list[Value]:
    """The inputs that would get the lower type."""
    apart = {*call.traits.masks, *call.traits.sizes}
    values = [each for i, each in enumerate(call.inputs) if isinstance(each, Value) and i not in apart]
    return [value for value in values if declared_type(value) in NARROW_FLOATS]


def _leading_to_products(calls: Sequence[Call]) -> set[Value]:
    found: set[Value] = set()
    for call in reversed(calls):
        passes = call.operator in _GLUE or call.operator in _NORMS
        if call.operator in _PRODUCTS or (passes and not found.isdisjoint(call.outputs)):
            found.update(_floats(call))
    return found


def _makes_angles(call: Call, counts: set[Value]) -> bool:
    """Whether the product is like that of positions and frequencies, which is cheap and needs every digit."""
    shape = call.values[0].shape
    is_outer = call.operator == "MatMul" and shape is not None and len(shape) > 0 and shape[-1] == 1
    return is_outer or not counts.isdisjoint(call.values)


def _is_one_kernel_norm(call: Call) -> bool:
    is_known = call.operator in ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
    return is_known and len(call.outputs) == 1


def _can_lower(call: Call, ctx: splice.Context, low: torch.dtype) -> bool:
    """Whether all its types are known, and its constants lie in the range of `low`."""
    if call.on_host or not all(map(declared_type, (*call.values, call.outputs[0]))):
        return False
    limits = torch.finfo(low)
    for value in _floats(call):
        if (array := ctx.constant(value)) is not None and array.size:
            with splice.reading(array):
                largest = max(abs(float(end)) for end in from_array(array).aminmax())
            if largest and not limits.tiny <= largest <= limits.max:
                return False
    return True


def _in_type(call: Call, low: torch.dtype, device: torch.device) -> Call:
    """A CPU without instructions for the type multiplies the rounded numbers in float32, which is far faster."""
    is_emulated = device.type == "cpu" and call.operator in _PRODUCTS and not onednn.has_type(low)
    return replace(call, floats=low, function=widened(call.function) if is_emulated else call.function)
