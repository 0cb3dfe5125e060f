"""Dependencies between nodes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from splice.contract import Subgraph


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
    """The values from outside that a body reads."""
    own = {*body.inputs, *body.initializers.values(), *(value for node in body for value in node.outputs)}
    used = [*(value for node in body for value in reads(node)), *body.outputs]
    return [value for value in dict.fromkeys(used) if value not in own]


def subgraph(nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> Subgraph:
    read = {node: reads(node) for node in nodes}
    made = {value for node in nodes for value in node.outputs}
    inputs = dict.fromkeys(value for values in (*read.values(), outputs) for value in values if value not in made)
    return Subgraph(tuple(nodes), tuple(inputs), tuple(outputs), read)


def between(graph: Subgraph, inputs: Collection[str], outputs: Sequence[str]) -> Subgraph:
    """The part of the graph that computes the values of some names from those of others."""
    made = {value.name: value for node in graph.nodes for value in node.outputs}
    wanted, nodes = set(outputs), []
    for node in reversed(graph.nodes):
        if any(value.name in wanted for value in node.outputs):
            nodes.append(node)
            wanted.update(str(value.name) for value in graph.reads[node] if value.name not in inputs)
    return subgraph(nodes[::-1], [made[name] for name in outputs])
