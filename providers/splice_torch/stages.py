"""Cut a program into the part that can be compiled or recorded, and the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from splice_torch.program import Needs, Program, Step

Work = Callable[[Sequence[Tensor]], list[Tensor]]


@dataclass(frozen=True)
class Stages:
    head: Program
    """It takes the whole program's inputs, and all its outputs are on the device."""
    tail: Program | None
    """It takes those inputs, and then the head's outputs. None if those are the whole program's."""

    def finish(self, inputs: Sequence[Tensor], from_head: list[Tensor]) -> list[Tensor]:
        return self.tail([*inputs, *from_head]) if self.tail else from_head


def split(program: Program, barrier: Needs) -> Stages | None:
    """The head has the device's steps that depend on none with such needs. None if it would be empty.

    So a detector's backbone is in the head, and its NonMaxSuppression in the tail. Each works out its own sizes.
    """
    late: set[int] = set()
    early: set[int] = set()
    for step in program.steps:
        if step.needs >= barrier or not late.isdisjoint(step.reads):
            late.update(step.writes)
        elif not step.on_host:
            early.update(step.writes)
    rest = _needed([step for step in program.steps if step.writes[0] not in early], program.outputs)
    if not rest and early.issuperset(program.outputs):
        return Stages(program, None)
    read = [*program.outputs, *(slot for step in rest for slot in step.reads)]
    passed = [slot for slot in dict.fromkeys(read) if slot in early]
    if not passed:
        return None
    head = Program(program.device, program.constants, program.inputs, _needed(program.steps, passed), passed)
    return Stages(head, Program(program.device, program.constants, [*program.inputs, *passed], rest, program.outputs))


def _needed(steps: Sequence[Step], slots: Iterable[int]) -> list[Step]:
    """Those of the steps that the slots depend on."""
    wanted, chosen = set(slots), []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.writes):
            wanted.update(step.reads)
            chosen.append(step)
    return chosen[::-1]
