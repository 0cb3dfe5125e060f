"""Values and pointers over `llvmlite.ir`, with Python's operators, so that a kernel reads like its algorithm."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

POINTER = ir.PointerType()
_I32 = ir.IntType(32)
_FLOATS = {"float16": ir.HalfType(), "float32": ir.FloatType(), "float64": ir.DoubleType()}

Operand: TypeAlias = "Val | float"


@cache
def llvm_type(dtype: str, lanes: int = 0) -> Any:
    """LLVM's type for a numpy type's name: a vector of it, or without lanes a scalar."""
    element = _FLOATS.get(dtype) or ir.IntType(1 if dtype == "bool" else np.dtype(dtype).itemsize * 8)
    return ir.VectorType(element, lanes) if lanes else element


def intrinsic(builder: Any, name: str, returns: Any, *args: Any) -> Any:
    """Call an LLVM intrinsic, and declare it if this is its first use."""
    signature = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, signature, name), args)


def _suffix(dtype: str, lanes: int) -> str:
    """The type as an intrinsic's name spells it, such as v8f32."""
    return (f"v{lanes}" if lanes else "") + (f"f{dtype[5:]}" if dtype in _FLOATS else str(llvm_type(dtype)))


@lru_cache(maxsize=4096)  # Turning a vector into text is a sixth of the time that a routine takes to compile.
def _constant(value: float, dtype: str, lanes: int) -> Any:
    element = ir.Constant(llvm_type(dtype), float(np.dtype(dtype).type(value)) if dtype in _FLOATS else int(value))
    return ir.Constant(llvm_type(dtype, lanes), [element] * lanes) if lanes else element


def literal(builder: Any, value: float, dtype: str = "int64", lanes: int = 0) -> Val:
    return Val(builder, _constant(value + 0, dtype, lanes), dtype, lanes)


