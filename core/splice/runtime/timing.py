"""Time the steps of a run."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from splice.contract import HOST, Timing
from splice.errors import SpliceError
from splice.runtime.members import blaming
from splice.runtime.steps import Action, Compute, Prefetch, Transfer
from splice.runtime.supervision import steps_run_by
from splice.system.wording import listed

Record = tuple[str, Timing]
"""A timing, after the name of its provider. That is empty for a transfer."""


class Stopwatch:
    """Runs and times the steps of one run. The steps of a body count towards the node that owns it."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self._inside = False

    def __call__(self, step: Action, inputs: list[Any]) -> Sequence[Any]:
        if self._inside or isinstance(step, Prefetch):
            return step.run(inputs)
        self._inside = True
        try:
            return self._timed(step, inputs)
        finally:
            self._inside = False

    def _timed(self, step: Transfer | Compute, inputs: list[Any]) -> Sequence[Any]:
        start = time.perf_counter()
        if isinstance(step, Compute) and (profile := getattr(step.kernel, "profile", None)):
            try:
                outputs, timings = profile(inputs)
                self.records += [(step.member.name, timing) for timing in timings]
                return step.checked(outputs)
            except SpliceError:  # The ordinary run reports it, or falls back.
                start = time.perf_counter()
        outputs = step.run(inputs)
        _wait_for(step, outputs)
        seconds = time.perf_counter() - start
        if isinstance(step, Transfer):
            size = _bytes_moved(inputs[0], outputs[0])
            self.records.append(("", Timing(f"To {step.target.name}", [step.tensor], seconds, 0, size)))
            return outputs
        name = listed(dict.fromkeys(node.op_type for node in step.partition.nodes), 3).replace("'", "")
        self.records.append((step.member.name, Timing(name, list(step.partition.node_names()), seconds)))
        return outputs


class StepCost(NamedTuple):
    seconds: float
    bytes: int = 0
    """What a transfer has moved."""


def step_costs(run: Callable[[], object], runs: int) -> list[StepCost]:
    """The median cost of each partition and transfer of a plan, in running order. Each is waited for by itself."""
    rounds = []
    for _ in range(runs):
        rounds.append(meter := _Meter())
        with steps_run_by(meter):
            run()
    steps = zip(*(meter.costs for meter in rounds), strict=True)
    return [StepCost(float(np.median([each.seconds for each in step])), step[0].bytes) for step in steps]


class _Meter:
    """Notes the cost of each step of one run, but for those of bodies."""

    def __init__(self) -> None:
        self.costs: list[StepCost] = []

    def __call__(self, step: Action, inputs: list[Any]) -> Sequence[Any]:
        if isinstance(step, Prefetch):
            return ()  # Or the copy's time would count for the next step.
        with steps_run_by(None):
            start = time.perf_counter()
            outputs = step.run(inputs)
            _wait_for(step, outputs)
            seconds = time.perf_counter() - start
        size = _bytes_moved(inputs[0], outputs[0]) if isinstance(step, Transfer) else 0
        self.costs.append(StepCost(seconds, size))
        return outputs


def _wait_for(step: Transfer | Compute, outputs: Sequence[Any]) -> None:
    device = step.target if isinstance(step, Transfer) else step.member.device
    if isinstance(step, Compute):
        placed = zip(step.partition.outputs, outputs, strict=True)
        outputs = [output for name, output in placed if step.partition.device_of(name) != HOST.name]
    if device.wait:
        with blaming(device.name, "finishing its work"):
            for output in outputs:
                device.wait(output)


def _bytes_moved(source: Any, copy: Any) -> int:
    return int(getattr(source, "nbytes", 0)) or int(getattr(copy, "nbytes", 0))
