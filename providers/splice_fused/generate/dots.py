"""Integer dot products within each 32-bit lane. Such a word, of bytes or of 16-bit numbers, travels as a float."""

from __future__ import annotations

from splice_fused.generate.assembly import bit_width, llvm_type
from splice_fused.generate.typed import Val
from splice_fused.native.target import Target

_MADD_BYTES = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}
_MADD_HALVES = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}


def add_dot(target: Target, kind: str, left: Val, weights: Val, total: Val) -> Val:
    """`total` plus the products of the numbers in each word, for a `Format` of that kind."""
    lanes, sums, vnni = left.lanes, total.bits("int32"), target.byte_products == "quads"
    if kind == "signed_quads" and target.byte_products == kind:
        sums = _call("llvm.aarch64.neon.sdot.v4i32.v16i8", "int32", sums, _as(left, "int8"), _as(weights, "int8"))
    elif kind != "signed_quads" and vnni:
        name = f"llvm.x86.avx512.{'vpdpbusd' if kind == 'quads' else 'vpdpwssd'}.{32 * lanes}"
        sums = _call(name, "int32", sums, left.bits("int32"), weights.bits("int32"))
    elif kind == "halves" and target.triple.startswith("x86"):
        sums += _call(_MADD_HALVES[lanes], "int32", _as(left, "int16"), _as(weights, "int16"))
    else:
        bits = 16 if kind == "halves" else 8
        for start in range(0, 32, bits):
            sums += _field(left, start, bits, kind != "quads") * _field(weights, start, bits, True)
    return sums.bits("float32")


def byte_pairs(left: Val, weights: Val) -> Val:
    """The products of unsigned and signed bytes, with neighbours added in 16 bits, which saturate."""
    return _call(_MADD_BYTES[left.lanes], "int16", _as(left, "int8"), _as(weights, "int8"))


def widened_pairs(pairs: Val) -> Val:
    """The sums of neighbouring 16-bit lanes, in 32 bits."""
    return _call(_MADD_HALVES[pairs.lanes // 2], "int32", pairs, pairs.like(1))


def as_halves(words: Val) -> Val:
    """The 16-bit numbers in a vector of words."""
    return _as(words, "int16")


def as_words(halves: Val) -> Val:
    """A vector of 16-bit numbers, two to a word."""
    return _as(halves, "float32")


def _field(words: Val, start: int, bits: int, signed: bool) -> Val:
    """The number that takes so many bits of each word, from bit `start` on."""
    whole = words.bits("int32")
    return (whole << (32 - bits - start)) >> (32 - bits) if signed else (whole >> start) & (2**bits - 1)


def _lanes_of(vector: Val, dtype: str) -> int:
    """How many numbers of the type a register like this holds."""
    return vector.lanes * bit_width(vector.dtype) // bit_width(dtype)


def _as(vector: Val, dtype: str) -> Val:
    lanes = _lanes_of(vector, dtype)
    return Val(vector.builder, vector.builder.convert("bitcast", vector.raw, llvm_type(dtype, lanes)), dtype, lanes)


def _call(name: str, dtype: str, *vectors: Val) -> Val:
    builder, lanes = vectors[0].builder, _lanes_of(vectors[0], dtype)
    return Val(builder, builder.intrinsic(name, llvm_type(dtype, lanes), *(x.raw for x in vectors)), dtype, lanes)
