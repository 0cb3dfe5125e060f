"""Wire a plan's partitions together: a slot for each tensor on each device, transfers, and each slot's last use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from splice.contract import HOST
from splice.runtime.plan import Plan

EMPTY_SLOT = 0  # It always holds None.


class Move(NamedTuple):
    """A copy of a tensor between the host and a device."""

    tensor: str
    source: str
    target: str


@dataclass(frozen=True)
class Step:
    action: Move | int
    """A move, or the number of the partition to run."""
    reads: Sequence[int]
    writes: Sequence[int]
    frees: list[int] = field(default_factory=list)
    """The slots that nothing reads afterwards."""


class Wiring:
    """The steps of a run, for feeds and results on given devices.

    `fed` names the device of each feed that is not on the host. `wanted` has each output's device, or None if that
    output is not needed; without it, all come to the host.
    """

    def __init__(
        self, plan: Plan, fed: Mapping[str, str] | None = None, wanted: Sequence[str | None] | None = None
    ) -> None:
        self.slot_count = 1
        self.steps: list[Step] = []
        self.constants: dict[int, str] = {}
        """The name of the constant that a slot holds before a run."""
        self._plan = plan
        self._copies: dict[str, dict[str, int]] = {}

        fed = fed or {}
        self.feeds = {name: self._new_slot(name, fed.get(name, HOST.name)) for name in plan.inputs}
        for number, partition in enumerate(plan.partitions):
            reads = [
                EMPTY_SLOT if name in partition.baked else self._fetch(name, partition.device_of(name))
                for name in partition.inputs
            ]
            writes = [self._new_slot(name, partition.device_of(name)) for name in partition.outputs]
            self.steps.append(Step(number, reads, writes))
        devices = [HOST.name] * len(plan.outputs) if wanted is None else wanted
        self.outputs = [
            EMPTY_SLOT if device is None else self._fetch(name, device)
            for name, device in zip(plan.outputs, devices, strict=True)
        ]

        last_use = {slot: step for step in self.steps for slot in (*step.reads, *step.writes)}
        for slot in last_use.keys() - set(self.outputs):
            last_use[slot].frees.append(slot)

    def _new_slot(self, tensor: str, device: str) -> int:
        slot = self.slot_count
        self.slot_count += 1
        self._copies.setdefault(tensor, {})[device] = slot
        return slot

    def _fetch(self, tensor: str, device: str) -> int:
        """The slot that holds the tensor on the device. It is brought there through the host if need be."""
        copies = self._copies.get(tensor, {})
        if device in copies:
            return copies[device]
        if tensor in self._plan.constants:
            slot = self._new_slot(tensor, device)
            self.constants[slot] = tensor
            return slot
        source = next(iter(copies)) if device == HOST.name else HOST.name
        origin = self._fetch(tensor, source)
        slot = self._new_slot(tensor, device)
        self.steps.append(Step(Move(tensor, source, device), [origin], [slot]))
        return slot
