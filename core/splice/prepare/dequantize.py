"""Keep DequantizeLinear nodes for the providers that claim them together with what they feed.

Claims share no node, so each consumer gets a DequantizeLinear of its own. That of a weight is not folded. A graph is
first prepared so throughout, and then again with only what was claimed.
"""

from __future__ import annotations

import onnx_ir as ir

from splice.model.source import Source
from splice.prepare.draft import Draft
from splice.prepare.offers import previewed

OPERATOR = "DequantizeLinear"


def has_dequantize(source: Source) -> bool:
    return any(node.op_type == OPERATOR for node in source.skeleton.graph.node)


def keep_dequantize(draft: Draft) -> None:
    """The pass that gives consumers their own DequantizeLinear, just before them, as far as `draft.keep` says."""
    if draft.keep is not None and not draft.keep:
        return
    live, asked = dict.fromkeys(draft.nodes), set(draft.outputs)
    taken = {*draft.values, *(node.name for node in draft.graph)}
    before: dict[ir.Node, list[ir.Node]] = {}
    for node in draft.nodes:
        if node.domain or node.op_type != OPERATOR or len(node.outputs) != 1:
            continue
        users = [each for each in node.outputs[0].consumers() if each in live or each.graph is not draft.graph]
        is_shared = len(users) > 1 or node.outputs[0] in asked
        for number, user in enumerate(each for each in users if each in live):
            name = _unused(f"{node.name}/{number}", taken) if is_shared else str(node.name)
            if draft.keep is None or name in draft.keep:
                own = _copy_for(user, node, name, draft.graph) if is_shared else node
                draft.kept[own] = user
                before.setdefault(user, []).append(own)
    draft.nodes = [each for node in draft.nodes if node not in draft.kept for each in _with_kept(node, before)]


def claimed_dequantize(draft: Draft) -> frozenset[str] | None:
    """The names of the kept nodes that a provider takes with their consumers. None if the draft can stay as it is."""
    running = set(draft.nodes)
    kept = {node: user for node, user in draft.kept.items() if node in running}
    weights = {node for node in kept if all(value in draft.ctx.constants for value in node.inputs if value)}
    copies = {node for node in kept if node.outputs[0].name not in draft.values}
    claimed = set()
    for claims in previewed(draft.members, draft.nodes, draft.ctx) if weights or copies else ():
        claim_of = {node: claim for claim in claims for node in claim.nodes}
        for node in kept.keys() & claim_of.keys():
            if kept[node] in claim_of and (node in weights or claim_of[node] is claim_of[kept[node]]):
                claimed.add(node)
    return None if claimed >= weights | copies else frozenset(str(node.name) for node in claimed)


def _with_kept(node: ir.Node, before: dict[ir.Node, list[ir.Node]]) -> list[ir.Node]:
    """The node, after those that were kept for it."""
    nodes = [node]
    for each in nodes:  # It grows: one DequantizeLinear may give another its scale.
        nodes += reversed(before.get(each, ()))
    return nodes[::-1]


def _copy_for(user: ir.Node, node: ir.Node, name: str, graph: ir.Graph) -> ir.Node:
    copy = ir.Node("", OPERATOR, node.inputs, node.attributes.values(), outputs=[ir.Value(name=name)], name=name)
    graph.insert_after(node, copy)
    for position, value in enumerate(user.inputs):
        if value is node.outputs[0]:
            user.replace_input_with(position, copy.outputs[0])
    return copy


def _unused(name: str, taken: set[str | None]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name
