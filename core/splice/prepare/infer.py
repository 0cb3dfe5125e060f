"""Types and shapes, one node at a time, so that one failure loses only that node's shapes.

Inferred shapes are advice. Providers check the sizes that really arrive, and nothing is folded from them.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Mapping
from itertools import zip_longest
from typing import Any

import onnx
import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext, registry

from splice.operators.schemas import find_schema, is_standard
from splice.prepare.order import bodies

registry.collect()  # It imports, which is safe from forks only while this module itself is imported.

_WINDOWS = {"AveragePool", "Conv", "ConvTranspose", "MaxPool", "Resize"}
_MAX_SIZES = 1024  # In one tensor of sizes.
MAX_AXES = 64  # numpy's limit.
_MAX_FORMULA_LENGTH = 200
_MAX_TERMS = 16  # Open sizes in one sum. sympy prints a sum anew for each term that it gains.
_HIGH_POWER = re.compile(r"\*\*\W*([3-9]|\d\d)")


class _Context(ShapeInferenceContext):  # type: ignore[misc]
    """The library's context, with limits on what it keeps track of.

    By itself it follows values of any number and length, so a chain of Concat or Mul would never end.
    """

    room = 0
    """How many more new dimensions the node at hand may get."""

    def new_symbolic_dim(self, *arguments: Any, **keywords: Any) -> ir.SymbolicDim:
        self.room -= 1
        if self.room < 0:
            raise ValueError(f"its shapes have over {_MAX_SIZES} axes")
        return super().new_symbolic_dim(*arguments, **keywords)

    def set_symbolic_value(self, value: ir.Value, data: list[Any]) -> None:
        if len(data) <= _MAX_SIZES and not any(map(_is_extreme, data)):
            super().set_symbolic_value(value, data)

    def get_symbolic_value(self, value: ir.Value) -> list[Any] | None:
        large = value.const_value is not None and value.const_value.size > _MAX_SIZES
        return None if large else super().get_symbolic_value(value)


class Inference:
    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = opsets
        self._context = _Context(opsets)
        self._names: dict[str, ir.SymbolicDim] = {}

    def infer(self, node: ir.Node) -> str | None:
        """Set the types and shapes of the node's outputs. Returns what is wrong, if inference fails."""
        rule = registry.get(node.domain, node.op_type, version=self._opsets[node.domain])
        if _sums_many_sizes(node):
            rule = _concat_of_many
        if rule is None:
            self._types_from_schema(node)
            return None
        by_schema = [value.type for value in node.outputs]
        inner = sum(1 for body in bodies(node) for _ in body.all_nodes())
        self._context.room = _MAX_SIZES * (len(node.inputs) + len(node.outputs) + inner)
        try:
            for value in filter(None, node.inputs):
                self._context.name_anonymous_dims(value)
            rule(self._context, node)
        except Exception as error:  # The rules raise whatever their arithmetic does.
            for value in node.outputs:
                value.shape = None
            return " ".join(str(getattr(error, "message", error)).split())
        finally:
            if not is_standard(node):  # The library guesses these types, and a wrong one would refuse a later node.
                for value, kind in zip(node.outputs, by_schema, strict=True):
                    value.type = kind
        for value in node.outputs:
            _forget_extremes(value)
        shapes = [value.shape for value in node.inputs if value and value.shape is not None]
        if node.domain or len(shapes) < len(node.inputs):
            return None
        _forget_guesses(node, shapes)
        if node.op_type in _WINDOWS:
            self._simplify(node.outputs[0])
        if node.op_type not in _CHECKS:
            return None
        result = node.outputs[0].shape
        return _CHECKS[node.op_type](node, [*shapes, ir.Shape([None]) if result is None else result])

    def _simplify(self, value: ir.Value) -> None:
        """Give each formula in the shape a name. Else each layer nests it deeper, and sympy takes ever longer."""
        dims = list(value.shape or ())
        for axis, dim in enumerate(dims):
            if not isinstance(dim, int) and dim.value and not dim.value.isidentifier():
                dims[axis] = self._names.setdefault(dim.value, self._context.new_symbolic_dim())
                value.shape = ir.Shape(dims)

    def _types_from_schema(self, node: ir.Node) -> None:
        """Set the output types of an ai.onnx.ml node by onnx's own inference. The library has no rules for them."""
        schema = find_schema(node.domain, node.op_type, self._opsets[node.domain])
        if (
            node.domain != "ai.onnx.ml"
            or not schema
            or not all(v and isinstance(v.type, ir.TensorType) for v in node.inputs)
        ):
            return
        types = {str(v.name): ir.serde.serialize_value(v).type for v in node.inputs if v}
        with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            found = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types)
            for value in node.outputs:
                if (kind := found.get(str(value.name))) and kind.tensor_type.elem_type:
                    value.type = ir.TensorType(ir.DataType(kind.tensor_type.elem_type))


