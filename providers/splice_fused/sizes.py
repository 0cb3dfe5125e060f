"""Sizes that are known only at run time.

A partition is lowered with one real set of input shapes at hand. Each open size is a `Sym`: a polynomial that
also carries its value for those shapes. Comparing a Sym answers from that value and records a guard, so lowering
reads like code for fixed shapes, and its result holds for all shapes that pass the same guards.

Compare with `==` or `<` where the answer decides what is right. Use `same` where it only decides what is fast:
it adds no guard, so a coincidence such as batch == heads does not make the result less general.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias, cast, overload

Terms = dict[tuple[int, ...], int]
"""The coefficient of each product of atoms; the empty product is the constant."""
Size: TypeAlias = "int | Sym"
Shape: TypeAlias = "tuple[Size, ...]"

_MAX_TERMS = 16  # More than the sizes of an ordinary Concat or Split have, whose sums must stay comparable.


# The templates of atoms. Besides these there are calls of Python functions.
EXTENT = "feeds[{}].shape[{}]"
ELEMENT = "int(feeds[{}].flat[{}])"
ENTRY = "int(lists[{}][{}])"
LIST_ADDRESS = "lists[{}].ctypes.data"
THREADS = "threads"
NAMED, PRODUCT, QUOTIENT, MINIMUM, MAXIMUM = "{}", "{} * {}", "{} // {}", "min({}, {})", "max({}, {})"
_RESULT = "{}[{}]"
_NATIVE = {EXTENT, ELEMENT, NAMED, PRODUCT, QUOTIENT, MINIMUM, MAXIMUM}
# What takes their place in native code: a number that Python has pinned, and a guard that a size equals one.
PINNED, EQUALS_PINNED = "pinned", "equals pinned"

Polynomial = tuple[tuple[tuple[int, ...], int], ...]
"""A size's terms, hashable."""


class Statement(NamedTuple):
    """Sets an atom by a template, or without an atom, guards that its two operands stand in a relation."""

    op: str
    operands: tuple[Polynomial, ...]
    atom: int | None = None


class Arithmetic(NamedTuple):
    """How some sizes follow from the feeds, as plain data."""

    statements: tuple[Statement, ...]
    results: tuple[Polynomial, ...]


class Formula(NamedTuple):
    """Python that works some sizes out. It holds only numbers and this package's templates, and no text of a model."""

    source: str
    functions: Mapping[str, Callable[..., Any]]
    lists: Sequence[Any]

    def compiled(self, threads: int) -> Callable[..., Any]:
        namespace: dict[str, Any] = {**self.functions, "lists": self.lists, THREADS: threads}
        exec(self.source, namespace)
        return namespace.pop("evaluate")


