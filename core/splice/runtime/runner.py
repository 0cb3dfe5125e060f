"""Run a plan on a session's providers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

from splice.contract import HOST, Device
from splice.runtime.handover import Run, Understudy
from splice.runtime.members import Member
from splice.runtime.overwriting import Shared, overwriting
from splice.runtime.plan import Compiler, Plan, PlanRequest, Warn
from splice.runtime.result_checks import ShapeCheck
from splice.runtime.steps import Action, Compute, Party, Prefetch, Transfer
from splice.runtime.supervision import supervision
from splice.runtime.uploads import Resident, Uploads
from splice.runtime.wiring import Move, Notice, Step, Wiring

MAX_WIRINGS = 16  # Kept for each plan. A program binds its tensors in few ways.


class Services(NamedTuple):
    """What all the plans of a session run with."""

    members: Sequence[Member]
    uploads: Uploads
    compiler: Compiler
    reference: Member | None = None
    """The provider that folds constants, which need not be a member."""


@dataclass(frozen=True)
class Schedule:
    """A wiring with its devices, kernels and constants filled in. All that a run changes is its copy of the slots."""

    slots: Sequence[Any]
    """What each slot holds before a run: a constant on its device, or None."""
    feeds: Mapping[str, int]
    steps: Sequence[tuple[Action, Sequence[int], Sequence[int], Sequence[int]]]
    """Each step, with the slots that it reads, those that it writes, and those that are free after it."""
    outputs: Sequence[int]
    residents: Sequence[Resident]
    """They keep the constants on their devices."""
    overwritable: Collection[str]
    """The inputs of the kernels that have offered to overwrite some. Only these feeds need to be writable."""
    constant_ids: frozenset[int]
    """The ids of what the slots hold before a run. A result that is one of those is not the caller's to keep."""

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
        self.plan, self.warn = plan, warn
        services.uploads.hold(self, plan.weights)
        members = {member.name: member for member in services.members}
        if services.reference and plan.request.handover and plan.request.handover.to_reference:
            members = {services.reference.name: services.reference}
        computes = []
        for partition, kernel in zip(plan.partitions, plan.kernels, strict=True):
            member = members[partition.provider]
            understudy = Understudy(plan.request, partition, member.device, partial(_opened, services, warn), warn)
            shapes = ShapeCheck(partition, understudy.reference, understudy.download)
            computes.append(Compute(partition, member, kernel, understudy, shapes))
        self.computes = computes
        # Not a method: a cycle through the runner would keep its kernels after the session's last reference has gone.
        self._schedule = lru_cache(MAX_WIRINGS)(partial(_schedule, plan, computes, services))
        self.run = self.between({}, [HOST] * len(plan.outputs)).run
        """From feeds on the host to the outputs there."""

    def between(self, fed: Mapping[str, Device], wanted: Sequence[Device | None], shared: Shared = ()) -> Schedule:
        """The same kernels, for feeds that lie on devices and outputs that are to stay on them (None: unwanted)."""
        return self._schedule(tuple(fed.items()), tuple(wanted), shared)


def _opened(services: Services, warn: Warn, request: PlanRequest) -> Run:
    runner = Runner(services.compiler.compile(request, warn), services, warn)
    return lambda feed: runner.run({name: feed(name) for name in runner.plan.inputs})


def _schedule(
    plan: Plan,
    computes: Sequence[Compute],
    services: Services,
    fed: Sequence[tuple[str, Device]],
    wanted: Sequence[Device | None],
    shared: Shared,
) -> Schedule:
    plain, homes = computes, {name: device.name for name, device in fed}
    if shared:
        computes = [overwriting(each, plan, shared, homes) for each in plain]
    offering = (new for old, new in zip(plain, computes, strict=True) if new is not old)
    overwritable = {name for each in offering for name in each.partition.inputs}
    targets = [device.name if device else None for device in wanted]
    known = [*(device for _, device in fed), *filter(None, wanted), *(each.member.device for each in computes)]
    wiring = Wiring(plan, homes, targets, known)
    # A plan names devices. A slot's tensor is handled by the very device of whoever makes it, or first needs it.
    devices = {wiring.feeds[name]: device for name, device in fed if name in wiring.feeds}
    users: dict[int, Compute] = {}
    checks: dict[int, Callable[[Any], None]] = {}
    for step in wiring.steps:
        if isinstance(step.action, int):
            compute = computes[step.action]
            partition, own = compute.partition, compute.member.device
            for slot, name in zip((*step.reads, *step.writes), (*partition.inputs, *partition.outputs), strict=True):
                devices.setdefault(slot, partition.holder_of(name, own))
                users.setdefault(slot, compute)
            checks |= {slot: partial(compute.check_download, position) for position, slot in enumerate(step.writes)}
    for slot, device in zip(wiring.outputs, wanted, strict=True):
        devices.setdefault(slot, device or HOST)

    def party(slot: int, tensor: str) -> Party:
        if slot not in users:
            return Party(devices[slot].name)
        nodes = (node.name for node in users[slot].partition.nodes if tensor in node.writes or tensor in node.reads)
        return Party(users[slot].member.name, next(nodes, None))

    slots: list[Any] = [None] * wiring.slot_count
    residents = []
    for slot, name in wiring.constants.items():
        if devices[slot] == HOST:
            slots[slot] = services.uploads.on_host(plan.constants[name])
        else:
            with party(slot, name).answering(f"uploading {name!r}"):
                residents.append(services.uploads.on_device(plan.constants[name], devices[slot]))
            slots[slot] = residents[-1].tensor

    def bound(step: Step) -> Action:
        action = step.action
        if isinstance(action, int):
            return computes[action]
        origin = step.reads[0]
        if isinstance(action, Notice):
            return Prefetch(action.tensor, devices[origin], party(origin, action.tensor))
        return transfer(action, origin, step.writes[0])

    def transfer(move: Move, origin: int, copy: int) -> Transfer:
        if move.target == HOST.name:
            return Transfer(move.tensor, devices[origin], HOST, party(origin, move.tensor), check=checks.get(origin))
        source, target = HOST if move.source == HOST.name else devices[origin], devices[copy]
        direct = target.copy_from(source) if target.copy_from and source != HOST else None
        return Transfer(move.tensor, source, target, party(copy, move.tensor), direct)

    steps = [(bound(step), step.reads, step.writes, step.frees) for step in wiring.steps]
    return Schedule(slots, wiring.feeds, steps, wiring.outputs, residents, overwritable, frozenset(map(id, slots)))
