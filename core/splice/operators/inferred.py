"""The types and shapes that providers tell for operators that have no schema."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from splice.contract import Context, Provider

OutputType = tuple[Any, Iterable[Any] | None]
"""An element type, numpy's or onnx-ir's, and a shape of numbers, names and Nones. Either is None if not known."""
Infer = Callable[[ir.Node, Context], Sequence[OutputType] | None]


def infer_with(provider: Provider, node: ir.Node, ctx: Context) -> bool:
    """Set the types and shapes of the node's outputs by the provider's `infer_outputs`. False if it has no answer."""
    infer: Infer | None = getattr(provider, "infer_outputs", None)
    answer = infer(node, ctx) if infer else None
    if answer is None:
        return False
    for value, (dtype, shape) in zip(node.outputs, answer, strict=False):
        if dtype is not None:
            known = dtype if isinstance(dtype, ir.DataType) else ir.DataType.from_numpy(np.dtype(dtype))
            value.type = ir.TensorType(known)
        if shape is not None:
            value.shape = ir.Shape(shape)
    return True
