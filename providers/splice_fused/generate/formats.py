"""How a panel of weights is stored. Unless the user asks for bfloat16, a narrower format loses nothing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from splice_fused.generate.bfloats import add_products
from splice_fused.generate.code import Code, Var
from splice_fused.generate.dots import add_dot, as_words, byte_pairs, widened_pairs
from splice_fused.generate.typed import Pointer, Val
from splice_fused.native.target import Target

FLAG_BYTES = 64  # A whole cache line, so that the vectors stay aligned.
Visit = Callable[[Val | int, list[Val]], None]
"""Is given a depth within the unit, and the weights at that depth."""


@dataclass(frozen=True)
class Format:
    """The encoding of a panel: a run of units, each of which holds `unit` steps of the depth for all its columns.

    float64: a vector takes two registers.
    blocks: a vector of scales, one of offsets, and words of `bits`-bit numbers, low bits first.
    quads: a word is four signed bytes along the depth, and one of the left factor four unsigned ones. Sums are int32.
    signed_quads: likewise, with signed bytes on the left.
    halves: likewise, with two 16-bit numbers to a word on both sides. If it is narrow, the weights lie as bytes.
    pairs: like quads, where no two neighbouring products may overflow 16 bits. A unit is two words and a flag, which
    is set if the two words' pairs can also be added in 16 bits.
    bfloats: a word is two bfloat16 numbers along the depth, on both sides. Sums are float32.
    """

    kind: Literal[
        "float32", "float64", "bfloat16", "float16", "blocks", "quads", "signed_quads", "halves", "pairs", "bfloats"
    ]
    unit: int = 1
    bits: int = 32
    """What one step of the depth takes in one column."""

    @property
    def is_narrow(self) -> bool:
        return self.bits < 32

    @property
    def widened(self) -> Format:
        """What `widen` makes of a narrow format. Any other is itself."""
        if not self.is_narrow:
            return self
        return Format("halves") if self.is_integer else PLAIN

    @property
    def is_integer(self) -> bool:
        return self.kind in ("quads", "signed_quads", "halves", "pairs")

    @property
    def word(self) -> str:
        """The type of the left factor's words, and of the sums."""
        return "float64" if self.kind == "float64" else "float32"

    def unit_bytes(self, width: int) -> int:
        """The size of one unit of a panel with `width` columns."""
        size = width * (self.unit * self.bits // 8)
        if self.kind == "blocks":
            return size + width * 8  # A scale and an offset for each column.
        if self.kind == "pairs":
            return size + FLAG_BYTES
        return size

    def tile_rows(self, target: Target, vectors: int) -> int:
        if self.kind == "pairs":  # Two rows of weights, two broadcasts and two products need registers too.
            return min(8, (target.registers - 2 * vectors - 4) // vectors)
        return target.tile_rows(2 * vectors if self.kind == "float64" else vectors)

    def read(self, k: Code, unit: Pointer, vectors: int, visit: Visit) -> None:
        """Decode one unit to floats, and visit each step of its depth."""

        def row(start: Pointer) -> list[Val]:
            return [(start + i * k.lanes).load(k.lanes) for i in range(vectors)]

        if self.kind == "bfloat16":
            visit(0, [(x.cast("int32") << 16).bits("float32") for x in row(unit.view("uint16"))])
        elif self.kind == "float16":
            visit(0, [x.cast("float32") for x in row(unit.view("float16"))])
        elif self.kind == "halves" and self.is_narrow:
            numbers = [(unit.view("int8") + 2 * i * k.lanes).load(2 * k.lanes) for i in range(vectors)]
            visit(0, [as_words(x.cast("int16")) for x in numbers])
        elif self.kind == "blocks":
            width, per_word = vectors * k.lanes, 32 // self.bits
            scales, offsets = row(unit.view("float32")), row(unit.view("float32") + width)
            with k.loop(0, self.unit // per_word) as word:
                words = row(unit.view("int32") + (word + 2) * width)
                for i in range(per_word):
                    numbers = [((x >> i * self.bits) & (2**self.bits - 1)).cast("float32") for x in words]
                    visit(word * per_word + i, list(map(Val.fma, numbers, scales, offsets)))
        else:
            visit(0, row(unit.view(self.word)))

    def widen(self, k: Code, source: Pointer, depth: Val, vectors: int, target: Pointer) -> None:
        """Decode `depth` steps of a panel to the `widened` format at `target`."""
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
            if distance:
                for offset in range(0, step_bytes, 64):
                    (unit + i * step_bytes + (offset + distance)).prefetch(nearest=True)

        multiply_add: Callable[[Val, Val, Val], Val] = Val.fma
        if self.is_integer:
            multiply_add = partial(add_dot, k.target, self.kind)
        elif self == BFLOATS:
            multiply_add = partial(add_products, k.target)

        def step(i: Val | int, columns: list[Val]) -> None:
            prefetch(i)
            for row, where in zip(totals, inputs, strict=True):
                value = where[i].spread(k.lanes)
                for total, column in zip(row, columns, strict=True):
                    total.set(multiply_add(value, column, total.get))

        if self.kind != "pairs":
            self.read(k, unit, len(totals[0]), step)
            return

        def octets(together: bool) -> None:
            words, width = unit.view("float32"), len(totals[0]) * k.lanes
            columns = [[(words + i * width + at).load(k.lanes) for i in (0, 1)] for at in range(0, width, k.lanes)]
            for row, where in zip(totals, inputs, strict=True):
                values = [where[i].spread(k.lanes) for i in (0, 1)]
                for total, column in zip(row, columns, strict=True):
                    first, second = map(byte_pairs, values, column)
                    added = widened_pairs(first + second) if together else widened_pairs(first) + widened_pairs(second)
                    total.set((total.get.bits("int32") + added).bits("float32"))

        prefetch(0)
        prefetch(1)
        flag = unit[2 * step_bytes - FLAG_BYTES]
        k.either(flag > 0, lambda: octets(together=True), lambda: octets(together=False))


PLAIN, DOUBLE, BFLOATS = Format("float32"), Format("float64", bits=64), Format("bfloats")
