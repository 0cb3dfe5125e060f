"""Groups of nodes that torch has one function for: attention, linear layers, LayerNorm and GELU."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from onnx_ir import DataType, Value

import splice
from splice_torch.calls import Call
from splice_torch.ops import activation, attention, matmul, norm
from splice_torch.table import Kind, Operator

Pattern = str | float | tuple[Any, ...] | list[Any]
"""A name to bind, a scalar constant, (op_type, *operands), or a list of alternatives."""
Found = dict[Any, Any]
"""Values by name, and calls by their pattern's id."""
Replacement = tuple[Callable[..., Any], Sequence[Value | None], dict[str, Any]]


class _Matcher:
    def __init__(self, calls: Sequence[Call], outputs: Sequence[Value], ctx: splice.Context) -> None:
        self.ctx = ctx
        self._producers = {call.node.outputs[0]: call for call in calls if not call.on_host and not call.node.domain}
        self._uses = Counter([*outputs, *(value for call in calls for value in call.inputs)])

    def scalar(self, value: Value) -> float | None:
        """Only a 0-d one: any other might add axes by broadcasting."""
        array = self.ctx.constant(value)
        return float(array.item()) if array is not None and array.ndim == 0 else None

    def matches(self, pattern: Pattern, root: Call) -> Iterator[tuple[Found, set[Call]]]:
        """Only those in which nothing else needs a value that would vanish."""
        for found in self._match(pattern, root.node.outputs[0], {}):
            calls = {call for call in found.values() if isinstance(call, Call)}
            inside = Counter(value for call in calls for value in call.inputs)
            vanishing = {value for call in calls - {root} for value in call.node.outputs}
            kept = {value for value in found.values() if isinstance(value, Value)}
            if all(self._uses[value] == inside[value] for value in vanishing) and kept.isdisjoint(vanishing):
                yield found, calls

    def _match(self, pattern: Pattern, value: Value | None, found: Found) -> Iterator[Found]:
        if value is None:
            return
        if isinstance(pattern, list):
            for alternative in pattern:
                yield from self._match(alternative, value, found)
        elif isinstance(pattern, str):
            if found.get(pattern, value) is value:
                yield {**found, pattern: value}
        elif isinstance(pattern, float):
            if (number := self.scalar(value)) is not None and math.isclose(number, pattern, rel_tol=1e-6):
                yield found
        elif (call := self._producers.get(value)) and call.node.op_type == pattern[0]:
            if id(pattern) in found:
                yield from [found] * (found[id(pattern)] is call)
            elif len(call.inputs) == len(pattern) - 1 and "broadcast" not in call.attributes:
                for inputs in (call.inputs, call.inputs[::-1])[: 1 + (pattern[0] in ("Add", "Mul"))]:
                    yield from self._operands(pattern[1:], inputs, {**found, id(pattern): call})

    def _operands(self, patterns: Sequence[Pattern], values: Sequence[Value | None], found: Found) -> Iterator[Found]:
        if not patterns:
            yield found
            return
        for more in self._match(patterns[0], values[0], found):
            yield from self._operands(patterns[1:], values[1:], more)


def _is_last(axis: int, value: Value) -> bool:
    return axis == -1 or (value.shape is not None and axis == len(value.shape) - 1)


_PRODUCT = ("MatMul", [("Mul", "q", "q_scale"), "q"], [("Mul", "keys", "key_scale"), "keys"])
_SCORES = [("Mul", _PRODUCT, "scale"), ("Div", _PRODUCT, "divisor"), _PRODUCT]
_SOFTMAX = ("Softmax", [("Add", _SCORES, "mask"), _SCORES])
_ZEROED = ("Where", ("IsNaN", _SOFTMAX), 0.0, _SOFTMAX)
_ATTENTION = ("MatMul", [_ZEROED, _SOFTMAX], "v")


def _attention(found: Found, m: _Matcher) -> Replacement | None:
    softmax: Call = found[id(_SOFTMAX)]
    factors = [m.scalar(found[name]) for name in ("q_scale", "key_scale", "scale") if name in found]
    divisor = m.scalar(found["divisor"]) if "divisor" in found else 1
    if not all(factors) or not divisor or not _is_last(softmax.attributes["axis"], softmax.node.outputs[0]):
        return None
    settings = {"scale": math.prod(filter(None, factors)) / divisor, "zero_nan": id(_ZEROED) in found}
    return attention.written_out, [found["q"], found["keys"], found["v"], found.get("mask")], settings


def _linear(found: Found, m: _Matcher) -> Replacement | None:
    weights, bias = (found[name].shape for name in ("weights", "bias"))
    given = all(m.ctx.constant(found[name]) is not None or found[name].is_graph_input() for name in ("weights", "bias"))
    if not given or weights is None or bias is None or len(weights) != 2 or not weights.is_static():
        return None
    return (matmul.linear, [found["x"], found["weights"], found["bias"]], {}) if bias == weights[1:] else None


_MEAN = ("ReduceMean", "x", "axes")
_CENTRED = ("Sub", "x", _MEAN)
_VARIANCE = ("ReduceMean", ("Pow", _CENTRED, 2.0), "more_axes")
_LAYER_NORM = ("Add", ("Mul", ("Div", _CENTRED, ("Sqrt", ("Add", _VARIANCE, "epsilon"))), "scale"), "bias")


def _layer_norm(found: Found, m: _Matcher) -> Replacement | None:
    for name, mean in (("axes", _MEAN), ("more_axes", _VARIANCE)):
        axes = m.ctx.constant(found[name])
        if axes is None or axes.size != 1 or not _is_last(axes.item(), found["x"]):
            return None
        if not found[id(mean)].attributes["keepdims"]:
            return None
    if (epsilon := m.scalar(found["epsilon"])) is None:
        return None
    return norm.last_axis, [found["x"], found["scale"], found["bias"]], {"epsilon": epsilon}


_GATE = ("Add", ("Erf", [("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5))]), 1.0)
_GELU = [("Mul", ("Mul", "x", _GATE), 0.5), ("Mul", ("Mul", "x", 0.5), _GATE), ("Mul", ("Mul", _GATE, 0.5), "x")]

_RULES: list[tuple[Pattern, Callable[[Found, _Matcher], Replacement | None]]] = [
    (_ATTENTION, _attention),
    (_LAYER_NORM, _layer_norm),
    (_GELU, lambda found, _: (activation.fused_gelu, [found["x"]], {})),
    (("Add", ("MatMul", "x", "weights"), "bias"), _linear),
]
_FLOATS = (DataType.FLOAT, DataType.DOUBLE, DataType.FLOAT16, DataType.BFLOAT16)


def fuse(calls: Sequence[Call], outputs: Sequence[Value], ctx: splice.Context) -> list[Call]:
    matcher, gone, fused = _Matcher(calls, outputs, ctx), set[Call](), []
    for call in reversed(calls):
        if call in gone:
            continue
        rules = _RULES if call.node.outputs[0].dtype in _FLOATS else []
        matches = (
            (rule(found, matcher), inner) for each, rule in rules for found, inner in matcher.matches(each, call)
        )
        for replacement, inner in matches:
            if replacement:
                function, inputs, settings = replacement
                gone |= inner
                call = Call(call.node, Operator(function, None, Kind.HEAVY), inputs, settings, fused=True)
                break
        fused.append(call)
    return fused[::-1]
