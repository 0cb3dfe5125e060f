"""The compiler: from a model and a request to a plan."""

from __future__ import annotations

import logging
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from onnx_ir import Node, Value, serde

from splice.contract import Subgraph
from splice.errors import UnsupportedOperator
from splice.model.ports import declared_port
from splice.model.source import Source
from splice.plan.kernels import compile_partitions, described_whole, names, successors, type_texts
from splice.plan.place import Declines, Partitioner
from splice.prepare.context import GraphContext
from splice.prepare.draft import Prepared
from splice.prepare.functions import inline
from splice.prepare.order import between, subgraph
from splice.prepare.outputs import output_ports
from splice.prepare.pipeline import Preparer
from splice.prepare.unclaimed import unclaimed_functions
from splice.runtime.bodies import RunnableBody
from splice.runtime.job import Job
from splice.runtime.members import Member
from splice.runtime.plan import BodyPorts, Plan, PlanRequest, Warn
from splice.runtime.ports import Port
from splice.runtime.runner import Runner, Services
from splice.runtime.uploads import Uploads
from splice.system.log import Log

_Bodies = dict[tuple[str, str], RunnableBody]
"""A graph's compiled bodies, by node and attribute."""


class ModelCompiler:
    """Makes the plans of one model for one line-up. It is the runtime's `Compiler`."""

    def __init__(
        self,
        source: Source,
        preparer: Preparer,
        members: Sequence[Member],
        partitioner: Partitioner,
        log: Log,
        uploads: Uploads,
    ) -> None:
        self.source, self.preparer, self.members, self.partitioner = source, preparer, members, partitioner
        self._log, self._uploads = log, uploads
        # A plan holds its request, so its graph is at hand for a handover for as long as the plan lives.
        self._graphs: weakref.WeakKeyDictionary[PlanRequest, Prepared] = weakref.WeakKeyDictionary()

    def services(self) -> Services:
        """What the plans run with, if no cache stands before the compiler."""
        return Services(self.members, self._uploads, self)

    def compile(self, request: PlanRequest, warn: Warn) -> Plan:
        return self.do(request, Job(self.services(), warn))

    def do(self, request: PlanRequest, job: Job) -> Plan:
        if request.handover:
            return self._plan(request, *self.scope(request), job)
        return self.build(request, self.prepare(request), job)

    def prepare(self, request: PlanRequest) -> Prepared:
        """The first half of `compile`: the graph or the body that the request means."""
        if not request.body:
            return self._prepared(request, self.source, self.preparer)
        outer = self._graph(replace(request, body=request.body[:-1]))
        name, attribute = request.body[-1]
        node = next(node for node in outer.graph.nodes if node.name == name)
        return self.preparer.body(outer, node, attribute).prepared

    def build(self, request: PlanRequest, prepared: Prepared, job: Job) -> Plan:
        """The second half of `compile`: place the nodes and compile the partitions."""
        began = time.perf_counter()
        plan = self._plan(request, prepared, prepared.graph, self.members, {}, job)
        self._graphs.pop(request, None)  # An equal key would stay, and the entry would go with an older plan.
        self._graphs[request] = prepared
        if request.body:
            return plan
        counts = f"{len(prepared.graph.nodes)} nodes into {len(plan.partitions)} partitions"
        self._log(logging.INFO, f"Compiled {counts} in {time.perf_counter() - began:.2f} s.")
        ports = self._output_ports(request, prepared)
        return replace(plan, ports=ports, warnings=prepared.warnings, conflicts=prepared.conflicts)

    def hold(self, request: PlanRequest) -> PlanRequest:
        """Keep the request's graph at hand, for as long as the result lives."""
        self._graphs.setdefault(request, self._graph(request))
        return next(each for each in self._graphs if each == request)

    def context(self, request: PlanRequest, prepared: Prepared, bodies: _Bodies, job: Job) -> GraphContext:
        """What providers are told when they compile. The bodies that they ask for are added to `bodies`."""
        compile_body = partial(self._compile_body, request, prepared, bodies, job)
        return replace(prepared.context, uploads=self._uploads, compile_body=compile_body, changed=job.changed)

    def scope(self, request: PlanRequest) -> tuple[Prepared, Subgraph, Sequence[Member], Declines]:
        """The request's graph, the part of it that is to be placed, the providers for that, and who has refused it."""
        prepared, handover = self._graph(replace(request, handover=None)), request.handover
        if handover is None:
            return prepared, prepared.graph, self.members, {}
        by_name = {node.name: node for node in prepared.graph.nodes}
        nodes = [by_name[name] for name in handover.nodes]
        made = {value.name: value for node in nodes for value in node.outputs}
        part = subgraph(nodes, [made[name] for name in handover.outputs])
        later = successors(self.members, handover.provider)
        if functions := unclaimed_functions(
            replace(prepared, graph=part), later
        ):  # Only that provider took them whole.
            whole, preparer = replace(request, handover=None), replace(self.preparer, members=later)
            prepared = self._prepared(whole, inline(prepared.source, functions), preparer)
            part = between(prepared.graph, set(names(part.inputs)), handover.outputs)
        declines = {(node, handover.provider): handover.reason for node in part.nodes}
        return prepared, part, later, declines

    def _graph(self, request: PlanRequest) -> Prepared:
        return self._graphs.get(request) or self.prepare(request)

    def _plan(
        self,
        request: PlanRequest,
        prepared: Prepared,
        graph: Subgraph,
        members: Sequence[Member],
        declines: Declines,
        job: Job,
    ) -> Plan:
        """The plan of `graph`, which is all of the prepared one or a part."""
        bodies: _Bodies = {}
        ctx, types = self.context(request, prepared, bodies, job), type_texts(graph)
        recall = job.recall and partial(job.recall, request, types)
        try:
            compiled = list(compile_partitions(graph, members, self.partitioner, ctx, declines, recall))
        except UnsupportedOperator as error:
            raise _with_those_in_bodies(error, graph, ctx) from None
        partitions = [partition for partition, _ in compiled]
        passed = {name for each in partitions for name in each.inputs if name not in each.baked}
        passed.update(names(graph.outputs))
        granted = {(node.name, each.provider) for each in partitions for node in each.nodes}
        reasons = {(str(node.name), provider): reason for (node, provider), reason in declines.items()}
        by_name = {member.name: member for member in members}
        homes = {node.name: by_name[each.provider] for each in partitions for node in each.nodes}
        planned = {key: body.runner.plan for key, body in bodies.items()}
        return Plan(
            request=request,
            inputs=names(value for value in graph.inputs if value not in ctx.constants),
            constants={str(v.name): ctx.constants[v] for v in graph.inputs if v in ctx.constants and v.name in passed},
            partitions=partitions,
            kernels=[kernel for _, kernel in compiled],
            outputs=names(graph.outputs),
            bodies=_branches(request, prepared, homes, planned) | planned,
            types=types,
            declines={key: reason for key, reason in reasons.items() if key not in granted},
        )

    def _compile_body(
        self,
        outer: PlanRequest,
        around: Prepared,
        made: _Bodies,
        job: Job,
        node: Node,
        attribute: str,
    ) -> RunnableBody:
        key = str(node.name), attribute
        if key not in made:
            body = self.preparer.body(around, node, attribute)
            prepared = body.prepared
            plan = self.build(replace(outer, body=(*outer.body, key), handover=None), prepared, job)
            declared = node.attributes[attribute].as_graph().outputs
            outputs = [
                new if old.shape is None else old for old, new in zip(declared, prepared.graph.outputs, strict=True)
            ]
            plan = replace(plan, as_body=BodyPorts(tuple(body.inputs), _infos(body.captures), _infos(outputs)))
            made[key] = RunnableBody(Runner(plan, job.services, job.warn), body.inputs, body.captures, outputs)
        return made[key]

    @staticmethod
    def _prepared(request: PlanRequest, source: Source, preparer: Preparer) -> Prepared:
        """The source of the graph or the body that the request means, prepared."""
        if not request.body:
            return preparer.prepare(source, dict(request.inputs), request.outputs, resized=request.resized)
        return preparer.prepare_body(source)

    def _output_ports(self, request: PlanRequest, prepared: Prepared) -> list[Port]:
        declared = self.source.skeleton.graph.output
        if request.outputs != tuple(info.name for info in declared):
            return []
        shapes = [shape or () for _, shape in request.inputs]
        return output_ports(list(map(declared_port, declared)), prepared.graph, shapes, request.resized)