def _sums_many_sizes(node: ir.Node) -> bool:
    if node.domain or node.op_type != "Concat" or len(node.inputs) <= _MAX_TERMS:
        return False
    axis = node.attributes.get_int("axis", 1)
    shapes = [value.shape for value in node.inputs if value and value.shape is not None]
    sizes = [shape[axis] for shape in shapes if -len(shape) <= axis < len(shape)]
    names = [size.value for size in sizes if not isinstance(size, int)]
    return names.count(None) + len(set(filter(None, names))) > _MAX_TERMS


def _concat_of_many(_: ShapeInferenceContext, node: ir.Node) -> None:
    """The rule for a Concat that leaves the size of its axis open."""
    first = next(value for value in node.inputs if value and value.shape is not None)
    dims: list[int | ir.SymbolicDim | None] = list(first.shape or ())
    dims[node.attributes.get_int("axis", 1)] = None
    node.outputs[0].type, node.outputs[0].shape = first.type, ir.Shape(dims)


def _forget_extremes(value: ir.Value) -> None:
    """Drop a rank or a size that has grown beyond reason. A rank or a formula can double at each node."""
    dims = list(value.shape or ())
    if len(dims) > MAX_AXES:
        value.shape = None
    elif any(map(_is_extreme, dims)):
        value.shape = ir.Shape([None if _is_extreme(dim) else dim for dim in dims])


def _is_extreme(size: int | ir.SymbolicDim) -> bool:
    if isinstance(size, int):
        return abs(size) > 2**64
    formula = size.value or ""
    return len(formula) > _MAX_FORMULA_LENGTH or ("**" in formula and bool(_HIGH_POWER.search(formula)))


def _forget_guesses(node: ir.Node, inputs: list[ir.Shape]) -> None:
    """Drop the sizes that the library only guesses for Slice and Split.

    It takes a Slice's end to lie within an open axis, and a Split to be even unless told by a constant.
    """
    if node.op_type not in ("Slice", "Split"):
        return
    uneven = "split" in node.attributes or (
        node.op_type == "Split" and any(v and v.const_value is None for v in node.inputs[1:])
    )
    for value in node.outputs:
        if uneven or value.shape is None or len(value.shape) != len(inputs[0]):
            value.shape = ir.Shape([None] * len(inputs[0]))
        else:
            pairs = zip(value.shape, inputs[0], strict=True)
            value.shape = ir.Shape([new if isinstance(old, int) or new in (old, 1) else None for new, old in pairs])


def _conv(node: ir.Node, shapes: list[ir.Shape]) -> str | None:
    image, weights, *_, result = shapes
    if min(len(image), len(weights)) > 1 and isinstance(image[1], int) and isinstance(weights[1], int):
        expected = weights[1] * node.attributes.get_int("group", 1)
        if image[1] != expected:
            return f"its input has {image[1]} channels, and its weights take {expected}"
    return _window(node, [image, result])


def _window(_: ir.Node, shapes: list[ir.Shape]) -> str | None:
    image, result = shapes
    too_small = any(isinstance(dim, int) and dim <= 0 for dim in result[2:])
    return f"its window does not fit an input of shape {image}" if too_small else None


def _reshape(_: ir.Node, shapes: list[ir.Shape]) -> str | None:
    before, after = shapes[0], shapes[-1]
    differs = before.is_static() and after.is_static() and math.prod(before.numpy()) != math.prod(after.numpy())
    return f"a tensor of shape {before} cannot be reshaped to {after}" if differs else None


def _broadcast(node: ir.Node, shapes: list[ir.Shape]) -> str | None:
    for dims in zip_longest(*(shape[::-1] for shape in shapes[:-1])):
        if len({dim for dim in dims if isinstance(dim, int)} - {1}) > 1 and "broadcast" not in node.attributes:
            return f"the shapes {' and '.join(map(str, shapes[:-1]))} do not broadcast"
    return None


# What the library's rules let pass. Each gets the shapes of the inputs and of the first output.
_CHECKS: dict[str, Callable[[ir.Node, list[ir.Shape]], str | None]] = {
    "Conv": _conv,
    "Reshape": _reshape,
    **dict.fromkeys(["MaxPool", "AveragePool"], _window),
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Pow", "Sum", "Max", "Min", "Where"], _broadcast),
}
