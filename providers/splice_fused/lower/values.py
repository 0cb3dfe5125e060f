"""Evaluate the small integer tensors that hold shapes symbolically, so that shape arithmetic costs no step."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice import Unsupported, reading
from splice.errors import InvalidArgument
from splice_fused import primitives as p
from splice_fused.expr import Expr
from splice_fused.sizes import ELEMENT, ENTRY, Size, Trace, fixed, hint, larger, smaller

MAX_SIZES = 256
_LIMITS = {name: (int(np.iinfo(name).min), int(np.iinfo(name).max)) for name in ("int64", "int32", "int8", "uint8")}
_LIMITS["float32"] = _LIMITS["float64"] = (-(2**24), 2**24)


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


def _position(gather: p.Primitive, index: Size, size: Size) -> Size:
    if not -size <= index < size:
        raise InvalidArgument(f"node {gather.node!r} has an index outside an axis of size {size}")
    return index + size if index < 0 else index


class Values:
    """The contents of a flow's small integer tensors, worked out when they are first asked for."""

    def __init__(self, trace: Trace, feeds: Mapping[p.Tensor, tuple[int, NDArray[Any] | None]]) -> None:
        """`feeds` gives each input's position, and its array unless the shapes are only assumed."""
        self.producers: dict[p.Tensor, p.Primitive] = {}
        self._trace, self._feeds = trace, feeds
        self._known: dict[p.Tensor, NDArray[Any]] = {}
        self._lists: dict[p.Tensor, int] = {}

    def of(self, tensor: p.Tensor, *, whole: bool = True) -> NDArray[Any]:
        """The tensor's contents, as an array of Size objects.

        whole: whether any fed floats behind it are whole numbers. `claims` sees to that for shapes, not for conditions.
        """
        if tensor in self._known:
            return self._known[tensor]
        stack = [tensor]
        while stack:
            top = stack[-1]
            producer = self.producers.get(top)
            reads = producer.reads()[1 if self._looks_up(producer) else 0 :] if producer else []
            if missing := [each for each in reads if each not in self._known]:
                stack += missing
            elif stack.pop() not in self._known:
                if not whole and top in self._feeds and "float" in top.dtype:
                    raise Unsupported("a shape depends on an input of floats")
                shape = tuple(map(fixed, top.shape))
                if math.prod(shape) > MAX_SIZES:
                    raise Unsupported("a shape is computed from the data of a tensor")
                self._known[top] = np.asarray(self._evaluate(top, shape), object).reshape(shape)
        return self._known[tensor]

    def _looks_up(self, primitive: p.Primitive | None) -> bool:
        """Whether it gathers from a fed or constant list, as a loop does from offsets. That may be of any length."""
        if not isinstance(primitive, p.Gather):
            return False
        data, indices = primitive.inputs
        given = data in self._feeds or data.constant is not None
        return given and len(data.shape) == 1 and data.dtype in ("int64", "int32") and indices.constant is None

    def _element(self, tensor: p.Tensor, index: Size) -> Size:
        """One element of a feed or a constant."""
        if tensor.constant is not None:
            if tensor not in self._lists:
                self._lists[tensor] = len(self._trace.lists)
                with reading(tensor.constant):
                    self._trace.lists.append(tensor.constant.astype(np.int64))
            number = self._lists[tensor]
            return self._trace.atom(ENTRY, (number, index), int(self._trace.lists[number][hint(index)]))
        position, array = self._feeds[tensor]
        if array is None:
            raise Unsupported("a shape depends on the values of an input")
        self._trace.reads_values = True
        return self._trace.atom(ELEMENT, (position, index), int(array.flat[hint(index)]))

    def _evaluate(self, tensor: p.Tensor, shape: tuple[int, ...]) -> Any:
        """The contents of a tensor whose producer's operands are all known."""
        if tensor.constant is not None:
            if "float" in tensor.dtype and not all(float(x).is_integer() for x in tensor.constant.flat):
                raise Unsupported("a shape is computed from fractions")
            return list(map(int, tensor.constant.flat))
        if tensor in self._feeds:
            return [self._element(tensor, i) for i in range(math.prod(shape))]
        primitive = self.producers[tensor]
        if self._looks_up(primitive):
            data, indices = primitive.inputs
            return [self._element(data, _position(primitive, i, data.shape[0])) for i in self._known[indices].flat]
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
            case p.Gather(batched=False):
                size = inputs[0].shape[primitive.axis]
                places = [fixed(_position(primitive, index, size)) for index in inputs[1].flat]
                return np.take(inputs[0], np.array(places, np.intp), primitive.axis)
            case p.Map():
                return np.broadcast_to(self._interpret(primitive.epilogue), shape)
        raise Unsupported(f"a shape is computed by node {primitive.node!r}")

    def _interpret(self, expr: Expr) -> NDArray[Any]:
        if expr.op == "load":
            return self._known[expr.payload]
        if expr.op == "number" and float(expr.payload).is_integer():
            return np.array(int(expr.payload), object)
        exact = expr.dtype in ("bool", *_LIMITS) and ("float" not in expr.dtype or expr.op == "cast")
        if expr.op not in _OPERATIONS or not exact:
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
