"""Small gradients vanish in 16 bits, so training computes a 16-bit model in float32."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def wide(array: Any) -> Any:
    """An array of 16-bit floats as float32, and anything else as it is."""
    is_half = isinstance(array, np.ndarray) and array.dtype.name in ("float16", "bfloat16")
    return array.astype(np.float32) if is_half else array


def widen(graph: onnx.GraphProto) -> None:
    """Turn each 16-bit float type that the graph names or holds into float32."""
    for info in (*graph.input, *graph.output, *graph.value_info):
        if info.type.tensor_type.elem_type in _HALVES:
            info.type.tensor_type.elem_type = TensorProto.FLOAT
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for attribute in attributes:
        if attribute.name in ("to", "dtype", "output_dtype") and attribute.i in _HALVES:
            attribute.i = TensorProto.FLOAT
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type in _HALVES:
            tensor.CopyFrom(numpy_helper.from_array(wide(numpy_helper.to_array(tensor)), tensor.name))
