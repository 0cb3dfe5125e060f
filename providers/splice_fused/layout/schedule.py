"""What the layout stage is given and what it makes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from splice_fused.generate.code import Routine
from splice_fused.layout.views import Buffer, View
from splice_fused.layout.weights import Weights
from splice_fused.native.target import Target
from splice_fused.primitives import Primitive, Table
from splice_fused.sizes import Size, Sym

Argument: TypeAlias = "Size | View | Routine"
"""A view or a routine stands for its address."""
Rounding: TypeAlias = Literal["nothing", "weights", "operands"]
"""What is rounded to bfloat16: the weights alone if the CPU multiplies only floats, and else both factors."""


@dataclass(frozen=True)
class Machine:
    """What a session's partitions are laid out for, and the store of their packed weights."""

    target: Target
    threads: Size
    """It is open in a program that is to serve any number."""
    winograd: bool
    rounding: Rounding
    weights: Weights


@dataclass(frozen=True)
class Step:
    """One kernel with its arguments, as tasks that threads share. The next step starts when all are done."""

    routine: Routine
    tasks: Size
    arguments: Sequence[Argument]
    scratch: Size
    """The bytes of working memory that each thread needs."""
    node: str
    primitive: Primitive | None = None

    def routines(self) -> list[Routine]:
        """Its kernel, and the routines that the kernel calls."""
        return [self.routine, *(each for each in self.arguments if not isinstance(each, int | Sym | View))]


@dataclass
class Schedule:
    """A flow's steps in running order, and the buffers that each run supplies."""

    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    """One that is written over an input is that input's."""
    steps: list[Step] = field(default_factory=list)
    tables: dict[Table, Buffer] = field(default_factory=dict)
    work: Size = 0
    """About how long a run takes: see `layout.work`."""
