"""Products of bfloat16 numbers. Two that follow in depth make a word, which travels as a float."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from splice_fused.generate import functions
from splice_fused.generate.assembly import constants, llvm_type, vector_of
from splice_fused.generate.code import Code
from splice_fused.generate.dots import as_words
from splice_fused.generate.typed import Val
from splice_fused.native.target import Target

_HIGH_HALF = -0x10000


def add_products(target: Target, left: Val, weights: Val, total: Val) -> Val:
    """`total` plus the two products of each word, by the CPU's instruction if it has one."""
    if not target.bfloat_dot:
        return _portable_products(left, weights, total)
    pairs = (x.builder.convert("bitcast", x.raw, vector_of("bfloat", 2 * x.lanes)) for x in (left, weights))
    raw = total.builder.intrinsic(target.bfloat_dot, total.raw.type, total.raw, *pairs)
    return Val(total.builder, raw, total.dtype, total.lanes)


def _portable_products(left: Val, weights: Val, total: Val) -> Val:
    """The instruction's twin. Products are exact in both; they may differ in a sum's last bit, and in subnormals."""
    a, b = left.bits("int32"), weights.bits("int32")
    total = (a & _HIGH_HALF).bits("float32").fma((b & _HIGH_HALF).bits("float32"), total)
    return (a << 16).bits("float32").fma((b << 16).bits("float32"), total)


def rounded(target: Target, x: Val) -> Val:
    """The nearest bfloat16 numbers, as uint16. Subnormals may become 0."""
    if not _converts(target):
        return functions.to_bfloat16(x)
    raw = x.builder.intrinsic("llvm.x86.avx512bf16.cvtneps2bf16.512", vector_of("bfloat", x.lanes), x.raw)
    return Val(x.builder, x.builder.convert("bitcast", raw, llvm_type("uint16", x.lanes)), "uint16", x.lanes)


def one_after_another(target: Target, first: Val, second: Val) -> Val:
    """A vector of words with the numbers of `first`, and then those of `second`."""
    return as_words(_joined(target, first, second))


def side_by_side(target: Target, first: Val, second: Val) -> Val:
    """A vector of words, each with a number of `first` and the same lane's of `second`."""
    halves = _joined(target, first, second)
    order = constants([i // 2 + i % 2 * first.lanes for i in range(halves.lanes)], "int32")
    return as_words(replace(halves, raw=first.builder.shuffle(halves.raw, halves.raw, order)))


def _joined(target: Target, first: Val, second: Val) -> Val:
    """The rounded numbers of both, as one vector of uint16."""
    builder, lanes = first.builder, 2 * first.lanes
    kind = llvm_type("uint16", lanes)
    if _converts(target):
        name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
        raw = builder.convert(
            "bitcast", builder.intrinsic(name, vector_of("bfloat", lanes), second.raw, first.raw), kind
        )
    else:
        low, high = (rounded(target, x).raw for x in (first, second))
        raw = builder.value(kind, f"shufflevector {low}, {high}, {constants(range(lanes), 'int32')}")
    return Val(builder, raw, "uint16", lanes)


def _converts(target: Target) -> bool:
    return target.lanes == 16 and bool(target.bfloat_dot)


@dataclass(frozen=True)
class BothWays:
    """Adds the products of two vectors of words to two vectors of sums: by the instruction, and by its twin.

    Its parameters are the addresses of the words and of the sums.
    """

    parameters: ClassVar[int] = 2

    def emit(self, k: Code) -> None:
        left, weights, native, portable = (start.pointer() + at for start in k.parameters for at in (0, k.lanes))
        factors = left.load(k.lanes), weights.load(k.lanes)
        native.store(add_products(k.target, *factors, native.load(k.lanes)))
        portable.store(_portable_products(*factors, portable.load(k.lanes)))