@dataclass(eq=False, slots=True)
class Val:
    """A scalar (no lanes) or a vector. A Python number or a scalar beside a vector is spread over its lanes."""

    builder: Any
    raw: Any
    dtype: str
    lanes: int = 0

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS

    def like(self, other: Operand) -> Val:
        """`other` as a Val with this one's lanes. A Python number also gets this one's type."""
        if isinstance(other, Val):
            return other.spread(self.lanes) if self.lanes else other
        return literal(self.builder, other, self.dtype, self.lanes)

    def spread(self, lanes: int) -> Val:
        """A scalar broadcast to `lanes`. A vector stays as it is."""
        if self.lanes or not lanes:
            return self
        blank = ir.Constant(llvm_type(self.dtype, lanes), ir.Undefined)
        first = self.builder.insert_element(blank, self.raw, _I32(0))
        raw = self.builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(_I32, lanes), None))
        return Val(self.builder, raw, self.dtype, lanes)

    def _with(self, raw: Any, dtype: str | None = None) -> Val:
        return Val(self.builder, raw, dtype or self.dtype, self.lanes)

    def _binary(self, other: Operand, floating: str, signed: str, unsigned: str = "") -> Val:
        """Apply the IR builder's method of the name that suits the type."""
        right = self.like(other)
        if self.dtype in _FLOATS:
            name = floating
        elif self.dtype == "uint8":
            name = unsigned or signed
        else:
            name = signed
        return right._with(getattr(self.builder, name)(right.like(self).raw, right.raw))

    def _compare(self, relation: str, other: Operand) -> Val:
        right, builder = self.like(other), self.builder
        integers = builder.icmp_unsigned if self.dtype == "uint8" else builder.icmp_signed
        compare = builder.fcmp_ordered if self.dtype in _FLOATS else integers
        return right._with(compare(relation, right.like(self).raw, right.raw), "bool")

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
        return self._binary(other, "", "and_")

    def __or__(self, other: Operand) -> Val:
        return self._binary(other, "", "or_")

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
        return self._with(self.builder.fneg(self.raw)) if self.dtype in _FLOATS else 0 - self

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
        return self._with(self.builder.icmp_unsigned(">=", self.raw, self.like(size).raw), "bool")

    def __bool__(self) -> bool:
        raise TypeError("A Val has no value while code is generated. Use `when` or `select`.")

    def select(self, yes: Val, no: Operand) -> Val:
        """`yes` where this condition holds, and `no` elsewhere."""
        yes = yes.spread(self.lanes or (no.lanes if isinstance(no, Val) else 0))
        return yes._with(self.builder.select(self.raw, yes.raw, yes.like(no).raw))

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
            intrinsic(self.builder, f"llvm.{name}.{_suffix(self.dtype, self.lanes)}", self.raw.type, *args)
        )

    def checked(self, name: str, other: Val) -> tuple[Val, Val]:
        """The sum (`sadd`) or product (`smul`) of two int64, and whether it overflowed."""
        returns = ir.LiteralStructType([self.raw.type, llvm_type("bool")])
        pair = intrinsic(self.builder, f"llvm.{name}.with.overflow.i64", returns, self.raw, other.raw)
        return self._with(self.builder.extract_value(pair, 0)), self._with(self.builder.extract_value(pair, 1), "bool")

    def fma(self, factor: Operand, addend: Operand) -> Val:
        """self * factor + addend, fused where the CPU can."""
        return self.call("fmuladd", factor, addend) if self.is_float else self * factor + addend

    def bits(self, dtype: str) -> Val:
        """The same bits as another type of equal width."""
        return self._with(self.builder.bitcast(self.raw, llvm_type(dtype, self.lanes)), dtype)

    def cast(self, dtype: str) -> Val:
        """The value as another type. A float saturates at the limits of int32 or int64, and NaN gives 0."""
        builder, wanted = self.builder, llvm_type(dtype, self.lanes)
        unsigned = self.dtype in ("uint8", "uint16", "bool")
        if dtype == self.dtype:
            return self
        if dtype == "bool":
            return ~self.equals(0)
        if dtype in _FLOATS and self.dtype in _FLOATS:
            return self._with((builder.fpext if dtype > self.dtype else builder.fptrunc)(self.raw, wanted), dtype)
        if dtype in _FLOATS:
            return self._with((builder.uitofp if unsigned else builder.sitofp)(self.raw, wanted), dtype)
        if self.dtype in _FLOATS:  # A plain fptosi would be undefined out of range.
            wide = "int64" if dtype == "int64" else "int32"
            highest = int(np.iinfo(wide).max)
            inside = (self < highest + 1).select(self.at_least(-highest - 1), 0)
            whole = self._with(builder.fptosi(inside.raw, llvm_type(wide, self.lanes)), wide)
            return (self >= highest + 1).select(whole.like(highest), whole).cast(dtype)
        growth = llvm_type(dtype).width - llvm_type(self.dtype).width
        if growth == 0:
            return self._with(self.raw, dtype)
        if growth < 0:
            return self._with(builder.trunc(self.raw, wanted), dtype)
        return self._with((builder.zext if unsigned else builder.sext)(self.raw, wanted), dtype)

    def whole(self) -> Val:
        """A float that is known to hold an int32, as that."""
        return self._with(self.builder.fptosi(self.raw, llvm_type("int32", self.lanes)), "int32")

    def across(self, combine: Any) -> Val:
        """Combine the lanes pairwise, leaving the result in all of them."""
        total, distance = self, self.lanes // 2
        while distance:
            swap = ir.Constant(ir.VectorType(_I32, self.lanes), [lane ^ distance for lane in range(self.lanes)])
            total = combine(total, total._with(self.builder.shuffle_vector(total.raw, total.raw, swap)))
            distance //= 2
        return total

    def lane(self, index: int) -> Val:
        return Val(self.builder, self.builder.extract_element(self.raw, _I32(index)), self.dtype)

    def any(self) -> Val:
        raw = intrinsic(self.builder, f"llvm.vector.reduce.or.v{self.lanes}i1", llvm_type("bool"), self.raw)
        return Val(self.builder, raw, "bool")

    def pointer(self, dtype: str = "float32") -> Pointer:
        """This integer as the address of elements of a type."""
        return Pointer(self.builder, self.builder.inttoptr(self.raw, POINTER), dtype)


