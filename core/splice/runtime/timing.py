"""Time the steps of a run."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from splice.contract import Timing
from splice.errors import SpliceError
from splice.runtime.steps import Compute, Transfer
from splice.system.wording import listed

Record = tuple[str, Timing]
"""A timing, after the name of its provider. That is empty for a transfer."""


class Stopwatch:
    """Runs and times the steps of one run. The steps of a body count towards the node that owns it."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self._inside = False

    def __call__(self, step: Transfer | Compute, inputs: list[Any]) -> Sequence[Any]:
        if self._inside:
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
        if isinstance(step, Transfer):
            size, seconds = getattr(inputs[0], "nbytes", 0), time.perf_counter() - start
            self.records.append(("", Timing(f"To {step.target.name}", [step.tensor], seconds, 0, size)))
            return outputs
        if wait := step.member.device.wait:
            for output in outputs:
                wait(output)
        seconds = time.perf_counter() - start
        name = listed(dict.fromkeys(node.op_type for node in step.partition.nodes), 3).replace("'", "")
        self.records.append((step.member.name, Timing(name, list(step.partition.node_names()), seconds)))
        return outputs
