"""The layers that hybrid language models have in place of attention. The standard's run as their schemas' functions."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from splice_numpy.ops.activation import sigmoid
from splice_numpy.ops.attention import join_heads, split_heads
from splice_numpy.ops.norm import rms_normalization
from splice_numpy.table import MICROSOFT, Array, only_if_open, op, option_of

# Whether the state decays, and whether a token writes only what the state lacks of its value.
_RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}
_SILU: dict[str, Callable[[Array], Array]] = dict.fromkeys(["silu", "swish"], lambda x: x * sigmoid(x))
# CausalConvWithState's attributes that only onnxruntime's GPU kernels take, with the values that leave them off.
_GPU_ONLY = {
    "state_window": 0,
    "state_length": 0,
    "state_channels_last": -1,
    "state_update_capacity": 0,
    "input_channels": 0,
    "input_channel_offset": 0,
}


def _repeated(x: Array, heads: int) -> Array:
    """x with each head repeated, so that there are `heads` of them."""
    if heads % x.shape[1]:
        raise ValueError(f"{x.shape[1]} heads cannot be shared among {heads}")
    return x if heads == x.shape[1] else x.repeat(heads // x.shape[1], 1)


def _required(x: Array | None, name: str) -> Array:
    if x is None:
        raise ValueError(f"its update_rule needs the input {name}")
    return x


@op("LinearAttention", domain=MICROSOFT, widen=True, blas=True, neutral={"state_window": 0})
def linear_attention(
    query: Array,
    key: Array,
    value: Array,
    past: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str,
    scale: float,
    chunk_size: int,
) -> tuple[Array, Array]:
    """Token by token. `chunk_size` is only a hint for kernels that take several at once."""
    decays, corrects = option_of(_RULES, update_rule, "update_rule")
    if not (query.ndim == key.ndim == value.ndim == 3 and query.shape[:2] == key.shape[:2] == value.shape[:2]):
        raise ValueError("its query, key and value must each have three axes, and the same tokens")
    q, v = split_heads(query, q_num_heads), split_heads(value, kv_num_heads)
    batch, _, count, size = q.shape
    k = _repeated(split_heads(key, key.shape[2] // size), kv_num_heads)
    heads = max(q_num_heads, kv_num_heads)
    q = _repeated(q, heads).reshape(batch, kv_num_heads, heads // kv_num_heads, count, size)
    factors = np.exp(split_heads(_required(decay, "decay"), kv_num_heads)) if decays else None
    rates = _required(beta, "beta").swapaxes(1, 2) if corrects else None

    state = np.zeros((batch, kv_num_heads, size, v.shape[3]), q.dtype)
    if past is not None:
        state += past.reshape(state.shape)
    y = np.empty((*q.shape[:4], v.shape[3]), q.dtype)
    for t in range(count):
        if factors is not None:
            state *= factors[:, :, t, :, None]
        written = v[:, :, t, None]
        if rates is not None:
            written = (written - k[:, :, t, None] @ state) * rates[:, :, t, None, None]
        state += k[:, :, t, :, None] * written
        y[:, :, :, t] = q[:, :, :, t] @ state
    return join_heads(y.reshape(batch, heads, count, v.shape[3])) * (scale or 1 / math.sqrt(size)), state


@op(
    "CausalConvWithState",
    domain=MICROSOFT,
    widen=True,
    max_outputs=2,
    neutral={"ndim": 1, **_GPU_ONLY},
    check=only_if_open((1, 0), (1, 2)),
)
def causal_conv_with_state(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    past: Array | None = None,
    *,
    dilation: int,
    activation: str,
    channels_last: int,
) -> tuple[Array, Array]:
    activate = option_of({"none": lambda y: y, **_SILU}, activation, "activation")
    if weights.ndim != 3 or weights.shape[1] != 1 or dilation < 1:
        raise ValueError("its weight must be [channels, 1, taps], and its dilation positive")
    channels, _, taps = weights.shape
    history = (taps - 1) * dilation

    def channels_first(tokens: Array) -> Array:
        return tokens.reshape(*tokens.shape[:2], channels).swapaxes(1, 2) if channels_last else tokens

    def like_x(rows: Array) -> Array:
        return rows.swapaxes(1, 2).reshape(len(x), rows.shape[2], *x.shape[2:]) if channels_last else rows

    new = channels_first(x)
    old = np.zeros((len(x), channels, history), x.dtype) if past is None else channels_first(past)
    if new.ndim != 3 or old.shape != (len(x), channels, history):
        raise ValueError(f"its input must have {channels} channels, and its past_state {history} tokens of them")
    joined, count = np.concatenate([old, new], 2), new.shape[2]
    y = np.zeros_like(new) if bias is None else np.zeros_like(new) + bias.reshape(channels, 1)
    for tap in range(taps):
        y += joined[:, :, tap * dilation : tap * dilation + count] * weights[:, :, tap]
    return like_x(activate(y)), like_x(joined[:, :, count:])


@op("GatedRMSNorm", domain=MICROSOFT, widen=True, check=only_if_open((1, 0)))
def gated_rms_norm(x: Array, scale: Array, gate: Array, *, epsilon: float, activation: str) -> Array:
    activate = option_of({"sigmoid": sigmoid, **_SILU}, activation, "activation")
    y, _ = rms_normalization(x.reshape(-1, len(scale)), scale, axis=-1, epsilon=epsilon)
    return y.reshape(x.shape) * activate(gate)
