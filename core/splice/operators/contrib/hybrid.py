"""The layers that hybrid language models have in place of attention: their state has a fixed size."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from splice.operators.contrib.builder import Builder, NoBody, Term
from splice.operators.contrib.norms import rms_norm
from splice.operators.contrib.schema import FLOATS_TO_32, INT, ContribSchema

_SILU = ("silu", "swish")
# CausalConvWithState's attributes that only onnxruntime's GPU kernels take, with the values that leave them off.
_GPU_ONLY = {
    "state_window": 0,
    "state_length": 0,
    "state_channels_last": -1,
    "state_update_capacity": 0,
    "input_channels": 0,
    "input_channel_offset": 0,
}


def _causal_conv(
    b: Builder,
    x: Term,
    weights: Term,
    bias: Term | None = None,
    past: Term | None = None,
    *,
    ndim: int,
    dilation: int,
    activation: str,
    channels_last: int,
    **others: Any,
) -> list[Term]:
    if ndim != 1 or dilation < 1 or others != _GPU_ONLY or activation not in ("none", *_SILU):
        raise NoBody
    channels, history = weights.static_size(0), (weights.static_size(2) - 1) * dilation

    def channels_first(tokens: Term) -> Term:
        if not channels_last:
            return tokens.widened()
        return b.op("Transpose", b.op("Reshape", tokens.widened(), shape=[0, 0, channels]), perm=[0, 2, 1])

    def like_x(rows: Term) -> Term:
        if not channels_last:
            return rows
        channel_axes = b.op("Slice", b.op("Shape", x), starts=[2], ends=[2**31])
        shape = b.op("Concat", b.constant([0, 0], ir.DataType.INT64), channel_axes, axis=0)
        return b.op("Reshape", b.op("Transpose", rows, perm=[0, 2, 1]), shape)

    new = channels_first(x)
    joined = (
        b.op("Concat", channels_first(past), new, axis=2) if past else b.op("Pad", new, pads=[0, 0, history, 0, 0, 0])
    )
    y = b.op("Conv", joined, weights.widened(), bias and bias.widened(), group=channels, dilations=[dilation])
    state = b.op("Slice", joined, starts=[-history], ends=[2**31 if history else 0], axes=[2])
    return [like_x(y * b.op("Sigmoid", y) if activation in _SILU else y), like_x(state)]


def _gated_norm(b: Builder, x: Term, scale: Term, gate: Term, *, epsilon: float, activation: str) -> Term:
    if activation not in ("sigmoid", *_SILU):
        raise NoBody
    groups = b.op("Reshape", x, shape=[-1, scale.static_size(0)])
    y = b.op("Reshape", rms_norm(b, groups, scale, -1, epsilon, statistics=False)[0], b.op("Shape", x))
    gate = gate.widened()
    opening = b.op("Sigmoid", gate)
    return y * (gate * opening if activation in _SILU else opening)


def _gated_add(b: Builder, x: Term, y: Term, gate: Term, projection: Term | None = None) -> Term:
    if projection:
        gate = b.op("Sigmoid", b.op("MatMul", gate.widened(), projection.widened()))
    return x.widened() + y.widened() * gate.widened()


def _gates(b: Builder, a: Term, shift: Term, scale: Term, rate: Term | None = None) -> list[Term | None]:
    return [b.op("Softplus", a.widened() + shift) * scale, rate and b.op("Sigmoid", rate.widened())]


SCHEMAS = [
    ContribSchema(
        "CausalConvWithState",
        "A convolution of each channel by itself over the past's last tokens and the new ones, and the next past.",
        inputs="input: T, weight: T, bias?: T, past_state?: T",
        outputs="output: T, present_state: T, state_update?: T",
        types={"T": FLOATS_TO_32},
        attributes={"ndim": 1, "dilation": 1, "activation": "none", "channels_last": 0, **_GPU_ONLY},
        body=_causal_conv,
    ),
    ContribSchema(
        "LinearAttention",
        "Attention through a matrix for each head, which decays and to which each token adds its key times its value.",
        inputs="query: T, key: T, value: T, past_state?: S, decay?: T, beta?: T",
        outputs="output: T, present_state: S",
        types={"T": FLOATS_TO_32, "S": FLOATS_TO_32},
        attributes={
            "q_num_heads": INT,
            "kv_num_heads": INT,
            "update_rule": "gated_delta",
            "scale": 0.0,
            "chunk_size": 64,
            "state_window": 0,
        },
        positive=["q_num_heads", "kv_num_heads"],
    ),
    ContribSchema(
        "LinearAttentionGate",
        "LinearAttention's decay and beta: decay_scale * Softplus(a + dt_bias), and Sigmoid(b).",
        inputs="a: T, dt_bias: TF, decay_scale: TF, b?: T",
        outputs="decay: T, beta?: T",
        types={"T": FLOATS_TO_32, "TF": "float"},
        body=_gates,
    ),
    ContribSchema(
        "GatedRMSNorm",
        "An RMS norm of each run of values that is as long as scale, times the activation of gate.",
        inputs="X: T, scale: T, gate: T",
        outputs="Y: T",
        types={"T": FLOATS_TO_32},
        attributes={"epsilon": 1e-5, "activation": "silu"},
        body=_gated_norm,
    ),
    ContribSchema(
        "GatedAdd",
        "X + Y * gate, with one gate for each row. With gate_weight, that is Sigmoid(gate @ gate_weight).",
        inputs="X: T, Y: T, gate: T, gate_weight?: T",
        outputs="output: T",
        types={"T": FLOATS_TO_32},
        body=_gated_add,
    ),
]
