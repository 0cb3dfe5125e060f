"""What a function body is written with: standard operators, spelled as the model's own opset spells them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike

MIN_OPSET = 11  # Bodies rely on broadcasting and on negative axes, which older opsets lack.
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


class NoBody(Exception):
    """Standard operators cannot say this node, in this opset or with what is known of its inputs."""


@dataclass(frozen=True)
class Term:
    """A tensor within a body. In arithmetic, a number takes the term's type."""

    builder: Builder
    name: str
    dtype: ir.DataType
    shape: ir.Shape | None = None
    """Known only for the node's own inputs, and not always for those."""

    @property
    def rank(self) -> int:
        if self.shape is None:
            raise NoBody
        return len(self.shape)

    def static_size(self, axis: int) -> int:
        """The size of an axis, which must be known."""
        size = self.shape[axis] if self.shape is not None and -self.rank <= axis < self.rank else None
        if not isinstance(size, int):
            raise NoBody
        return size

    def cast(self, dtype: ir.DataType) -> Term:
        return self if dtype == self.dtype else self.builder.op("Cast", self, to=int(dtype))

    def widened(self) -> Term:
        """The term in float32 if it is a 16-bit float, and else itself."""
        return self.cast(ir.DataType.FLOAT) if self.dtype in _HALVES else self

    def scalar(self) -> Term:
        """The term without axes. It must be known to hold one element."""
        if self.shape is None or any(size != 1 for size in self.shape):
            raise NoBody
        return self.builder.op("Reshape", self, shape=[]) if self.rank else self

    def __add__(self, other: Term | float) -> Term:
        return self._arithmetic("Add", other)

    def __sub__(self, other: Term | float) -> Term:
        return self._arithmetic("Sub", other)

    def __mul__(self, other: Term | float) -> Term:
        return self._arithmetic("Mul", other)

    def __truediv__(self, other: Term | float) -> Term:
        return self._arithmetic("Div", other)

    def _arithmetic(self, op_type: str, other: Term | float) -> Term:
        operand = other if isinstance(other, Term) else self.builder.constant(other, self.dtype)
        return self.builder.op(op_type, self, operand)


class Builder:
    """Collects the nodes of one body. Whatever would not be valid in `opset` raises `NoBody`."""

    def __init__(self, opset: int, wanted: Sequence[int]) -> None:
        self.opset = opset
        self.wanted = wanted
        """The positions of the outputs that the node names."""
        self.nodes: list[onnx.NodeProto] = []

    def constant(self, value: ArrayLike, dtype: ir.DataType) -> Term:
        with np.errstate(over="ignore"):
            array = np.array(value).astype(dtype.numpy())
        return self.op("Constant", value=onnx.numpy_helper.from_array(array))

    def op(self, op_type: str, *inputs: Term | None, **attributes: Any) -> Term:
        """Add a node with one output.

        An attribute that is None is left out. One that the opset takes as an input, such as `axes`, becomes one.
        """
        return self.op_with_outputs(1, op_type, *inputs, **attributes)[0]

    def op_with_outputs(self, count: int, op_type: str, *inputs: Term | None, **attributes: Any) -> list[Term]:
        if self.opset < MIN_OPSET or not onnx.defs.has(op_type, self.opset):
            raise NoBody
        schema = onnx.defs.get_schema(op_type, self.opset)
        operands = dict(enumerate(inputs))
        for position, formal in enumerate(schema.inputs):
            if (setting := attributes.pop(formal.name, None)) is not None:
                dtype = inputs[0].dtype if isinstance(setting, float) and inputs[0] else ir.DataType.INT64
                operands[position] = self.constant(setting, dtype)
        given = {position: term for position, term in operands.items() if term}
        names = [given[i].name if i in given else "" for i in range(max(given, default=-1) + 1)]
        outputs = [f"{op_type}_{len(self.nodes)}_{i}" for i in range(count)]
        node = onnx.NodeProto(op_type=op_type, input=names, output=outputs)
        for name, setting in attributes.items():
            if setting is not None:
                if name not in schema.attributes:
                    raise NoBody
                kind: Any = schema.attributes[name].type
                node.attribute.append(onnx.helper.make_attribute(name, setting, attr_type=kind.value))
        types = {term.name: onnx.helper.make_tensor_type_proto(term.dtype, None) for term in given.values()}
        try:
            found = onnx.shape_inference.infer_node_outputs(schema, node, types)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            raise NoBody from None
        self.nodes.append(node)
        return [Term(self, name, ir.DataType(found[name].tensor_type.elem_type)) for name in outputs]
