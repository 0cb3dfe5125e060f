"""One function under construction: its arguments, variables and control flow."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Protocol, TypeVar, get_type_hints

from splice_fused.generate.assembly import VOID, Function, constant, constants, llvm_type
from splice_fused.generate.typed import Operand, Pointer, Val, iota, literal
from splice_fused.native.abi import Status
from splice_fused.native.target import Target

Arguments = TypeVar("Arguments", bound=tuple[Any, ...])
_hints = cache(get_type_hints)


class Routine(Protocol):
    """The description of a native function. Equal routines have the same code, and the same `repr`.

    A kernel takes (arguments, task, scratch) and returns a Status.
    """

    parameters: ClassVar[int]

    def emit(self, k: Code) -> None: ...


@dataclass(frozen=True)
class KernelRoutine:
    """A routine that a step runs, once for each task."""

    parameters: ClassVar[int] = 3


class Var:
    """A mutable value. LLVM turns it into a register."""

    def __init__(self, k: Code, initial: Val) -> None:
        self._like, self._slot = initial, k.builder.allocate(initial.raw.type)
        self.set(initial)

    @property
    def get(self) -> Val:
        like = self._like
        raw = like.builder.value(like.raw.type, f"load {like.raw.type}, {self._slot}")
        return Val(like.builder, raw, like.dtype, like.lanes)

    def set(self, value: Operand) -> None:
        self._like.builder.do(f"store {self._like.like(value).raw}, {self._slot}")

    def add(self, value: Operand) -> None:
        self.set(self.get + value)


class Code:
    """Builds one function, whose parameters and result are all 64-bit integers."""

    def __init__(self, name: str, parameters: int, target: Target) -> None:
        self.target, self.lanes = target, target.lanes
        self.builder = Function(name, parameters)
        self.parameters = [Val(self.builder, raw, "int64") for raw in self.builder.parameters]
        self._taken = 0

    def finish(self) -> str:
        """End the function, and return its module as LLVM IR."""
        self.builder.do(f"ret i64 {Status.OK.value}")
        return self.builder.text()

    @property
    def task(self) -> Val:
        return self.parameters[1]

    @property
    def scratch(self) -> Pointer:
        """This thread's own memory, aligned to a cache line."""
        return self.parameters[2].pointer()

    def take(self) -> Val:
        """A kernel's next argument."""
        self._taken += 1
        return self.parameters[0].pointer("int64")[self._taken - 1]

    def arguments(self, names: type[Arguments]) -> Arguments:
        """The next arguments, as a NamedTuple of Val and Pointer (to floats) fields."""
        fields: Any = (self.take().pointer() if t is Pointer else self.take() for t in _hints(names).values())
        return names(*fields)

    def int(self, value: Operand) -> Val:
        """The value, with a Python number as an int64 constant."""
        return value if isinstance(value, Val) else literal(self.builder, value)

    def floats(self, value: float, dtype: str = "float32") -> Val:
        """A vector with `value` in every lane."""
        return literal(self.builder, value, dtype, self.lanes)

    def numbers(self, values: list[Any]) -> Val:
        """A constant vector of int64."""
        return Val(self.builder, constants(values, "int64"), "int64", len(values))

    def var(self, initial: Operand) -> Var:
        return Var(self, self.int(initial))

    def stack(self, count: Any, dtype: str = "float32") -> Pointer:
        """An array on the stack, aligned to a cache line."""
        return Pointer(self.builder, self.builder.allocate(f"[{count} x {llvm_type(dtype)}]", 64), dtype)

    def first_lanes(self, count: Val) -> Val:
        """A mask of the first `count` lanes. The count may be negative or above the number of lanes."""
        return iota(self.builder, self.lanes, "int32") < count.at_most(self.lanes).cast("int32")

    @contextmanager
    def while_(self, condition: Callable[[], Val]) -> Iterator[None]:
        builder = self.builder
        head, body, end = (builder.new_block() for _ in range(3))
        builder.do(f"br {head.label}")
        builder.block = head
        builder.branch(condition().raw, body, end)
        with builder.filling(body, then=head):
            yield
        builder.block = end

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Val]:
        """Loop as over `range(start, stop, step)`, with a positive step."""
        counter = self.var(start)
        with self.while_(lambda: counter.get < stop):
            yield counter.get
            counter.add(step)

    @contextmanager
    def positions(self, start: Val, stop: Val, extents: Sequence[Val]) -> Iterator[tuple[Val, list[Val]]]:
        """Loop over flat indices, each with its `unravel`, at the cost of only one division."""
        digits = [self.var(digit) for digit in unravel(start, extents)]
        with self.loop(start, stop) as index:
            yield index, [digit.get for digit in digits]
            digits[-1].add(1)
            for i in range(len(extents), 0, -1):
                carry = digits[i].get.equals(extents[i - 1])
                digits[i].set(carry.select(self.int(0), digits[i].get))
                digits[i - 1].add(carry.cast("int64"))

    @contextmanager
    def when(self, condition: Val) -> Iterator[None]:
        body, end = self.builder.new_block(), self.builder.new_block()
        self.builder.branch(condition.raw, body, end)
        with self.builder.filling(body, then=end):
            yield
        self.builder.block = end

    def either(self, condition: Val, yes: Callable[[], None], no: Callable[[], None]) -> None:
        first, second, end = (self.builder.new_block() for _ in range(3))
        self.builder.branch(condition.raw, first, second)
        for block, write in ((first, yes), (second, no)):
            with self.builder.filling(block, then=end):
                write()
        self.builder.block = end

    def return_if(self, condition: Val, result: Operand) -> None:
        leave, end = self.builder.new_block(), self.builder.new_block()
        self.builder.branch(condition.raw, leave, end, unlikely=True)
        self.builder.block = leave
        self.builder.do(f"ret {self.int(result).raw}")
        self.builder.block = end

    def vectors(self, start: Operand, stop: Val, body: Callable[[Val, Val | None], None]) -> None:
        """Call `body(index, mask)` for each vector of a range. Only a last, partial one has a mask."""
        whole = stop - ((stop - start) & (self.lanes - 1))
        with self.loop(start, whole, self.lanes) as index:
            body(index, None)
        with self.when(whole < stop):
            body(whole, self.first_lanes(stop - whole))

    def short_vectors(self, start: Operand, stop: Val, body: Callable[[Val, Val | None], None]) -> None:
        """Like `vectors`, but where masks are cheap every vector has one, which halves the code."""
        if not self.target.has_cheap_masks:
            self.vectors(start, stop, body)
            return
        with self.loop(start, stop, self.lanes) as index:
            body(index, self.first_lanes(stop - index))

    def store_part(self, where: Pointer, value: Val, count: Val) -> None:
        """Store the first `count` lanes, which are usually all."""

        def masked() -> None:
            where.store(value, self.first_lanes(count))

        if self.target.has_cheap_masks:
            masked()
        else:
            self.either(count >= self.lanes, lambda: where.store(value), masked)

    def unrolled(self, start: Val, stop: Val, count: builtins.int, body: Callable[[Val, Val | None], None]) -> None:
        """Like `vectors`, for a range that usually has `count` whole ones."""

        def whole() -> None:
            for offset in range(0, count * self.lanes, self.lanes):
                body(start + offset, None)

        def ragged() -> None:
            with self.loop(start, stop, self.lanes) as index:
                body(index, self.first_lanes(stop - index))

        self.either((stop - start).equals(count * self.lanes), whole, ragged)

    def call(self, address: Val, *args: Operand | Pointer) -> Val:
        """Call the function at an address."""
        raws = [(arg.address() if isinstance(arg, Pointer) else self.int(arg)).raw for arg in args]
        call = f"call i64 {address.pointer().raw.name}({', '.join(map(str, raws))})"
        return Val(self.builder, self.builder.value("i64", call), "int64")

    def pause(self) -> None:
        """Tell the core that this is a spin loop."""
        if self.target.triple.startswith("x86"):
            self.builder.intrinsic("llvm.x86.sse2.pause", VOID)
        elif self.target.triple.startswith(("aarch64", "arm64")):
            self.builder.intrinsic("llvm.aarch64.isb", VOID, constant(15, "int32"))


def unravel(index: Val, extents: Sequence[Val]) -> list[Val]:
    """Digits of `index`, most significant first: one more than there are extents."""
    digits = []
    for extent in reversed(extents):
        digits.append(index % extent)
        index //= extent
    return [index, *digits[::-1]]


def share(total: Val, parts: Val, part: Val) -> tuple[Val, Val]:
    """The bounds of one of `parts` nearly equal ranges."""
    return total * part // parts, total * (part + 1) // parts
