"""RNN, GRU and LSTM. The input's share of all steps is one product, and the steps are one kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

import splice
from splice import Unsupported
from splice_fused import primitives as p
from splice_fused.lower.builder import Builder, constant, contents, require, require_shape, with_absent
from splice_fused.lower.integers import factor
from splice_fused.lower.products import matmul
from splice_fused.lower.quantize import dynamic_quantize_matmul
from splice_fused.lower.rules import MICROSOFT, rule
from splice_fused.primitives import Tensor
from splice_fused.sizes import fixed, product

_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_DIRECTIONS = {"forward": (1, 1), "reverse": (1, 0), "bidirectional": (2, 1)}  # How many, and the first backward one.


def _usual(node: ir.Node, ctx: splice.Context) -> str | None:
    usual = _USUAL.get(node.op_type, _USUAL["LSTM"])
    if ctx.attributes(node).get("activations") not in (None, usual, usual * 2):
        return f"{node.op_type} has a kernel only for the usual activations"
    return "no kernel for peepholes" if any(ctx.inputs(node)[7:8]) else None


def _directions(x: Tensor, r: Tensor, direction: str) -> tuple[int, int]:
    require(direction in _DIRECTIONS, f"its direction must be one of {list(_DIRECTIONS)}")
    require(len(x.shape) == len(r.shape) == 3, "its input and weights must have three axes")
    if product(x.shape) * product(r.shape) == 0:
        raise Unsupported("no kernel for an empty sequence")
    return _DIRECTIONS[direction]


def _recurrence(
    b: Builder,
    cell: Any,
    shares: Tensor,
    r: Tensor,
    rest: Sequence[Tensor | None],
    direction: str,
    integers: p.IntegerWeights | None = None,
) -> list[Tensor]:
    """Each step's h, and the last states. `rest` is the bias, the lengths and the initial states."""
    (ways, first_backward), (steps, batch, _) = _DIRECTIONS[direction], shares.shape
    width, hidden = r.shape[1:]
    states = [each or b.full(0, (ways, batch, hidden)) for each in rest[2:]]
    bias, lengths = rest[0] or b.full(0, (ways, 2 * width)), rest[1] or b.full(2**31 - 1, (batch,), "int32")
    shapes = [(ways, 2 * width), (batch,), *[(ways, batch, hidden)] * len(states)]
    for tensor, shape in zip((bias, lengths, *states), shapes, strict=True):
        require_shape(tensor, *shape)
    require(lengths.dtype == "int32", "its lengths must be int32")
    input_bias, state_bias = (b.slice(bias, 1, start, width) for start in (0, width))
    shares = b.map(shares.load() + b.reshape(input_bias, (ways * width,)).load())
    output = Tensor((steps + len(states), ways, batch, hidden), "float32")
    whole = b.add(p.Recurrence([shares, r, state_bias, lengths, *states], output, cell, first_backward, integers))
    last = [b.reshape(b.slice(whole, 0, steps + i, 1), states[0].shape) for i in range(len(states))]
    return [b.slice(whole, 0, 0, steps), *last]


def _register(op_type: str) -> None:
    @rule(op_type, since=7, constants=[2], outputs=None, max_inputs=7, check=_usual)
    def lower(
        b: Builder,
        *inputs: Any,
        direction: str,
        hidden_size: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
        activations: Sequence[str] = (),
    ) -> list[Tensor]:
        x, w, r, bias, lengths, *initial = with_absent(inputs, 7 if op_type == "LSTM" else 6)
        ways, _ = _directions(x, r, direction)

        def swapped(tensor: Tensor) -> Tensor:
            require(len(tensor.shape) == 3, "its states must have three axes")
            return b.transpose(tensor, (1, 0, 2)) if layout else tensor

        size, hidden = x.shape[2], r.shape[2]
        width = _GATES[op_type] * hidden
        require_shape(w, ways, width, size)
        require_shape(r, ways, width, hidden)
        shares = matmul(b, swapped(x), b.transpose(b.reshape(w, (ways * width, size)), (1, 0)))
        cell, states = "linear_gru" if linear_before_reset else op_type.lower(), [s and swapped(s) for s in initial]
        y, *last = _recurrence(b, cell, shares, r, [bias, lengths, *states], direction)
        return [b.transpose(y, (2, 0, 1, 3)) if layout else y, *map(swapped, last)]


for _name in _USUAL:
    _register(_name)


def _side_by_side(weights: Tensor, scale: Tensor, zero: Tensor) -> list[Tensor]:
    """The directions' matrices as one, with a scale and a zero point for each column."""
    ways, _, width = contents(weights).shape
    require(
        scale.dtype == "float32" and {contents(each).shape for each in (scale, zero)} <= {(ways,), (ways, width)},
        "its scales and zero points do not match its weights",
    )
    columns = (np.broadcast_to(contents(each).reshape(ways, -1), (ways, width)).flatten() for each in (scale, zero))
    return list(map(constant, (np.concatenate(contents(weights), 1), *columns)))


@rule("DynamicQuantizeLSTM", domain=MICROSOFT, constants=[1, 2, 8, 9, 10, 11], outputs=None, check=_usual)
def quantized_lstm(
    b: Builder, *inputs: Any, direction: str, hidden_size: int = 0, activations: Sequence[str] = ()
) -> list[Tensor]:
    x, w, r, *rest, _, w_scale, w_zero, r_scale, r_zero = with_absent(inputs, 12)
    ways, _ = _directions(x, r, direction)
    hidden = r.shape[1]
    require_shape(w, ways, x.shape[2], 4 * hidden)
    require_shape(r, ways, hidden, 4 * hidden)
    shares = dynamic_quantize_matmul(b, x, *b.once("input", lambda: _side_by_side(w, w_scale, w_zero)))

    def recurrent() -> tuple[Tensor, p.IntegerWeights]:
        matrix, scales, zeros = _side_by_side(r, r_scale, r_zero)
        right = factor(b, matrix, zeros, columns=1, depth=0)
        rows = contents(right.centred).T.reshape(ways, -1, fixed(hidden)).copy()
        return constant(rows), p.IntegerWeights(scales, right.sums, right.left)

    weights, integers = b.once("recurrent", recurrent)
    return _recurrence(b, "lstm", shares, weights, rest, direction, integers)