class Trace:
    """The atoms and guards of one lowering."""

    def __init__(self) -> None:
        self.guards: dict[tuple[str, str], tuple[Sym, bool]] = {}
        self._atoms: list[tuple[str, Sequence[Size]]] = []
        self._known: dict[tuple[str, ...], Sym] = {}
        self._syms: list[Sym] = []
        self._solved: dict[int, Size] = {}
        self._functions: dict[Callable[..., Any], str] = {}
        self._calls: dict[tuple[object, ...], tuple[Size, ...]] = {}
        self._same: dict[tuple[str, str], bool] = {}
        self.lists: list[Any] = []
        """The int64 arrays that ENTRY reads."""
        self.reads_values = False
        """Whether a size depends on more than the feeds' shapes."""

    def atom(self, template: str, operands: Sequence[Size], value: int) -> Sym:
        """A value that is no polynomial: `template` is Python, with a `{}` for each operand."""
        key = (template, *map(_source, operands))
        if key not in self._known:
            self._known[key] = Sym(self, {(len(self._atoms),): 1}, value)
            self._atoms.append((template, operands))
            self._syms.append(self._known[key])
        return self._known[key]

    def call(self, function: Callable[..., Sequence[int]], operands: Sequence[Size]) -> tuple[Size, ...]:
        """An atom for each of the results that `function` gives for the operands."""
        key = (function, *map(_source, operands))
        if key not in self._calls:
            name = self._functions.setdefault(function, f"f{len(self._functions)}")
            values = function(*map(hint, operands))
            whole = self.atom(f"{name}({'{}, ' * len(operands)})", operands, 0)
            self._calls[key] = tuple(self.atom(_RESULT, [whole, i], value) for i, value in enumerate(values))
        return self._calls[key]

    def inline(self, function: Callable[..., Sequence[Size]], operands: Sequence[Size]) -> tuple[Size, ...]:
        """What `function` gives for the operands themselves, worked out once."""
        key = (function, *map(_source, operands))
        if key not in self._calls:
            self._calls[key] = tuple(function(*operands))
        return self._calls[key]

    def named(self, size: Size) -> Size:
        """The size as one atom, so that a long sum is worked out once."""
        return self.atom(NAMED, [size], size.value) if isinstance(size, Sym) else size

    def same(self, a: Size, b: Size) -> bool:
        """Whether the equations among the guards make the two sizes equal."""
        if not self._solved:
            return False
        key = (_source(a), _source(b))
        if key not in self._same:
            self._same[key] = _terms(self.simplified(a - b)) == {(): 0}
        return self._same[key]

    def guard(self, size: Sym, relation: str, holds: bool) -> None:
        """Record that `size <relation> 0` must keep its answer. An equation is solved for an atom where it can be."""
        key = (relation, _source(size))
        if key in self.guards:
            return
        self.guards[key] = size, holds
        if relation == "==" and holds:
            self._solve(self.simplified(size))

    def other_extents(self) -> Iterator[tuple[int, int, int]]:
        """A feed, its axis and a number, for each guard that the one's size is not the other."""
        for (relation, _), (size, holds) in self.guards.items():
            atoms = [each for each in size.terms if each]
            if relation == "==" and not holds and len(atoms) == len(atoms[0]) == abs(size.terms[atoms[0]]) == 1:
                template, place = self._atoms[atoms[0][0]]
                if template == EXTENT:
                    yield hint(place[0]), hint(place[1]), -size.terms.get((), 0) * size.terms[atoms[0]]

    def _solve(self, zero: Size) -> None:
        """Solve `zero == 0` for the newest atom that occurs only once, alone, and with a factor of 1 or -1."""
        terms = _terms(zero)
        for atoms, factor in sorted(terms.items(), reverse=True):
            if len(atoms) == 1 and abs(factor) == 1 and sum(atoms[0] in others for others in terms) == 1:
                self._solved[atoms[0]] = self._syms[atoms[0]] - zero * factor
                self._same.clear()
                return

    def simplified(self, size: Size) -> Size:
        """The size with the solved equations substituted."""
        if not any(index in self._solved for atoms in _terms(size) for index in atoms):
            return size
        total: Size = 0
        for atoms, factor in _terms(size).items():
            total += factor * product(self.simplified(self._solved.get(i, self._syms[i])) for i in atoms)
        return total

    def formula(self, parameters: str, results: Sequence[Size], *, guarded: bool) -> Formula:
        """A function that gives `results`, as a tuple. If `guarded`, it gives None where a guard fails."""
        lines = [f"def evaluate({parameters}):"]
        for op, operands, atom in self._in_order(results, guarded):
            sources = [f"({_source(each)})" for each in operands]
            if atom is None:
                lines.append(f" if not {sources[0]} {op} 0: return None")
            else:
                lines.append(f" a{atom} = {op.format(*sources)}")
        lines.append(f" return ({''.join([_source(size) + ', ' for size in results])})")
        return Formula("\n".join(lines), {name: function for function, name in self._functions.items()}, self.lists)

    def arithmetic(self, results: Sequence[Size]) -> tuple[Arithmetic, list[Size]]:
        """The guards and `results` for native code, and the sizes that Python must pin for it.

        Native code calls no Python function. It takes a call's results as given, for as long as its operands stay.
        """
        statements: list[Statement] = []
        pinned: list[Size] = []

        def pin(size: Size) -> Polynomial:
            pinned.append(size)
            return _polynomial(len(pinned) - 1)

        for op, operands, atom in self._in_order(results, guarded=True):
            polynomials = tuple(map(_polynomial, operands))
            if atom is None:
                _, varying, constant = split_constant(operands[0])
                bound = -constant
                if abs(constant) >= 2**63 and abs(hint(varying)) < 2**62:  # It holds for all such sizes, or for none.
                    statements.append(Statement("<", (_polynomial(varying), _polynomial(2**62))))
                    op, bound = ">=", -(2**62)
                statements.append(Statement(op, (_polynomial(varying), _polynomial(bound))))
            elif op in _NATIVE:
                statements.append(Statement(op, polynomials, atom))
            elif op == ENTRY:
                statements.append(Statement(op, (pin(self.atom(LIST_ADDRESS, operands[:1], 0)), polynomials[1]), atom))
            elif op in (_RESULT, THREADS):
                statements.append(Statement(PINNED, (pin(self._syms[atom]),), atom))
            else:
                statements += [Statement(EQUALS_PINNED, (pin(each), _polynomial(each))) for each in operands]
        return Arithmetic(tuple(statements), tuple(map(_polynomial, results))), pinned

    def _in_order(self, results: Sequence[Size], guarded: bool) -> Iterator[tuple[str, Sequence[Size], int | None]]:
        """The guards in the order in which they arose, and each atom just before it is first needed."""
        defined = set[int]()

        def define(size: Size) -> list[tuple[str, Sequence[Size], int]]:
            needed, stack = set[int](), [size]
            while stack:
                for index in {i for atoms in _terms(stack.pop()) for i in atoms} - defined - needed:
                    needed.add(index)
                    stack += self._atoms[index][1]
            defined.update(needed)
            return [(*self._atoms[index], index) for index in sorted(needed)]  # An atom's operands are older than it.

        if guarded:
            for (relation, _), (size, holds) in self.guards.items():
                yield from define(size)
                yield relation if holds else {"==": "!=", "<": ">="}[relation], [size], None
        for result in results:
            yield from define(result)


