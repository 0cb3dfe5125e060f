"""The pass that drops dead nodes and puts the others in running order."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from splice.errors import InvalidModel
from splice.prepare.draft import Draft
from splice.prepare.order import reads
from splice.system.wording import node_text


def sort_nodes(draft: Draft) -> None:
    """Keep the nodes that the outputs depend on, in the model's order unless a node there precedes its inputs."""
    producers = _needed(draft.outputs)
    as_written = [node for node in draft.nodes if node in producers]
    done: dict[ir.Node, None] = {}
    for root in as_written:
        # A depth-first search. `path` holds each node on the way, with the producers that it has yet to visit.
        path = {} if root in done else {root: iter(producers[root])}
        while path:
            node = next(reversed(path))
            before = next((producer for producer in path[node] if producer not in done), None)
            if before is None:
                done[path.popitem()[0]] = None
            elif before in path:
                raise InvalidModel(f"The graph has a cycle through {node_text(before)}. Export the model again.")
            else:
                path[before] = iter(producers[before])
    draft.nodes = list(done)
    if draft.nodes != as_written:
        draft.warnings.append("The nodes are not in topological order; they were sorted.")


def _needed(outputs: Sequence[ir.Value]) -> dict[ir.Node, list[ir.Node]]:
    """The nodes that `outputs` depend on, each with the producers of what it reads."""
    needed: dict[ir.Node, list[ir.Node]] = {}
    stack = [node for value in outputs if (node := value.producer())]
    while stack:
        node = stack.pop()
        if node not in needed:
            needed[node] = [producer for value in reads(node) if (producer := value.producer())]
            stack += needed[node]
    return needed
