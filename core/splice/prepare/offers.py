"""Which nodes a provider is offered. The user's restrictions, fixed shapes and the plan's request keep some back."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import onnx_ir as ir

from splice.contract import Claim
from splice.prepare.context import GraphContext
from splice.prepare.order import reads
from splice.runtime.members import Member, blaming
from splice.system.wording import operator_name


def kept_back(member: Member, nodes: Sequence[ir.Node], ctx: GraphContext) -> dict[ir.Node, str]:
    """The reason for each of the nodes that the provider is not to see."""
    reasons: dict[ir.Node, str] = {}
    for each in ctx.withheld:
        if each.provider == member.name:
            names = None if each.nodes is None else set(each.nodes)
            reasons |= {node: each.reason for node in nodes if names is None or node.name in names}
    if member.static_shapes:
        reasons |= {node: reason for node in nodes if (reason := _open_shape(node, ctx))}
    only, excluded, operators, _ = member.restriction
    if only is not None:
        reasons |= {n: "restricted: not among its nodes" for n in nodes if not names_node(only, str(n.name))}
    if excluded:
        reasons |= {n: "restricted: in exclude_nodes" for n in nodes if names_node(excluded, str(n.name))}
    if operators:
        spellings = {n: (n.op_type, operator_name(n)) for n in nodes}
        reasons |= {n: "restricted: in exclude_ops" for n in nodes if any(each in operators for each in spellings[n])}
    return reasons


def names_node(patterns: tuple[str, ...], name: str) -> bool:
    """Whether one of the patterns fits the name, or a part of it that ends before a slash."""
    return bool(patterns and _expression(patterns).match(name))


def trial_claims(member: Member, nodes: Sequence[ir.Node], ctx: GraphContext) -> list[Claim]:
    """What the provider would claim of these nodes. Nothing is granted."""
    barred = kept_back(member, nodes, ctx)
    free = [node for node in nodes if node not in barred]
    with blaming(member.name, "claiming", (node.name for node in free)):
        return [answer for answer in member.provider.claim(free, ctx) if isinstance(answer, Claim)] if free else []


def previewed(members: Sequence[Member], nodes: Sequence[ir.Node], ctx: GraphContext) -> Iterator[list[Claim]]:
    """The claims of each provider that wants a preview, among the nodes that those before it leave."""
    last = max((i for i, member in enumerate(members) if member.preview), default=-1)
    for member in members[: last + 1]:
        claims = trial_claims(member, nodes, ctx)
        taken = nodes_of(claims)
        nodes = [node for node in nodes if node not in taken]
        if member.preview:
            yield claims


def nodes_of(claims: Iterable[Claim]) -> set[ir.Node]:
    return {node for claim in claims for node in claim.nodes}


def _open_shape(node: ir.Node, ctx: GraphContext) -> str | None:
    for value in (*reads(node), *(value for value in node.outputs if value.name)):
        shape = ctx.proved_shape(value)
        if shape is None or not all(isinstance(dim, int) for dim in shape):
            return f"it needs fixed shapes, and that of {value.name!r} is known only in the run"
    return None


@cache
def _expression(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """Brackets are common in nodes' names, so only * and ? are special."""
    escaped = (re.escape(each.rstrip("/") or each).replace(r"\*", ".*").replace(r"\?", ".") for each in patterns)
    return re.compile(f"(?:{'|'.join(escaped)})(?:/|\\Z)", re.DOTALL)
