"""Elementwise expressions: the body of a map, and the epilogue of every other primitive."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True, eq=False)
class Expr:
    """`load` reads the tensor in `payload`, `number` is that number, and `result` is the primitive's own value."""

    op: str
    dtype: str
    args: tuple[Expr, ...] = ()
    payload: Any = None

    def apply(self, op: str, *others: Expr | float, dtype: str | None = None) -> Expr:
        return Expr(op, dtype or self.dtype, (self, *map(self.like, others)))

    def like(self, other: Expr | float) -> Expr:
        return other if isinstance(other, Expr) else Expr("number", self.dtype, payload=other)

    def where(self, yes: Expr, no: Expr | float) -> Expr:
        return Expr("where", yes.dtype, (self, yes, yes.like(no)))

    def __add__(self, other: Expr | float) -> Expr:
        return self.apply("add", other)

    def __sub__(self, other: Expr | float) -> Expr:
        return self.apply("sub", other)

    def __mul__(self, other: Expr | float) -> Expr:
        return self.apply("mul", other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return self.apply("div", other)

    def __lt__(self, other: Expr | float) -> Expr:
        return self.apply("less", other, dtype="bool")

    def walk(self) -> Iterator[Expr]:
        """Each subexpression once, after its arguments."""
        seen: set[Expr] = set()

        def visit(expr: Expr) -> Iterator[Expr]:
            if expr not in seen:
                seen.add(expr)
                for arg in expr.args:
                    yield from visit(arg)
                yield expr

        return visit(self)

    def loads(self) -> list[Any]:
        """The tensors that it reads, each once."""
        return list(dict.fromkeys(expr.payload for expr in self.walk() if expr.op == "load"))

    def substitute(self, tensor: Any, replacement: Expr) -> Expr:
        new: dict[Expr, Expr] = {}
        for expr in self.walk():
            if expr.op == "load" and expr.payload is tensor:
                new[expr] = replacement
            else:
                new[expr] = Expr(expr.op, expr.dtype, tuple(new[arg] for arg in expr.args), expr.payload)
        return new[self]

    def formula(self) -> Formula:
        """The expression apart from its tensors: a load's payload becomes an index into `loads()`."""
        operands = {tensor: i for i, tensor in enumerate(self.loads())}
        lines: dict[str, tuple[int, Line]] = {}  # Keyed by text, because 0.0 == -0.0.
        index: dict[Expr, int] = {}
        for expr in self.walk():
            payload = operands[expr.payload] if expr.op == "load" else expr.payload
            line = Line(expr.op, expr.dtype, tuple(index[arg] for arg in expr.args), payload)
            index[expr] = lines.setdefault(repr(line), (len(lines), line))[0]
        return tuple(line for _, line in lines.values())


class Line(NamedTuple):
    op: str
    dtype: str
    args: tuple[int, ...]
    payload: float | None


Formula = tuple[Line, ...]
"""Arguments are indices of earlier lines. The last line is the value."""

RESULT = Expr("result", "float32")
