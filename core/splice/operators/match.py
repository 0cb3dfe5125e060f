"""Find groups of nodes that a provider can replace by one computation, without changing any answer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx_ir import Node, Value

from splice.contract import Context
from splice.operators.schemas import all_attributes, schema_defaults

_COMMUTATIVE = {"Add", "And", "Equal", "Mul", "Or", "Xor"}
_TOLERANCE = 1e-6  # Relative. A float32 constant is rounded by less.


class NodePattern:
    """A node of `op_type` whose inputs, in the newest opset's form, fit `operands`. An operand is one of:

    a NodePattern: the first output of a node that fits it. One NodePattern used twice stands for one node.
    a string: any value, to which it gives a name. One name used twice stands for one value.
    a number: a 0-d constant of that value. One with axes might add them to the result by broadcasting.
    None: an input that is left out.
    a list: any of the operands in it, tried in order.

    The inputs of Add, Mul and the other commutative operators are tried in both orders.

    since: the first opset whose form of the operator is meant.
    attributes: the value that each must have, or `...` for any. All others must have their defaults.
    where: a further condition, which is asked once the whole match is known.
    """

    def __init__(
        self,
        op_type: str,
        *operands: Operand,
        domain: str = "",
        since: int = 1,
        attributes: Mapping[str, Any] | None = None,
        where: Callable[[NodeMatch], bool] | None = None,
    ) -> None:
        self._operator = ("" if domain == "ai.onnx" else domain, op_type)
        self._operands = operands
        self._since = since
        self._attributes = attributes or {}
        self._where = where


Operand = NodePattern | str | float | list[Any] | None
_Bindings = dict[NodePattern | str, Any]
"""Nodes by their NodePattern, and values by their name."""


class NodeMatch:
    """Nodes that fit a pattern. Nothing else consumes what they compute, except for `output`.

    pattern: the one that they fit, among those given to `find_matches`.
    nodes: all of them, in running order. The last one computes `output`.
    values: the named values, by name. None of them is computed by the nodes.
    node_of: the node that fits each part of the pattern. Alternatives that were not taken are missing in both.
    ctx: the Context, for `where` to read attributes and constants from.
    """

    def __init__(self, pattern: NodePattern, nodes: Sequence[Node], bindings: _Bindings, ctx: Context) -> None:
        self.pattern = pattern
        self.nodes = nodes
        self.output: Value = nodes[-1].outputs[0]
        self.values: Mapping[str, Value] = {key: each for key, each in bindings.items() if isinstance(key, str)}
        self.node_of: Mapping[NodePattern, Node] = {
            key: each for key, each in bindings.items() if isinstance(key, NodePattern)
        }
        self.ctx = ctx

    def scalar(self, name: str) -> float | None:
        """The named value as a number, or None unless it is a 0-d constant."""
        return _scalar(self.values[name], self.ctx)


def find_matches(patterns: Iterable[NodePattern], nodes: Sequence[Node], ctx: Context) -> list[NodeMatch]:
    """The matches among `nodes`, which are in running order: `free` in `claim`, or a partition's or a claim's nodes.

    Matches share no node, and come in running order. Of two that overlap, the one that ends later is taken;
    of two that end at one node, the one whose pattern comes first.
    """
    by_operator: dict[tuple[str, str], list[NodePattern]] = {}
    for pattern in patterns:
        by_operator.setdefault(pattern._operator, []).append(pattern)
    search, matches = _Search(nodes, ctx), []
    for node in reversed(nodes):
        for pattern in by_operator.get((node.domain, node.op_type), ()):
            match = search.take(pattern, node)
            if match:
                matches.append(match)
                break
    return matches[::-1]


class _Search:
    """A backtracking search among the nodes that no match has taken yet."""

    def __init__(self, nodes: Sequence[Node], ctx: Context) -> None:
        self._ctx = ctx
        self._free = {node: position for position, node in enumerate(nodes)}

    def take(self, pattern: NodePattern, last: Node) -> NodeMatch | None:
        """The first match of the pattern that ends at `last`. Its nodes are then no longer free."""
        for bindings in self._fit_node(pattern, last, {}):
            parts = {key: node for key, node in bindings.items() if isinstance(key, NodePattern)}
            match = NodeMatch(pattern, sorted(set(parts.values()), key=self._free.__getitem__), bindings, self._ctx)
            if _is_closed(match) and all(part._where(match) for part in parts if part._where):
                for node in match.nodes:
                    del self._free[node]
                return match
        return None

    def _fit(self, operand: Operand, value: Value | None, bindings: _Bindings) -> Iterator[_Bindings]:
        """Each way to extend the bindings so that the value fits the operand."""
        if isinstance(operand, list):
            for alternative in operand:
                yield from self._fit(alternative, value, bindings)
        elif operand is None or value is None:
            if operand is None and value is None:
                yield bindings
        elif isinstance(operand, str):
            if bindings.get(operand, value) is value:
                yield {**bindings, operand: value}
        elif isinstance(operand, NodePattern):
            producer = value.producer()
            if producer is not None and value.index() == 0:
                yield from self._fit_node(operand, producer, bindings)
        elif _is_number(_scalar(value, self._ctx), operand):
            yield bindings

    def _fit_node(self, pattern: NodePattern, node: Node, bindings: _Bindings) -> Iterator[_Bindings]:
        if pattern in bindings:
            if bindings[pattern] is node:
                yield bindings
            return
        if (node.domain, node.op_type) != pattern._operator or node not in self._free:
            return
        inputs, operands = list(self._ctx.inputs(node)), pattern._operands
        if len(inputs) > len(operands) or not _has_form(node, pattern, self._ctx):
            return
        inputs += [None] * (len(operands) - len(inputs))
        bindings = {**bindings, pattern: node}
        yield from self._fit_all(operands, inputs, bindings)
        if not node.domain and node.op_type in _COMMUTATIVE:
            yield from self._fit_all(operands, inputs[::-1], bindings)

    def _fit_all(
        self, operands: Sequence[Operand], values: Sequence[Value | None], bindings: _Bindings
    ) -> Iterator[_Bindings]:
        if not operands:
            yield bindings
            return
        for extended in self._fit(operands[0], values[0], bindings):
            yield from self._fit_all(operands[1:], values[1:], extended)


def _has_form(node: Node, pattern: NodePattern, ctx: Context) -> bool:
    """Whether the node has the opset's form and the attributes that the pattern asks for."""
    version, attributes = ctx.since_version(node), all_attributes(node, ctx)
    if version < pattern._since:
        return False
    if not attributes and not pattern._attributes:
        return True
    wanted = {**schema_defaults(node.domain, node.op_type, version), **pattern._attributes}
    for name in attributes.keys() | pattern._attributes.keys():
        if wanted.get(name) is not ... and not _is_setting(attributes.get(name), wanted.get(name)):
            return False
    return True


def _is_setting(setting: Any, wanted: Any) -> bool:
    if isinstance(setting, float) and isinstance(wanted, float):  # An attribute is stored as float32.
        return _is_number(setting, wanted)
    return np.array_equal(setting, wanted)


def _is_closed(match: NodeMatch) -> bool:
    """Whether every value that would vanish with the match's nodes is needed by them alone.

    A node in a subgraph is among the consumers of what it captures, and is never one of the match's.
    """
    named = set(match.values.values())
    for node in match.nodes:
        for value in node.outputs:
            if value is match.output:
                continue
            if value in named or value.is_graph_output() or any(use.node not in match.nodes for use in value.uses()):
                return False
    return True


def _scalar(value: Value, ctx: Context) -> float | None:
    array = ctx.constant(value)
    number = array.item() if array is not None and array.ndim == 0 else None
    return number if isinstance(number, int | float) else None


def _is_number(number: float | None, wanted: float) -> bool:
    """Integers must be equal, and floats as good as equal."""
    if isinstance(number, float):
        return math.isclose(number, wanted, rel_tol=_TOLERANCE)
    return number == wanted
