"""Undo what exporters do to a model that is only to be served. The result computes the same, and is exported."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from splice.model.names import node_names
from splice.model.source import Source, functions_of
from splice.model.weights import detach_constants
from splice.prepare.functions import without_calls
from splice.training.roles import FLOATS, find_weights, is_statistic
from splice.training.wiring import Wiring


def normalised(source: Source) -> Source:
    source = without_calls(source, functions_of(source.skeleton))
    model, weights = source.skeleton, dict(source.weights)
    graph = model.graph
    for node, name in zip(graph.node, node_names(graph.node), strict=True):
        node.name = name
    if model.ir_version < 4:  # Every initializer had to be an input.
        keep_only(graph.input, {info.name for info in graph.input} - weights.keys())
        model.ir_version = 4
    weights |= detach_constants(graph)
    _to_inference_mode(graph)
    _untie(model, weights)
    return Source(model, weights)


def keep_only(infos: Any, names: Container[str]) -> None:
    for i in reversed(range(len(infos))):
        if infos[i].name not in names:
            del infos[i]


def unused_name(name: str, *taken: Container[str]) -> str:
    number = 1
    while any((found := f"{name}_{number}") in each for each in taken):
        number += 1
    return found


def _to_inference_mode(graph: onnx.GraphProto) -> None:
    """Take train mode out of the nodes. The session's mode decides, however the model was exported."""
    needed = Wiring(graph).uses.keys() | {info.name for info in graph.output}
    for node in graph.node:
        if (node.domain, node.op_type) == ("", "Dropout"):
            del node.input[2:]
        elif (node.domain, node.op_type) == ("", "BatchNormalization") and needed.isdisjoint(node.output[1:]):
            del node.output[1:]
            keep_only(node.attribute, {each.name for each in node.attribute} - {"training_mode"})


def _untie(model: onnx.ModelProto, weights: dict[str, NDArray[Any]]) -> None:
    """Give each use of a merged weight its own.

    Exporters store equal tensors once: behind Identity nodes, or, while all 0 or all 1, under one name.
    """
    graph = model.graph
    kept = {info.name for info in (*graph.input, *graph.output)}

    def is_copy(node: onnx.NodeProto) -> bool:
        if (node.domain, node.op_type, len(node.input), len(node.output)) != ("", "Identity", 1, 1):
            return False
        if kept.isdisjoint([*node.input, *node.output]) and (array := weights.get(node.input[0])) is not None:
            weights[node.output[0]] = array
        return node.output[0] in weights

    keep_only(graph.node, {node.name for node in graph.node if not is_copy(node)})
    wiring, trained = Wiring(graph), set(find_weights(Source(model, weights)))
    for name, array in list(weights.items()):
        uses = [(node, i) for node, i in wiring.uses.get(name, ()) if i >= 0]
        if len(uses) < 2 or array.dtype.name not in FLOATS or name in kept:
            continue
        if any(is_statistic(*use) for use in uses) or (name in trained and np.all(array == array.flat[0])):
            for node, position in uses[1:]:
                node.input[position] = own = unused_name(name, weights, wiring.producers, kept)
                weights[own] = array
