"""The pass that checks, infers and folds.

These share one walk, since each needs the others' results for the nodes before: a check needs the inputs' types,
inference their folded values, and folding the size of the result.
"""

from __future__ import annotations

import onnx_ir as ir

from splice.errors import InvalidModel
from splice.operators.inferred import infer_with
from splice.operators.schemas import is_standard
from splice.prepare.body_types import type_results
from splice.prepare.check import check_node
from splice.prepare.contradictions import check_settings
from splice.prepare.draft import Draft
from splice.prepare.fold import Folder
from splice.prepare.infer import Inference
from splice.prepare.measure import measure_earliest
from splice.prepare.order import bodies
from splice.prepare.reconcile import reconcile, set_aside
from splice.prepare.sizes import follow_sizes
from splice.runtime.members import blaming
from splice.system.wording import node_text


def check_infer_and_fold(draft: Draft) -> None:
    ctx = draft.ctx
    inference, folder = Inference(ctx.opsets), Folder(draft)
    optimizing = ctx.optimization_level > 0
    needs_fixed = any(member.static_shapes for member in draft.members)
    for node in draft.nodes:
        if node.domain not in ctx.opsets:
            raise InvalidModel(f"The model does not import the domain of {node_text(node)}. Add it to opset_import.")
        declared = set_aside(node, draft.resized)
        if optimizing:
            measure_earliest(node)
        check_node(node, ctx.opsets[node.domain])
        if not draft.is_body:
            check_settings(node, ctx)
        if conflict := inference.infer(node):
            draft.conflicts.add(str(node.name))
            if not list(bodies(node)):  # The library fails on valid loops. A body reports its own faults.
                draft.warnings.append(f"Shape inference failed at {node_text(node)}: {conflict}")
        type_results(node, inference, ctx.opsets)
        if not is_standard(node):
            _ask_providers(node, draft)
        unknown = [value for value in node.outputs if value.shape is None]
        draft.warnings += reconcile(node, declared)
        ctx.taken_on_trust.update(value for value in unknown if value.shape is not None)
        if (optimizing and node not in draft.kept) or node.op_type == "Constant":
            folder.fold(node)
        if needs_fixed and str(node.name) not in draft.conflicts:
            follow_sizes(node)


def _ask_providers(node: ir.Node, draft: Draft) -> None:
    """Let the first provider that knows the operator set the types and shapes of the node's outputs."""
    for member in draft.members:
        with blaming(member.name, "inferring shapes", [node.name]):
            if infer_with(member.provider, node, draft.ctx):
                return
