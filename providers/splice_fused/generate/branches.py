"""A step that runs only in one branch of an If."""

from __future__ import annotations

from dataclasses import dataclass

from splice_fused.generate.code import Code, KernelRoutine
from splice_fused.native.abi import Status


@dataclass(frozen=True)
class When(KernelRoutine):
    """Calls another kernel if some bools are as wanted. Its arguments are that kernel, the bools, and the kernel's own.

    The table has no jump: a thread that wakes late walks steps that are long over, and would find another value in the
    bool's place. Only a thread that holds one of the step's tasks can trust it.
    """

    wanted: tuple[bool, ...]
    """The outermost If comes first. An inner one's bool is undefined unless those before it are as wanted."""

    def emit(self, k: Code) -> None:
        kernel = k.take()
        for wanted in self.wanted:
            flag = k.take().pointer("bool")[0]
            k.return_if(~flag if wanted else flag, Status.OK)
        rest = k.parameters[0].pointer("int64") + (1 + len(self.wanted))
        status = k.call(kernel, rest, k.task, k.scratch)
        k.return_if(status > 0, status)
