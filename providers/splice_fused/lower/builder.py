"""What a rule builds primitives with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice.errors import InvalidArgument
from splice_fused.expr import Expr
from splice_fused.lower.values import Values
from splice_fused.primitives import Expand, Map, Primitive, Reshape, Tensor, Transpose
from splice_fused.sizes import Shape, Size, fixed, same, same_shape


class Builder:
    def __init__(self, values: Values) -> None:
        self.primitives: list[Primitive] = []
        self.node = ""
        self.version = 0
        """The `since_version` of the node being lowered."""
        self._values = values

    def add(self, primitive: Primitive) -> Tensor:
        primitive.node = self.node
        self.primitives.append(primitive)
        self._values.producers[primitive.output] = primitive
        return primitive.output

    def sizes(self, tensor: Tensor) -> list[Size]:
        """The elements of a small integer tensor."""
        return list(self._values.of(tensor).flat)

    def ints(self, tensor: Tensor) -> list[int]:
        return [fixed(size) for size in self.sizes(tensor)]

    def map(self, expr: Expr, shape: Shape | None = None) -> Tensor:
        if shape is None:
            shape = broadcast(*(tensor.shape for tensor in expr.loads()))
        return self.add(Map([], Tensor(shape, expr.dtype), epilogue=expr))

    def reshape(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        return x if same_shape(x.shape, shape) else self.add(Reshape([x], Tensor(tuple(shape), x.dtype)))

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        return self.add(Transpose([x], Tensor(tuple(x.shape[axis] for axis in order), x.dtype), order))

    def expand(self, x: Tensor, shape: Shape) -> Tensor:
        return self.add(Expand([x], Tensor(shape, x.dtype)))


def constant(array: NDArray[Any]) -> Tensor:
    return Tensor(array.shape, array.dtype.name, array)


def number(value: float) -> Expr:
    """A float of the model's. It is an operand and not part of the code, so that layers can share a kernel."""
    return constant(np.array(value, np.float32)).load()


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise InvalidArgument(problem)


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank


def broadcast(*shapes: Sequence[Size]) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for i, size in enumerate(shape, len(result) - len(shape)):
            if same(result[i], 1):
                result[i] = size
            elif not same(size, 1) and size != result[i] and size != 1:
                require(result[i] == 1, f"the shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
                result[i] = size
    return tuple(result)


def require_broadcast(tensor: Tensor, shape: Shape) -> None:
    require(broadcast(shape, tensor.shape) == shape, f"{list(tensor.shape)} does not broadcast to {list(shape)}")
