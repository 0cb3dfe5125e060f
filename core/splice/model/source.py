"""A model as it was loaded, and ways through its graphs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import onnx
from numpy.typing import NDArray

FunctionKey = tuple[str, str, str]
"""A function's domain, name and overload."""


@dataclass(frozen=True)
class Source:
    """A model as it was loaded. Every plan of a session starts from it and shares its weights."""

    skeleton: onnx.ModelProto
    """The model without its main graph's initializers."""
    weights: Mapping[str, NDArray[Any]]
    embedded: frozenset[str] = frozenset()
    """The weights that are known to have been read from the model's own file or bytes."""


def functions_of(model: onnx.ModelProto) -> dict[FunctionKey, onnx.FunctionProto]:
    """The model's own functions."""
    return {(each.domain, each.name, each.overload): each for each in model.functions}


def function_key(node: Any) -> FunctionKey:
    """The function that a node would call. The node is a proto, or onnx-ir's."""
    return node.domain, node.op_type, node.overload


def all_graphs(model: onnx.ModelProto) -> Iterator[Any]:
    """The main graph, the functions, and all the bodies within them."""
    return (graph for root in (model.graph, *model.functions) for graph in graphs_of(root))


def graphs_of(root: Any) -> Iterator[Any]:
    """A graph or a function, and all the bodies within it."""
    graphs = [root]
    while graphs:
        graph = graphs.pop()
        yield graph
        for attribute in attributes_of(graph):
            graphs += graphs_in(attribute)


def attributes_of(graph: Any) -> Iterator[onnx.AttributeProto]:
    """The attributes of a graph's nodes. For a function, its defaults come first."""
    yield from getattr(graph, "attribute_proto", ())
    for node in graph.node:
        yield from node.attribute


def graphs_in(attribute: onnx.AttributeProto) -> list[onnx.GraphProto]:
    return [attribute.g, *attribute.graphs] if attribute.HasField("g") else list(attribute.graphs)


def permitted_precision(source: Source) -> str | None:
    """The lowest precision to which the model itself, by `accuracy_level`, lets a provider round some activations."""
    attributes = (attribute for graph in all_graphs(source.skeleton) for attribute in attributes_of(graph))
    level = max((each.i for each in attributes if each.name == "accuracy_level"), default=0)
    return {3: "bfloat16", 4: "int8"}.get(level)
