"""The compiler: from a model and a request to a plan."""

from __future__ import annotations

import logging
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from onnx_ir import Node, Value, serde

from splice.contract import Partition, Subgraph
from splice.errors import UnsupportedOperator
from splice.model.ports import declared_port
from splice.model.source import Source
from splice.options.restriction import Restriction
from splice.plan.kernels import KernelMaker, described_whole, names, successors, type_texts
from splice.plan.limits import first_excess, weights_on_devices
from splice.plan.place import Declines, Partitioner, place
from splice.plan.restrictions import idle_restrictions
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
from splice.runtime.plan import BodyPorts, Choice, Plan, PlanRequest, Warn, Withheld
from splice.runtime.ports import Port
from splice.runtime.runner import Runner, Services
from splice.runtime.uploads import Uploads
from splice.system.log import Log

_Bodies = dict[tuple[str, str], RunnableBody]
"""A graph's compiled bodies, by node and attribute."""


class Scope(NamedTuple):
    """What a request leaves to place."""

    prepared: Prepared
    graph: Subgraph
    """All of the prepared graph, or a part."""
    members: Sequence[Member]
    declines: Declines
    """Who has refused it so far."""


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
        return Services(self.members, self._uploads, self, self.preparer.folder)

    def compile(self, request: PlanRequest, warn: Warn) -> Plan:
        return self.do(request, Job(self.services(), warn))

    def stored_choice(self, request: PlanRequest) -> Choice | None:
        return None

    def store_choice(self, request: PlanRequest, choice: Choice) -> None:
        """It stores nothing."""

    def discard(self, plan: Plan) -> None:
        """It stores nothing."""

    def do(self, request: PlanRequest, job: Job) -> Plan:
        if request.handover:
            scope = self.scope(request)
            return self._plan(request, scope, self._place(request, scope, job), job)
        return self.build(request, self.prepare(request), job)

    def prepare(self, request: PlanRequest) -> Prepared:
        """The first half of `compile`: the graph or the body that the request means."""
        if not request.body:
            return self._prepared(request, self.source, self.preparer)
        inside = [each for each in request.settled if each.body == request.body]
        around = tuple(each for each in request.settled if each not in inside)
        outer = self._graph(replace(request, body=request.body[:-1], settled=around))
        name, attribute = request.body[-1]
        node = next(node for node in outer.graph.nodes if node.name == name)
        prepared = self.preparer.body(outer, node, attribute).prepared
        return self._prepared(request, prepared.source, self.preparer) if inside else prepared

    def build(self, request: PlanRequest, prepared: Prepared, job: Job) -> Plan:
        """The second half of `compile`: place the nodes and compile the partitions."""
        began = time.perf_counter()
        request, scope, partitions = self._settle(request, prepared, job)
        prepared, plan = scope.prepared, self._plan(request, scope, partitions, job)
        self._graphs.pop(request, None)  # An equal key would stay, and the entry would go with an older plan.
        self._graphs[request] = prepared
        if request.body:
            return plan
        counts = f"{len(prepared.graph.nodes)} nodes into {len(plan.partitions)} partitions"
        self._log(logging.INFO, f"Compiled {counts} in {time.perf_counter() - began:.2f} s.")
        ports = self._output_ports(request, prepared)
        warnings = [*prepared.warnings, *idle_restrictions(self.source, self.members)]
        return replace(plan, ports=ports, warnings=warnings, conflicts=prepared.conflicts)

    def hold(self, request: PlanRequest) -> PlanRequest:
        """Keep the request's graph at hand, for as long as the result lives."""
        self._graphs.setdefault(request, self._graph(request))
        return next(each for each in self._graphs if each == request)

    def context(self, request: PlanRequest, prepared: Prepared, bodies: _Bodies, job: Job) -> GraphContext:
        """What providers are told when they compile. The bodies that they ask for are added to `bodies`."""
        compile_body = partial(self._compile_body, request, prepared, bodies, job)
        return replace(prepared.context, uploads=self._uploads, compile_body=compile_body, changed=job.changed)

    def scope(self, request: PlanRequest) -> Scope:
        prepared, handover = self._graph(replace(request, handover=None)), request.handover
        if handover is None:
            return Scope(prepared, prepared.graph, self.members, {})
        by_name = {node.name: node for node in prepared.graph.nodes}
        nodes = [by_name[name] for name in handover.nodes]
        made = {value.name: value for node in nodes for value in node.outputs}
        part = subgraph(nodes, [made[name] for name in handover.outputs])
        later = self._reference() if handover.to_reference else successors(self.members, handover.provider)
        if functions := unclaimed_functions(
            replace(prepared, graph=part), later
        ):  # Only that provider took them whole.
            whole, preparer = replace(request, handover=None), replace(self.preparer, members=later)
            prepared = self._prepared(whole, inline(prepared.source, functions), preparer)
            part = between(prepared.graph, set(names(part.inputs)), handover.outputs)
        declines = {(node, handover.provider): handover.reason for node in part.nodes}
        return Scope(prepared, part, later, declines)

    def _graph(self, request: PlanRequest) -> Prepared:
        return self._graphs.get(request) or self.prepare(request)

    def _reference(self) -> list[Member]:
        folder = self.preparer.folder
        return [replace(folder, restriction=Restriction())] if folder else []

    def _settle(self, request: PlanRequest, prepared: Prepared, job: Job) -> tuple[PlanRequest, Scope, list[Partition]]:
        """Place the graph within the providers' limits. The request that is returned leads straight to the same.

        What a provider loses may have been kept whole for it alone, so the graph is prepared again each time.
        """
        if request.outline:
            return request, Scope(prepared, subgraph([], []), self.members, {}), []
        while True:
            scope = Scope(prepared, prepared.graph, self.members, {})
            partitions, ctx = self._place(request, scope, job), replace(prepared.context, uploads=self._uploads)
            excess = first_excess(partitions, prepared.graph, self.members, ctx, request.body)
            if excess is None:
                return request, scope, partitions
            request = replace(request, settled=(*request.settled, excess))
            prepared = self._prepared(request, prepared.source if request.body else self.source, self.preparer)

    def _place(self, request: PlanRequest, scope: Scope, job: Job) -> list[Partition]:
        ctx = self.context(request, scope.prepared, {}, job)
        try:
            return place(scope.graph, scope.members, self.partitioner, ctx, scope.declines)
        except UnsupportedOperator as error:
            raise _with_those_in_bodies(error, scope.graph, ctx) from None

    def _plan(self, request: PlanRequest, scope: Scope, placed: Sequence[Partition], job: Job) -> Plan:
        prepared, graph, members, declines = scope
        bodies: _Bodies = {}
        ctx, types = self.context(request, prepared, bodies, job), type_texts(graph)
        recall = job.recall and partial(job.recall, request, types)
        maker = KernelMaker(self.partitioner, ctx, declines, recall, partial(self._checks_shapes, request, ctx))
        weights = weights_on_devices(placed, graph, members, ctx)
        self._uploads.hold(reservation := _Reservation(), weights)  # Its bodies are placed before it has a runner.
        try:
            compiled = list(maker.kernels(placed, graph, members))
        except UnsupportedOperator as error:
            raise _with_those_in_bodies(error, graph, ctx) from None
        finally:
            del reservation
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
            weights=weights,
        )

    def _checks_shapes(self, request: PlanRequest, ctx: GraphContext, member: Member) -> bool:
        """Nothing holds a body's inputs or a declared shape to the truth, and the reference has no second opinion."""
        is_reference = self.preparer.folder and member.provider is self.preparer.folder.provider
        return member.static_shapes or not (request.body or ctx.taken_on_trust or is_reference)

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
        withheld = _withheld_here(request)
        if request.body:
            return preparer.prepare_body(source, withheld)
        inputs = dict(request.inputs)
        return preparer.prepare(source, inputs, request.outputs, resized=request.resized, withheld=withheld)

    def _output_ports(self, request: PlanRequest, prepared: Prepared) -> list[Port]:
        declared = self.source.skeleton.graph.output
        if request.outputs != tuple(info.name for info in declared):
            return []
        shapes = [shape or () for _, shape in request.inputs]
        return output_ports(list(map(declared_port, declared)), prepared, shapes, request.resized)


class _Reservation:
    """Holds room on devices for a plan that is being compiled."""


def _withheld_here(request: PlanRequest) -> list[Withheld]:
    return [each for each in (*request.withheld, *request.settled) if each.nodes is None or each.body == request.body]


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
