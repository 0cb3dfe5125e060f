"""Evaluate a formula and store it: the last step of every kernel."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from splice_fused.expr import Formula
from splice_fused.generate import bfloats, doubles, functions
from splice_fused.generate.code import Code
from splice_fused.generate.typed import Pointer, Val, literal
from splice_fused.native.abi import Status

_OPERATIONS: dict[str, Callable[..., Val]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert,
    "less": operator.lt, "less_equal": operator.le, "equal": Val.equals, "where": Val.select,
    "max": functions.maximum, "min": functions.minimum,
    "exp": functions.exp, "log": functions.log, "erf": functions.erf, "tanh": functions.tanh,
    "sigmoid": functions.sigmoid, "softplus": functions.softplus, "pow": functions.power,
    "asin": functions.asin, "acos": functions.acos, "atan": functions.atan,
    "abs": lambda x: x.call("fabs") if x.is_float else (x < 0).select(-x, x),
    "round": functions.nearest, "floor": functions.floor, "ceil": lambda x: -functions.floor(-x),
    "sqrt": lambda x: x.call("sqrt"), "gelu": functions.gelu, "expm1": functions.expm1, "shift": operator.rshift,
    "float16": functions.as_float16, "bfloat16": functions.as_bfloat16,
    "from_bfloat16": functions.from_bfloat16, "to_bfloat16": functions.to_bfloat16,
}  # fmt: skip


_HALF_CONVERSIONS = {"from_float16": functions.from_float16, "to_float16": functions.to_float16}
# These are not worth unrolling.
_LONG = {
    "exp", "log", "pow", "erf", "tanh", "sigmoid", "softplus", "gelu", "expm1", "sin", "cos", "asin", "acos", "atan",
}  # fmt: skip


@dataclass(frozen=True)
class Access:
    """How a tensor is laid out along the kernel's columns."""

    dtype: str
    step: Literal["none", "unit", "any"]
    per_row: bool
    """False if it is known to be the same for all rows."""


@dataclass(frozen=True)
class Epilogue:
    """A formula, and how a kernel reaches its tensors.

    Its arguments are, for each tensor, an address and `rank` + 1 strides; the last is that of the columns.
    """

    formula: Formula
    tensors: tuple[Access, ...]
    """The output, then the formula's operands."""
    rank: int

    def bind(self, k: Code) -> Sink:
        """Take the epilogue's arguments, which must be the kernel's next."""
        places = [(k.take().pointer(each.dtype), [k.take() for _ in range(self.rank + 1)]) for each in self.tensors]
        return Sink(k, self, [base for base, _ in places], [strides for _, strides in places])


