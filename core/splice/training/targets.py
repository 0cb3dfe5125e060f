"""The tensors that a loss reads."""

from __future__ import annotations

from dataclasses import dataclass

import onnx

from splice.model.source import Source
from splice.training.normalise import unused_name
from splice.training.wiring import Wiring, is_move

# By the operator that a loss applies itself: those that a model may end in, and what the loss reads in their place.
_ON_LOGITS = {
    "Softmax": {"Softmax": "LogSoftmax", "LogSoftmax": "LogSoftmax"},
    "Sigmoid": {"Sigmoid": "Identity"},
}


@dataclass(frozen=True)
class Target:
    """A tensor that the loss reads."""

    name: str
    class_axis: int | None = None


def add_target(source: Source, output: str, undone: str | None) -> Target:
    """The output itself, unless it comes from the operator `undone`, which the loss would apply a second time.

    Then nodes are added to the graph that give a tensor like it, from which the loss follows stably.
    """
    graph = source.skeleton.graph
    wiring = Wiring(graph)
    moves: list[onnx.NodeProto] = []
    node = wiring.producers.get(output)
    while node and is_move(node, 0) and len(node.output) == 1 and node not in moves:
        moves.append(node)
        node = wiring.producers.get(node.input[0])
    replacements = _ON_LOGITS[undone] if undone else {}
    if not node or node.domain or node.op_type not in replacements:
        return Target(output)
    taken = {*wiring.producers, *source.weights, *(info.name for info in graph.input)}
    taken.update(each.name for each in graph.node)
    name = node.input[0]
    for original in (node, *reversed(moves)):
        copy = graph.node.add()
        copy.CopyFrom(original)
        copy.op_type = replacements.get(original.op_type, original.op_type)
        copy.input[0] = name
        name = copy.name = copy.output[0] = unused_name(f"{original.name}_for_loss", taken)
    axes = [each.i for each in node.attribute if each.name == "axis"]
    in_place = all(each.op_type in ("Identity", "Cast") for each in moves)
    return Target(name, axes[0] if axes and in_place else None)
