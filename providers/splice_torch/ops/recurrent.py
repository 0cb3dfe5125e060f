"""RNN, GRU and LSTM: torch's own layer where it means the same, and else a loop over time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from splice.errors import Unsupported
from splice_torch.ops.activation import NAMED, activate
from splice_torch.table import Kind, op, option_of

_ABSENT: list[Any] = [None] * 8


@dataclass(frozen=True)
class _Direction:
    r: Tensor
    bias: Tensor
    """The bias of the recurrent weights."""
    peepholes: Tensor | None
    functions: Sequence[Callable[[Tensor], Tensor]]
    clip: float | None

    def gate(self, which: int, x: Tensor) -> Tensor:
        return self.functions[which](x if self.clip is None else x.clamp(-self.clip, self.clip))


def _plain_cell(way: _Direction, gates: Tensor, h: Tensor) -> list[Tensor]:
    return [way.gate(0, gates + functional.linear(h, way.r, way.bias))]


def _gru_cell(linear_before_reset: int, way: _Direction, gates: Tensor, h: Tensor) -> list[Tensor]:
    n = 2 * h.shape[1]
    update, reset = way.gate(0, gates[:, :n] + functional.linear(h, way.r[:n], way.bias[:n])).chunk(2, 1)
    third = partial(functional.linear, weight=way.r[n:], bias=way.bias[n:])
    candidate = way.gate(1, gates[:, n:] + (reset * third(h) if linear_before_reset else third(reset * h)))
    return [(1 - update) * candidate + update * h]


def _lstm_cell(input_forget: int, way: _Direction, gates: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    i, o, forget, candidate = (gates + functional.linear(h, way.r, way.bias)).chunk(4, 1)
    peeps = () if way.peepholes is None else way.peepholes.chunk(3)
    i = way.gate(0, i + peeps[0] * c if peeps else i)
    forget = 1 - i if input_forget else way.gate(0, forget + peeps[2] * c if peeps else forget)
    c = forget * c + i * way.gate(1, candidate)
    return [way.gate(0, o + peeps[1] * c if peeps else o) * way.functions[2](c), c]


class Native(NamedTuple):
    """One of torch's own layers."""

    layer: Callable[..., Any]
    order: Sequence[int]
    """ONNX's gates in its order."""
    mode: str
    """cuDNN's name for it."""

    def weights(self, w: Tensor, r: Tensor, b: Tensor | None) -> list[Tensor]:
        """ONNX's weights as the layer takes them."""
        own, other = _biases(r, b)
        gates = [[part[d].chunk(len(self.order)) for part in (w, r, own, other)] for d in range(w.shape[0])]
        return [torch.cat([chunks[i] for i in self.order]) for parts in gates for chunks in parts]

    def run(self, x: Tensor, weights: Sequence[Tensor], *initial: Tensor | None, layout: int) -> tuple[Tensor, ...]:
        ways, state_count = len(weights) // 4, 2 if self.mode == "LSTM" else 1
        x = _by_time(x, weights[0].shape[1], layout)
        starts = [each.contiguous() for each in _starts(x, initial, state_count, ways, weights[1].shape[1], layout)]
        state = starts if state_count == 2 else starts[0]
        y, *last = self.layer(x, state, weights, True, 1, 0, torch.is_grad_enabled(), ways > 1, False)
        return _laid_out(y.unflatten(2, (ways, -1)).transpose(1, 2), last, layout)


_USUAL_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_NATIVE = {
    "RNN": Native(torch.rnn_tanh, [0], "RNN_TANH"),
    "GRU": Native(torch.gru, [1, 0, 2], "GRU"),
    "LSTM": Native(torch.lstm, [0, 2, 3, 1], "LSTM"),
}
_WAYS = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}


