"""How a panel of weights is stored. Whatever is narrower than float32 loses nothing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from splice_fused.generate.code import Code
from splice_fused.generate.typed import Pointer, Val, intrinsic, literal, llvm_type

Visit = Callable[[Val | int, list[Val]], None]
"""Is given a depth within the unit, and the weights at that depth."""


@dataclass(frozen=True)
class Format:
    """A panel is a run of units, each of which holds `unit` steps of the depth for all the panel's columns.

    blocks: a vector of scales, one of offsets, and words of `bits`-bit numbers, low bits first.
    pairs, quads: a word is four signed bytes along the depth, and a word of the left factor four unsigned ones. Sums
    are int32. For `pairs`, no two neighbouring products may overflow 16 bits.
    """

    kind: Literal["float32", "bfloat16", "float16", "blocks", "pairs", "quads"]
    unit: int = 1
    bits: int = 32

    @property
    def is_narrow(self) -> bool:
        return self.bits < 32

    def unit_bytes(self, width: int) -> int:
        return width * (self.unit * self.bits // 8 + 8 * (self.kind == "blocks"))

    def read(self, k: Code, unit: Pointer, vectors: int, visit: Visit) -> None:
        def row(start: Pointer) -> list[Val]:
            return [(start + i * k.lanes).load(k.lanes) for i in range(vectors)]

        if self.kind == "bfloat16":
            visit(0, [(x.cast("int32") << 16).bits("float32") for x in row(unit.view("uint16"))])
        elif self.kind == "float16":
            visit(0, [x.cast("float32") for x in row(unit.view("float16"))])
        elif self.kind == "blocks":
            width, per_word = vectors * k.lanes, 32 // self.bits
            scales, offsets = row(unit.view("float32")), row(unit.view("float32") + width)
            with k.loop(0, self.unit // per_word) as word:
                words = row(unit.view("int32") + (word + 2) * width)
                for i in range(per_word):
                    numbers = [((x >> i * self.bits) & (2**self.bits - 1)).cast("float32") for x in words]
                    visit(word * per_word + i, list(map(Val.fma, numbers, scales, offsets)))
        else:
            visit(0, row(unit.view("float32")))

    def widen(self, k: Code, source: Pointer, depth: Val, vectors: int, target: Pointer) -> None:
        width = vectors * k.lanes
        with k.loop(0, depth // self.unit) as unit:

            def store(i: Val | int, columns: list[Val]) -> None:
                for j, column in enumerate(columns):
                    (target + (unit * self.unit + i) * width + j * k.lanes).store(column)

            self.read(k, source + unit * self.unit_bytes(width), vectors, store)

    def accumulate(self, left: Val, weights: Val, total: Val) -> Val:
        """Words travel as floats, whatever they hold."""
        if self.kind not in ("pairs", "quads"):
            return left.fma(weights, total)
        builder, lanes, sums = left.builder, left.lanes, total.bits("int32")
        words = llvm_type("int32", lanes)
        if self.kind == "quads":
            factors = (each.bits("int32").raw for each in (left, weights))
            raw = intrinsic(builder, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", words, sums.raw, *factors)
            return Val(builder, raw, "int32", lanes).bits("float32")
        name = "llvm.x86.avx512.{}.512" if lanes == 16 else "llvm.x86.avx2.{}"
        multiply, add = ("pmaddubs.w", "pmaddw.d") if lanes == 16 else ("pmadd.ub.sw", "pmadd.wd")
        factors = (builder.bitcast(each.raw, llvm_type("int8", 4 * lanes)) for each in (left, weights))
        pairs = intrinsic(builder, name.format(multiply), llvm_type("int16", 2 * lanes), *factors)
        raw = intrinsic(builder, name.format(add), words, pairs, literal(builder, 1, "int16", 2 * lanes).raw)
        return (sums + Val(builder, raw, "int32", lanes)).bits("float32")


PLAIN = Format("float32")
