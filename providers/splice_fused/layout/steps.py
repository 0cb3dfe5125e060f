"""Append steps to a schedule, and decide how many tasks a step is worth."""

from __future__ import annotations

from collections.abc import Sequence

from splice import Unsupported
from splice_fused.callouts.blocking import TASKS_PER_THREAD
from splice_fused.generate.branches import When
from splice_fused.generate.code import Routine
from splice_fused.layout.schedule import Argument, Machine, Schedule, Step
from splice_fused.layout.views import View
from splice_fused.native.abi import MAX_ARGUMENTS
from splice_fused.primitives import Primitive
from splice_fused.sizes import Size, same, smaller

ELEMENTS_PER_TASK = 8192  # A few microseconds: less is not worth handing to another thread.


def parts(threads: Size, work: Size, grain: int) -> Size:
    """How many tasks to split `work` into, where `grain` is worth one. One thread gets one task."""
    if same(threads, 1):
        return 1
    most = smaller(threads * TASKS_PER_THREAD, (threads - 1) * 2 * TASKS_PER_THREAD + 1)
    return smaller(work // grain + 1, most)


class Scheduler:
    """A schedule under construction. It knows views, but no tensors, and that is all that a map or a copy needs."""

    def __init__(self, schedule: Schedule, machine: Machine) -> None:
        self.schedule = schedule
        self.machine, self.target = machine, machine.target
        self.node = ""
        self.primitive: Primitive | None = None
        """This and `node` say what the next steps are for, as errors and profiles name it."""
        self.conditions: Sequence[tuple[View, bool]] = []
        """The next steps run only if each of these bools has its value."""

    def parts(self, work: Size, grain: int = ELEMENTS_PER_TASK) -> Size:
        """How many tasks to split `work` into, where `grain` is worth one."""
        return parts(self.machine.threads, work, grain)

    def step(self, routine: Routine, tasks: Size, arguments: Sequence[Argument], scratch: Size = 0) -> None:
        """Append a step."""
        if self.conditions:
            flags, wanted = zip(*self.conditions, strict=True)
            routine, arguments = When(wanted), [routine, *flags, *arguments]
        if len(arguments) > MAX_ARGUMENTS:
            raise Unsupported(f"node {self.node!r} needs more than {MAX_ARGUMENTS} arguments")
        self.schedule.steps.append(Step(routine, tasks, arguments, scratch, self.node, self.primitive))
