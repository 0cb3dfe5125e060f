"""onnxruntime's LinearAttention. The standard's runs as its schema's function."""

from __future__ import annotations

import math

import numpy as np

from splice_numpy.ops.attention import join_heads, split_heads
from splice_numpy.table import MICROSOFT, Array, op, option_of

# Whether the state decays, and whether a token writes only what the state lacks of its value.
_RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}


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