def woven(vectors: list[Val]) -> list[Val]:
    """Vectors with the first lane of each of these, then the second of each, and so on.

    Their number is a power of 2. As many as there are lanes are thus transposed.
    """
    first, half, lanes = vectors[0], len(vectors) // 2, vectors[0].lanes
    zips = [[start + i // 2 + i % 2 * lanes for i in range(lanes)] for start in (0, lanes // 2)]
    masks = [ir.Constant(ir.VectorType(_I32, lanes), each) for each in zips]
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [first._with(first.builder.shuffle_vector(a.raw, b.raw, mask)) for a, b in pairs for mask in masks]
    return vectors


def iota(builder: Any, lanes: int, dtype: str = "int64") -> Val:
    """The vector 0, 1, 2 and so on."""
    return Val(builder, ir.Constant(llvm_type(dtype, lanes), list(range(lanes))), dtype, lanes)


@dataclass(frozen=True, eq=False)
class Pointer:
    """A typed address, whose arithmetic counts elements.

    Nothing is assumed about alignment beyond the element's own. A bool is stored as a byte.
    """

    builder: Any
    raw: Any
    dtype: str = "float32"

    @property
    def _stored(self) -> str:
        return "uint8" if self.dtype == "bool" else self.dtype

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    def __add__(self, offset: Val | int) -> Pointer:
        index = offset if isinstance(offset, Val) else literal(self.builder, offset)
        raw = self.builder.gep(self.raw, [index.raw], source_etype=llvm_type(self._stored))
        return Pointer(self.builder, raw, self.dtype)

    def __getitem__(self, index: Val | int) -> Val:
        return (self + index).load()

    def __setitem__(self, index: Val | int, value: Operand) -> None:
        (self + index).store(value if isinstance(value, Val) else literal(self.builder, value, self.dtype))

    def view(self, dtype: str) -> Pointer:
        return Pointer(self.builder, self.raw, dtype)

    def address(self) -> Val:
        return Val(self.builder, self.builder.ptrtoint(self.raw, llvm_type("int64")), "int64")

    def load(self, lanes: int = 0, mask: Val | None = None, stride: Val | None = None) -> Val:
        """Read a scalar or a vector. Lanes that `mask` leaves out are not touched, and read as zero."""
        builder, kind = self.builder, llvm_type(self._stored, lanes)
        if mask is None and stride is None:
            raw = builder.load(self.raw, typ=kind, align=self.itemsize)
        else:
            name, where, on = self._lanes("load", "gather", lanes, mask, stride)
            raw = intrinsic(builder, name, kind, where, _I32(self.itemsize), on, ir.Constant(kind, None))
        return Val(builder, raw, self._stored, lanes).cast(self.dtype)

    def store(self, value: Val, mask: Val | None = None, stride: Val | None = None) -> None:
        """Write a scalar or a vector, perhaps strided. Lanes that `mask` leaves out are not touched."""
        assert value.dtype == self.dtype
        raw = value.cast(self._stored).raw
        if mask is None and stride is None:
            self.builder.store(raw, self.raw, align=self.itemsize)
        elif mask is None and stride is not None:  # As fast as a scatter instruction, where there is one.
            for lane in range(value.lanes):
                self.builder.store(self.builder.extract_element(raw, _I32(lane)), (self + stride * lane).raw)
        else:
            name, where, on = self._lanes("store", "scatter", value.lanes, mask, stride)
            intrinsic(self.builder, name, ir.VoidType(), raw, where, _I32(self.itemsize), on)

    def _lanes(
        self, dense: str, strided: str, lanes: int, mask: Val | None, stride: Val | None
    ) -> tuple[str, Any, Any]:
        """The name of a masked intrinsic, its address or addresses, and its mask."""
        on = (literal(self.builder, 1, "bool", lanes) if mask is None else mask).raw
        if stride is None:
            return f"llvm.masked.{dense}.{_suffix(self._stored, lanes)}.p0", self.raw, on
        addresses = iota(self.builder, lanes) * (stride * self.itemsize) + self.address()
        where = self.builder.inttoptr(addresses.raw, ir.VectorType(POINTER, lanes))
        return f"llvm.masked.{strided}.{_suffix(self._stored, lanes)}.v{lanes}p0", where, on

    def prefetch(self, nearest: bool = False) -> None:
        """Ask for this line in the second-level cache, or in the `nearest`. It never faults."""
        locality = 3 if nearest else 2
        intrinsic(self.builder, "llvm.prefetch.p0", ir.VoidType(), self.raw, _I32(0), _I32(locality), _I32(1))

    def atomic_load(self) -> Val:
        raw = self.builder.load_atomic(self.raw, "seq_cst", self.itemsize, typ=llvm_type(self.dtype))
        return Val(self.builder, raw, self.dtype)

    def atomic(self, operation: str, value: Val) -> Val:
        """Apply an operation such as `add` or `xchg` atomically, and return the value before."""
        return Val(self.builder, self.builder.atomic_rmw(operation, self.raw, value.raw, "seq_cst"), self.dtype)

    def compare_and_swap(self, expected: Val, new: Val) -> Val:
        """Store `new` atomically if the value is `expected`, and return whether it was."""
        pair = self.builder.cmpxchg(self.raw, expected.raw, new.raw, "seq_cst", "seq_cst")
        return Val(self.builder, self.builder.extract_value(pair, 1), "bool")
