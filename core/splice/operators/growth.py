"""The size of a node's result, told before it is computed, for the operators whose result can dwarf their inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from splice.runtime.budget import count, reserve

Estimate = Callable[[Sequence[Any]], float]
"""From the inputs, which are tensors of any library, numbers or lists, to the number of elements."""

_BROADCASTING = {
    *("Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "Greater", "GreaterOrEqual"),
    *("Less", "LessOrEqual", "Max", "Mean", "Min", "Mod", "Mul", "Or", "Pow", "StringConcat", "Sub", "Sum", "Where"),
    "Xor",
}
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
_MAX_VALUES = 16  # An input that holds sizes has no more.


def metered(
    node: ir.Node,
    schema: onnx.defs.OpSchema | None,
    attributes: Mapping[str, Any],
    function: Callable[..., Any],
    counting: bool,
) -> Callable[..., Any]:
    """`function`, which first reserves the size of its result. If `counting`, the result is then counted as in use."""
    estimate = None if node.domain or schema is None else _estimator(node, schema, attributes)
    if estimate is None and not counting:
        return function
    dtype = node.outputs[0].dtype if node.outputs else None
    width = dtype.numpy().itemsize if dtype else 4

    def run(*inputs: Any) -> Any:
        if estimate:
            try:
                size = int(estimate(inputs)) * width
            except (ValueError, TypeError, LookupError, ArithmeticError):  # The operator will say what is wrong.
                size = 0
            reserve(size)
        result = function(*inputs)
        if counting:
            count(result)
        return result

    return run


def _estimator(node: ir.Node, schema: onnx.defs.OpSchema, attributes: Mapping[str, Any]) -> Estimate | None:
    axis = attributes.get("axis", 0)
    match node.op_type:
        case name if name in _BROADCASTING and "broadcast" not in attributes:
            return lambda x: _broadcast(*map(_shape, x))
        case "MatMul" | "MatMulInteger":
            return lambda x: _product(_shape(x[0]), _shape(x[1]))
        case "Gather":
            return lambda x: _size(x[0]) // _shape(x[0])[axis] * _size(x[1])
        case "Concat":
            return lambda x: sum(map(_size, x))
        case "ConstantOfShape":
            return lambda x: math.prod(_values(x[0]))
        case "Expand":
            return lambda x: _broadcast(_shape(x[0]), _values(x[1]))
        case "Tile" if schema.since_version > 1:
            return lambda x: _size(x[0]) * math.prod(_values(x[1]))
        case "Range":
            return lambda x: (_values(x[1])[0] - _values(x[0])[0]) / _values(x[2])[0]
    return _Inferred(node, schema) if node.op_type in _BY_SHAPES or node.op_type in _BY_VALUES else None


def _shape(tensor: Any) -> Sequence[int]:
    return getattr(tensor, "shape", (len(tensor),) if isinstance(tensor, list) else ())


def _size(tensor: Any) -> int:
    return math.prod(_shape(tensor))


def _values(tensor: Any) -> list[Any]:
    return tensor.reshape(-1).tolist() if hasattr(tensor, "shape") else np.ravel(tensor).tolist()


def _broadcast(*shapes: Sequence[int]) -> int:
    size = 1
    for dims in zip_longest(*map(reversed, shapes), fillvalue=1):
        size *= max(dims) if min(dims) else 0
    return size


def _product(a: Sequence[int], b: Sequence[int]) -> int:
    return _broadcast(a[:-2], b[:-2]) * (a[-2] if len(a) > 1 else 1) * (b[-1] if len(b) > 1 else 1)


class _Inferred:
    """An Estimate by onnx's shape inference. It keeps nothing of the graph, and only its last answer."""

    def __init__(self, node: ir.Node, schema: onnx.defs.OpSchema) -> None:
        self._schema = schema
        self._reads_values = node.op_type in _BY_VALUES
        self._node = onnx.NodeProto(
            op_type=node.op_type,
            input=[str(i) if value else "" for i, value in enumerate(node.inputs)],
            output=[f"y{i}" for i in range(len(node.outputs))],
            attribute=map(ir.serde.serialize_attribute, node.attributes.values()),
        )
        self._types = [(value and value.dtype) or ir.DataType.FLOAT for value in node.inputs]
        self._scalars = [bool(value and value.shape is not None and not len(value.shape)) for value in node.inputs]
        self._last: tuple[Any, int] = None, 0

    def __call__(self, inputs: Sequence[Any]) -> int:
        key: list[tuple[Sequence[int], Any]]
        if not self._reads_values:
            key = [(getattr(x, "shape", ()), None) for x in inputs]
        else:
            starts_with_data = len(inputs) > 1 and self._node.op_type != "MelWeightMatrix"
            first = 1 if starts_with_data else 0  # The first input that may hold sizes.
            key = [
                (_shape(x), _values(x) if i >= first and x is not None and _size(x) <= _MAX_VALUES else None)
                for i, x in enumerate(inputs)
            ]
        last_key, size = self._last  # One read, since another thread may replace it.
        if last_key != key:
            size = self._infer(key)
            self._last = key, size
        return size

    def _infer(self, inputs: Sequence[tuple[Sequence[int], Any]]) -> int:
        types, data = {}, {}
        for name, dtype, scalar, (shape, values) in zip(
            self._node.input, self._types, self._scalars, inputs, strict=False
        ):
            dims = [] if scalar else list(shape)
            types[name] = onnx.helper.make_tensor_type_proto(dtype, dims)
            if values is not None:
                data[name] = onnx.numpy_helper.from_array(np.array(values, dtype.numpy()).reshape(dims))
        try:
            found = onnx.shape_inference.infer_node_outputs(self._schema, self._node, types, data)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError):
            return 0
        return math.prod(dim.dim_value for dim in found["y0"].tensor_type.shape.dim)
