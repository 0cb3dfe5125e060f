"""Ask the partitioner where each node runs, and check its answer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from onnx_ir import Node, Value

from splice.contract import Claim, Claimant, Decline, Device, Partition, Subgraph
from splice.errors import PluginError, UnsupportedOperator
from splice.prepare.context import GraphContext
from splice.prepare.offers import kept_back
from splice.runtime.members import Member, blaming
from splice.system.wording import node_text

Partitioner = Callable[[Subgraph, Sequence[Claimant]], Sequence[Partition]]
Declines = dict[tuple[Node, str], str]
"""Why a provider did not get a node, by node and provider."""

_NCHWC = "com.microsoft.nchwc"
_SAVED_FOR_ONE_CPU = (
    f"The operators of {_NCHWC}: onnxruntime saved this file through optimized_model_filepath, with its weights laid "
    "out for one kind of CPU. Use the original .onnx file that it was made from, or save that again with "
    "graph_optimization_level = ORT_ENABLE_EXTENDED."
)


@dataclass
class _Claimant:
    """The core's side of `splice.Claimant`. It checks and records what the provider answers."""

    member: Member
    ctx: GraphContext
    declines: Declines
    claims: dict[Node, Claim] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.member.name

    @property
    def device(self) -> Device:
        return self.member.device

    def claim(self, free: Sequence[Node]) -> Sequence[Claim]:
        if barred := kept_back(self.member, free, self.ctx):
            self.declines.update(((node, self.name), reason) for node, reason in barred.items())
            if not (free := [node for node in free if node not in barred]):
                return []
        with blaming(self.name, "claiming nodes"):
            answers = list(self.member.provider.claim(tuple(free), self.ctx))
        unclaimed = dict.fromkeys(free, "it did not claim the node")
        claims = []
        for answer in answers:
            if isinstance(answer, Decline):
                if answer.node in unclaimed:
                    unclaimed[answer.node] = answer.reason
            elif not isinstance(answer, Claim):
                raise PluginError(f"Provider {self.name!r} answered {answer!r}, which is neither Claim nor Decline.")
            elif answer.nodes:
                for node in answer.nodes:
                    if unclaimed.pop(node, None) is None:
                        raise PluginError(f"Provider {self.name!r} claimed {node_text(node)}, which was not free.")
                    self.claims[node] = answer
                claims.append(answer)
        self.declines.update(((node, self.name), reason) for node, reason in unclaimed.items())
        return claims

    def refuse(self, claim: Claim, reason: str) -> None:
        for node in claim.nodes:
            self.declines[node, self.name] = reason
            self.claims.pop(node, None)


def place(
    graph: Subgraph, members: Sequence[Member], partitioner: Partitioner, ctx: GraphContext, declines: Declines
) -> list[Partition]:
    """The partitions in running order, with all their fields. Reasons for declined nodes are added to `declines`."""
    claimants = {member.name: _Claimant(member, ctx, declines) for member in members}
    partitions = [partition for partition in partitioner(graph, list(claimants.values())) if partition.nodes]

    home: dict[Node, int] = {}
    for i, partition in enumerate(partitions):
        for node in partition.nodes:
            if node in home or node not in graph.reads:
                raise PluginError(f"The partitioner placed {node_text(node)} twice, or it is not in the graph.")
            home[node] = i
    if homeless := [node for node in graph.nodes if node not in home]:
        refused = [node for node in homeless if not any(node in each.claims for each in claimants.values())]
        if not refused:
            raise PluginError(f"The partitioner left out {node_text(homeless[0])}, which a provider claimed.")
        raise _unsupported(refused, ctx, declines)

    exported, ready = set(graph.outputs), set(graph.inputs)
    complete = []
    for i, partition in enumerate(partitions):
        claimant = claimants.get(partition.provider)
        inputs: dict[Value, None] = {}
        claims: dict[int, Claim] = {}
        for node in partition.nodes:
            claim = claimant.claims.get(node) if claimant else None
            if claim is None:
                raise PluginError(f"The partitioner gave {node_text(node)} to {partition.provider!r} without a claim.")
            if id(claim) not in claims and any(home[other] != i for other in claim.nodes):
                raise PluginError(f"The partitioner split the claim that holds {node_text(node)}.")
            claims[id(claim)] = claim
            for value in graph.reads[node]:
                if value not in ready:
                    raise PluginError(f"The partitioner put {node_text(node)} before its input {value.name!r}.")
                if (producer := value.producer()) is None or home.get(producer) != i:
                    inputs[value] = None
            ready.update(node.outputs)
        exported.update(inputs)
        complete.append(replace(partition, inputs=tuple(inputs), claims=tuple(claims.values())))
    return [
        replace(each, outputs=tuple(value for node in each.nodes for value in node.outputs if value in exported))
        for each in complete
    ]


def _unsupported(nodes: Sequence[Node], ctx: GraphContext, declines: Declines) -> UnsupportedOperator:
    reasons = defaultdict(list)
    for (node, provider), reason in declines.items():
        reasons[node].append(f"{provider}: {reason}")
    groups = defaultdict(list)
    for node in nodes:
        if node.domain != _NCHWC:
            groups[f"{node.op_type} ({node.domain or 'ai.onnx'}, opset {ctx.opsets[node.domain]})"].append(node)
    lines = [
        f"  {operator} at node {first.name!r}{f' and {len(rest)} more' if rest else ''}: {'; '.join(reasons[first])}"
        for operator, (first, *rest) in groups.items()
    ]
    if any(node.domain == _NCHWC for node in nodes):
        lines.append(f"  {_SAVED_FOR_ONE_CPU}")
    return UnsupportedOperator(
        "\n".join(["None of the session's providers can run:", *lines])
        + "\nAdd a provider that can with options.append_provider(...), or write one with splice.OpTable."
    )
