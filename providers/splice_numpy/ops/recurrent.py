"""RNN, GRU and LSTM: one loop over time, and a cell for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from splice_numpy.ops.activation import NAMED, activate
from splice_numpy.ops.quantize import dynamic_quantize_matmul
from splice_numpy.table import MICROSOFT, Array, op, option_of

Product = Callable[[Array], Array]
Weights = Callable[[int], Product]
"""From a direction's index to the product with its weights."""


@dataclass(frozen=True)
class _Direction:
    index: int
    recur: Product
    bias: Array
    """The bias of the recurrent weights."""
    activations: Sequence[Product]


Cell = Callable[..., tuple[Array, ...]]
"""From a _Direction, the input's share of the gates and the states, to the new states."""


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float], clip: float | None
) -> list[Product]:
    """The named functions. Only those that have an alpha or a beta take one from these lists."""
    pools = iter(alphas), iter(betas)
    functions: list[Product] = []
    for name in names:
        parameters = [next(pool, None) for pool in pools[: len(option_of(NAMED, name.lower(), "an activation")[1])]]
        functions.append(partial(_clipped, name, parameters, clip))
    return functions


def _clipped(name: str, parameters: list[float | None], clip: float | None, x: Array, gate: bool = True) -> Array:
    return activate(np.clip(x, -clip, clip) if gate and clip is not None else x, name, parameters)


def _recur(
    cell: Cell,
    defaults: list[str],
    hidden: int,
    x: Array,
    weights: tuple[Weights, Weights],
    biases: Array | None,
    lengths: Array | None,
    initial: Sequence[Array | None],
    *,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    hidden_size: int = 0,
    output_sequence: int = 0,
) -> tuple[Array, ...]:
    orders = {"forward": [1], "foward": [1], "reverse": [-1], "bidirectional": [1, -1]}  # Opset 1's GRU has the typo.
    ways, count = option_of(orders, direction, "direction"), len(defaults)
    functions = _activations(activations or defaults * len(ways), activation_alpha, activation_beta, clip)
    if layout:
        x = x.swapaxes(0, 1)
        initial = [None if start is None else start.swapaxes(0, 1) for start in initial]
    steps, batch = x.shape[:2]
    y = np.zeros((steps, len(ways), batch, hidden), x.dtype)
    finals = []
    for d, way in enumerate(ways):
        inputs = weights[0](d)(x)
        own, other = np.zeros((2, inputs.shape[-1]), x.dtype) if biases is None else biases[d].reshape(2, -1)
        setting = _Direction(d, weights[1](d), other, functions[d * count : d * count + count])
        inputs = inputs + own
        state = [np.zeros((batch, hidden), x.dtype) if start is None else start[d] for start in initial]
        for t in range(steps)[::way]:
            new = cell(setting, inputs[t], *state)
            if lengths is None:
                y[t, d] = new[0]
                state = list(new)
            else:
                live = (t < lengths)[:, None]
                y[t, d] = np.where(live, new[0], 0)
                state = [np.where(live, *pair) for pair in zip(new, state, strict=True)]
        finals.append(state)
    last = [np.stack(states, layout) for states in zip(*finals, strict=True)]
    return y.transpose(2, 0, 1, 3) if layout else y, *last


def _times(w: Array) -> Weights:
    return lambda d: lambda x: x @ w[d].T


@op("RNN", widen=True, blas=True)
def rnn(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    **options: Any,
) -> tuple[Array, ...]:
    def cell(way: _Direction, gates: Array, h: Array) -> tuple[Array]:
        return (way.activations[0](gates + way.recur(h) + way.bias),)

    return _recur(cell, ["Tanh"], r.shape[2], x, (_times(w), _times(r)), b, lengths, [h], **options)


@op("GRU", widen=True, blas=True)
def gru(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> tuple[Array, ...]:
    n = r.shape[2]

    def cell(way: _Direction, gates: Array, h: Array) -> tuple[Array]:
        f, g = way.activations
        update, reset = np.hsplit(f(gates[:, : 2 * n] + way.recur(h) + way.bias[: 2 * n]), 2)
        third, bias = r[way.index, 2 * n :].T, way.bias[2 * n :]
        candidate = g(
            gates[:, 2 * n :] + (reset * (h @ third + bias) if linear_before_reset else (reset * h) @ third + bias)
        )
        return ((1 - update) * candidate + update * h,)

    return _recur(cell, ["Sigmoid", "Tanh"], n, x, (_times(w), _times(r[:, : 2 * n])), b, lengths, [h], **options)


def _lstm(
    x: Array, weights: tuple[Weights, Weights], n: int, rest: Sequence[Any], input_forget: int = 0, **options: Any
) -> tuple[Array, ...]:
    b, lengths, first_h, first_c, peepholes = (*rest, *[None] * 5)[:5]

    def cell(way: _Direction, gates: Array, h: Array, c: Array) -> tuple[Array, Array]:
        f, g, squash = way.activations
        i, o, forget, candidate = (gates + way.recur(h) + way.bias).reshape(len(h), 4, n).swapaxes(0, 1)
        if peepholes is not None:
            i, forget = i + peepholes[way.index, :n] * c, forget + peepholes[way.index, 2 * n :] * c
        i = f(i)
        c = (1 - i if input_forget else f(forget)) * c + i * g(candidate)
        o = o if peepholes is None else o + peepholes[way.index, n : 2 * n] * c
        return f(o) * squash(c, gate=False), c  # type: ignore[call-arg]

    return _recur(cell, ["Sigmoid", "Tanh", "Tanh"], n, x, weights, b, lengths, [first_h, first_c], **options)


@op("LSTM", widen=True, blas=True)
def lstm(x: Array, w: Array, r: Array, *rest: Array | None, **options: Any) -> tuple[Array, ...]:
    return _lstm(x, (_times(w), _times(r)), r.shape[2], rest, **options)


@op("DynamicQuantizeLSTM", domain=MICROSOFT, blas=True)
def dynamic_quantize_lstm(x: Array, w: Array, r: Array, *rest: Any, **options: Any) -> tuple[Array, ...]:
    def times(weights: Array, scale: Array, zero: Array) -> Weights:
        return lambda d: partial(dynamic_quantize_matmul, b=weights[d], scale=scale[d, ...], zero=zero[d, ...])

    return _lstm(x, (times(w, *rest[5:7]), times(r, *rest[7:9])), r.shape[1], rest, **options)
