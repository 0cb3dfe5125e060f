"""One function of LLVM's assembly language, written as text.

`llvmlite.ir` does the same through a tree of objects, which takes half as long as LLVM does to compile the result.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np

POINTER, VOID = "ptr", "void"
FLOATS = {"float16": "half", "float32": "float", "float64": "double"}

_UNLIKELY = '!0 = !{!"branch_weights", i32 1, i32 99}'


class Raw(NamedTuple):
    """A register or a constant."""

    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


@cache
def bit_width(dtype: str) -> int:
    return 1 if dtype == "bool" else np.dtype(dtype).itemsize * 8


def vector_of(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


@cache
def llvm_type(dtype: str, lanes: int = 0) -> str:
    """LLVM's type for a numpy type's name: a vector of it, or without lanes a scalar."""
    return vector_of(FLOATS.get(dtype) or f"i{bit_width(dtype)}", lanes)


def constant(value: float, dtype: str, lanes: int = 0) -> Raw:
    """The number, in every lane. LLVM takes a float of any width as the bits of the equal double."""
    if dtype in FLOATS:
        text = "0x" + struct.pack(">d", float(np.dtype(dtype).type(value))).hex().upper()
    else:
        text = str(int(value))
    return Raw(llvm_type(dtype, lanes), f"splat ({llvm_type(dtype)} {text})" if lanes else text)


def constants(values: Sequence[int], dtype: str) -> Raw:
    """A vector of these numbers."""
    return Raw(llvm_type(dtype, len(values)), f"<{', '.join(str(constant(each, dtype)) for each in values)}>")


def zeros(kind: str) -> Raw:
    return Raw(kind, "zeroinitializer")


class Block:
    def __init__(self, number: int) -> None:
        self.label = f"label %b{number}"
        self.lines = [f"b{number}:"]


class Function:
    """Its parameters and its result are 64-bit integers. Instructions go to the end of `block`."""

    def __init__(self, name: str, parameters: int) -> None:
        self.parameters = [Raw("i64", f"%p{i}") for i in range(parameters)]
        self._name, self._registers = name, 0
        self._blocks: list[Block] = []
        self._intrinsics: dict[str, str] = {}
        self._entry, self.block = self.new_block(), self.new_block()

    def text(self) -> str:
        """The module that has this function, once its last block has ended."""
        head = f'define i64 @"{self._name}"({", ".join(map(str, self.parameters))}) nounwind {{'
        entry, first, *_ = self._blocks
        body = [line for block in self._blocks[1:] for line in block.lines]
        return "\n".join([head, *entry.lines, f"br {first.label}", *body, "}", *self._intrinsics.values(), _UNLIKELY])

    def new_block(self) -> Block:
        self._blocks.append(Block(len(self._blocks)))
        return self._blocks[-1]

    def do(self, instruction: str) -> None:
        """Add an instruction that has no result."""
        self.block.lines.append(instruction)

    def value(self, kind: str, instruction: str) -> Raw:
        """Add an instruction, and give its result, which has the type `kind`."""
        self._registers += 1
        name = f"%v{self._registers}"
        self.block.lines.append(f"{name} = {instruction}")
        return Raw(kind, name)

    def allocate(self, kind: str, alignment: int = 0) -> Raw:
        """A slot on the stack."""
        block, self.block = self.block, self._entry
        slot = self.value(POINTER, f"alloca {kind}, align {alignment}" if alignment else f"alloca {kind}")
        self.block = block
        return slot

    def convert(self, operation: str, value: Raw, kind: str) -> Raw:
        return value if value.type == kind else self.value(kind, f"{operation} {value} to {kind}")

    def shuffle(self, a: Raw, b: Raw, lanes: Raw) -> Raw:
        return self.value(a.type, f"shufflevector {a}, {b}, {lanes}")

    def intrinsic(self, name: str, kind: str, *arguments: Raw) -> Raw:
        """Call one, and declare it if this is its first use."""
        if name not in self._intrinsics:
            self._intrinsics[name] = f"declare {kind} @{name}({', '.join(each.type for each in arguments)})"
        call = f"call {kind} @{name}({', '.join(map(str, arguments))})"
        if kind != VOID:
            return self.value(kind, call)
        self.do(call)
        return Raw(VOID, "")

    def branch(self, condition: Raw, yes: Block, no: Block, *, unlikely: bool = False) -> None:
        self.do(f"br {condition}, {yes.label}, {no.label}{', !prof !0' if unlikely else ''}")

    @contextmanager
    def filling(self, block: Block, then: Block) -> Iterator[None]:
        """Write to `block`. What is written there ends by going on to `then`."""
        self.block = block
        yield
        self.do(f"br {then.label}")
