"""Dependencies between nodes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from splice.contract import Subgraph
from splice.errors import InvalidModel
from splice.system.wording import node_text


def bodies(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.value
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.value


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs and what its bodies capture, each once."""
    captured = (value for body in bodies(node) for value in captures(body))
    return list(dict.fromkeys([*filter(None, node.inputs), *captured]))


def captures(body: ir.Graph) -> list[ir.Value]:
    own = {*body.inputs, *body.initializers.values(), *(value for node in body for value in node.outputs)}
    used = [*(value for node in body for value in reads(node)), *body.outputs]
    return [value for value in dict.fromkeys(used) if value not in own]


def needed_nodes(graph: ir.Graph, outputs: Sequence[ir.Value]) -> list[ir.Node]:
    """The nodes that `outputs` depend on, in the model's order unless a node there precedes its inputs."""
    needed: dict[ir.Node, list[ir.Node]] = {}
    stack = [node for value in outputs if (node := value.producer())]
    while stack:
        if (node := stack.pop()) not in needed:
            needed[node] = [producer for value in reads(node) if (producer := value.producer())]
            stack += needed[node]
    done: dict[ir.Node, None] = {}
    for root in graph:
        path = {root: iter(needed[root])} if root in needed and root not in done else {}
        while path:
            node = next(reversed(path))
            before = next((producer for producer in path[node] if producer not in done), None)
            if before is None:
                done[path.popitem()[0]] = None
            elif before in path:
                raise InvalidModel(f"The graph has a cycle through {node_text(before)}. Export the model again.")
            else:
                path[before] = iter(needed[before])
    return list(done)


def subgraph(nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> Subgraph:
    read = {node: reads(node) for node in nodes}
    made = {value for node in nodes for value in node.outputs}
    inputs = dict.fromkeys(value for values in (*read.values(), outputs) for value in values if value not in made)
    return Subgraph(tuple(nodes), tuple(inputs), tuple(outputs), read)
