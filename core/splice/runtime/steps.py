"""A plan and how it runs. A plan is shared by threads; all that a run changes is its list of slots."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from splice.contract import HOST, Device, Kernel, Partition
from splice.errors import InvalidArgument, NodeFailure, OutOfMemory, PluginError, SpliceError, Terminated, Unsupported
from splice.options import RunOptions
from splice.plugins.lineup import Member, blaming, failure
from splice.runtime import budget
from splice.system.wording import memory_text

_ARRAYS = (np.ndarray, np.generic)

Sides = tuple[tuple[str, Device], ...]
"""The feeds that are not on the host, by name."""


@dataclass(frozen=True)
class Transfer:
    """Copies a tensor between the host and a device."""

    tensor: str
    source: Device
    target: Device
    reads: Sequence[int]
    writes: Sequence[int]

    def run(self, inputs: list[Any]) -> Sequence[Any]:
        device = self.target if self.source == HOST else self.source
        with blaming(device.name, f"moving {self.tensor!r} from {self.source.name} to {self.target.name}"):
            return [self.target.upload(self.source.download(inputs[0]))]


@dataclass(frozen=True)
class Compute:
    """Runs a partition."""

    partition: Partition
    member: Member
    kernel: Kernel
    fall_back: Callable[[list[Any], Unsupported], Sequence[Any]]
    reads: Sequence[int]
    writes: Sequence[int]

    def run(self, inputs: list[Any]) -> Sequence[Any]:
        try:
            if self.member.turn is None:
                outputs = self.kernel(inputs)
            else:
                with self.member.turn:
                    outputs = self.kernel(inputs)
        except Unsupported as refusal:
            return self.fall_back(inputs, refusal)
        except SpliceError as error:
            if type(error) is InvalidArgument:
                raise NodeFailure(*error.args) from error.__cause__
            raise
        except Exception as error:
            raise failure(self.member.name, "running", self.partition.nodes, error) from error
        if not isinstance(outputs, (list, tuple)) or len(outputs) != len(self.writes):
            raise PluginError(f"A kernel of provider {self.member.name!r} must return a list of {len(self.writes)}.")
        return outputs


@dataclass(frozen=True)
class Supervision:
    """For a run that may be stopped, is timed or has a memory limit. It reaches the plans of bodies too."""

    options: RunOptions | None
    run_step: Callable[[Transfer | Compute, list[Any]], Sequence[Any]] | None = None

    def check(self) -> None:
        if self.options and self.options.terminate:
            raise Terminated("The run was stopped, because RunOptions.terminate is set. Clear it to run again.")

    def run(self, step: Transfer | Compute, inputs: list[Any]) -> Sequence[Any]:
        outputs = self.run_step(step, inputs) if self.run_step else step.run(inputs)
        self.check()
        if isinstance(step, Compute) and step.member.device == HOST:
            budget.count(outputs)
        return outputs


supervision: ContextVar[Supervision | None] = ContextVar("supervision", default=None)


@dataclass(frozen=True)
class Plan:
    slots: Sequence[Any]
    """What each slot holds before a run: a constant on its device, or None."""
    feeds: Mapping[str, int]
    steps: Sequence[Transfer | Compute]
    frees: Sequence[Sequence[int]]
    """For each step, the slots that nothing reads after it."""
    outputs: Sequence[int]
    output_names: Sequence[str]
    rewired: Callable[[Sides, tuple[Device | None, ...]], Plan] | None = None
    """The same kernels, for feeds that lie on devices and outputs that are to stay on them (None: unwanted)."""
    declines: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """The reason, by node name and provider."""
    bodies: Mapping[tuple[str, str], Plan] = field(default_factory=dict)
    """By node name and attribute."""

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        slots, watch = list(self.slots), supervision.get()
        if watch:
            watch.check()
        for name, slot in self.feeds.items():
            slots[slot] = feeds[name]
        for step, frees in zip(self.steps, self.frees, strict=True):
            values: Any = [slots[slot] for slot in step.reads]
            values = watch.run(step, values) if watch else step.run(values)
            for slot, value in zip(step.writes, values, strict=True):
                slots[slot] = value
            value = values = None
            for slot in frees:
                slots[slot] = None
        return [slots[slot] for slot in self.outputs]


def owned(value: Any, given: set[int]) -> Any:
    """`value` as something that the caller may keep and change, sharing memory with nothing.

    Feeds and constants are read-only inside a run, so a writable array that owns its memory was made by it.
    """
    if isinstance(value, list):
        maps = value and type(value[0]) is dict  # A classifier gives one for each row.
        return list(map(dict.copy, value)) if maps else [owned(item, given) for item in value]
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, _ARRAYS):
        flags = value.flags
        if not (flags.owndata and flags.writeable and flags.c_contiguous) or id(value) in given:
            try:
                value = np.array(value, order="C")
            except MemoryError as error:
                raise OutOfMemory(f"A result cannot be copied. {memory_text(error)}") from None
        given.add(id(value))
    return value
