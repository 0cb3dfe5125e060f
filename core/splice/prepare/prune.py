"""The pass that removes what folding has made needless."""

from __future__ import annotations

from splice.prepare.draft import Draft
from splice.prepare.order import reads


def prune(draft: Draft) -> None:
    """Unlink folded and dead nodes, so that `Value.uses()` shows providers only what will run, and free constants."""
    ctx = draft.ctx
    live, kept = set(draft.outputs), []
    for node in reversed(draft.nodes):
        if any(value in live and value not in ctx.constants for value in node.outputs):
            kept.append(node)
            live.update(reads(node))
    draft.nodes = kept[::-1]
    for node in set(draft.graph) - set(kept):
        for i in range(len(node.inputs)):
            node.replace_input_with(i, None)
    draft.graph.outputs[:] = draft.outputs
    needed = live | {value for node in kept for value in ctx.inputs(node)}
    for value in ctx.constants.keys() - needed:
        del ctx.constants[value]
        ctx.dequantized.pop(value, None)
        value.const_value = None
