"""A program's guards and sizes in native code, for loops whose shapes change from trip to trip."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from splice_fused import sizes
from splice_fused.generate.code import Code
from splice_fused.generate.typed import Pointer, Val
from splice_fused.sizes import Arithmetic, Polynomial, Statement

_RELATIONS: dict[str, Callable[[Val, Val], Val]] = {
    "==": Val.equals, "!=": lambda a, b: ~a.equals(b), "<": operator.lt, ">=": operator.ge,
}  # fmt: skip


class Feed(NamedTuple):
    data: Pointer
    shape: Sequence[Val]


def fits_natively(arithmetic: Arithmetic) -> bool:
    """Whether each of its numbers is an int64."""
    operands = (each for statement in arithmetic.statements for each in statement.operands)
    return all(-(2**63) <= factor < 2**63 for each in (*operands, *arithmetic.results) for _, factor in each)


class Measure:
    """Emits the arithmetic. `stop_if` must leave the routine: a guard has failed, or Python's integers are needed."""

    def __init__(self, k: Code, feeds: Sequence[Feed], pinned: Pointer, stop_if: Callable[[Val], None]) -> None:
        self._k, self._feeds, self._pinned, self._stop_if = k, feeds, pinned, stop_if
        self._atoms: dict[int, Val] = {}

    def __call__(self, arithmetic: Arithmetic) -> list[Val]:
        for statement in arithmetic.statements:
            operands = list(map(self._polynomial, statement.operands))
            if statement.atom is not None:
                self._atoms[statement.atom] = self._atom(statement, *operands)
            elif statement.op == sizes.EQUALS_PINNED:
                self._stop_if(~self._pinned[operands[0]].equals(operands[1]))
            else:
                self._stop_if(~_RELATIONS[statement.op](*operands))
        return list(map(self._polynomial, arithmetic.results))

    def product(self, factors: Sequence[Val]) -> Val:
        total = self._k.int(1)
        for factor in factors:
            total = self._checked("smul", total, factor)
        return total

    def _atom(self, statement: Statement, a: Val, b: Val | None = None) -> Val:
        if b is None:
            return self._pinned[a] if statement.op == sizes.PINNED else a
        first, second = (dict(each).get((), 0) for each in statement.operands)
        match statement.op:
            case sizes.EXTENT:
                return self._feeds[first].shape[second]
            case sizes.ELEMENT:  # Earlier guards have checked the index.
                return self._feeds[first].data[b].cast("int64")
            case sizes.ENTRY:
                return self._pinned[a].pointer("int64")[b]
            case sizes.PRODUCT:
                return self._checked("smul", a, b)
            case sizes.QUOTIENT:
                self._stop_if(b <= 0)
                return (a < 0).select(~(~a // b), a // b)
            case sizes.MINIMUM:
                return a.at_most(b)
        assert statement.op == sizes.MAXIMUM
        return a.at_least(b)

    def _polynomial(self, terms: Polynomial) -> Val:
        total = self._k.int(0)
        for atoms, factor in terms:
            total = self._checked(
                "sadd", total, self.product([self._k.int(factor), *map(self._atoms.__getitem__, atoms)])
            )
        return total

    def _checked(self, name: str, a: Val, b: Val) -> Val:
        """The sum or the product. One with the neutral number needs no instruction."""
        for one, other in ((a, b), (b, a)):
            if one.raw.name == ("1" if name == "smul" else "0"):
                return other
        result, overflowed = a.checked(name, b)
        self._stop_if(overflowed)
        return result
