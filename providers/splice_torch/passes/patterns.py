"""Groups of nodes that torch has one function for: attention, linear layers, norms and activations."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from onnx_ir import Node, Value
from torch import Tensor
from torch.nn import functional

import splice
from splice import NodeMatch, NodePattern, find_matches
from splice_torch.calls import Call
from splice_torch.ops import activation, matmul, norm, scores, shape
from splice_torch.table import Kind, Traits
from splice_torch.types import FLOAT_TYPES


def _gives_floats(match: NodeMatch) -> bool:
    return match.output.dtype in FLOAT_TYPES


def _is_last(axis: int, value: Value) -> bool:
    return axis == -1 or (value.shape is not None and axis == len(value.shape) - 1)


def _call(match: NodeMatch, operator: str, function: Callable[..., Any], *names: str) -> Call:
    """One call for all the match's nodes, on the named values. It gets None for a name that is not bound."""
    inputs = [match.values.get(name) for name in names]
    return Call(match.nodes[-1], function, Traits(Kind.HEAVY), inputs, [match.output], operator, fused=True)


def _attention_scale(match: NodeMatch) -> float | None:
    """All that the scores are multiplied by. None if a part of it is 0, or not a constant."""
    factors = [match.scalar(name) for name in ("q_scale", "key_scale", "scale") if name in match.values]
    divisor = match.scalar("divisor") if "divisor" in match.values else 1
    if not all(factors) or not divisor:
        return None
    return math.prod(filter(None, factors)) / divisor


def _is_attention(match: NodeMatch) -> bool:
    softmax = match.node_of[_SOFTMAX]
    over_keys = _is_last(match.ctx.attributes(softmax)["axis"], softmax.outputs[0])
    return _gives_floats(match) and over_keys and _attention_scale(match) is not None


def _attention(match: NodeMatch) -> Call:
    scale = _attention_scale(match)
    assert scale is not None
    function = partial(scores.written_out, scale=scale, zero_nan=_ZEROED in match.node_of)
    return _call(match, "Attention", function, "q", "keys", "v", "mask")


_PRODUCT = NodePattern(
    "MatMul", [NodePattern("Mul", "q", "q_scale"), "q"], [NodePattern("Mul", "keys", "key_scale"), "keys"]
)
_SCORES = [NodePattern("Mul", _PRODUCT, "scale"), NodePattern("Div", _PRODUCT, "divisor"), _PRODUCT]
_SOFTMAX = NodePattern("Softmax", [NodePattern("Add", _SCORES, "mask"), _SCORES], attributes={"axis": ...})
_ZEROED = NodePattern("Where", NodePattern("IsNaN", _SOFTMAX), 0.0, _SOFTMAX)
_ATTENTION = NodePattern("MatMul", [_ZEROED, _SOFTMAX], "v", where=_is_attention)


def _is_linear(match: NodeMatch) -> bool:
    weights, bias = match.values["weights"], match.values["bias"]
    given = all(match.ctx.constant(value) is not None or value.is_graph_input() for value in (weights, bias))
    if not given or weights.shape is None or bias.shape is None:
        return False
    is_matrix = len(weights.shape) == 2 and weights.shape.is_static()
    return _gives_floats(match) and is_matrix and bias.shape == weights.shape[1:]


def _linear(match: NodeMatch) -> Call:
    return _call(match, "Linear", matmul.linear, "x", "weights", "bias")


_LINEAR = NodePattern("Add", NodePattern("MatMul", "x", "weights"), "bias", where=_is_linear)


def _is_norm(match: NodeMatch) -> bool:
    for name in match.values.keys() & {"axes", "more_axes"}:
        axes = match.ctx.constant(match.values[name])
        if axes is None or axes.size != 1 or not _is_last(axes.item(), match.values["x"]):
            return False
    return _gives_floats(match) and match.scalar("epsilon") is not None


def _layer_norm(match: NodeMatch) -> Call:
    epsilon = match.scalar("epsilon")
    assert epsilon is not None
    return _call(match, "LayerNormalization", partial(norm.last_axis, epsilon=epsilon), "x", "scale", "bias")


_KEEPING_AXES = {"keepdims": 1, "noop_with_empty_axes": ...}
_CENTRED = NodePattern("Sub", "x", NodePattern("ReduceMean", "x", "axes", attributes=_KEEPING_AXES))
_VARIANCE = NodePattern("ReduceMean", NodePattern("Pow", _CENTRED, 2.0), "more_axes", attributes=_KEEPING_AXES)
_NORMALISED = NodePattern("Div", _CENTRED, NodePattern("Sqrt", NodePattern("Add", _VARIANCE, "epsilon")))
_LAYER_NORM = NodePattern("Add", NodePattern("Mul", _NORMALISED, "scale"), "bias", where=_is_norm)


def _rms_norm(match: NodeMatch) -> Call:
    epsilon = match.scalar("epsilon")
    assert epsilon is not None
    return _call(match, "RMSNormalization", partial(norm.last_axis_rms, epsilon=epsilon), "x", "scale")


_SQUARE = [NodePattern("Pow", "x", 2.0), NodePattern("Mul", "x", "x")]
_ROOT = NodePattern(
    "Sqrt", NodePattern("Add", NodePattern("ReduceMean", _SQUARE, "axes", attributes=_KEEPING_AXES), "epsilon")
)
_INVERSE = [NodePattern("Reciprocal", _ROOT), NodePattern("Div", 1.0, _ROOT)]
_RMS_NORM = NodePattern(
    "Mul", [NodePattern("Mul", "x", _INVERSE), NodePattern("Div", "x", _ROOT)], "scale", where=_is_norm
)


