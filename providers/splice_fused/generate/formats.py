"""How a panel of weights is stored. Whatever is narrower than float32 loses nothing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from splice_fused.generate.code import Code, Var
from splice_fused.generate.target import Target
from splice_fused.generate.typed import Pointer, Val, intrinsic, llvm_type

FLAG_BYTES = 64  # A whole cache line, so that the vectors stay aligned.
Visit = Callable[[Val | int, list[Val]], None]
"""Is given a depth within the unit, and the weights at that depth."""


@dataclass(frozen=True)
class Format:
    """A panel is a run of units, each of which holds `unit` steps of the depth for all the panel's columns.

    blocks: a vector of scales, one of offsets, and words of `bits`-bit numbers, low bits first.
    quads: a word is four signed bytes along the depth, and one of the left factor four unsigned ones. Sums are int32.
    pairs: likewise, where no two neighbouring products may overflow 16 bits. A unit is two words and a flag, which is
    set if the two words' pairs can also be added in 16 bits.
    """

    kind: Literal["float32", "bfloat16", "float16", "blocks", "pairs", "quads"]
    unit: int = 1
    bits: int = 32

    @property
    def is_narrow(self) -> bool:
        return self.bits < 32

    def unit_bytes(self, width: int) -> int:
        return width * (self.unit * self.bits // 8 + 8 * (self.kind == "blocks")) + FLAG_BYTES * (self.kind == "pairs")

    def tile_rows(self, target: Target, vectors: int) -> int:
        if self.kind == "pairs":  # Two rows of weights, two broadcasts and two products need registers too.
            return min(8, (target.registers - 2 * vectors - 4) // vectors)
        return target.tile_rows(vectors)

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

    def multiply(self, k: Code, unit: Pointer, inputs: list[Pointer], totals: list[list[Var]], distance: int) -> None:
        """Add one unit's products to the totals. With a `distance`, ask for the bytes that far on meanwhile."""
        step_bytes = self.unit_bytes(len(totals[0]) * k.lanes) // self.unit

        def prefetch(i: Val | int) -> None:
            for offset in range(0, step_bytes if distance else 0, 64):
                (unit + i * step_bytes + (offset + distance)).prefetch(nearest=True)

        def step(i: Val | int, columns: list[Val]) -> None:
            prefetch(i)
            for row, where in zip(totals, inputs, strict=True):
                value = where[i].spread(k.lanes)
                for total, column in zip(row, columns, strict=True):
                    total.set((_add_quads if self.kind == "quads" else Val.fma)(value, column, total.get))

        if self.kind != "pairs":
            self.read(k, unit, len(totals[0]), step)
            return

        def octets(together: bool) -> None:
            words, width = unit.view("float32"), len(totals[0]) * k.lanes
            columns = [[(words + i * width + at).load(k.lanes) for i in (0, 1)] for at in range(0, width, k.lanes)]
            for row, where in zip(totals, inputs, strict=True):
                values = [where[i].spread(k.lanes) for i in (0, 1)]
                for total, column in zip(row, columns, strict=True):
                    first, second = map(_pairs, values, column)
                    added = _widened(first + second) if together else _widened(first) + _widened(second)
                    total.set((total.get.bits("int32") + added).bits("float32"))

        prefetch(0), prefetch(1)  # type: ignore[func-returns-value]
        k.either(unit[2 * step_bytes - FLAG_BYTES] > 0, lambda: octets(True), lambda: octets(False))


# Words of bytes travel as floats.


def _add_quads(left: Val, weights: Val, total: Val) -> Val:
    words = (each.bits("int32").raw for each in (total, left, weights))
    raw = intrinsic(left.builder, f"llvm.x86.avx512.vpdpbusd.{32 * left.lanes}", llvm_type("int32", left.lanes), *words)
    return Val(left.builder, raw, "int32", left.lanes).bits("float32")


def _pairs(left: Val, weights: Val) -> Val:
    builder, lanes = left.builder, left.lanes
    name = "llvm.x86.avx512.pmaddubs.w.512" if lanes == 16 else "llvm.x86.avx2.pmadd.ub.sw"
    factors = (builder.bitcast(each.raw, llvm_type("int8", 4 * lanes)) for each in (left, weights))
    return Val(builder, intrinsic(builder, name, llvm_type("int16", 2 * lanes), *factors), "int16", 2 * lanes)


def _widened(pairs: Val) -> Val:
    lanes = pairs.lanes // 2
    name = "llvm.x86.avx512.pmaddw.d.512" if lanes == 16 else "llvm.x86.avx2.pmadd.wd"
    raw = intrinsic(pairs.builder, name, llvm_type("int32", lanes), pairs.raw, pairs.like(1).raw)
    return Val(pairs.builder, raw, "int32", lanes)


PLAIN = Format("float32")
