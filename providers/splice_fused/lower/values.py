"""Evaluate the small integer tensors that hold shapes symbolically, so that shape arithmetic costs no step."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice import Unsupported
from splice.errors import InvalidArgument
from splice_fused import primitives as p
from splice_fused.expr import Expr
from splice_fused.sizes import Size, Trace, fixed, larger, smaller

MAX_SIZES = 256
_LIMITS = {name: (int(np.iinfo(name).min), int(np.iinfo(name).max)) for name in ("int64", "int32", "int8", "uint8")}
_LIMITS["float32"] = (-(2**24), 2**24)


def _divide(a: Size, b: Size) -> Size:
    """The quotient, rounded towards zero."""
    if b == 0:
        raise InvalidArgument("an integer is divided by zero")
    return a // b if (a < 0) == (b < 0) else -(-a // b)


_OPERATIONS: Mapping[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": _divide, "neg": operator.neg,
    "min": smaller, "max": larger, "cast": lambda a: a, "where": lambda test, a, b: a if test else b,
    "equal": operator.eq, "less": operator.lt, "less_equal": operator.le, "not": operator.not_,
}  # fmt: skip


class Values:
    """The contents of a flow's small integer tensors, worked out when they are first asked for."""

    def __init__(self, trace: Trace, feeds: Mapping[p.Tensor, tuple[int, NDArray[Any] | None]]) -> None:
        """`feeds` gives each input's position, and its array unless the shapes are only assumed."""
        self.producers: dict[p.Tensor, p.Primitive] = {}
        self._trace, self._feeds = trace, feeds
        self._known: dict[p.Tensor, NDArray[Any]] = {}

    def of(self, tensor: p.Tensor) -> NDArray[Any]:
        """The tensor's contents, as an array of Size objects."""
        if tensor in self._known:
            return self._known[tensor]
        stack = [tensor]
        while stack:
            top = stack[-1]
            reads = self.producers[top].reads() if top in self.producers else []
            if missing := [each for each in reads if each not in self._known]:
                stack += missing
            elif stack.pop() not in self._known:
                shape = tuple(map(fixed, top.shape))
                if math.prod(shape) > MAX_SIZES:
                    raise Unsupported("a shape is computed from the data of a tensor")
                self._known[top] = np.asarray(self._evaluate(top, shape), object).reshape(shape)
        return self._known[tensor]

    def _evaluate(self, tensor: p.Tensor, shape: tuple[int, ...]) -> Any:
        """The contents of a tensor whose producer's operands are all known."""
        if tensor.constant is not None:
            if tensor.dtype == "float32" and (tensor.constant % 1 != 0).any():
                raise Unsupported("a shape is computed from fractions")
            return list(map(int, tensor.constant.flat))
        if tensor in self._feeds:
            position, array = self._feeds[tensor]
            if array is None:
                raise Unsupported("a shape depends on the values of an input")
            self._trace.reads_values = True
            return [self._trace.atom(f"int(feeds[{position}].flat[{i}])", (), int(x)) for i, x in enumerate(array.flat)]
        primitive = self.producers[tensor]
        inputs: Sequence[NDArray[Any]] = [self._known[each] for each in primitive.inputs]
        match primitive:
            case p.Sizes():
                return primitive.values
            case p.Reshape():
                return inputs[0]
            case p.Transpose():
                return inputs[0].transpose(primitive.order)
            case p.Expand():
                return np.broadcast_to(inputs[0], shape)
            case p.Concat():
                return np.concatenate(inputs, primitive.axis)
            case p.Slice():
                ranges = zip(primitive.starts, primitive.steps, shape, strict=True)
                return inputs[0][np.ix_(*(fixed(start) + step * np.arange(count) for start, step, count in ranges))]
            case p.Gather():
                indices, size = [fixed(index) for index in inputs[1].flat], inputs[0].shape[primitive.axis]
                if not all(-size <= index < size for index in indices):
                    raise InvalidArgument(f"node {primitive.node!r} has an index outside an axis of size {size}")
                return np.take(inputs[0], np.array(indices, np.intp), primitive.axis)
            case p.Map():
                return np.broadcast_to(self._interpret(primitive.epilogue), shape)
        raise Unsupported(f"a shape is computed by node {primitive.node!r}")

    def _interpret(self, expr: Expr) -> NDArray[Any]:
        if expr.op == "load":
            return self._known[expr.payload]
        if expr.op == "number":
            return np.array(int(expr.payload), object)
        if expr.op not in _OPERATIONS or (expr.dtype == "float32" and expr.op != "cast"):
            raise Unsupported(f"a shape is computed by {expr.op} in {expr.dtype}")

        def element(*args: Size) -> Size:
            value = _OPERATIONS[expr.op](*args)
            if expr.dtype == "bool":
                return int(bool(value))
            lowest, highest = _LIMITS[expr.dtype]
            if not lowest <= value <= highest:
                raise Unsupported(f"a shape overflows {expr.dtype}")
            return value

        return np.asarray(np.frompyfunc(element, len(expr.args), 1)(*map(self._interpret, expr.args)), object)
