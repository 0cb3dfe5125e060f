"""Elementwise expressions: the body of a map, and the epilogue of every other primitive."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(eq=False, slots=True)
class Expr:
    """An operation on whole tensors, element by element, with its arguments.

    Three operations have none: `load` reads the tensor in `payload`, `number` is the number in `payload`, and `result`
    is the primitive's own value. Expressions share their arguments, so none is ever changed.
    """

    op: str
    dtype: str
    args: tuple[Expr, ...] = ()
    payload: Any = None
    _below: Iterable[Expr] | None = field(default=None, init=False, repr=False)
    _loads: Sequence[Any] | None = field(default=None, init=False, repr=False)

    def apply(self, op: str, *others: Expr | float, dtype: str | None = None) -> Expr:
        """`op` of this and the others. The result has this one's type, unless `dtype` says otherwise."""
        return Expr(op, dtype or self.dtype, (self, *map(self.like, others)))

    def like(self, other: Expr | float) -> Expr:
        """`other` as an expression. A Python number gets this one's type."""
        return other if isinstance(other, Expr) else Expr("number", self.dtype, payload=other)

    def where(self, yes: Expr, no: Expr | float) -> Expr:
        """`yes` where this condition holds, and `no` elsewhere."""
        return Expr("where", yes.dtype, (self, yes, yes.like(no)))

    def __add__(self, other: Expr | float) -> Expr:
        return self.apply("add", other)

    def __sub__(self, other: Expr | float) -> Expr:
        return self.apply("sub", other)

    def __mul__(self, other: Expr | float) -> Expr:
        return self.apply("mul", other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return self.apply("div", other)

    def cast(self, dtype: str) -> Expr:
        return self if dtype == self.dtype else self.apply("cast", dtype=dtype)

    def __lt__(self, other: Expr | float) -> Expr:
        return self.apply("less", other, dtype="bool")

    def walk(self) -> Sequence[Expr]:
        """Each subexpression once, after its arguments."""
        if self._below is None:
            self._below = dict.fromkeys([each for arg in self.args for each in arg.walk()])
        return (*self._below, self)

    def loads(self) -> Sequence[Any]:
        """The tensors that it reads, each once."""
        if self.op == "load":
            return [self.payload]
        if self._loads is None:
            self._loads = list(dict.fromkeys([tensor for arg in self.args for tensor in arg.loads()]))
        return self._loads

    def substitute(self, replacements: Mapping[Any, Expr]) -> Expr:
        """A copy in which the loads of some tensors are replaced by expressions."""
        new: dict[Expr, Expr] = {}
        for expr in self.walk():
            if expr.op in ("load", "result"):
                new[expr] = replacements.get(expr.payload, expr)
            else:
                args = tuple([new[arg] for arg in expr.args])
                new[expr] = expr if args == expr.args else Expr(expr.op, expr.dtype, args, expr.payload)
        return new[self]

    def is_well_typed(self) -> bool:
        """Whether the arguments of each operation share one type, apart from the condition of a `where`."""
        for expr in self.walk():
            values = expr.args[1:] if expr.op == "where" else expr.args
            if len({value.dtype for value in values}) > 1:
                return False
        return True

    def of_result(self, replacement: Expr) -> Expr:
        """A copy with `replacement` in the place of RESULT."""
        return self.substitute({RESULT.payload: replacement})

    def formula(self) -> Formula:
        """The expression apart from its tensors: a load's payload becomes an index into `loads()`."""
        operands = {tensor: i for i, tensor in enumerate(self.loads())}
        lines: dict[Line, int] = {}
        index: dict[Expr, int] = {}
        for expr in self.walk():
            payload = operands[expr.payload] if expr.op == "load" else expr.payload
            assert expr.op != "number" or str(payload) != "-0.0", "it would compare equal to 0.0"
            line = Line(expr.op, expr.dtype, tuple(index[arg] for arg in expr.args), payload)
            index[expr] = lines.setdefault(line, len(lines))
        return tuple(lines)


class Line(NamedTuple):
    """One operation of a formula."""

    op: str
    dtype: str
    args: tuple[int, ...]
    payload: float | None


Formula = tuple[Line, ...]
"""An expression as a hashable list of lines. Arguments are indices of earlier lines. The last line is the value."""

RESULT = Expr("result", "float32")
INTEGER_RESULT = RESULT.apply("bits", dtype="int32")
"""The result of a product or a convolution of integers."""
_DOUBLE_RESULT = Expr("result", "float64")


def result_of(dtype: str) -> Expr:
    """The value of a primitive that computes on this type. Rewrites that look for RESULT leave float64 alone."""
    return _DOUBLE_RESULT if dtype == "float64" else RESULT