@dataclass(frozen=True)
class Sink:
    """An epilogue's tensors, with some of the leading indices applied."""

    k: Code
    epilogue: Epilogue
    bases: Sequence[Pointer]
    strides: Sequence[Sequence[Val]]

    def at(self, *indices: Val) -> Sink:
        """The sink with the next leading indices applied."""
        bases = list(self.bases)
        for i, (access, strides) in enumerate(zip(self.epilogue.tensors, self.strides, strict=True)):
            leading = strides[:-1] if access.per_row else strides[:-2]
            for index, stride in zip(indices, leading, strict=False):
                bases[i] += index * stride
        return Sink(self.k, self.epilogue, bases, [strides[len(indices) :] for strides in self.strides])

    def store(self, column: Val, mask: Val | None, result: Val | None = None) -> None:
        """Evaluate the formula for one vector of a row, and store it."""
        value = self.value(column, mask, result)
        where, stride = self._place(0, column)
        where.store(value, mask, stride)

    def store_first(self, result: Val) -> None:
        """Store a row's only element. LLVM makes four bytes of one that goes through a constant mask on AVX-512."""
        zero = self.k.int(0)
        self.bases[0].store(self.value(zero, self.k.first_lanes(self.k.int(1)), result).lane(0))

    def value(self, column: Val, mask: Val | None, result: Val | None = None) -> Val:
        """The formula's value for one vector of a row, given the kernel's own `result`."""
        k, values = self.k, list[Val]()
        for line in self.epilogue.formula:
            args = [values[index] for index in line.args]
            if line.op == "result":
                assert result is not None
                values.append(result)
            elif line.op == "load":
                assert isinstance(line.payload, int)
                values.append(self._load(line.payload + 1, column, mask))
            elif line.op == "number":
                assert line.payload is not None
                values.append(literal(k.builder, line.payload, line.dtype, k.lanes))
            elif line.op == "cast":
                values.append(args[0].cast(line.dtype))
            elif line.op == "bits":
                values.append(args[0].bits(line.dtype))
            elif line.op == "quantize":
                values.append(functions.quantized(args[0], args[1], line.dtype))
            elif line.op == "to_operand":
                values.append(bfloats.rounded(k.target, args[0]))
            elif line.op in _HALF_CONVERSIONS:
                values.append(_HALF_CONVERSIONS[line.op](args[0], k.target.reads_float16))
            elif line.dtype == "float64" and line.op in doubles.FUNCTIONS:
                values.append(doubles.FUNCTIONS[line.op](*args))
            elif line.op in _FALLIBLE:
                values.append(_FALLIBLE[line.op](partial(_fail_if, k, mask), *args))
            else:
                values.append(_OPERATIONS[line.op](*args))
        return values[-1]

    def store_range(self, start: Val, stop: Val, results: Pointer, vectors: int) -> None:
        """Store some columns of a row, unrolled if they are `vectors` whole ones.

        `results` must be readable up to a whole vector.
        """
        k = self.k

        def store(column: Val, mask: Val | None) -> None:
            self.store(column, mask, (results + (column - start)).load(k.lanes))

        if any(line.op in _LONG for line in self.epilogue.formula):
            k.vectors(start, stop, store)
        else:
            k.unrolled(start, stop, vectors, store)

    def prefetch(self, start: Val, columns: int) -> None:
        """Ask for a row's part of the output and of the operands that differ from row to row."""
        for base, access in zip(self.bases, self.epilogue.tensors, strict=True):
            if access.step == "unit" and access.per_row:
                for offset in range(0, columns, 64 // base.itemsize):
                    (base + start + offset).prefetch()

    def _place(self, tensor: int, column: Val) -> tuple[Pointer, Val | None]:
        (stride,) = self.strides[tensor]
        if self.epilogue.tensors[tensor].step == "any":
            return self.bases[tensor] + column * stride, stride
        return self.bases[tensor] + column, None

    def _load(self, tensor: int, column: Val, mask: Val | None) -> Val:
        if self.epilogue.tensors[tensor].step == "none":
            return self.bases[tensor].load().spread(self.k.lanes)
        where, stride = self._place(tensor, column)
        return where.load(self.k.lanes, mask, stride)


Fail = Callable[[Val, Status], None]
"""Makes the kernel return the status if the condition holds in any lane that counts."""


def _fail_if(k: Code, mask: Val | None, bad: Val, status: Status) -> None:
    k.return_if((bad if mask is None else bad & mask).any(), status)


def _position(fail: Fail, index: Val, size: Val) -> Val:
    """The index, checked against the size. A negative one counts from the end."""
    index = (index < 0).select(index + size, index)
    fail((index < 0) | (index >= size), Status.BAD_INDEX)
    return index


def _sine(quarter_turns: int, fail: Fail, x: Val) -> Val:
    size = x.call("fabs")
    fail((size > functions.MAX_ANGLE) & (size < math.inf), Status.DECLINED)
    return functions.sine(x, quarter_turns)


def _finite(fail: Fail, x: Val) -> Val:
    fail(~(x.call("fabs") < math.inf), Status.DECLINED)
    return x


def _divide(fail: Fail, a: Val, b: Val) -> Val:
    if a.is_float:
        return a / b
    zero = b.equals(0)
    fail(zero, Status.ZERO_DIVISOR)
    if a.dtype == "uint8":
        return a / zero.select(b.like(1), b)
    minus_one = b.equals(-1)  # The lowest integer over -1 would trap too.
    return minus_one.select(-a, a / (zero | minus_one).select(b.like(1), b))


_FALLIBLE: dict[str, Callable[..., Val]] = {
    "div": _divide,
    "position": _position,
    "sin": partial(_sine, 0),
    "cos": partial(_sine, 1),
    "finite": _finite,
}
