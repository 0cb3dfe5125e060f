"""Values and pointers with Python's operators, so that a kernel reads like its algorithm."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from splice_fused.generate.assembly import (
    FLOATS,
    POINTER,
    VOID,
    Function,
    Raw,
    bit_width,
    constant,
    constants,
    llvm_type,
    vector_of,
    zeros,
)

Operand: TypeAlias = "Val | float"

_RELATIONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_constant = lru_cache(maxsize=4096)(constant)


def _i32(value: int) -> Raw:
    return _constant(value, "int32")


def _suffix(dtype: str, lanes: int) -> str:
    """The type as an intrinsic's name spells it, such as v8f32."""
    return (f"v{lanes}" if lanes else "") + (f"f{dtype[5:]}" if dtype in FLOATS else llvm_type(dtype))


def literal(builder: Function, value: float, dtype: str = "int64", lanes: int = 0) -> Val:
    return Val(builder, _constant(value + 0, dtype, lanes), dtype, lanes)


@dataclass(eq=False, slots=True)
class Val:
    """A scalar (no lanes) or a vector. A Python number or a scalar beside a vector is spread over its lanes."""

    builder: Function
    raw: Raw
    dtype: str
    lanes: int = 0

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    def like(self, other: Operand) -> Val:
        """`other` as a Val with this one's lanes. A Python number also gets this one's type."""
        if isinstance(other, Val):
            return other.spread(self.lanes) if self.lanes else other
        return literal(self.builder, other, self.dtype, self.lanes)

    def spread(self, lanes: int) -> Val:
        """A scalar broadcast to `lanes`. A vector stays as it is."""
        if self.lanes or not lanes:
            return self
        blank = Raw(llvm_type(self.dtype, lanes), "undef")
        first = self.builder.value(blank.type, f"insertelement {blank}, {self.raw}, i32 0")
        raw = self.builder.shuffle(first, blank, zeros(llvm_type("int32", lanes)))
        return Val(self.builder, raw, self.dtype, lanes)

    def _with(self, raw: Raw, dtype: str | None = None) -> Val:
        return Val(self.builder, raw, dtype or self.dtype, self.lanes)

    def _binary(self, other: Operand, floating: str, signed: str, unsigned: str = "") -> Val:
        """Apply the instruction that suits the type."""
        right = self.like(other)
        if self.dtype in FLOATS:
            name = floating
        elif self.dtype == "uint8":
            name = unsigned or signed
        else:
            name = signed
        left = right.like(self).raw
        return right._with(self.builder.value(left.type, f"{name} {left}, {right.raw.name}"))

    def _compare(self, relation: str, other: Operand) -> Val:
        if self.dtype in FLOATS:
            return self._tested(f"fcmp o{_RELATIONS.get(relation, 'eq')}", other)
        sign = "u" if self.dtype == "uint8" else "s"
        return self._tested("icmp eq" if relation == "==" else f"icmp {sign}{_RELATIONS[relation]}", other)

    def _tested(self, instruction: str, other: Operand) -> Val:
        right = self.like(other)
        left, kind = right.like(self).raw, llvm_type("bool", right.lanes)
        return right._with(self.builder.value(kind, f"{instruction} {left}, {right.raw.name}"), "bool")

    def _converted(self, instruction: str, dtype: str) -> Val:
        return self._with(self.builder.convert(instruction, self.raw, llvm_type(dtype, self.lanes)), dtype)

    def __add__(self, other: Operand) -> Val:
        return self._binary(other, "fadd", "add")

    def __sub__(self, other: Operand) -> Val:
        return self._binary(other, "fsub", "sub")

    def __mul__(self, other: Operand) -> Val:
        return self._binary(other, "fmul", "mul")

    def __truediv__(self, other: Operand) -> Val:
        """The quotient. Integers round towards zero."""
        return self._binary(other, "fdiv", "sdiv", "udiv")

    def __floordiv__(self, other: Operand) -> Val:
        """The unsigned quotient. It is only for sizes, which are never negative."""
        return self._binary(other, "", "udiv")

    def __mod__(self, other: Operand) -> Val:
        return self._binary(other, "", "urem")

    def __and__(self, other: Operand) -> Val:
        return self._binary(other, "", "and")

    def __or__(self, other: Operand) -> Val:
        return self._binary(other, "", "or")

    def __xor__(self, other: Operand) -> Val:
        return self._binary(other, "", "xor")

    def __lshift__(self, other: Operand) -> Val:
        return self._binary(other, "", "shl")

    def __rshift__(self, other: Operand) -> Val:
        return self._binary(other, "", "ashr")

    def __rsub__(self, other: float) -> Val:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Val:
        return self.like(other) / self

    def __neg__(self) -> Val:
        return self._with(self.builder.value(self.raw.type, f"fneg {self.raw}")) if self.dtype in FLOATS else 0 - self

    def __invert__(self) -> Val:
        return self ^ (1 if self.dtype == "bool" else -1)

    def __lt__(self, other: Operand) -> Val:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Val:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Val:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> Val:
        return self._compare(">=", other)

    def equals(self, other: Operand) -> Val:
        return self._compare("==", other)

    def is_outside(self, size: Val) -> Val:
        """Whether this integer is no position in `range(size)`, in one comparison."""
        return self._tested("icmp uge", size)

    def __bool__(self) -> bool:
        raise TypeError("A Val has no value while code is generated. Use `when` or `select`.")

    def select(self, yes: Val, no: Operand) -> Val:
        """`yes` where this condition holds, and `no` elsewhere."""
        yes = yes.spread(self.lanes or (no.lanes if isinstance(no, Val) else 0))
        return yes._with(self.builder.value(yes.raw.type, f"select {self.raw}, {yes.raw}, {yes.like(no).raw}"))

    def at_least(self, floor: Operand) -> Val:
        """The maximum, in one instruction. A NaN in `self` stays; one in `floor` is ignored."""
        return (self < floor).select(self.like(floor), self)

    def at_most(self, ceiling: Operand) -> Val:
        """The minimum, likewise."""
        return (self > ceiling).select(self.like(ceiling), self)

    def ceil_div(self, divisor: Operand) -> Val:
        return (self + divisor - 1) // divisor

    def call(self, name: str, *others: Operand) -> Val:
        """An LLVM intrinsic whose arguments and result share one type."""
        args = [self.raw, *(self.like(other).raw for other in others)]
        return self._with(
            self.builder.intrinsic(f"llvm.{name}.{_suffix(self.dtype, self.lanes)}", self.raw.type, *args)
        )

    def checked(self, name: str, other: Val) -> tuple[Val, Val]:
        """The sum (`sadd`) or product (`smul`) of two int64, and whether it overflowed."""
        pair = self.builder.intrinsic(f"llvm.{name}.with.overflow.i64", "{i64, i1}", self.raw, other.raw)
        result, overflowed = (
            self.builder.value(kind, f"extractvalue {pair}, {i}") for i, kind in enumerate(["i64", "i1"])
        )
        return self._with(result), self._with(overflowed, "bool")

    def fma(self, factor: Operand, addend: Operand) -> Val:
        """self * factor + addend, fused where the CPU can."""
        return self.call("fmuladd", factor, addend) if self.is_float else self * factor + addend

    def bits(self, dtype: str) -> Val:
        """The same bits as another type of equal width."""
        return self._converted("bitcast", dtype)

    def cast(self, dtype: str) -> Val:
        """The value as another type. A float saturates at the limits of int32 or int64, and NaN gives 0."""
        unsigned = self.dtype in ("uint8", "uint16", "bool")
        if dtype == self.dtype:
            return self
        if dtype == "bool":
            return ~self.equals(0)
        if dtype in FLOATS and self.dtype in FLOATS:
            return self._converted("fpext" if dtype > self.dtype else "fptrunc", dtype)
        if dtype in FLOATS:
            return self._converted("uitofp" if unsigned else "sitofp", dtype)
        if self.dtype in FLOATS:  # A plain fptosi would be undefined out of range.
            wide = "int64" if dtype == "int64" else "int32"
            highest = int(np.iinfo(wide).max)
            inside = (self < highest + 1).select(self.at_least(-highest - 1), 0)
            whole = inside._converted("fptosi", wide)
            return (self >= highest + 1).select(whole.like(highest), whole).cast(dtype)
        if bit_width(dtype) < bit_width(self.dtype):
            return self._converted("trunc", dtype)
        return self._converted("zext" if unsigned else "sext", dtype)

    def whole(self) -> Val:
        """A float that is known to hold an int32, as that."""
        return self._converted("fptosi", "int32")

    def across(self, combine: Any) -> Val:
        """Combine the lanes pairwise, leaving the result in all of them."""
        total, distance = self, self.lanes // 2
        while distance:
            total = combine(total, total.permuted([lane ^ distance for lane in range(self.lanes)]))
            distance //= 2
        return total

    def permuted(self, order: list[int]) -> Val:
        """The vector whose lanes are these of this one."""
        return self._with(self.builder.shuffle(self.raw, self.raw, constants(order, "int32")))

    def lane(self, index: int) -> Val:
        return Val(
            self.builder,
            self.builder.value(llvm_type(self.dtype), f"extractelement {self.raw}, i32 {index}"),
            self.dtype,
        )

    def any(self) -> Val:
        raw = self.builder.intrinsic(f"llvm.vector.reduce.or.v{self.lanes}i1", llvm_type("bool"), self.raw)
        return Val(self.builder, raw, "bool")

    def pointer(self, dtype: str = "float32") -> Pointer:
        """This integer as the address of elements of a type."""
        return Pointer(self.builder, self.builder.convert("inttoptr", self.raw, POINTER), dtype)