class Sym:
    """An open size: a polynomial of atoms, and its `value` for the shapes at hand. Comparing it records a guard."""

    __slots__ = ("source", "terms", "trace", "value")

    def __init__(self, trace: Trace, terms: Terms, value: int) -> None:
        self.trace, self.terms, self.value, self.source = trace, terms, value, ""

    def __add__(self, other: Size) -> Size:
        if type(other) is int and not other:
            return self
        terms = dict(self.terms)
        for product, factor in _terms(other).items():
            terms[product] = terms.get(product, 0) + factor
        return self._new(terms, self.value + hint(other))

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            if other in (0, 1):
                return self if other else 0
            return Sym(self.trace, {atoms: factor * other for atoms, factor in self.terms.items()}, self.value * other)
        terms: Terms = {}
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                product = tuple(sorted(left + right))
                terms[product] = terms.get(product, 0) + a * b
        if len(terms) > 128 or any(len(product) > 16 for product in terms):  # Repeated squaring must not blow up.
            return self.trace.atom(PRODUCT, (self, other), self.value * hint(other))
        return self._new(terms, self.value * hint(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return self._divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return self._divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, int | Sym):
            return NotImplemented
        return self.terms == _terms(other) or _holds(self - other, "==")

    def __lt__(self, other: Size) -> bool:
        return _holds(self - other, "<")

    def __gt__(self, other: Size) -> bool:
        return _holds(other - self, "<")

    def __le__(self, other: Size) -> bool:
        return not self > other

    def __ge__(self, other: Size) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self != 0

    def __repr__(self) -> str:
        return str(self.value)

    __hash__ = None  # type: ignore[assignment]

    def _new(self, terms: Terms, value: int) -> Size:
        """The size with these terms: a plain int if no atom is left."""
        terms = {product: factor for product, factor in terms.items() if factor}
        return Sym(self.trace, terms, value) if any(terms) else value

    def _divide(self, a: Size, b: Size) -> Size:
        """a // b, as a polynomial where b is one term that divides a's, and else as a new atom."""
        if b == 0:
            raise ZeroDivisionError
        if type(b) is int and b == 1:
            return a
        value = hint(a) // hint(b)
        if len(_terms(b)) == 1:
            ((atoms, factor),) = _terms(b).items()
            terms = dict(_terms(a))
            constant = 0 if atoms else terms.pop((), 0)  # Over a plain number, only this term need not divide evenly.
            if all(f % factor == 0 and Counter(atoms) <= Counter(p) for p, f in terms.items()):
                quotient = {tuple((Counter(p) - Counter(atoms)).elements()): f // factor for p, f in terms.items()}
                if not atoms:
                    quotient[()] = constant // factor
                return self._new(quotient, value)
        return 1 if same(a, b) else self.trace.atom(QUOTIENT, (a, b), value)


def hint(size: Size) -> int:
    """The value for the shapes at hand, without a guard."""
    return size.value if isinstance(size, Sym) else size


def fixed(size: Size) -> int:
    """The value for the shapes at hand, with a guard that it stays so."""
    _holds(size - hint(size), "==")
    return hint(size)


def same(a: Size, b: Size) -> bool:
    """Whether the two are known to be equal for all shapes."""
    if hint(a) != hint(b):
        return False
    symbol = a if isinstance(a, Sym) else b
    return not isinstance(symbol, Sym) or _terms(a) == _terms(b) or symbol.trace.same(a, b)


def computed(function: Callable[..., Sequence[int]], *sizes: Size) -> Sequence[Size]:
    """Any function of plain ints, applied when the sizes are known. It adds no guard."""
    symbol = next((size for size in sizes if isinstance(size, Sym)), None)
    return function(*sizes) if symbol is None else symbol.trace.call(function, sizes)


def inlined(function: Callable[..., Sequence[Size]], *sizes: Size) -> Sequence[Size]:
    """A function of sizes that many steps apply to the same ones."""
    symbol = next((size for size in sizes if isinstance(size, Sym)), None)
    return function(*sizes) if symbol is None else symbol.trace.inline(function, sizes)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    """Whether the two shapes are known to be equal. It adds no guard."""
    return len(a) == len(b) and all(map(same, a, b))


def smaller(a: Size, b: Size) -> Size:
    """The minimum, without a guard."""
    return _either(MINIMUM, a, b, min(hint(a), hint(b)))


def larger(a: Size, b: Size) -> Size:
    """The maximum, without a guard."""
    return _either(MAXIMUM, a, b, max(hint(a), hint(b)))


def largest(sizes: Iterable[Size]) -> Size:
    """The maximum of the sizes and 0, without a guard. Repeats, as from the layers of a model, are compared once."""
    return reduce(larger, {_source(size): size for size in sizes}.values(), cast("Size", 0))


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Size, b: Size) -> Size: ...
def ceil_div(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


@overload
def round_up(a: int, multiple: int) -> int: ...
@overload
def round_up(a: Size, multiple: int) -> Size: ...
def round_up(a: Size, multiple: int) -> Size:
    return ceil_div(a, multiple) * multiple


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def running_sums(sizes: Iterable[Size]) -> list[Size]:
    """0, and the sum after each size. A sum of many terms becomes an atom, or a wide node would take quadratic time."""
    sums: list[Size] = [0]
    for size in sizes:
        total = sums[-1] + size
        sums.append(total.trace.named(total) if isinstance(total, Sym) and len(total.terms) > _MAX_TERMS else total)
    return sums


def split_constant(size: Size) -> tuple[str, Size, int]:
    """A key for the part of `size` that varies, that part, and the constant rest."""
    if isinstance(size, int):
        return "0", 0, size
    varying = size - size.terms[()] if () in size.terms else size
    return _source(varying), varying, size.terms.get((), 0)


def _either(template: str, a: Size, b: Size, value: int) -> Size:
    """The minimum or maximum that `template` spells. It takes an atom unless the two differ by a constant."""
    difference = a - b
    if isinstance(difference, Sym):
        return difference.trace.atom(template, (a, b), value)
    return a if hint(a) == value else b


def _holds(difference: Size, relation: str) -> bool:
    """Whether `difference <relation> 0` for the shapes at hand, with a guard that it stays so."""
    answer = hint(difference) == 0 if relation == "==" else hint(difference) < 0
    if isinstance(difference, Sym):
        difference.trace.guard(difference, relation, answer)
    return answer


def _terms(size: Size) -> Terms:
    return size.terms if isinstance(size, Sym) else {(): size}


def _polynomial(size: Size) -> Polynomial:
    return tuple(sorted(_terms(size).items()))


def _source(size: Size) -> str:
    """The size as Python, in which atom i is `ai`. It also serves as the size's key."""
    if not isinstance(size, Sym):
        return str(size)
    if not size.source:
        size.source = " + ".join([_term_source(atoms, factor) for atoms, factor in sorted(size.terms.items())])
    return size.source


def _term_source(atoms: tuple[int, ...], factor: int) -> str:
    names = [f"a{index}" for index in atoms]
    return "*".join(names if names and factor == 1 else [str(factor), *names])
