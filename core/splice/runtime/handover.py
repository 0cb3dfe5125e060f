"""Run a partition on other providers than its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from splice.contract import Device
from splice.errors import InvalidArgument, Unsupported, UnsupportedOperator
from splice.runtime.plan import Handover, PlannedPartition, PlanRequest, Warn
from splice.runtime.steps import Party
from splice.system.locks import ForkSafeLock
from splice.system.wording import listed

Run = Callable[[Callable[[str], Any]], Sequence[Any]]
"""Runs a plan on the host's arrays, for which it asks by name."""


class Understudy:
    """Stands in for one kernel. `open_plan` compiles a request."""

    def __init__(
        self,
        request: PlanRequest,
        partition: PlannedPartition,
        device: Device,
        open_plan: Callable[[PlanRequest], Run],
        warn: Warn,
    ) -> None:
        self._request, self._partition, self._device = request, partition, device
        self._open_plan, self._warn = open_plan, warn
        self._run: Run | None = None
        self._lock = ForkSafeLock()

    def __call__(self, inputs: list[Any], refusal: Unsupported) -> Sequence[Any]:
        """Use the next providers, for a run in which the kernel has raised Unsupported."""
        provider = self._partition.provider
        with self._lock:
            if self._run is None:
                self._run = self._opened(str(refusal), to_reference=False)
                nodes = listed(self._partition.node_names(), 4)
                self._warn(f"Provider {provider!r} handed {nodes} to the next provider at run time: {refusal}")
        results = zip(self._partition.outputs, self._results(self._run, inputs), strict=True)
        with Party(provider, self._partition.nodes[0].name).answering("taking back what it had handed over"):
            return [self._partition.holder_of(name, self._device).upload(array) for name, array in results]

    def reference(self, inputs: list[Any]) -> Sequence[Any] | None:
        """The outputs on the host, as the provider that folds constants computes them. None if it cannot."""
        try:
            return self._results(self._opened("", to_reference=True), inputs)
        except (UnsupportedOperator, InvalidArgument):
            return None

    def download(self, name: str, tensor: Any) -> Any:
        """One of the kernel's inputs or outputs, on the host."""
        with Party(self._partition.provider).answering(f"downloading {name!r}"):
            return self._partition.holder_of(name, self._device).download(tensor)

    def _opened(self, reason: str, to_reference: bool) -> Run:
        partition = self._partition
        handover = Handover(partition.provider, reason, partition.node_names(), partition.outputs, to_reference)
        return self._open_plan(replace(self._request, handover=handover))

    def _results(self, run: Run, inputs: list[Any]) -> Sequence[Any]:
        given = dict(zip(self._partition.inputs, inputs, strict=True))
        return run(lambda name: self.download(name, given[name]))
