"""Who produces and who reads each tensor of a flow, and patterns over its expressions.

A rewrite that makes a tensor vanish must first ask whether anything else reads it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from splice_fused.expr import RESULT, Expr
from splice_fused.primitives import Flow, Map, Primitive, Reduce, Tensor
from splice_fused.sizes import same_shape


@dataclass
class Match:
    """What a pattern has found so far."""

    bound: dict[str, Any] = field(default_factory=dict)
    inner: set[Primitive] = field(default_factory=set)
    """What the pattern looked through."""

    def binding(self, name: str, value: object) -> Match | None:
        """This match with `name` bound to `value`. None if it is already bound to another."""
        agrees = name not in self.bound or self.bound[name] == value
        return Match({**self.bound, name: value}, self.inner) if agrees else None

    def through(self, primitive: Primitive) -> Match:
        return Match(self.bound, self.inner | {primitive})


Pattern = Callable[["Matcher", Expr, Match], Match | None]


class Matcher:
    """The producers and the users of a flow's tensors."""

    def __init__(self, flow: Flow) -> None:
        self.producers = {primitive.output: primitive for primitive in flow.primitives}
        self._users = {tensor: set(users) for tensor, users in flow.users().items()}
        self._outputs = set(flow.outputs)

    def internal(self, tensor: Tensor, group: Collection[Primitive]) -> bool:
        """Whether nothing outside `group` reads the tensor. The partition's outputs are read outside."""
        return tensor not in self._outputs and all(user in group for user in self._users[tensor])

    def sole_user(self, tensor: Tensor) -> Primitive | None:
        """The one primitive that reads the tensor, unless there are more or it is an output."""
        user = next(iter(self._users[tensor]), None)
        return user if user and self.internal(tensor, [user]) else None

    def absorb(self, gone: Primitive, into: Primitive) -> None:
        """Note that `into` now reads what `gone` did."""
        into.take_over(gone)
        for tensor in gone.reads():
            self._users[tensor].discard(gone)
            self._users[tensor].add(into)

    def match(self, pattern: Pattern, root: Map) -> dict[str, Any] | None:
        """What the pattern binds at `root`, if it fits and nothing else reads what it looks through."""
        found = pattern(self, root.epilogue, Match())
        if found and all(self.internal(primitive.output, found.inner | {root}) for primitive in found.inner):
            root.take_over(*found.inner)
            return found.bound
        return None


def anything(name: str) -> Pattern:
    """A pattern for any tensor, and for the same one wherever the name recurs."""
    return lambda _, expr, match: match.binding(name, expr.payload) if expr.op == "load" else None


def scalar(name: str) -> Pattern:
    """A pattern for a constant of one element, whose value is bound to `name`."""

    def test(_: Matcher, expr: Expr, match: Match) -> Match | None:
        array = expr.payload.constant if expr.op == "load" else None
        return match.binding(name, array.item()) if array is not None and array.size == 1 else None

    return test


def equal_to(value: float) -> Pattern:
    """A pattern for a constant that is `value`, to within float32's rounding."""

    def test(_: Matcher, expr: Expr, match: Match) -> Match | None:
        array = expr.payload.constant if expr.op == "load" else None
        if array is not None and array.size == 1:
            given = array.item()
        elif expr.op == "number":
            given = expr.payload
        else:
            return None
        return match if math.isclose(given, value, rel_tol=1e-7) else None

    return test


def either(*patterns: Pattern) -> Pattern:
    """A pattern for the first of several that fits."""
    return lambda *given: next(filter(None, (pattern(*given) for pattern in patterns)), None)


def op(name: str, *arguments: Pattern) -> Pattern:
    """A pattern for an elementwise operation, in this map or in the one that produces its operand."""

    def test(matcher: Matcher, expr: Expr, match: Match) -> Match | None:
        while expr.op == "load" and isinstance(producer := matcher.producers.get(expr.payload), Map):
            expr, match = producer.epilogue, match.through(producer)
        if expr.op != name:
            return None
        orders = [expr.args, expr.args[::-1]] if name in ("add", "mul") else [expr.args]
        for args in orders:
            found: Match | None = match
            for pattern, arg in zip(arguments, args, strict=True):
                found = found and pattern(matcher, arg, found)
            if found:
                return found
        return None

    return test


def mean(axes: str, argument: Pattern) -> Pattern:
    """A pattern for a mean that keeps its axes. They are bound to the name `axes`, counted from the end."""

    def test(matcher: Matcher, expr: Expr, match: Match) -> Match | None:
        reduce = matcher.producers.get(expr.payload) if expr.op == "load" else None
        if not isinstance(reduce, Reduce) or reduce.kind != "mean" or reduce.epilogue is not RESULT:
            return None
        found = match.through(reduce).binding(axes, [axis - len(reduce.output.shape) for axis in reduce.axes])
        return found and argument(matcher, reduce.inputs[0].load(), found)

    return test


def keeps_shape(primitive: Primitive, tensor: Tensor) -> bool:
    return same_shape(primitive.output.shape, tensor.shape)
