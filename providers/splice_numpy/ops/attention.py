"""onnxruntime's attention operators. The standard's Attention and RotaryEmbedding run as their schemas' functions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from splice_numpy.ops.activation import softmax
from splice_numpy.ops.matmul import matmul
from splice_numpy.table import MICROSOFT, Array, limited, op

_LOWEST = np.finfo(np.float32).min


def _heads(x: Array, count: int) -> Array:
    """[batch, position, hidden] as [batch, head, position, size]."""
    return x.reshape(*x.shape[:2], count, x.shape[2] // count).swapaxes(1, 2)


def _joined(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], x.shape[1] * x.shape[3])


def _scores(q: Array, k: Array, scale: float) -> Array:
    return q @ k.swapaxes(-1, -2) * (scale or 1 / math.sqrt(q.shape[-1]))


def _visible(mask: Array, batch: int, total: int) -> Array:
    """A mask of lengths, of ends and then starts, or of flags, for [batch, head, query, key]."""
    if mask.ndim == 1:
        keys = np.arange(total)
        starts = mask[batch:, None] if len(mask) == 2 * batch else 0
        mask = (keys < mask[:batch, None]) & (keys >= starts)
    return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0


def _attend(
    q: Array, k: Array, v: Array, mask: Array | None, bias: Array | None, scale: float, filler: float, causal: int
) -> Array:
    scores, (queries, total) = _scores(q, k, scale), (q.shape[2], k.shape[2])
    extra = (
        np.zeros((), q.dtype) if mask is None else np.where(_visible(mask, len(q), total), 0, filler).astype(q.dtype)
    )
    if causal and queries > 1:
        extra = np.where(np.tri(queries, total, max(total - queries, 0), bool), extra, _LOWEST)
    return _joined(softmax(scores + (extra if bias is None else extra + bias), axis=-1) @ v)


def _rotated(x: Array, cos: Array, sin: Array, interleaved: int) -> Array:
    """[batch, head, position, size] by angles of [batch, position, pairs]."""
    pairs, y = cos.shape[-1], x.copy()
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    y[..., first] = x[..., first] * cos[:, None] - x[..., second] * sin[:, None]
    y[..., second] = x[..., first] * sin[:, None] + x[..., second] * cos[:, None]
    return y


@op("RotaryEmbedding", domain=MICROSOFT, widen=True)
def rotary_embedding(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
) -> Array:
    heads = x if x.ndim == 4 else _heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    positions = positions.item() + np.arange(heads.shape[2])[None] if positions.size == 1 else positions
    pairs = (rotary_embedding_dim or 2 * cos.shape[1]) // 2
    y = _rotated(heads, cos[positions, :pairs], sin[positions, :pairs], interleaved)
    return y if x.ndim == 4 else _joined(y)


@op("Attention", domain=MICROSOFT, widen=True, blas=True, check=limited(6, do_rotary=0, past_present_share_buffer=0))
def attention(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
    scale: float = 0,
    num_outputs: int,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> tuple[Array, ...]:
    projected = matmul(x, weights) if bias is None else matmul(x, weights) + bias
    bounds = np.cumsum(qkv_hidden_sizes[:2] or [weights.shape[1] // 3] * 2)
    q, k, v = (_heads(part, num_heads) for part in np.split(projected, bounds, -1))
    if past is not None:
        k, v = np.concatenate([past[0], k], 2), np.concatenate([past[1], v], 2)
    y = _attend(q, k, v, mask, attention_bias, scale, mask_filter_value, unidirectional)
    return (y,) if num_outputs == 1 else (y, np.stack([k, v]))


@op("MultiHeadAttention", domain=MICROSOFT, widen=True, blas=True, check=limited(8))
def multi_head_attention(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
    scale: float = 0,
) -> tuple[Array, Array, Array]:
    parts = []
    for x in (query, key, value):
        if x is not None:  # Five axes are [batch, position, head, part, size].
            parts += [x[:, :, :, i].swapaxes(1, 2) for i in range(x.shape[3])] if x.ndim == 5 else [x]
    q, k, v = (_heads(x, num_heads) if x.ndim == 3 else x for x in parts)
    if bias is not None:
        biases = [part.reshape(num_heads, 1, -1) for part in np.split(bias, np.array([1, 2]) * num_heads * q.shape[3])]
        q = q + biases[0]
        k, v = (k, v) if key is not None and key.ndim == 4 else (k + biases[1], v + biases[2])
    if past_key is not None and past_value is not None:
        k, v = np.concatenate([past_key, k], 2), np.concatenate([past_value, v], 2)
    return _attend(q, k, v, mask, attention_bias, scale, mask_filter_value, unidirectional), k, v


_PLAIN_CACHE = limited(12, causal=1, qk_output=0, sliding_window_cache=0, k_quant_type="NONE", v_quant_type="NONE")


@op("GroupQueryAttention", domain=MICROSOFT, widen=True, blas=True, check=_PLAIN_CACHE)
def group_query_attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    last_positions: Array,
    total_length: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    position_ids: Array | None = None,
    bias: Array | None = None,
    sinks: Array | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    causal: int = 1,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 0,
) -> tuple[Array, Array, Array]:
    if key is None or value is None:
        q, k, v = np.split(_heads(query, num_heads + 2 * kv_num_heads), [num_heads, num_heads + kv_num_heads], 1)
    else:
        q, k, v = _heads(query, num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    (batch, _, count, size), total = q.shape, total_length.item()
    lengths = last_positions.reshape(batch, 1) + 1
    before = lengths * 0 if count == total else lengths - count  # A first prompt is padded on the right.
    if (before < 0).any():
        raise ValueError("seqlens_k is shorter than the query")
    places = before + np.arange(count)
    if do_rotary and cos is not None and sin is not None:
        angles = places if position_ids is None else position_ids
        q, k = (_rotated(x, cos[angles], sin[angles], rotary_interleaved) for x in (q, k))

    def cache(past: Array | None, new: Array) -> Array:
        kept = 0 if past is None else past.shape[2]
        present = np.zeros((batch, kv_num_heads, max(total, kept), size), new.dtype)
        if past is not None:
            np.copyto(present[:, :, :kept], past, where=(np.arange(kept) < before)[:, None, :, None])
        present.swapaxes(1, 2)[np.arange(batch)[:, None], places] = new.swapaxes(1, 2)
        return present

    k, v = cache(past_key, k), cache(past_value, v)
    grouped = q.reshape(batch, kv_num_heads, num_heads // kv_num_heads * count, size)
    scores = _scores(grouped, k[:, :, :total], scale).reshape(batch, num_heads, count, total)
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    scores = scores if bias is None else scores + bias[..., :total]
    age = places[:, None, :, None] - np.arange(total)
    visible = (
        (age >= 0) & (np.arange(total) < lengths[:, None, None]) & ((age < local_window_size) | (local_window_size < 0))
    )
    sink = np.float32(0 if smooth_softmax == 1 else _LOWEST) if sinks is None else sinks[:, None, None]
    scores = np.concatenate([np.where(visible, scores, -np.inf), np.broadcast_to(sink, (*scores.shape[:3], 1))], -1)
    weights = softmax(scores, axis=-1)[..., :total].reshape(*grouped.shape[:3], total)
    return _joined((weights @ v[:, :, :total]).reshape(q.shape)), k, v
