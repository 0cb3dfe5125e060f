"""Run a plan on a session's providers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from splice.contract import HOST, Device
from splice.errors import Unsupported
from splice.runtime.members import Member, blaming
from splice.runtime.plan import Compiler, Handover, Plan, PlannedPartition, PlanRequest, Warn
from splice.runtime.steps import Compute, Transfer
from splice.runtime.supervision import supervision
from splice.runtime.uploads import Uploads
from splice.runtime.wiring import Move, Step, Wiring
from splice.system.locks import ForkSafeLock
from splice.system.wording import listed

MAX_WIRINGS = 16  # Kept for each plan. A program binds its tensors in few ways.


class Services(NamedTuple):
    """What all the plans of a session run with."""

    members: Sequence[Member]
    uploads: Uploads
    compiler: Compiler


@dataclass(frozen=True)
class Schedule:
    """A wiring with its devices, kernels and constants filled in. All that a run changes is its copy of the slots."""

    slots: Sequence[Any]
    """What each slot holds before a run: a constant on its device, or None."""
    feeds: Mapping[str, int]
    steps: Sequence[tuple[Transfer | Compute, Sequence[int], Sequence[int], Sequence[int]]]
    """Each step, with the slots that it reads, those that it writes, and those that are free after it."""
    outputs: Sequence[int]

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        slots, watch = list(self.slots), supervision.get()
        if watch:
            watch.check()
        for name, slot in self.feeds.items():
            slots[slot] = feeds[name]
        for step, reads, writes, frees in self.steps:
            values: Any = [slots[slot] for slot in reads]
            values = watch.run(step, values) if watch else step.run(values)
            for slot, value in zip(writes, values):  # noqa: B905  The step has checked, and a keyword is slow.
                slots[slot] = value
            value = values = None  # Or these names would keep a freed tensor alive through the next step.
            for slot in frees:
                slots[slot] = None
        return [slots[slot] for slot in self.outputs]


class Runner:
    """A plan that is ready to run. Making one uploads its constants."""

    def __init__(self, plan: Plan, services: Services, warn: Warn) -> None:
        self.plan = plan
        members = {member.name: member for member in services.members}
        computes = []
        for partition, kernel in zip(plan.partitions, plan.kernels, strict=True):
            member = members[partition.provider]
            fallback = _Fallback(plan.request, partition, member.device, services, warn)
            computes.append(Compute(partition, member, kernel, fallback))
        self.computes = computes
        # Not a method: a cycle through the runner would keep its kernels after the session's last reference has gone.
        self._schedule = lru_cache(MAX_WIRINGS)(partial(_schedule, plan, computes, services))
        self.run = self.between({}, [HOST] * len(plan.outputs)).run
        """From feeds on the host to the outputs there."""

    def between(self, fed: Mapping[str, Device], wanted: Sequence[Device | None]) -> Schedule:
        """The same kernels, for feeds that lie on devices and outputs that are to stay on them (None: unwanted)."""
        return self._schedule(tuple(fed.items()), tuple(wanted))


def _schedule(
    plan: Plan,
    computes: Sequence[Compute],
    services: Services,
    fed: Sequence[tuple[str, Device]],
    wanted: Sequence[Device | None],
) -> Schedule:
    targets = [device.name if device else None for device in wanted]
    wiring = Wiring(plan, {name: device.name for name, device in fed}, targets)
    # A plan names devices. A slot's tensor is handled by the very device of whoever makes it, or first needs it.
    devices = {wiring.feeds[name]: device for name, device in fed if name in wiring.feeds}
    for step in wiring.steps:
        if not isinstance(step.action, Move):
            partition, own = computes[step.action].partition, computes[step.action].member.device
            for slot, name in zip((*step.reads, *step.writes), (*partition.inputs, *partition.outputs), strict=True):
                devices.setdefault(slot, HOST if name in partition.on_host else own)
    for slot, device in zip(wiring.outputs, wanted, strict=True):
        devices.setdefault(slot, device or HOST)

    slots: list[Any] = [None] * wiring.slot_count
    for slot, name in wiring.constants.items():
        with blaming(devices[slot].name, f"uploading {name!r}"):
            slots[slot] = services.uploads.of(plan.constants[name], devices[slot])

    checks = {
        slot: partial(computes[step.action].check, position)
        for step in wiring.steps
        if isinstance(step.action, int)
        for position, slot in enumerate(step.writes)
    }

    def bound(step: Step) -> Transfer | Compute:
        if not isinstance(step.action, Move):
            return computes[step.action]
        source = HOST if step.action.source == HOST.name else devices[step.reads[0]]
        target = HOST if step.action.target == HOST.name else devices[step.writes[0]]
        return Transfer(step.action.tensor, source, target, None if source == HOST else checks.get(step.reads[0]))

    steps = [(bound(step), step.reads, step.writes, step.frees) for step in wiring.steps]
    return Schedule(slots, wiring.feeds, steps, wiring.outputs)


@dataclass
class _Fallback:
    """Runs a partition on the next providers, for those runs in which its kernel raises Unsupported."""

    request: PlanRequest
    partition: PlannedPartition
    device: Device
    services: Services
    warn: Warn
    runner: Runner | None = None
    lock: ForkSafeLock = field(default_factory=ForkSafeLock)

    def __call__(self, inputs: list[Any], refusal: Unsupported) -> Sequence[Any]:
        with self.lock:
            if self.runner is None:
                self.runner = self._hand_over(str(refusal))
        given = dict(zip(self.partition.inputs, inputs, strict=True))
        feeds = {name: self._device_of(name).download(given[name]) for name in self.runner.plan.inputs}
        results = zip(self.partition.outputs, self.runner.run(feeds), strict=True)
        return [self._device_of(name).upload(array) for name, array in results]

    def _hand_over(self, reason: str) -> Runner:
        provider, nodes = self.partition.provider, self.partition.node_names()
        request = replace(self.request, handover=Handover(provider, reason, nodes, self.partition.outputs))
        runner = Runner(self.services.compiler.compile(request, self.warn), self.services, self.warn)
        self.warn(f"Provider {provider!r} handed {listed(nodes, 4)} to the next provider at run time: {reason}")
        return runner

    def _device_of(self, tensor: str) -> Device:
        return HOST if tensor in self.partition.on_host else self.device