def _gelu(match: NodeMatch) -> Call:
    return _call(match, "Gelu", activation.fused_gelu, "x")


_GATE = NodePattern(
    "Add", NodePattern("Erf", [NodePattern("Div", "x", math.sqrt(2)), NodePattern("Mul", "x", math.sqrt(0.5))]), 1.0
)

_CUBE = [NodePattern("Pow", "x", 3.0), NodePattern("Mul", NodePattern("Mul", "x", "x"), "x")]
_CUBIC = NodePattern("Add", "x", NodePattern("Mul", _CUBE, 0.044715))
_TANH_GATE = NodePattern("Add", NodePattern("Tanh", NodePattern("Mul", _CUBIC, math.sqrt(2 / math.pi))), 1.0)


def _halved(gate: NodePattern) -> list[NodePattern]:
    """x * gate / 2, in any order."""
    orders: list[tuple[Any, Any, Any]] = [("x", gate, 0.5), ("x", 0.5, gate), (gate, 0.5, "x")]
    return [NodePattern("Mul", NodePattern("Mul", a, b), c, where=_gives_floats) for a, b, c in orders]


def _tanh_gelu(match: NodeMatch) -> Call:
    return _call(match, "Gelu", activation.tanh_gelu, "x")


def _swish(match: NodeMatch) -> Call:
    return _call(match, "Swish", functional.silu, "x")


def _swapped_last(x: Tensor, flat: Sequence[int], result: Sequence[int], *, allowzero: Sequence[int]) -> Tensor:
    """Reshape, Transpose and Reshape. Exporters swap the last two axes of keys so, which need not copy them."""
    if x.ndim == 4 and x.numel():
        batch, heads, rows, columns = x.shape
        joins_heads = list(flat) in ([-1, rows, columns], [batch * heads, rows, columns])
        if joins_heads and list(result) == [batch, heads, columns, rows]:
            return x.mT
    turned = shape.reshape(x, flat, allowzero=allowzero[0]).permute(0, 2, 1)
    return shape.reshape(turned, result, allowzero=allowzero[1])


def _swap(match: NodeMatch) -> Call:
    allowzero = [match.ctx.attributes(node).get("allowzero", 0) for node in (match.nodes[0], match.nodes[-1])]
    call = _call(match, "Transpose", partial(_swapped_last, allowzero=allowzero), "x", "flat", "result")
    return replace(call, traits=Traits(Kind.MOVE, sizes=[1, 2]))


_FLAT = NodePattern("Reshape", "x", "flat", attributes={"allowzero": ...})
_SWAP = NodePattern(
    "Reshape", NodePattern("Transpose", _FLAT, attributes={"perm": [0, 2, 1]}), "result", attributes={"allowzero": ...}
)

_REPLACEMENTS: dict[NodePattern, Callable[[NodeMatch], Call]] = {
    _ATTENTION: _attention,
    _LAYER_NORM: _layer_norm,
    _RMS_NORM: _rms_norm,
    **dict.fromkeys(_halved(_GATE), _gelu),
    **dict.fromkeys(_halved(_TANH_GATE), _tanh_gelu),
    NodePattern("Mul", "x", NodePattern("Sigmoid", "x"), where=_gives_floats): _swish,
    _LINEAR: _linear,
    _SWAP: _swap,
}


def fuse(calls: Sequence[Call], outputs: Sequence[Value], ctx: splice.Context) -> list[Call]:
    """The calls, with each group that fits a pattern replaced by one call where its last was."""
    by_node: dict[Node, Call] = {call.node: call for call in calls}
    for match in find_matches(_REPLACEMENTS, [call.node for call in calls if not call.on_host], ctx):
        *inner, last = match.nodes
        by_node[last] = _REPLACEMENTS[match.pattern](match)
        for node in inner:
            del by_node[node]
    return list(_taming_masks(_without_identities(by_node.values(), outputs)))


def _without_identities(calls: Iterable[Call], outputs: Sequence[Value]) -> Iterator[Call]:
    """Read past each Identity, which would keep a product apart from what can be folded into it."""
    sources: dict[object, Any] = {}
    for call in calls:
        if any(each in sources for each in call.inputs):
            call = replace(call, inputs=[sources.get(each, each) for each in call.inputs])
        if call.operator == "Identity" and not call.on_host and call.outputs[0] not in outputs:
            sources[call.outputs[0]] = call.inputs[0]
        else:
            yield call


def _taming_masks(calls: Iterable[Call]) -> Iterator[Call]:
    """Give written-out attention its mask in two parts, which are made once for all the layers that share it."""
    parts: dict[Value, list[Value]] = {}
    for call in calls:
        if not (call.fused and call.operator == "Attention"):
            yield call
            continue
        *others, mask = call.inputs
        if not isinstance(mask, Value):
            yield replace(call, inputs=[*others, None, None])
            continue
        if mask not in parts:
            parts[mask] = [Value(name=mask.name, type=call.outputs[0].type) for _ in scores.Mask._fields]
            yield Call(call.node, _tamed, Traits(Kind.CHEAP), [mask], parts[mask], "Mask", fused=True)
        yield replace(call, inputs=[*others, *parts[mask]])


def _tamed(mask: Tensor) -> tuple[Tensor, ...]:
    return tuple(scores.tamed(mask))
