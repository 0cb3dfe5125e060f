"""Find the nodes that have to be replaced by their functions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import onnx

from splice.model.source import function_key, functions_of
from splice.operators.schemas import is_standard
from splice.prepare.draft import Prepared
from splice.prepare.functions import function_of, may_have_function
from splice.prepare.offers import nodes_of, previewed, trial_claims
from splice.runtime.members import Member


def unclaimed_functions(prepared: Prepared, members: Sequence[Member]) -> dict[str, onnx.FunctionProto]:
    """The function of each node that has one and that no provider claims whole, by the node's name."""
    ctx, local = prepared.context, functions_of(prepared.source.skeleton)
    functions = {}
    nodes = prepared.graph.nodes
    in_any_group = cache(lambda: nodes_of(claim for each in members for claim in trial_claims(each, nodes, ctx)))
    in_preview = cache(lambda: nodes_of(claim for claims in previewed(members, nodes, ctx) for claim in claims))
    for node in nodes:
        opset = ctx.opsets[node.domain]
        if not may_have_function(node, opset, local):
            continue
        if any(nodes_of(trial_claims(each, [node], ctx)) for each in members):
            continue
        # A provider may take it only together with its neighbours.
        is_foreign = not is_standard(node) and function_key(node) not in local
        if node in (in_any_group() if is_foreign else in_preview()):
            continue
        function = function_of(node, opset, local)
        if function is not None:
            functions[str(node.name)] = function
    return functions
