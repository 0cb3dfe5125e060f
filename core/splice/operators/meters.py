"""The size of a node's result, told before it is computed, for the operators whose result can dwarf their inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from splice.runtime.budget import count, reserve
from splice.system.imports import imported

Estimate = Callable[[Sequence[Any]], float]
"""From the inputs, which are tensors of any library, numbers or lists, to the number of elements."""

_BROADCASTING = {
    *("Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "Greater", "GreaterOrEqual"),
    *("Less", "LessOrEqual", "Max", "Mean", "Min", "Mod", "Mul", "Or", "Pow", "StringConcat", "Sub", "Sum", "Where"),
    "Xor",
}
_MAX_VALUES = 16  # An input that holds sizes has no more.


class Question(NamedTuple):
    """What onnx's shape inference must be told of a node, beside its inputs."""

    node: bytes
    """A serialised NodeProto, whose inputs are named by their numbers."""
    since_version: int
    types: Sequence[int]
    scalars: Sequence[bool]
    first_with_sizes: int | None
    """The first input whose values may count."""


class Meter:
    """Holds the function of a node to the memory limit.

    `op_type` is "" if nothing is known of the result. `width` is the bytes of its elements. `last` is the latest answer
    to `question`, with the inputs that it holds for.
    """

    def __init__(
        self, op_type: str, axis: int, width: int, question: Sequence[Any] | None, last: tuple[Any, int] = (None, 0)
    ) -> None:
        self._op_type, self._axis, self._width, self._last = op_type, axis, width, last
        self._question = Question(*question) if question else None

    def saved(self) -> list[Any]:
        return [self._op_type, self._axis, self._width, self._question, self._last]

    def around(self, function: Callable[..., Any], counting: bool) -> Callable[..., Any]:
        """`function`, which first reserves the size of its result. If `counting`, that is then counted as in use."""
        estimate, width = self._inferred if self._question else _estimator(self._op_type, self._axis), self._width
        if estimate is None and not counting:
            return function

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

    def _inferred(self, inputs: Sequence[Any]) -> int:
        assert self._question
        key: list[tuple[Sequence[int], Any]]
        if (first := self._question.first_with_sizes) is None:
            key = [(getattr(x, "shape", ()), None) for x in inputs]
        else:
            key = [
                (_shape(x), _values(x) if i >= first and x is not None and _size(x) <= _MAX_VALUES else None)
                for i, x in enumerate(inputs)
            ]
        last_key, size = self._last  # One read, since another thread may replace it.
        if last_key != key:
            size = _infer(self._question, key)
            self._last = key, size
        return size


def _estimator(op_type: str, axis: int) -> Estimate | None:
    match op_type:
        case name if name in _BROADCASTING:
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
        case "Tile":
            return lambda x: _size(x[0]) * math.prod(_values(x[1]))
        case "Range":
            return lambda x: (_values(x[1])[0] - _values(x[0])[0]) / _values(x[2])[0]
    return None


def _shape(tensor: Any) -> Sequence[int]:
    shape = getattr(tensor, "shape", None)
    if shape is not None:
        return shape
    return (len(tensor),) if isinstance(tensor, list) else ()


def _size(tensor: Any) -> int:
    return math.prod(_shape(tensor))


def _values(tensor: Any) -> list[Any]:
    return tensor.reshape(-1).tolist() if hasattr(tensor, "shape") else np.ravel(tensor).tolist()


def _broadcast(*shapes: Sequence[int]) -> int:
    if shapes.count(shapes[0]) == len(shapes):
        return math.prod(shapes[0])
    size = 1
    for dims in zip_longest(*map(reversed, shapes), fillvalue=1):
        size *= max(dims) if min(dims) else 0
    return size


def _product(a: Sequence[int], b: Sequence[int]) -> int:
    return _broadcast(a[:-2], b[:-2]) * (a[-2] if len(a) > 1 else 1) * (b[-1] if len(b) > 1 else 1)


def _infer(question: Question, inputs: Sequence[tuple[Sequence[int], Any]]) -> int:
    onnx = imported("onnx")
    node, types, data = onnx.NodeProto.FromString(question.node), {}, {}
    for name, dtype, scalar, (shape, values) in zip(node.input, question.types, question.scalars, inputs, strict=False):
        dims = [] if scalar else list(shape)
        types[name] = onnx.helper.make_tensor_type_proto(dtype, dims)
        if values is not None:
            array = np.array(values, onnx.helper.tensor_dtype_to_np_dtype(dtype))
            data[name] = onnx.numpy_helper.from_array(array.reshape(dims))
    schema = onnx.defs.get_schema(node.op_type, question.since_version)
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError):
        return 0
    return math.prod(dim.dim_value for dim in found["y0"].tensor_type.shape.dim)