def native_layer(op_type: str, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Native | None:
    """torch's own layer, if it means the same as the node. Of the inputs, only which are there counts."""
    lengths, peepholes = [*inputs, *_ABSENT][4:8:3]
    ways = _WAYS.get(attributes["direction"], [-1])
    usual = _USUAL_ACTIVATIONS[op_type] * len(ways)
    is_plain = lengths is None and peepholes is None and attributes.get("clip") is None and ways != [-1]
    has_usual_cell = not attributes.get("input_forget") and (op_type != "GRU" or attributes["linear_before_reset"])
    has_usual_gates = list(attributes.get("activations") or usual)[: len(usual)] == usual
    return _NATIVE[op_type] if is_plain and has_usual_cell and has_usual_gates else None


def _biases(r: Tensor, b: Tensor | None) -> tuple[Tensor, ...]:
    return (r.new_zeros(r.shape[0], 2 * r.shape[1]) if b is None else b).chunk(2, 1)


def _by_time(x: Tensor, features: int, layout: int) -> Tensor:
    if x.ndim != 3 or x.shape[2] != features:
        raise ValueError("the weights do not match the input")
    if not x.numel():
        raise Unsupported("torch takes no empty sequences")
    return x.transpose(0, 1) if layout else x


def _starts(x: Tensor, given: Sequence[Tensor | None], count: int, ways: int, size: int, layout: int) -> list[Tensor]:
    shape = ways, x.shape[1], size
    states = [*given, None, None][:count]
    starts = [x.new_zeros(shape) if each is None else each.transpose(0, 1) if layout else each for each in states]
    if any(start.shape != shape for start in starts):
        raise ValueError("the initial state does not match the input")
    return starts


def _laid_out(y: Tensor, last: Sequence[Tensor], layout: int) -> tuple[Tensor, ...]:
    return (y.permute(2, 0, 1, 3), *(each.transpose(0, 1) for each in last)) if layout else (y, *last)


def _layer(
    op_type: str,
    cell: Callable[..., list[Tensor]],
    inputs: Sequence[Any],
    own_attributes: Mapping[str, int],
    *,
    direction: str,
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    hidden_size: int = 0,
) -> tuple[Tensor, ...]:
    x, w, r, b, lengths, *initial, peepholes = [*inputs, *_ABSENT][:8]
    ways, usual = option_of(_WAYS, direction, "direction"), _USUAL_ACTIVATIONS[op_type]
    if w.ndim != 3 or w.shape[:2] != r.shape[:2] or w.shape[0] != len(ways):
        raise ValueError("the weights do not match each other, or the direction")
    attributes = {**own_attributes, "direction": direction, "activations": activations, "clip": clip}
    if native := native_layer(op_type, inputs, attributes):
        return native.run(x, native.weights(w, r, b), *initial, layout=layout)
    x = _by_time(x, w.shape[2], layout)
    starts = _starts(x, initial, 2 if op_type == "LSTM" else 1, len(ways), r.shape[2], layout)
    own, other = _biases(r, b)
    names = list(activations or usual * len(ways))
    pools = iter(activation_alpha), iter(activation_beta)  # Only the functions that have one take an alpha or beta.
    taken = [[next(p, None) for p in pools[: len(option_of(NAMED, n.lower(), "an activation")[1])]] for n in names]
    functions = [partial(activate, name=name, parameters=each) for name, each in zip(names, taken, strict=True)]
    runs = []
    for d, way in enumerate(ways):
        peeps = None if peepholes is None else peepholes[d]
        setting = _Direction(r[d], other[d], peeps, functions[d * len(usual) :], clip)
        gates_in = functional.linear(x, w[d], own[d])
        runs.append(_loop(partial(cell, setting), gates_in, [start[d] for start in starts], way, lengths))
    y, *last = (torch.stack(each, 1 if i == 0 else 0) for i, each in enumerate(zip(*runs, strict=True)))
    return _laid_out(y, last, layout)


def _loop(
    cell: Callable[..., list[Tensor]], gates: Tensor, state: list[Tensor], way: int, lengths: Tensor | None
) -> list[Tensor]:
    ys = []
    for t in range(len(gates))[::way]:
        new = cell(gates[t], *state)
        if lengths is None:
            ys.append(new[0])
            state = new
        else:
            live = (lengths > t)[:, None]
            ys.append(torch.where(live, new[0], 0))
            state = [torch.where(live, a, b) for a, b in zip(new, state, strict=True)]
    return [torch.stack(ys[::way]), *state]


# torch.compile would unroll these for one length of sequence.
@op("RNN", Kind.HEAVY, since=7, widen=True, eager=True)
def rnn(*inputs: Any, **options: Any) -> tuple[Tensor, ...]:
    return _layer("RNN", _plain_cell, inputs, {}, **options)


@op("GRU", Kind.HEAVY, since=7, widen=True, eager=True)
def gru(*inputs: Any, linear_before_reset: int, **options: Any) -> tuple[Tensor, ...]:
    cell = partial(_gru_cell, linear_before_reset)
    return _layer("GRU", cell, inputs, {"linear_before_reset": linear_before_reset}, **options)


@op("LSTM", Kind.HEAVY, since=7, widen=True, eager=True)
def lstm(*inputs: Any, input_forget: int, **options: Any) -> tuple[Tensor, ...]:
    return _layer("LSTM", partial(_lstm_cell, input_forget), inputs, {"input_forget": input_forget}, **options)
