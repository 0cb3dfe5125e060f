"""Find the nodes that have to be replaced by their functions."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from splice.contract import Claim
from splice.model.source import functions_of
from splice.prepare.context import GraphContext
from splice.prepare.draft import Prepared
from splice.prepare.functions import function_of, may_have_function
from splice.runtime.members import Member, blaming


def unclaimed_functions(prepared: Prepared, members: Sequence[Member]) -> dict[str, onnx.FunctionProto]:
    """The function of each node that has one and that no provider claims whole, by the node's name."""
    ctx, local = prepared.context, functions_of(prepared.source.skeleton)
    functions = {}
    for node in prepared.graph.nodes:
        opset = ctx.opsets[node.domain]
        if may_have_function(node, opset, local) and not any(_claims(member, node, ctx) for member in members):
            function = function_of(node, opset, local)
            if function is not None:
                functions[str(node.name)] = function
    return functions


def _claims(member: Member, node: ir.Node, ctx: GraphContext) -> bool:
    with blaming(member.name, "claiming", [node.name]):
        return any(isinstance(answer, Claim) and answer.nodes for answer in member.provider.claim([node], ctx))
