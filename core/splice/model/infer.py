"""Types and shapes, one node at a time, so that one failure loses only that node's shapes.

Inferred shapes are advice. Providers check the sizes that really arrive, and nothing is folded from them.
"""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext, registry


class Inference:
    def __init__(self, opsets: Mapping[str, int]) -> None:
        registry.collect()
        self._opsets = opsets
        self._context = ShapeInferenceContext(opsets)

    def infer(self, node: ir.Node) -> str | None:
        """Set the types and shapes of the node's outputs. Returns what is wrong, if inference fails."""
        rule = registry.get(node.domain, node.op_type, version=self._opsets[node.domain])
        if rule is None:
            return None
        try:
            for value in filter(None, node.inputs):
                self._context.name_anonymous_dims(value)
            rule(self._context, node)
        except Exception as error:  # The rules raise whatever their arithmetic does.
            for value in node.outputs:
                value.shape = None
            return " ".join(str(getattr(error, "message", error)).split())
        return _conv_mismatch(node) if (node.domain, node.op_type) == ("", "Conv") else None


def _conv_mismatch(node: ir.Node) -> str | None:
    """The library's rule for Conv checks neither channels nor that the window fits."""
    image, weights, result = (value.shape if value else None for value in (*node.inputs[:2], node.outputs[0]))
    if image is None or weights is None or result is None or min(len(image), len(weights)) < 2:
        return None
    channels, per_group = image[1], weights[1]
    if isinstance(channels, int) and isinstance(per_group, int):
        expected = per_group * node.attributes.get_int("group", 1)
        if channels != expected:
            return f"its input has {channels} channels, and its weights take {expected}"
    if any(isinstance(dim, int) and dim <= 0 for dim in result[2:]):
        return f"its window does not fit an input of shape {image}"
    return None
