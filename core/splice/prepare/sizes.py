"""Follow tensors of sizes through the operators at which inference loses their elements.

torch exports each `expand` as Where(Equal(sizes, -ones), ones, sizes), with ones from ConstantOfShape. Unless that is
followed, nothing after it has a shape, and a provider that needs fixed ones gets next to none of a transformer.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from splice.prepare.infer import MAX_AXES

_TYPES = (ir.DataType.INT64, ir.DataType.BOOL)


def follow_sizes(node: ir.Node) -> None:
    """Note the elements of the node's output for inference, if it is as small as a shape and its inputs' are known."""
    if node.domain or node.op_type not in _RULES:
        return
    result = node.outputs[0]
    if result.const_value is not None or result.dtype not in _TYPES or not all(map(_is_small, (result, *node.inputs))):
        return
    known = [value.const_value.numpy() for value in node.inputs if value and value.const_value is not None]
    if len(known) == len(node.inputs):
        with contextlib.suppress(ValueError):  # The sizes do not fit each other, which the run reports.
            result.const_value = ir.Tensor(np.asarray(_RULES[node.op_type](node, *known)), name=result.name)


def _is_small(value: ir.Value | None) -> bool:
    if value is None or value.shape is None:
        return False
    return len(value.shape) <= 1 and all(isinstance(dim, int) and 0 <= dim <= MAX_AXES for dim in value.shape)


def _constant_of_shape(node: ir.Node, shape: NDArray[Any]) -> NDArray[Any]:
    return np.full(shape, node.attributes["value"].as_tensor().numpy().reshape(()))


_RULES: dict[str, Callable[..., Any]] = {
    "ConstantOfShape": _constant_of_shape,
    "Equal": lambda _, a, b: a == b,
    "Where": lambda _, condition, a, b: np.where(condition, a, b),
}
