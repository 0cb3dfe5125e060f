"""Find the partitions of a stored plan in the graph again, for a kernel that must compile more."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from splice.contract import Context, Partition, Subgraph
from splice.errors import Unsupported
from splice.plan.compiler import ModelCompiler
from splice.plan.kernels import names, successors
from splice.plan.place import place
from splice.prepare.context import GraphContext
from splice.prepare.order import subgraph
from splice.runtime.job import Job
from splice.runtime.members import Member
from splice.runtime.plan import PlannedPartition, PlanRequest


class Rebuilder:
    """It prepares and places each graph of one plan once, as the compiler did."""

    def __init__(self, compiler: ModelCompiler, job: Job) -> None:
        self._compiler, self._job = compiler, job
        self._placed: dict[PlanRequest, tuple[Sequence[Partition], Sequence[Member], GraphContext]] = {}
        self._held: list[PlanRequest] = []

    def partition(self, request: PlanRequest, planned: PlannedPartition) -> tuple[Partition, Context]:
        if request not in self._placed:
            self._held.append(self._compiler.hold(replace(request, body=(), handover=None)))
            prepared, graph, members, _ = self._compiler.scope(request)
            ctx = self._compiler.context(request, prepared, {}, self._job)
            self._placed[request] = self._place(graph, members, ctx), members, ctx
        partitions, members, ctx = self._placed[request]
        wanted = planned.node_names()
        while found := next((each for each in partitions if wanted[0] in _node_names(each)), None):
            if found.provider == planned.provider:
                if (_node_names(found), names(found.inputs), names(found.outputs)) != (wanted, *_border(planned)):
                    break
                return found, ctx.for_partition()
            members = successors(members, found.provider)  # That provider refused to compile it.
            partitions = self._place(subgraph(found.nodes, found.outputs), members, ctx)
        raise Unsupported("the providers no longer claim the nodes as they did when the plan was stored")

    def _place(self, graph: Subgraph, members: Sequence[Member], ctx: GraphContext) -> Sequence[Partition]:
        return place(graph, members, self._compiler.partitioner, ctx, {})


def _node_names(partition: Partition) -> tuple[str, ...]:
    return tuple(str(node.name) for node in partition.nodes)


def _border(planned: PlannedPartition) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return planned.inputs, planned.outputs
