"""The CPU that code is generated for."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from splice.errors import InvalidArgument
from splice_fused.native import cpu


class Target(NamedTuple):
    """A CPU as LLVM names it, and the vector registers that kernels are sized to."""

    triple: str
    cpu: str
    features: str
    lanes: int
    """The number of floats in a vector register."""
    registers: int

    @property
    def tile_vectors(self) -> int:
        """The width of the widest register tile."""
        return self.registers // 8

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def reads_float16(self) -> bool:
        return self.has("f16c") or self.cpu in ("x86-64-v3", "x86-64-v4") or not self.triple.startswith("x86")

    @property
    def byte_products(self) -> str:
        """How it multiplies by signed bytes: the kind of `Format`, or "" if it takes 16-bit numbers."""
        if (self.lanes == 16 and self.has("avx512vnni")) or (self.lanes == 8 and self.has("avxvnni")):
            return "quads"
        if self.has("dotprod"):
            return "signed_quads"
        return "pairs" if self.has("avx2") or self.has("avx512bw") else ""

    @property
    def bfloat_dot(self) -> str:
        """LLVM's name for its instruction that multiplies pairs of bfloat16, or "" if it has none."""
        if self.lanes == 16 and self.has("avx512bf16"):
            return "llvm.x86.avx512bf16.dpbf16ps.512"
        return "llvm.aarch64.neon.bfdot.v4f32.v8bf16" if self.has("bf16") else ""

    @property
    def has_cheap_masks(self) -> bool:
        """Whether a masked store costs what a whole one does. Otherwise it costs ten times that, or more for bytes."""
        return self.lanes == 16

    @property
    def prefers_one_stream(self) -> bool:
        """Whether memory is read fastest in order and without hints. On Zen 4 that is over half as fast again."""
        return self.cpu.startswith("znver") and self.lanes == 16

    def tile_rows(self, vectors: int) -> int:
        """The height of a register tile that is `vectors` wide.

        It leaves registers for one row of weights and a broadcast, and 8 row pointers is all that x86 holds.
        """
        return min(8, (self.registers - vectors - 1) // vectors)


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
TARGETS = {
    "avx512": Target(_X86, "x86-64-v4", "+avx512f,+avx512vl,+avx512bw,+avx512dq", lanes=16, registers=32),
    "avx2": Target(_X86, "x86-64-v3", "+avx2,+fma", lanes=8, registers=16),
    "neon": Target(_ARM, "generic", "+neon", lanes=4, registers=32),
    "sse2": Target(_X86, "x86-64", "+sse2", lanes=4, registers=16),
}


def runnable_targets() -> list[str]:
    """The named targets that this CPU can run, the widest first."""
    _, features = cpu.identity()
    return [name for name, target in TARGETS.items() if features >= {each[1:] for each in target.features.split(",")}]


def check_runnable(name: str) -> None:
    if name not in runnable_targets():
        raise InvalidArgument(f"This CPU cannot run the target {name!r}. Use one of {runnable_targets()}.")


@cache
def host_target(name: str | None = None) -> Target:
    """This CPU with all its features, or limited to those of a named target."""
    triple, model, features = cpu.llvm().host()
    if name is not None:
        check_runnable(name)
        return TARGETS[name]._replace(triple=triple)
    widest = TARGETS[next(iter(runnable_targets()), "sse2")]  # LLVM splits vectors that a CPU does not have.
    return widest._replace(triple=triple, cpu=model, features=features)
