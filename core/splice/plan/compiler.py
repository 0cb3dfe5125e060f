"""From a model to its plan, and likewise for each body within it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from onnx_ir import Node, Value

from splice.contract import Claim
from splice.errors import InvalidModel, UnsupportedOperator
from splice.plan.build import Planner
from splice.plan.place import Partitioner
from splice.plugins.lineup import Member, blaming
from splice.prepare.bodies import body_source
from splice.prepare.context import GraphContext
from splice.prepare.pipeline import Prepared, Preparer
from splice.runtime.feeds import declared_port
from splice.runtime.steps import Plan
from splice.runtime.uploads import Uploads


@dataclass(frozen=True)
class CompiledBody:
    plan: Plan
    names: Sequence[str]
    captures: Sequence[Value]
    outputs: Sequence[Value]

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if len(inputs) != len(self.names):
            own = len(self.names) - len(self.captures)
            raise InvalidModel(f"A body has {own} inputs, and its node passes {len(inputs) - len(self.captures)}.")
        return self.plan.run(dict(zip(self.names, inputs, strict=True)))


def wanted_whole(members: Sequence[Member], node: Node, ctx: GraphContext) -> bool:
    for member in members:
        with blaming(member.name, "claiming", [node]):
            if any(isinstance(answer, Claim) and answer.nodes for answer in member.provider.claim([node], ctx)):
                return True
    return False


@dataclass(frozen=True)
class Compiler:
    preparer: Preparer
    members: Sequence[Member]
    partitioner: Partitioner
    warn: Callable[[str], None]
    uploads: Uploads

    def plan(self, prepared: Prepared) -> Plan:
        bodies: dict[tuple[str, str], CompiledBody] = {}
        ctx = replace(prepared.context, uploads=self.uploads, compile_body=partial(self._body, prepared, bodies))
        try:
            plan = Planner(self.partitioner, ctx, self.warn).plan(prepared.graph, self.members, {})
        except UnsupportedOperator as error:
            raise self._with_those_in_bodies(error, prepared, ctx, bodies) from None
        return replace(plan, bodies={key: body.plan for key, body in bodies.items()})

    def _body(
        self, outer: Prepared, made: dict[tuple[str, str], CompiledBody], node: Node, attribute: str, ctx: GraphContext
    ) -> CompiledBody:
        if (key := (str(node.name), attribute)) not in made:
            source, captures = body_source(outer.source, node, attribute, ctx)
            graph = source.skeleton.graph
            shapes = {info.name: declared_port(info).shape for info in graph.input if info.name not in source.weights}
            prepared = self.preparer.prepare(source, shapes, [info.name for info in graph.output], checked=False)
            declared = node.attributes[attribute].as_graph().outputs
            outputs = [
                new if old.shape is None else old for old, new in zip(declared, prepared.graph.outputs, strict=True)
            ]
            made[key] = CompiledBody(self.plan(prepared), list(shapes), captures, outputs)
        return made[key]

    def _with_those_in_bodies(
        self,
        error: UnsupportedOperator,
        prepared: Prepared,
        ctx: GraphContext,
        compiled: Mapping[tuple[str, str], CompiledBody],
    ) -> UnsupportedOperator:
        """So that one message lists all the missing operators. Its first and last lines are the same in each."""
        first, *lines, last = str(error).splitlines()
        for node in prepared.graph.nodes:
            for name, attribute in node.attributes.items():
                if attribute.type == attribute.type.GRAPH and (node.name, name) not in compiled:
                    try:
                        ctx.body(node, name)
                    except UnsupportedOperator as inner:
                        lines += str(inner).splitlines()[1:-1]
        return UnsupportedOperator("\n".join([first, *dict.fromkeys(lines), last]))
