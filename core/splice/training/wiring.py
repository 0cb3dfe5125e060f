"""Who produces and who reads each tensor of a model's main graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import onnx

from splice.model.source import graphs_of

Use = tuple[onnx.NodeProto, int]
"""A node, and the position of an input; -1 if one of its bodies captures the tensor."""

MOVES = {
    "Cast",
    "Expand",
    "Flatten",
    "Identity",
    "Pad",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
}


class Wiring:
    """The edges of a graph, by tensor name: the node that produces each tensor, and its uses."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes = list(graph.node)
        self.producers = {name: node for node in self.nodes for name in node.output if name}
        self.uses: dict[str, list[Use]] = defaultdict(list)
        for node in self.nodes:
            for position, name in inputs_of(node):
                self.uses[name].append((node, position))

    def after(self, names: Iterable[str], through: Callable[[onnx.NodeProto, int], bool] = lambda *_: True) -> set[str]:
        """These tensors, and all that is computed from them."""
        return _closure(names, lambda name: (y for n, i in self.uses.get(name, ()) if through(n, i) for y in n.output))

    def before(
        self, names: Iterable[str], through: Callable[[onnx.NodeProto, int], bool] = lambda *_: True
    ) -> set[str]:
        """These tensors, and all that they are computed from."""

        def sources(name: str) -> Iterable[str]:
            node = self.producers.get(name)
            return [x for i, x in inputs_of(node) if through(node, i)] if node else ()

        return _closure(names, sources)

    def real_uses(self, name: str) -> list[Use]:
        """The uses of the tensor or of a rearrangement of it, apart from the rearranging itself."""
        return [use for each in self.after([name], is_move) for use in self.uses.get(each, ()) if not is_move(*use)]


def is_move(node: onnx.NodeProto, position: int) -> bool:
    """Whether the node only rearranges or converts that input."""
    return position == 0 and node.op_type in MOVES


def inputs_of(node: onnx.NodeProto) -> Iterator[tuple[int, str]]:
    """The position and name of each tensor that the node reads. What its bodies read has the position -1."""
    yield from ((i, name) for i, name in enumerate(node.input) if name)
    for body in (graph for each in node.attribute if each.HasField("g") for graph in graphs_of(each.g)):
        yield from ((-1, name) for inner in body.node for name in inner.input if name)
        yield from ((-1, info.name) for info in body.output)


def _closure(start: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    """The names that `start` leads to, itself included."""
    found, stack = set[str](), list(start)
    while stack:
        name = stack.pop()
        if name and name not in found:
            found.add(name)
            stack += neighbours(name)
    return found
