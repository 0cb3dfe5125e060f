"""What watches a run that may be stopped, is timed or has a memory limit."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from splice.contract import HOST
from splice.errors import Terminated
from splice.options import RunOptions
from splice.runtime import budget
from splice.runtime.steps import Action, Compute

RunStep = Callable[[Action, list[Any]], Sequence[Any]]


class Supervision(NamedTuple):
    """Runs each step of one run, and looks after it."""

    options: RunOptions | None
    run_step: RunStep | None = None

    def check(self) -> None:
        if self.options and self.options.terminate:
            raise Terminated("The run was stopped, because RunOptions.terminate is set. Clear it to run again.")

    def run(self, step: Action, inputs: list[Any]) -> Sequence[Any]:
        outputs = self.run_step(step, inputs) if self.run_step else step.run(inputs)
        self.check()
        if isinstance(step, Compute) and step.member.device == HOST:
            budget.count(outputs)
        return outputs


supervision: ContextVar[Supervision | None] = ContextVar("supervision", default=None)
"""That of the run under way. As a context variable, it reaches the plans of bodies too."""


@contextmanager
def supervised(options: RunOptions | None, run_step: RunStep | None) -> Iterator[None]:
    token = supervision.set(Supervision(options, run_step))
    try:
        yield
    finally:
        supervision.reset(token)


def steps_run_by(run_step: RunStep | None) -> AbstractContextManager[None]:
    """Another way to run steps, within a run whose options still hold."""
    around = supervision.get()
    return supervised(around.options if around else None, run_step)
