"""RNN, GRU and LSTM. The input's share of all steps is one product, and the steps are one kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

import splice
from splice import Unsupported
from splice_fused import primitives as p
from splice_fused.lower.builder import Builder, require, require_shape, with_absent
from splice_fused.lower.products import matmul
from splice_fused.lower.rules import rule
from splice_fused.primitives import Tensor
from splice_fused.sizes import product

_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_DIRECTIONS = {"forward": (1, 1), "reverse": (1, 0), "bidirectional": (2, 1)}  # How many, and the first backward one.


def _usual(node: ir.Node, ctx: splice.Context) -> str | None:
    if ctx.attributes(node).get("activations") not in (None, _USUAL[node.op_type], _USUAL[node.op_type] * 2):
        return f"{node.op_type} has a kernel only for the usual activations"
    return None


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
        require(direction in _DIRECTIONS, f"its direction must be one of {list(_DIRECTIONS)}")
        require(len(x.shape) == len(r.shape) == 3, "its input and weights must have three axes")
        if product(x.shape) * product(r.shape) == 0:
            raise Unsupported("no kernel for an empty sequence")

        def swapped(tensor: Tensor) -> Tensor:
            require(len(tensor.shape) == 3, "its states must have three axes")
            return b.transpose(tensor, (1, 0, 2)) if layout else tensor

        ways, first_backward = _DIRECTIONS[direction]
        x = swapped(x)
        steps, batch, size = x.shape
        hidden = r.shape[2]
        width = _GATES[op_type] * hidden
        states = [swapped(each) if each else b.full(0, (ways, batch, hidden)) for each in initial]
        bias = bias or b.full(0, (ways, 2 * width))
        lengths = lengths or b.full(2**31 - 1, (batch,), "int32")
        shapes = [(ways, width, size), (ways, width, hidden), (ways, 2 * width), (batch,), *[(ways, batch, hidden)] * 2]
        for tensor, shape in zip((w, r, bias, lengths, *states), shapes, strict=False):
            require_shape(tensor, *shape)
        require(lengths.dtype == "int32", "its lengths must be int32")
        input_bias, state_bias = (b.slice(bias, 1, start, width) for start in (0, width))
        shares = matmul(b, x, b.transpose(b.reshape(w, (ways * width, size)), (1, 0)))
        shares = b.map(shares.load() + b.reshape(input_bias, (ways * width,)).load())
        cell: Any = "linear_gru" if linear_before_reset else op_type.lower()
        output = Tensor((steps + len(states), ways, batch, hidden), "float32")
        whole = b.add(p.Recurrence([shares, r, state_bias, lengths, *states], output, cell, first_backward))
        y = b.slice(whole, 0, 0, steps)
        last = [swapped(b.reshape(b.slice(whole, 0, steps + i, 1), states[0].shape)) for i in range(len(states))]
        return [b.transpose(y, (2, 0, 1, 3)) if layout else y, *last]


for _name in _USUAL:
    _register(_name)
