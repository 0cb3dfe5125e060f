"""Refuse, before any work on it, a model that would never finish loading. docs/limits.md gives the figures."""

from __future__ import annotations

from typing import Any

import onnx

from splice.errors import InvalidModel

MAX_NESTING = 30  # protobuf reads messages 100 deep, and each subgraph takes three.
MAX_CALLS = 64
MAX_NODES = 2_000_000
TOO_NESTED = f"has subgraphs nested over {MAX_NESTING} deep, which is the limit. Flatten its If and Loop nodes."


def check_size(model: onnx.ModelProto) -> None:
    """Sizes count with all functions inlined."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    known: dict[tuple[str, str, str], tuple[int, int, int]] = {}

    def measure(root: Any, callers: int, around: int) -> tuple[int, int, int]:
        """The nodes, and how deep calls and subgraphs go within it."""
        nodes = calls = nesting = 0
        for node in root.node:
            key = node.domain, node.op_type, node.overload
            function = functions.get(key) if functions else None
            if function is None and not node.attribute:
                nodes += 1
                continue
            own = 1, 0, 0
            if function is not None:
                if key not in known and callers < MAX_CALLS:
                    size, inner, depth = measure(function, callers + 1, around)
                    known[key] = max(size, 1), inner + 1, depth
                if key not in known or callers + known[key][1] > MAX_CALLS:
                    raise InvalidModel(
                        f"The function {node.op_type} calls itself, or is nested over {MAX_CALLS} deep. "
                        f"ONNX allows no recursion."
                    )
                own = known[key]
            attributes = node.attribute if function is None else [*node.attribute, *function.attribute_proto]
            graphs = [graph for attribute in attributes for graph in graphs_in(attribute)]
            if around + own[2] + bool(graphs) > MAX_NESTING:
                raise InvalidModel(f"The model {TOO_NESTED}")
            bodies = [measure(graph, callers, around + own[2] + 1) for graph in graphs]
            within = sum(body[0] for body in bodies)
            # Each node of a function may use a graph that it is given, and an If twice.
            nodes += own[0] + within * (1 if function is None else 2 * own[0])
            calls = max(calls, own[1], *(body[1] for body in bodies))
            nesting = max(nesting, own[2] + max((body[2] + 1 for body in bodies), default=0))
        return nodes, calls, nesting

    if measure(model.graph, 0, 0)[0] > MAX_NODES:
        subject = "The model's functions expand to" if functions else "The model has"
        raise InvalidModel(f"{subject} more than {MAX_NODES:,} nodes, which is the limit. Split it, or use a Loop.")


def graphs_in(attribute: onnx.AttributeProto) -> list[onnx.GraphProto]:
    return [attribute.g, *attribute.graphs] if attribute.HasField("g") else list(attribute.graphs)
