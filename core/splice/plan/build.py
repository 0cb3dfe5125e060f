"""Compile partitions and wire them together with slots and transfers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

from onnx_ir import Value

from splice.contract import HOST, Device, Kernel, Partition, Subgraph
from splice.errors import Unsupported
from splice.plan.place import Declines, Partitioner, place
from splice.plugins.lineup import Member, blaming
from splice.prepare.context import GraphContext
from splice.prepare.order import subgraph
from splice.runtime.steps import Compute, Plan, Sides, Transfer
from splice.system.locks import Lock
from splice.system.wording import listed

MAX_WIRINGS = 16


@dataclass(frozen=True)
class _Compiled:
    partition: Partition
    member: Member
    successors: Sequence[Member]
    kernel: Kernel
    baked: set[Value]

    def devices(self, values: Sequence[Value]) -> list[Device]:
        on_host = {value for claim in self.partition.claims for value in claim.on_host}
        return [HOST if value in on_host else self.member.device for value in values]


@dataclass(frozen=True)
class Planner:
    partitioner: Partitioner
    ctx: GraphContext
    warn: Callable[[str], None]

    def plan(self, graph: Subgraph, members: Sequence[Member], declines: Declines) -> Plan:
        compiled = [(each, _Fallback(self, each)) for each in self._compile(graph, members, declines)]
        wire = partial(_wire, graph, compiled, self.ctx)
        granted = {(node, each.member.name) for each, _ in compiled for node in each.partition.nodes}
        reasons = {(str(key[0].name), key[1]): reason for key, reason in declines.items() if key not in granted}
        plan = wire((), (HOST,) * len(graph.outputs))
        return replace(plan, declines=reasons, rewired=lru_cache(MAX_WIRINGS)(wire))

    def _compile(self, graph: Subgraph, members: Sequence[Member], declines: Declines) -> Iterator[_Compiled]:
        names = [member.name for member in members]
        for partition in place(graph, members, self.partitioner, self.ctx, declines):
            member, *successors = members[names.index(partition.provider) :]
            ctx = self.ctx.for_partition()
            try:
                with blaming(member.name, "compiling", partition.nodes):
                    kernel = member.provider.compile(partition, ctx)
            except Unsupported as refusal:
                declines.update(((node, member.name), str(refusal)) for node in partition.nodes)
                yield from self._compile(subgraph(partition.nodes, partition.outputs), successors, declines)
            else:
                yield _Compiled(partition, member, successors, kernel, ctx.baked)


def _wire(
    graph: Subgraph,
    compiled: Sequence[tuple[_Compiled, _Fallback]],
    ctx: GraphContext,
    fed: Sides,
    wanted: tuple[Device | None, ...],
) -> Plan:
    wiring, sides = _Wiring(ctx), dict(fed)
    feeds = {str(v.name): wiring.make(v, sides.get(str(v.name), HOST)) for v in graph.inputs if v not in ctx.constants}
    for each, fallback in compiled:
        inputs, outputs = each.partition.inputs, each.partition.outputs
        reads = [
            0 if value in each.baked else wiring.fetch(value, device)
            for value, device in zip(inputs, each.devices(inputs), strict=True)
        ]
        writes = list(map(wiring.make, outputs, each.devices(outputs)))
        wiring.steps.append(Compute(each.partition, each.member, each.kernel, fallback, reads, writes))
    results = [wiring.fetch(value, to) if to else 0 for value, to in zip(graph.outputs, wanted, strict=True)]

    last_use = {slot: i for i, step in enumerate(wiring.steps) for slot in (*step.reads, *step.writes)}
    frees: list[list[int]] = [[] for _ in wiring.steps]
    for slot in last_use.keys() - set(results):
        frees[last_use[slot]].append(slot)
    return Plan(wiring.slots, feeds, wiring.steps, frees, results, [str(value.name) for value in graph.outputs])


@dataclass
class _Wiring:
    """Gives each tensor one slot per device that it visits. Slot 0 is always None."""

    ctx: GraphContext
    slots: list[Any] = field(default_factory=lambda: [None])
    steps: list[Transfer | Compute] = field(default_factory=list)
    copies: dict[Value, dict[Device, int]] = field(default_factory=dict)

    def make(self, value: Value, device: Device, content: Any = None) -> int:
        self.slots.append(content)
        self.copies.setdefault(value, {})[device] = len(self.slots) - 1
        return len(self.slots) - 1

    def fetch(self, value: Value, device: Device) -> int:
        copies = self.copies.get(value, {})
        if device in copies:
            return copies[device]
        if (constant := self.ctx.constant(value)) is not None:
            with blaming(device.name, f"uploading {value.name!r}"):
                return self.make(value, device, self.ctx.uploads.of(constant, device))
        source = next(iter(copies)) if device == HOST else HOST
        step = Transfer(str(value.name), source, device, [self.fetch(value, source)], [self.make(value, device)])
        self.steps.append(step)
        return step.writes[0]


@dataclass
class _Fallback:
    """Runs a partition on the next providers, for those runs in which its kernel raises Unsupported."""

    planner: Planner
    compiled: _Compiled
    plan: Plan | None = None
    lock: Lock = field(default_factory=Lock)

    def __call__(self, inputs: list[Any], refusal: Unsupported) -> Sequence[Any]:
        compiled, partition = self.compiled, self.compiled.partition
        with self.lock:
            if self.plan is None:
                declines = {(node, partition.provider): str(refusal) for node in partition.nodes}
                self.plan = self.planner.plan(
                    subgraph(partition.nodes, partition.outputs), compiled.successors, declines
                )
                self.planner.warn(
                    f"Provider {partition.provider!r} handed {listed((node.name for node in partition.nodes), 4)} "
                    f"to the next provider at run time: {refusal}"
                )
        feeds = {
            str(value.name): device.download(tensor)
            for value, device, tensor in zip(partition.inputs, compiled.devices(partition.inputs), inputs, strict=True)
            if value.name in self.plan.feeds
        }
        results = zip(compiled.devices(partition.outputs), self.plan.run(feeds), strict=True)
        return [device.upload(array) for device, array in results]
