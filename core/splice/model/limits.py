"""Refuse, before any work on it, a model that would never finish loading. docs/limits.md gives the figures."""

from __future__ import annotations

from typing import Any, NamedTuple

import onnx

from splice.errors import InvalidModel
from splice.model.diagnose import MAX_NESTING, TOO_NESTED
from splice.model.source import FunctionKey, function_key, functions_of, graphs_in

MAX_CALLS = 64
MAX_NODES = 2_000_000


class _Size(NamedTuple):
    """How many nodes a graph has, and how deep calls and subgraphs go within it."""

    nodes: int
    calls: int
    nesting: int


_ONE_NODE = _Size(1, 0, 0)


def check_size(model: onnx.ModelProto) -> None:
    """Raise if the model, with all its functions inlined, is too large or too deep."""
    functions = functions_of(model)
    known: dict[FunctionKey, _Size] = {}

    def measure_call(key: FunctionKey, callers: int, around: int) -> _Size:
        if key not in known and callers < MAX_CALLS:
            inner = measure(functions[key], callers + 1, around)
            known[key] = _Size(max(inner.nodes, 1), inner.calls + 1, inner.nesting)
        if key not in known or callers + known[key].calls > MAX_CALLS:
            raise InvalidModel(
                f"The function {key[1]} calls itself, or is nested over {MAX_CALLS} deep. ONNX allows no recursion."
            )
        return known[key]

    def measure(root: Any, callers: int, around: int) -> _Size:
        """The size of a graph or a function that lies within `callers` calls and `around` subgraphs."""
        nodes = calls = nesting = 0
        for node in root.node:
            function = functions.get(function_key(node)) if functions else None
            if function is None and not node.attribute:
                nodes += 1
                continue
            own = _ONE_NODE if function is None else measure_call(function_key(node), callers, around)
            attributes = node.attribute if function is None else [*node.attribute, *function.attribute_proto]
            graphs = [graph for attribute in attributes for graph in graphs_in(attribute)]
            if around + own.nesting + (1 if graphs else 0) > MAX_NESTING:
                raise InvalidModel(f"The model {TOO_NESTED}")
            bodies = [measure(graph, callers, around + own.nesting + 1) for graph in graphs]
            # Each node of a function may use a graph that it is given, and an If twice.
            copies = 1 if function is None else 2 * own.nodes
            nodes += own.nodes + copies * sum(body.nodes for body in bodies)
            calls = max(calls, own.calls, *(body.calls for body in bodies))
            nesting = max(nesting, own.nesting + max((body.nesting + 1 for body in bodies), default=0))
        return _Size(nodes, calls, nesting)

    if measure(model.graph, 0, 0).nodes > MAX_NODES:
        subject = "The model's functions expand to" if functions else "The model has"
        raise InvalidModel(f"{subject} more than {MAX_NODES:,} nodes, which is the limit. Split it, or use a Loop.")