def woven(vectors: list[Val]) -> list[Val]:
    """Vectors with the first lane of each of these, then the second of each, and so on.

    Their number is a power of 2. As many as there are lanes are thus transposed.
    """
    first, half, lanes = vectors[0], len(vectors) // 2, vectors[0].lanes
    zips = [[start + i // 2 + i % 2 * lanes for i in range(lanes)] for start in (0, lanes // 2)]
    masks = [constants(each, "int32") for each in zips]
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [first._with(first.builder.shuffle(a.raw, b.raw, mask)) for a, b in pairs for mask in masks]
    return vectors


def lane_sums(vectors: list[Val]) -> Val:
    """The vector whose lanes are the sums of each of these. There are as many of them as lanes."""
    first, lanes = vectors[0], vectors[0].lanes
    masks = [constants(range(start, 2 * lanes, 2), "int32") for start in (0, 1)]
    while len(vectors) > 1:
        halves = [
            [first._with(first.builder.shuffle(a.raw, b.raw, mask)) for mask in masks]
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
        vectors = [even + odd for even, odd in halves]
    return vectors[0]


def iota(builder: Function, lanes: int, dtype: str = "int64") -> Val:
    """The vector 0, 1, 2 and so on."""
    return Val(builder, constants(range(lanes), dtype), dtype, lanes)


@dataclass(frozen=True, eq=False)
class Pointer:
    """A typed address, whose arithmetic counts elements.

    Nothing is assumed about alignment beyond the element's own. A bool is stored as a byte.
    """

    builder: Function
    raw: Raw
    dtype: str = "float32"

    @property
    def _stored(self) -> str:
        return "uint8" if self.dtype == "bool" else self.dtype

    @property
    def itemsize(self) -> int:
        return bit_width(self._stored) // 8

    def __add__(self, offset: Val | int) -> Pointer:
        index = offset if isinstance(offset, Val) else literal(self.builder, offset)
        raw = self.builder.value(POINTER, f"getelementptr {llvm_type(self._stored)}, {self.raw}, {index.raw}")
        return Pointer(self.builder, raw, self.dtype)

    def __getitem__(self, index: Val | int) -> Val:
        return (self + index).load()

    def __setitem__(self, index: Val | int, value: Operand) -> None:
        (self + index).store(value if isinstance(value, Val) else literal(self.builder, value, self.dtype))

    def view(self, dtype: str) -> Pointer:
        return Pointer(self.builder, self.raw, dtype)

    def address(self) -> Val:
        return Val(self.builder, self.builder.convert("ptrtoint", self.raw, "i64"), "int64")

    def load(self, lanes: int = 0, mask: Val | None = None, stride: Val | None = None) -> Val:
        """Read a scalar or a vector. Lanes that `mask` leaves out are not touched, and read as zero."""
        builder, kind = self.builder, llvm_type(self._stored, lanes)
        if mask is None and stride is None:
            raw = builder.value(kind, f"load {kind}, {self.raw}, align {self.itemsize}")
        else:
            name, where, on = self._lanes("load", "gather", lanes, mask, stride)
            raw = builder.intrinsic(name, kind, where, _i32(self.itemsize), on, zeros(kind))
        return Val(builder, raw, self._stored, lanes).cast(self.dtype)

    def store(self, value: Val, mask: Val | None = None, stride: Val | None = None) -> None:
        """Write a scalar or a vector, perhaps strided. Lanes that `mask` leaves out are not touched."""
        assert value.dtype == self.dtype
        stored = value.cast(self._stored)
        if mask is None and stride is None:
            self.builder.do(f"store {stored.raw}, {self.raw}, align {self.itemsize}")
        elif mask is None and stride is not None:  # As fast as a scatter instruction, where there is one.
            for lane in range(value.lanes):
                self.builder.do(f"store {stored.lane(lane).raw}, {(self + stride * lane).raw}")
        else:
            name, where, on = self._lanes("store", "scatter", value.lanes, mask, stride)
            self.builder.intrinsic(name, VOID, stored.raw, where, _i32(self.itemsize), on)

    def _lanes(
        self, dense: str, strided: str, lanes: int, mask: Val | None, stride: Val | None
    ) -> tuple[str, Raw, Raw]:
        """The name of a masked intrinsic, its address or addresses, and its mask."""
        on = (literal(self.builder, 1, "bool", lanes) if mask is None else mask).raw
        if stride is None:
            return f"llvm.masked.{dense}.{_suffix(self._stored, lanes)}.p0", self.raw, on
        addresses = iota(self.builder, lanes) * (stride * self.itemsize) + self.address()
        where = self.builder.convert("inttoptr", addresses.raw, vector_of(POINTER, lanes))
        return f"llvm.masked.{strided}.{_suffix(self._stored, lanes)}.v{lanes}p0", where, on

    def prefetch(self, nearest: bool = False) -> None:
        """Ask for this line in the second-level cache, or in the `nearest`. It never faults."""
        locality = 3 if nearest else 2
        self.builder.intrinsic("llvm.prefetch.p0", VOID, self.raw, _i32(0), _i32(locality), _i32(1))

    def atomic_load(self) -> Val:
        kind = llvm_type(self.dtype)
        raw = self.builder.value(kind, f"load atomic {kind}, {self.raw} seq_cst, align {self.itemsize}")
        return Val(self.builder, raw, self.dtype)

    def atomic(self, operation: str, value: Val) -> Val:
        """Apply an operation such as `add` or `xchg` atomically, and return the value before."""
        raw = self.builder.value(value.raw.type, f"atomicrmw {operation} {self.raw}, {value.raw} seq_cst")
        return Val(self.builder, raw, self.dtype)

    def compare_and_swap(self, expected: Val, new: Val) -> Val:
        """Store `new` atomically if the value is `expected`, and return whether it was."""
        exchange = f"cmpxchg {self.raw}, {expected.raw}, {new.raw} seq_cst seq_cst"
        pair = self.builder.value(f"{{{new.raw.type}, i1}}", exchange)
        return Val(self.builder, self.builder.value("i1", f"extractvalue {pair}, 1"), "bool")
