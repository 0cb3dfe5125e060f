"""RNN, GRU and LSTM: torch's own layer where it means the same, and else a loop over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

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


def _layer(
    cell: Callable[..., list[Tensor]],
    defaults: list[str],
    native: tuple[Callable[..., Any], list[int]] | None,
    inputs: Sequence[Any],
    *,
    direction: str,
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    hidden_size: int = 0,
) -> tuple[Tensor, ...]:
    """A recurrent layer of `cell`s. `native` is torch's own layer, if it has one, with ONNX's gates in its order."""
    x, w, r, b, lengths, *initial, peepholes = [*inputs, *_ABSENT][:8]
    ways = option_of({"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}, direction, "direction")
    names, count = list(activations or defaults * len(ways)), len(defaults)
    x = x.transpose(0, 1) if layout else x
    if not x.numel():
        raise Unsupported("torch takes no empty sequences")
    zeros = x.new_zeros(len(ways), x.shape[1], r.shape[2])
    has_cell_state = count == 3
    starts = []
    for given in initial if has_cell_state else initial[:1]:
        if given is None:
            starts.append(zeros)
        else:
            starts.append(given.transpose(0, 1) if layout else given)
    own, other = (x.new_zeros(len(ways), 2 * r.shape[1]) if b is None else b).chunk(2, 1)
    if any(start.shape != zeros.shape for start in starts) or w.shape != (*r.shape[:2], x.shape[2]):
        raise ValueError("the weights or the initial state do not match the input")
    plain = (
        lengths is None and peepholes is None and clip is None and names[: count * len(ways)] == defaults * len(ways)
    )
    if native and plain and ways != [-1]:
        layer, order = native
        gates = [[part[d].chunk(len(order)) for part in (w, r, own, other)] for d in range(len(ways))]
        weights = [torch.cat([chunks[i] for i in order]) for parts in gates for chunks in parts]
        state = [start.contiguous() for start in starts]
        y, *last = layer(
            x, state if has_cell_state else state[0], weights, True, 1, 0, torch.is_grad_enabled(), len(ways) > 1, False
        )
        y = y.unflatten(2, (len(ways), -1)).transpose(1, 2)
    else:
        pools = iter(activation_alpha), iter(activation_beta)  # Only the functions that have one take an alpha or beta.
        taken = [[next(p, None) for p in pools[: len(option_of(NAMED, n.lower(), "an activation")[1])]] for n in names]
        functions = [partial(activate, name=name, parameters=each) for name, each in zip(names, taken, strict=True)]
        runs = []
        for d, way in enumerate(ways):
            setting = _Direction(
                r[d], other[d], None if peepholes is None else peepholes[d], functions[d * count :], clip
            )
            gates_in = functional.linear(x, w[d], own[d])
            runs.append(_loop(partial(cell, setting), gates_in, [start[d] for start in starts], way, lengths))
        y, *last = (torch.stack(each, 1 if i == 0 else 0) for i, each in enumerate(zip(*runs, strict=True)))
    return (y.permute(2, 0, 1, 3), *(each.transpose(0, 1) for each in last)) if layout else (y, *last)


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


@op("RNN", Kind.HEAVY, since=7, widen=True)
def rnn(*inputs: Any, **options: Any) -> tuple[Tensor, ...]:
    return _layer(_plain_cell, ["Tanh"], (torch.rnn_tanh, [0]), inputs, **options)


@op("GRU", Kind.HEAVY, since=7, widen=True)
def gru(*inputs: Any, linear_before_reset: int, **options: Any) -> tuple[Tensor, ...]:
    native = (torch.gru, [1, 0, 2]) if linear_before_reset else None
    return _layer(partial(_gru_cell, linear_before_reset), ["Sigmoid", "Tanh"], native, inputs, **options)


@op("LSTM", Kind.HEAVY, since=7, widen=True)
def lstm(*inputs: Any, input_forget: int, **options: Any) -> tuple[Tensor, ...]:
    native = None if input_forget else (torch.lstm, [0, 2, 3, 1])
    return _layer(partial(_lstm_cell, input_forget), ["Sigmoid", "Tanh", "Tanh"], native, inputs, **options)
