"""onnxruntime's attention operators. The standard's Attention and RotaryEmbedding run as their schemas' functions."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from splice import AttentionForm, check_attention, read_attention
from splice_numpy.ops.activation import softmax
from splice_numpy.ops.matmul import matmul
from splice_numpy.table import MICROSOFT, Array, only_if_open, op

_LOWEST = np.finfo(np.float32).min


def split_heads(x: Array, count: int) -> Array:
    """[batch, position, hidden] as [batch, head, position, size]."""
    return x.reshape(*x.shape[:2], count, x.shape[2] // count).swapaxes(1, 2)


def join_heads(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], x.shape[1] * x.shape[3])


def unpacked(form: AttentionForm) -> list[Array]:
    """Q, K and V, each as [batch, head, position, size]."""
    counts = form.heads, form.kv_heads, form.kv_heads
    match form.packing:
        case "projected":
            projected = matmul(form.query, form.weights)
            projected = projected if form.bias is None else projected + form.bias
            return [split_heads(projected[..., start:stop], form.heads) for start, stop in filter(None, form.columns)]
        case "concatenated":
            return np.split(split_heads(form.query, sum(counts)), [form.heads, form.heads + form.kv_heads], 1)
        case "qkv":
            parts = list(form.query.transpose(3, 0, 2, 1, 4))
        case "kv":
            parts = [form.query, *form.key.transpose(3, 0, 2, 1, 4)]
        case "separate":
            parts = [form.query, form.key, form.value]
    parts = [split_heads(x, count) if x.ndim == 3 else x for x, count in zip(parts, counts, strict=True)]
    for i, columns in enumerate(form.columns):
        if columns:
            parts[i] = parts[i] + form.bias[slice(*columns)].reshape(form.heads, 1, -1)
    return parts


def scaled_scores(q: Array, k: Array, scale: float | None) -> Array:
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


def _masked_scores(form: AttentionForm, q: Array, k: Array, past_length: int) -> Array:
    queries, total = q.shape[2], k.shape[2]
    extra = np.zeros((), q.dtype)
    if form.mask_form:
        extra = np.where(_visible(form, len(q), total), 0, form.mask_filler).astype(q.dtype)
    if form.causal and queries > 1:
        visible = np.tri(queries, total, past_length, bool)
        visible[-1] = True
        extra = np.where(visible, extra, _LOWEST)
    if form.attention_bias is not None:
        extra = extra + form.attention_bias
    scores = scaled_scores(q, k, form.scale)
    return scores + np.broadcast_to(extra, scores.shape)


def table_rows(positions: Array) -> Array:
    """The positions, as rows of a table of angles. A negative one is refused, where an index would wrap."""
    if (positions < 0).any():
        raise ValueError(f"the position {positions.min()} is negative")
    return positions


def rotated(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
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
    heads = x if x.ndim == 4 else split_heads(x, form.heads)
    at = rotation.positions if rotation.start is None else rotation.start.item() + np.arange(heads.shape[2])[None]
    at = table_rows(at)
    y = rotated(heads, rotation.cos[at, : rotation.pairs], rotation.sin[at, : rotation.pairs], rotation.interleaved)
    return y if x.ndim == 4 else join_heads(y)


@op("MRotaryEmbedding", domain=MICROSOFT, widen=True, check=only_if_open((0, -1), (2, 1)))
def multimodal_rotary_embedding(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    mrope_section: list[int],
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    interleaved: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Array:
    pairs = rotary_embedding_dim // 2 or cos.shape[-1]
    heads = x if x.ndim == 4 else split_heads(x, num_heads or x.shape[-1] // max(2 * pairs, 1))
    size = heads.shape[3]
    if len(mrope_section) != 3 or min(mrope_section) < 0 or not 0 < sum(mrope_section) == pairs <= size // 2:
        raise ValueError(f"mrope_section must be three sizes that add up to {pairs} pairs, which a head must have")
    if positions.shape != (3, len(x), heads.shape[2]):
        raise ValueError("it needs three positions for each token")
    # For each pair, which of the three positions turns it.
    if mrope_layout == 0:
        streams = np.repeat([0, 1, 2], mrope_section)
    else:
        streams = np.array([i % 3 if i < 3 * mrope_section[i % 3] else 0 for i in range(pairs)])
    at = np.moveaxis(table_rows(positions)[streams], 0, -1), np.arange(pairs)
    y = rotated(heads, cos[at] * scale, sin[at] * scale, interleaved == 1)
    return y if x.ndim == 4 else join_heads(y)


@op("Attention", domain=MICROSOFT, widen=True, blas=True, check=check_attention)
def attention(*inputs: Array | None, num_outputs: int, **attributes: Any) -> tuple[Array, ...]:
    form = read_attention("Attention", inputs, attributes)
    q, k, v = unpacked(form)
    if form.past is not None:
        k, v = np.concatenate([form.past[0], k], 2), np.concatenate([form.past[1], v], 2)
    y = join_heads(softmax(_masked_scores(form, q, k, form.past_length), axis=-1) @ v)
    return (y,) if num_outputs == 1 else (y, np.stack([k, v]))


def _written(past: Array, new: Array, used: int) -> Array:
    """A cache of fixed length, with the new rows after the first `used`."""
    if not 0 <= used <= past.shape[2] - new.shape[2]:
        raise ValueError(f"its past of {past.shape[2]} rows has no room for {new.shape[2]} more after {used}")
    present = past.copy()
    present[:, :, used : used + new.shape[2]] = new
    return present


def _of_beams(cache: Array, beams: Array) -> Array:
    """The cache with each row but the last taken from the beam that `beams` names."""
    batch, _, total, _ = cache.shape
    own = np.arange(batch)[:, None]
    sources = own - own % beams.shape[1] + beams.reshape(batch, -1)[:, : total - 1]
    return np.take_along_axis(cache, np.concatenate([sources, own], 1)[:, None, :, None], 0)


_check_multi_head = partial(check_attention, extras=("past_used", "beams"))


@op("MultiHeadAttention", domain=MICROSOFT, widen=True, blas=True, check=_check_multi_head)
def multi_head_attention(*inputs: Array | None, **attributes: Any) -> tuple[Array, ...]:
    form = read_attention("MultiHeadAttention", inputs, attributes)
    q, k, v = unpacked(form)
    used = form.past_length if form.past_used is None else form.past_used.item()
    total = used + k.shape[2]
    if form.past_used is not None:
        k, v = _written(form.past_key, k, used), _written(form.past_value, v, used)
    elif form.past_key is not None:
        k, v = np.concatenate([form.past_key, k], 2), np.concatenate([form.past_value, v], 2)
    keys, values = k[:, :, :total], v[:, :, :total]
    if form.beams is not None and q.shape[2] == 1:
        keys, values = _of_beams(keys, form.beams), _of_beams(values, form.beams)
    scores = _masked_scores(form, q, keys, used)
    return join_heads(softmax(scores, axis=-1) @ values), k, v, scores
