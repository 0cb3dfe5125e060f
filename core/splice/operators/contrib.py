"""What the usual com.microsoft operators need. onnx has no schemas for them."""

from __future__ import annotations

import onnx_ir as ir

_MANY = 64  # These gain inputs from release to release. Providers decline those that they do not know.
# How many inputs each must and may have, and its required attributes.
_NEEDS: dict[str, tuple[int, int, tuple[str, ...]]] = {
    "Attention": (2, _MANY, ("num_heads",)),
    "BiasGelu": (2, 2, ()),
    "DynamicQuantizeMatMul": (3, 5, ()),
    "EmbedLayerNormalization": (1, 9, ()),
    "FastGelu": (1, 2, ()),
    "FusedConv": (2, 4, ()),
    "FusedGemm": (2, 3, ()),
    "FusedMatMul": (2, 2, ()),
    "GatherBlockQuantized": (3, 4, ()),
    "Gelu": (1, 1, ()),
    "GroupQueryAttention": (1, _MANY, ("num_heads", "kv_num_heads")),
    "MatMulIntegerToFloat": (4, 7, ()),
    "MatMulNBits": (3, 6, ("K", "N", "block_size")),
    "MultiHeadAttention": (1, _MANY, ("num_heads",)),
    "QLinearConv": (8, 9, ()),
    "QuickGelu": (1, 1, ()),
    "RotaryEmbedding": (4, 4, ()),
    "SkipLayerNormalization": (3, 5, ()),
    "SkipSimplifiedLayerNormalization": (3, 4, ()),
}
_LATER_INPUTS = {"EmbedLayerNormalization": (2, 3, 5, 6), "GroupQueryAttention": (5, 6)}
_WHOLE = "K N bits block_size do_rotary interleaved kv_num_heads num_heads transA transB unidirectional"
_TYPES = {
    **dict.fromkeys(_WHOLE.split(), ir.AttributeType.INT),
    **dict.fromkeys(["alpha", "epsilon", "mask_filter_value", "scale"], ir.AttributeType.FLOAT),
}


def objection(node: ir.Node) -> str | None:
    if node.domain != "com.microsoft" or node.op_type not in _NEEDS:
        return None
    count, most, required = _NEEDS[node.op_type]
    if any(node.inputs[most:]):
        return f"has {len(node.inputs)} inputs, and takes at most {most}"
    for i in (*range(count), *_LATER_INPUTS.get(node.op_type, ())):
        if i >= len(node.inputs) or node.inputs[i] is None:
            return f"lacks its input {i}"
    for name, attribute in node.attributes.items():
        if attribute.type != _TYPES.get(name, attribute.type):
            return f"has an attribute {name!r} that is not of type {_TYPES[name].name}"
    for name in required:
        if node.attributes.get_int(name, 0) < 1:
            return f"needs a positive attribute {name!r}"
    return None
