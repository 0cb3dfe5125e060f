"""onnxruntime's attention operators. The standard's Attention and RotaryEmbedding run as their schemas' functions."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from splice import AttentionForm, check_attention, read_attention
from splice_numpy.ops.activation import softmax
from splice_numpy.ops.matmul import matmul
from splice_numpy.table import MICROSOFT, Array, op

_LOWEST = np.finfo(np.float32).min


def _heads(x: Array, count: int) -> Array:
    """[batch, position, hidden] as [batch, head, position, size]."""
    return x.reshape(*x.shape[:2], count, x.shape[2] // count).swapaxes(1, 2)


def _joined(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], x.shape[1] * x.shape[3])


def _unpacked(form: AttentionForm) -> list[Array]:
    """Q, K and V, each as [batch, head, position, size]."""
    counts = form.heads, form.kv_heads, form.kv_heads
    match form.packing:
        case "projected":
            projected = matmul(form.query, form.weights)
            projected = projected if form.bias is None else projected + form.bias
            return [_heads(projected[..., start:stop], form.heads) for start, stop in filter(None, form.columns)]
        case "concatenated":
            return np.split(_heads(form.query, sum(counts)), [form.heads, form.heads + form.kv_heads], 1)
        case "qkv":
            parts = list(form.query.transpose(3, 0, 2, 1, 4))
        case "kv":
            parts = [form.query, *form.key.transpose(3, 0, 2, 1, 4)]
        case "separate":
            parts = [form.query, form.key, form.value]
    parts = [_heads(x, count) if x.ndim == 3 else x for x, count in zip(parts, counts, strict=True)]
    for i, columns in enumerate(form.columns):
        if columns:
            parts[i] = parts[i] + form.bias[slice(*columns)].reshape(form.heads, 1, -1)
    return parts


def _scores(q: Array, k: Array, scale: float | None) -> Array:
    return q @ k.swapaxes(-1, -2) * (scale or 1 / math.sqrt(q.shape[-1]))


def _visible(form: AttentionForm, batch: int, total: int) -> Array:
    """The keys that the mask shows, for [batch, head, query, key]."""
    if form.mask_form == "pairs":
        return form.mask[:, None] > 0
    if form.mask_form == "keys":
        return form.mask[:, None, None] > 0
    keys = np.arange(total)
    starts = form.mask[batch:, None] if form.mask_form == "ends_and_starts" else 0
    return ((keys < form.mask[:batch, None]) & (keys >= starts))[:, None, None]


def _attend(form: AttentionForm, q: Array, k: Array, v: Array) -> Array:
    queries, total = q.shape[2], k.shape[2]
    extra = np.zeros((), q.dtype)
    if form.mask_form:
        extra = np.where(_visible(form, len(q), total), 0, form.mask_filler).astype(q.dtype)
    if form.causal and queries > 1:
        visible = np.tri(queries, total, form.past_length, bool)
        visible[-1] = True
        extra = np.where(visible, extra, _LOWEST)
    if form.attention_bias is not None:
        extra = extra + form.attention_bias
    return _joined(softmax(_scores(q, k, form.scale) + extra, axis=-1) @ v)


def _rotated(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    """Turn x, [batch, head, position, size], by angles of [batch, position, pairs]."""
    pairs, y = cos.shape[-1], x.copy()
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    y[..., first] = x[..., first] * cos[:, None] - x[..., second] * sin[:, None]
    y[..., second] = x[..., first] * sin[:, None] + x[..., second] * cos[:, None]
    return y


@op("RotaryEmbedding", domain=MICROSOFT, widen=True, check=check_attention)
def rotary_embedding(*inputs: Array, **attributes: Any) -> Array:
    form = read_attention("RotaryEmbedding", inputs, attributes)
    x, rotation = form.query, form.rotation
    assert rotation
    heads = x if x.ndim == 4 else _heads(x, form.heads)
    at = rotation.positions if rotation.start is None else rotation.start.item() + np.arange(heads.shape[2])[None]
    y = _rotated(heads, rotation.cos[at, : rotation.pairs], rotation.sin[at, : rotation.pairs], rotation.interleaved)
    return y if x.ndim == 4 else _joined(y)


@op("Attention", domain=MICROSOFT, widen=True, blas=True, check=check_attention)
def attention(*inputs: Array | None, num_outputs: int, **attributes: Any) -> tuple[Array, ...]:
    form = read_attention("Attention", inputs, attributes)
    q, k, v = _unpacked(form)
    if form.past is not None:
        k, v = np.concatenate([form.past[0], k], 2), np.concatenate([form.past[1], v], 2)
    y = _attend(form, q, k, v)
    return (y,) if num_outputs == 1 else (y, np.stack([k, v]))


@op("MultiHeadAttention", domain=MICROSOFT, widen=True, blas=True, check=check_attention)
def multi_head_attention(*inputs: Array | None, **attributes: Any) -> tuple[Array, Array, Array]:
    form = read_attention("MultiHeadAttention", inputs, attributes)
    q, k, v = _unpacked(form)
    if form.past_key is not None:
        k, v = np.concatenate([form.past_key, k], 2), np.concatenate([form.past_value, v], 2)
    return _attend(form, q, k, v), k, v


@op("GroupQueryAttention", domain=MICROSOFT, widen=True, blas=True, check=check_attention)
def group_query_attention(*inputs: Array | None, **attributes: Any) -> tuple[Array, Array, Array]:
    form = read_attention("GroupQueryAttention", inputs, attributes)
    q, k, v = _unpacked(form)
    batch, _, count, size = q.shape
    total = form.total_length.item()
    lengths = form.last_positions.reshape(batch, 1) + 1
    before = lengths * 0 if count == total else lengths - count  # A first prompt is padded on the right.
    if (before < 0).any():
        raise ValueError("seqlens_k is shorter than the query")
    places = before + np.arange(count)
    shares_cache = k.shape[2] == 0
    if not shares_cache and k.shape[2] != count:
        raise ValueError("it needs a key for each query, or none")
    if shares_cache and (form.past_key is None or (lengths > form.past_key.shape[2]).any()):
        raise ValueError("with no keys, it needs a past that holds them all")
    if rotation := form.rotation:
        at = places if rotation.positions is None else rotation.positions
        turned = partial(_rotated, cos=rotation.cos[at], sin=rotation.sin[at], interleaved=rotation.interleaved)
        q, k = turned(q), k if shares_cache else turned(k)

    def cache(past: Array | None, new: Array) -> Array:
        kept = 0 if past is None else past.shape[2]
        filled = lengths if shares_cache else before
        present = np.zeros((batch, form.kv_heads, max(total, kept), size), new.dtype)
        if past is not None:
            np.copyto(present[:, :, :kept], past, where=(np.arange(kept) < filled)[:, None, :, None])
        if not shares_cache:
            present.swapaxes(1, 2)[np.arange(batch)[:, None], places] = new.swapaxes(1, 2)
        return present

    k, v = cache(form.past_key, k), cache(form.past_value, v)
    grouped = q.reshape(batch, form.kv_heads, form.heads // form.kv_heads * count, size)
    scores = _scores(grouped, k[:, :, :total], form.scale).reshape(batch, form.heads, count, total)
    if form.softcap:
        scores = form.softcap * np.tanh(scores / form.softcap)
    if form.attention_bias is not None:
        scores = scores + form.attention_bias[..., :total]
    age = places[:, None, :, None] - np.arange(total)
    visible = (age >= 0) & (np.arange(total) < lengths[:, None, None])
    if form.window is not None:
        visible &= age < form.window
    sink = np.float32(0 if form.zero_sink else _LOWEST) if form.sinks is None else form.sinks[:, None, None]
    scores = np.concatenate([np.where(visible, scores, -np.inf), np.broadcast_to(sink, (*scores.shape[:3], 1))], -1)
    weights = softmax(scores, axis=-1)[..., :total].reshape(*grouped.shape[:3], total)
    return _joined((weights @ v[:, :, :total]).reshape(q.shape)), k, v
