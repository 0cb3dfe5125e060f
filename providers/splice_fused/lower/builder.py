"""What a rule builds primitives with."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from splice import Unsupported, reading
from splice import axis_of as axis_of
from splice.errors import InvalidArgument
from splice_fused import primitives as p
from splice_fused.expr import Expr, result_of
from splice_fused.lower.values import Values
from splice_fused.primitives import Tensor
from splice_fused.sizes import Shape, Size, fixed, product, running_sums, same, same_shape

Made = TypeVar("Made")

HALVES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))
"""The 16-bit floats. They are computed in float32, and rounded only by a Cast and where they leave the partition."""


_FOLDED = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}


class Quantity(NamedTuple):
    """What a tensor of floats is made of: (numbers - zero) * scale, with one scale or one for each index of `axis`."""

    numbers: Tensor
    scale: Tensor
    zero: Tensor | None
    axis: int


class Builder:
    def __init__(self, values: Values, byte_products: str, fusing: bool) -> None:
        self.primitives: list[p.Primitive] = []
        self.node = ""
        self.version = 0
        """The `since_version` of the node being lowered."""
        self.kept: dict[Hashable, Any] = {}
        self.words: Mapping[str, int] = {}
        """This and `kept` are those of the recipe of the node's own graph."""
        self.byte_products, self.fusing = byte_products, fusing
        self.zero_padded: dict[Tensor, tuple[Tensor, int, Size, Size]] = {}
        """For each tensor that `padded` filled with zeros: its source, the axis, and the amounts before and after."""
        self.dequantized: dict[Tensor, Quantity] = {}
        self.scaled: dict[Tensor, tuple[Tensor, Expr]] = {}
        """For each tensor that is an integer product's result times a scale: those two."""
        self.overwritable: set[Tensor] = set()
        """The inputs whose memory the caller has given for an output too."""
        self._values = values
        self._shared: dict[Hashable, Any] = {}

    def add(self, primitive: p.Primitive) -> Tensor:
        if not primitive.is_well_typed():  # Operators without a schema get here with any types.
            raise Unsupported(f"node {self.node!r} has inputs of types that have no kernel")
        primitive.node = self.node
        self.primitives.append(primitive)
        self._values.producers[primitive.output] = primitive
        return primitive.output

    def producer(self, tensor: Tensor) -> p.Primitive | None:
        return self._values.producers.get(tensor)

    def once(self, name: str, make: Callable[[], Made]) -> Made:
        """What `make` derives from the node's constants and attributes, made once for all the partition's programs."""
        if (self.node, name) not in self.kept:
            self.kept[self.node, name] = make()
        return self.kept[self.node, name]

    def shared(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """What `make` adds, once for all the nodes that ask with this key."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def codes(self, items: Sequence[Any]) -> NDArray[np.int64]:
        """An attribute's integers, or the numbers that stand for its strings."""
        return np.array([self.words[item] if isinstance(item, str) else item for item in items], np.int64)

    def sizes(self, tensor: Tensor) -> list[Size]:
        """The elements of a small integer tensor."""
        return list(self._values.of(tensor).flat)

    def holds(self, flag: Tensor) -> bool:
        """The value of a single bool, with a guard that it stays so."""
        return self._values.of(flag, whole=False).item() != 0

    def ints(self, tensor: Tensor) -> list[int]:
        return [fixed(size) for size in self.sizes(tensor)]

    def size(self, value: Size) -> Expr:
        """A size as an int64 operand."""
        scalar = (
            constant(np.array(value)) if isinstance(value, int) else self.add(p.Sizes([], Tensor((), "int64"), [value]))
        )
        return scalar.load()

    def count(self, length: Size, axes_after: int = 0, start: Size = 0, dtype: str = "int64") -> Expr:
        """start, start + 1 and so on, along the axis that has `axes_after` behind it."""
        return self.reshape(
            self.add(p.Count([], Tensor((length,), dtype), start, 1)), (length, *[1] * axes_after)
        ).load()

    def map(self, expr: Expr, shape: Shape | None = None) -> Tensor:
        if shape is None:
            shape = broadcast(*(tensor.shape for tensor in expr.loads()))
        return self.add(p.Map([], Tensor(shape, expr.dtype), epilogue=expr))

    def operand(self, expr: Expr) -> Expr:
        """A small tensor's arithmetic, done once rather than for each use: now, if it is all of constants."""
        if expr.op == "load":
            return expr
        if all(tensor.constant is not None for tensor in expr.loads()):
            with np.errstate(all="ignore"):
                return constant(_folded(expr)).load()
        return self.map(expr).load()

    def reshape(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        return p.reshaped(x, shape, self.add)

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        return p.transposed(x, order, self.add)

    def expand(self, x: Tensor, shape: Shape) -> Tensor:
        return x if same_shape(x.shape, shape) else self.add(p.Expand([x], Tensor(shape, x.dtype)))

    def full(self, value: float, shape: Shape, dtype: str = "float32") -> Tensor:
        return self.expand(constant(np.array(value, dtype)), shape)

    def scalar(self, x: Tensor) -> Expr:
        require(product(x.shape) == 1, f"a tensor of shape {list(x.shape)} is not a single number")
        return self.reshape(x, ()).load()

    def slice(self, x: Tensor, axis: int, start: Size, count: Size, step: int = 1) -> Tensor:
        """`count` elements of one axis, from `start`. The caller has checked the range."""
        if same(start, 0) and same(count, x.shape[axis]) and step == 1:
            return x
        starts: list[Size] = [0] * len(x.shape)
        steps, shape = [1] * len(x.shape), list(x.shape)
        starts[axis], steps[axis], shape[axis] = start, step, count
        return self.add(p.Slice([x], Tensor(tuple(shape), x.dtype), starts, steps))

    def concat(self, inputs: Sequence[Tensor], axis: int) -> Tensor:
        first = inputs[0].shape
        before, after = first[:axis], first[axis + 1 :]
        if not all(
            len(x.shape) == len(first) and (x.shape[:axis], x.shape[axis + 1 :]) == (before, after) for x in inputs
        ):
            raise InvalidArgument(f"the shapes {[list(x.shape) for x in inputs]} differ outside axis {axis}")
        shape = (*before, running_sums(x.shape[axis] for x in inputs)[-1], *after)
        return inputs[0] if len(inputs) == 1 else self.add(p.Concat(inputs, Tensor(shape, inputs[0].dtype), axis))

    def padded(self, x: Tensor, axis: int, before: Size, after: Size, fill: Tensor | None = None) -> Tensor:
        """x with one axis padded by a single number, by default 0."""
        value = constant(np.zeros((), x.dtype)) if fill is None else self.reshape(fill, ())

        def margin(size: Size) -> list[Tensor]:
            return [] if same(size, 0) else [self.expand(value, (*x.shape[:axis], size, *x.shape[axis + 1 :]))]

        result = self.concat([*margin(before), x, *margin(after)], axis)
        if result is not x and value.constant is not None and value.constant == 0:
            self.zero_padded[result] = x, axis, before, after
        return result

    def gather(self, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        require(indices.dtype in ("int64", "int32"), f"its indices must be int64 or int32, but are {indices.dtype}")
        return self.add(
            p.Gather([x, indices], Tensor((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype), axis)
        )

    def reduce(self, x: Tensor, axes: Sequence[int], kind: Any) -> Tensor:
        shape = tuple(1 if axis in axes else dim for axis, dim in enumerate(x.shape))
        result = result_of(x.dtype)
        return self.add(p.Reduce([x], Tensor(shape, result.dtype), axes, kind, epilogue=result)) if axes else x

    def normalize(self, x: Tensor, axes: Sequence[int], kind: Any, epsilon: float = 0) -> Tensor:
        return self.add(p.Normalize([x], Tensor(x.shape, x.dtype), axes, kind, epsilon, epilogue=result_of(x.dtype)))

    def table(
        self, make: Callable[..., NDArray[Any]], sizes: Sequence[Size], like: Tensor, volatile: bool = False
    ) -> Tensor:
        """A tensor that Python computes from sizes. `make` gives a contiguous array of the shape and type of `like`."""
        return self.add(p.Table([], like, make, sizes, volatile))


def _folded(expr: Expr) -> NDArray[Any]:
    """The value of sums, products, quotients of floats and casts of integers."""
    if expr.op == "load":
        return contents(expr.payload)
    if expr.op == "number":
        return np.array(expr.payload, expr.dtype)
    args = list(map(_folded, expr.args))
    return np.asarray(args[0] if expr.op == "cast" else _FOLDED[expr.op](*args)).astype(expr.dtype)


@cache
def computing_type(dtype: np.dtype[Any]) -> str:
    return "int64" if dtype.kind == "O" else "float32" if dtype in HALVES else dtype.name


@cache
def type_name(kind: ir.DataType) -> str:
    return "string" if kind == ir.DataType.STRING else computing_type(kind.numpy())


def constant(array: NDArray[Any]) -> Tensor:
    return Tensor(array.shape, computing_type(array.dtype), array)


def contents(x: Tensor) -> NDArray[Any]:
    """A copy of a constant."""
    assert x.constant is not None
    with reading(x.constant):
        return x.constant.astype(x.dtype)


def number(value: float, dtype: str = "float32") -> Expr:
    """A float of the model's. It is an operand and not part of the code, so that layers can share a kernel."""
    return constant(np.array(value, dtype)).load()


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise InvalidArgument(problem)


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


def require_shape(tensor: Tensor, *shape: Size) -> None:
    require(tensor.shape == shape, f"an input has the shape {list(tensor.shape)}, where {list(shape)} is needed")


def with_absent(inputs: Sequence[Tensor | None], count: int) -> list[Any]:
    """A node's inputs, with None for those left out at the end."""
    return [*inputs, *[None] * count][:count]