def _infos(values: Sequence[Value]) -> tuple[bytes, ...]:
    return tuple(serde.serialize_value(value).SerializeToString() for value in values)


def _branches(
    request: PlanRequest, outer: Prepared, homes: Mapping[str, Member], planned: Mapping[tuple[str, str], Plan]
) -> dict[tuple[str, str], Plan]:
    """For reports: each graph that a provider has looked into. Unless `planned`, its node's provider runs it."""
    plans = {}
    for (node, attribute), body in outer.bodies.items():
        key = (str(node.name), attribute)
        if key in planned:
            plans[key] = planned[key]
        elif member := homes.get(str(node.name)):
            graph, constants = body.prepared.graph, body.prepared.context.constants
            own = replace(request, body=(*request.body, key), handover=None)
            plans[key] = Plan(
                request=own,
                inputs=names(value for value in graph.inputs if value not in constants),
                constants={},
                partitions=[described_whole(graph, member, constants)] if graph.nodes else [],
                kernels=(),
                outputs=names(value for value in graph.outputs if value not in constants),
                bodies=_branches(own, body.prepared, {str(inner.name): member for inner in graph.nodes}, {}),
                types=type_texts(graph),
                declines={},
            )
    return plans


def _with_those_in_bodies(error: UnsupportedOperator, graph: Subgraph, ctx: GraphContext) -> UnsupportedOperator:
    """One error that lists the operators missing in the bodies too. All such errors share their first and last line."""
    first, *lines, last = str(error).splitlines()
    for node in graph.nodes:
        for name, attribute in node.attributes.items():
            if attribute.type == attribute.type.GRAPH:
                try:
                    ctx.body(node, name)
                except UnsupportedOperator as inner:
                    lines += str(inner).splitlines()[1:-1]
    return UnsupportedOperator("\n".join([first, *dict.fromkeys(lines), last]))
