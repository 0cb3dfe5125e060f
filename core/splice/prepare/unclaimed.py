"""Find the nodes that have to be replaced by their functions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial

import onnx
import onnx_ir as ir

from splice.contract import Claim
from splice.model.source import function_key, functions_of
from splice.operators.schemas import is_standard
from splice.prepare.context import GraphContext
from splice.prepare.draft import Prepared
from splice.prepare.functions import function_of, may_have_function
from splice.runtime.members import Member, blaming


def unclaimed_functions(prepared: Prepared, members: Sequence[Member]) -> dict[str, onnx.FunctionProto]:
    """The function of each node that has one and that no provider claims whole, by the node's name."""
    ctx, local = prepared.context, functions_of(prepared.source.skeleton)
    functions = {}
    grouped = cache(partial(_claimed, members, prepared.graph.nodes, ctx))
    for node in prepared.graph.nodes:
        opset = ctx.opsets[node.domain]
        if not may_have_function(node, opset, local) or any(_claimed([each], [node], ctx) for each in members):
            continue
        # A provider may take an operator outside the standard only together with its neighbours.
        if not is_standard(node) and function_key(node) not in local and node in grouped():
            continue
        function = function_of(node, opset, local)
        if function is not None:
            functions[str(node.name)] = function
    return functions


def _claimed(members: Sequence[Member], nodes: Sequence[ir.Node], ctx: GraphContext) -> set[ir.Node]:
    """The nodes that some provider claims when it is offered these."""
    claimed: set[ir.Node] = set()
    for member in members:
        with blaming(member.name, "claiming", (node.name for node in nodes)):
            answers = member.provider.claim(list(nodes), ctx)
            claimed.update(node for answer in answers if isinstance(answer, Claim) for node in answer.nodes)
    return claimed
