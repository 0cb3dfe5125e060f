"""Wire a plan's partitions together: a slot for each tensor on each device, transfers, and each slot's last use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from splice.contract import HOST, Device
from splice.runtime.plan import Plan

EMPTY_SLOT = 0  # It always holds None.


class Move(NamedTuple):
    """A copy of a tensor from one device to another."""

    tensor: str
    source: str
    target: str


class Notice(NamedTuple):
    """Tells a device that a tensor will be downloaded."""

    tensor: str


@dataclass(frozen=True)
class Step:
    action: Move | Notice | int
    """A number is that of the partition to run."""
    reads: Sequence[int]
    writes: Sequence[int]
    frees: list[int] = field(default_factory=list)
    """The slots that nothing reads afterwards."""


class Wiring:
    """The steps of a run, for feeds and results on given devices.

    `fed` names the device of each feed that is not on the host. `wanted` has each output's device, or None if that
    output is not needed; without it, all come to the host. `devices` tells which have a queue, or copy directly.

    A transfer that is only queued follows the step that makes its tensor. One that is waited for comes last of all.
    """

    def __init__(
        self,
        plan: Plan,
        fed: Mapping[str, str] | None = None,
        wanted: Sequence[str | None] | None = None,
        devices: Sequence[Device] = (),
    ) -> None:
        self.slot_count = 1
        self.constants: dict[int, str] = {}
        """The name of the constant that a slot holds before a run."""
        self._plan, self._devices = plan, {device.name: device for device in devices}
        self._copies: dict[str, dict[str, int]] = {}
        self._groups: list[list[Step]] = [[]]
        """Each step, followed by those that are queued at once. The first group follows the feeds."""
        self._group_of: dict[int, list[Step]] = {}
        """The group that writes each slot."""

        fed = fed or {}
        self.feeds = {name: self._new_slot(name, fed.get(name, HOST.name)) for name in plan.inputs}
        self._group_of |= dict.fromkeys(self.feeds.values(), self._groups[0])
        for number, partition in enumerate(plan.partitions):
            reads = [
                EMPTY_SLOT if name in partition.baked else self._fetch(name, partition.device_of(name))
                for name in partition.inputs
            ]
            writes = [self._new_slot(name, partition.device_of(name)) for name in partition.outputs]
            self._add(Step(number, reads, writes))
        targets = [HOST.name] * len(plan.outputs) if wanted is None else wanted
        self.outputs = [
            EMPTY_SLOT if device is None else self._fetch(name, device)
            for name, device in zip(plan.outputs, targets, strict=True)
        ]

        self.steps = [step for group in self._groups for step in group]
        last_use = {slot: step for step in self.steps for slot in (*step.reads, *step.writes)}
        for slot in last_use.keys() - set(self.outputs):
            last_use[slot].frees.append(slot)

    def _new_slot(self, tensor: str, device: str) -> int:
        slot = self.slot_count
        self.slot_count += 1
        self._copies.setdefault(tensor, {})[device] = slot
        return slot

    def _add(self, step: Step, at_once: bool = False) -> None:
        if at_once:
            group = self._group_of[step.reads[0]]
        else:
            self._groups.append(group := [])
        group.append(step)
        self._group_of |= dict.fromkeys(step.writes, group)

    def _fetch(self, tensor: str, device: str) -> int:
        """The slot that holds the tensor on the device. It is brought there if need be."""
        copies = self._copies.get(tensor, {})
        if device in copies:
            return copies[device]
        if tensor in self._plan.constants:
            slot = self._new_slot(tensor, device)
            self.constants[slot] = tensor
            return slot
        home = next(iter(copies))
        source = home if device == HOST.name or self._is_direct(home, device) else HOST.name
        origin = self._fetch(tensor, source)
        if device == HOST.name and self._devices.get(source, HOST).prefetch:
            self._add(Step(Notice(tensor), [origin], []), at_once=True)
        slot = self._new_slot(tensor, device)
        is_queued = self._devices.get(device, HOST).wait is not None
        self._add(Step(Move(tensor, source, device), [origin], [slot]), at_once=is_queued)
        return slot

    def _is_direct(self, source: str, target: str) -> bool:
        origin, copy_from = self._devices.get(source, HOST), self._devices.get(target, HOST).copy_from
        return origin != HOST and copy_from is not None and copy_from(origin) is not None
