"""onnxruntime's GroupQueryAttention, with its kinds of cache, and SparseAttention."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from splice import AttentionForm, check_attention, read_attention
from splice_numpy.ops.attention import join_heads, rotated, scaled_scores, table_rows, unpacked
from splice_numpy.ops.norm import rms_normalization
from splice_numpy.table import MICROSOFT, Array, op

_EXTRAS = ("bidirectional", "rolling", "norms", "cache_scales", "new_lengths", "scores_output")


@dataclass(frozen=True)
class _Step:
    """Where the new tokens lie in their sequences."""

    total: int
    """The length of the longest sequence."""
    before: Array
    lengths: Array
    """Both are [batch, 1]: each sequence's length without the new tokens, and with them."""
    places: Array
    """[batch, token]"""
    first_prompt: bool


def _step_of(form: AttentionForm, batch: int, count: int) -> _Step:
    total = form.total_length.item()
    lengths = form.last_positions.reshape(batch, 1).astype(np.int64) + 1
    first_prompt = count == total and form.new_lengths is None
    if first_prompt:  # It is padded on the right.
        before = np.zeros_like(lengths)
    else:
        before = lengths - (count if form.new_lengths is None else form.new_lengths.reshape(batch, 1))
    if (before < 0).any():
        raise ValueError("seqlens_k is shorter than the query")
    if ((lengths - before > count) | (lengths < before)).any():
        raise ValueError("seqlens_k and query_seqlens count more new tokens than the query has, or fewer than none")
    return _Step(total, before, lengths, before + np.arange(count), first_prompt)


def _positioned(form: AttentionForm, step: _Step, q: Array, k: Array) -> tuple[Array, Array]:
    """Q and the new keys, normalised and turned."""
    if form.norms:
        q, k = (rms_normalization(x, w, axis=-1, epsilon=e)[0] for x, (w, e) in zip((q, k), form.norms, strict=True))
    if not (rotation := form.rotation):
        return q, k
    at = step.places
    if rotation.positions is not None:
        at = at + rotation.positions.flat[0] if step.first_prompt else rotation.positions
    if form.new_lengths is not None:  # Padding may lie beyond the tables.
        at = np.where(step.places < step.lengths, at, 0)
    at = table_rows(at)
    turned = partial(rotated, cos=rotation.cos[at], sin=rotation.sin[at], interleaved=rotation.interleaved)
    return turned(q), turned(k) if k.shape[2] else k


def _appended(step: _Step, past: Array | None, new: Array) -> Array:
    """The cache with the new rows after each sequence's past, and zeros after those. Without new rows, it is whole."""
    batch, heads, count, size = new.shape
    kept = 0 if past is None else past.shape[2]
    filled = step.before if count else step.lengths
    if (filled > kept).any():
        raise ValueError(f"seqlens_k counts {filled.max()} earlier tokens, and it needs a past that holds them all")
    present = np.zeros((batch, heads, max(step.total, kept), size), new.dtype)
    if past is not None:
        np.copyto(present[:, :, :kept], past, where=(np.arange(kept) < filled)[:, None, :, None])
    if count:
        present.swapaxes(1, 2)[np.arange(batch)[:, None], step.places] = new.swapaxes(1, 2)
    return present


def _dropped(form: AttentionForm, lengths: Array) -> Array:
    """How many of a sequence's first keys a rolling cache no longer holds."""
    assert form.window
    gap = form.past_length - form.window + 1
    return -(-np.maximum(lengths - form.past_length, 0) // gap) * gap


def _rolled(form: AttentionForm, step: _Step, past: Array, new: Array) -> tuple[Array, Array, Array]:
    """A rolling cache: the rows to attend to, their places, and the next cache. An empty row's place is -1."""
    room = past.shape[2]
    if not new.shape[2]:
        places = _dropped(form, step.lengths) + np.arange(room)
        return np.where((places < step.lengths)[:, None, :, None], past, 0), places, past
    first = _dropped(form, step.before)
    old = first + np.arange(room)
    rows = np.concatenate([np.where((old < step.before)[:, None, :, None], past, 0), new], 2)
    places = np.concatenate([np.where(old < step.before, old, -1), step.places], 1)
    kept = _dropped(form, step.lengths) + np.arange(room)
    sources = np.where(kept < step.before, kept - first, room + kept - step.before).clip(max=rows.shape[2] - 1)
    present = np.take_along_axis(rows, sources[:, None, :, None], 2)
    return rows, places, np.where((kept < step.lengths)[:, None, :, None], present, 0)


def _per_value(scale: Array, heads: int) -> Array:
    return scale.reshape(()) if scale.size == 1 else scale.reshape(heads, 1, -1)


def _encoded(x: Array, scale: Array, past: Array | None) -> Array:
    if past is None or past.dtype not in (np.int8, np.uint8):
        raise ValueError("a quantised cache needs a past, of int8 or (for 4 bits) uint8")
    steps = np.rint(x / _per_value(scale, x.shape[1]))
    if past.shape[-1] == x.shape[-1]:
        return steps.clip(-128, 127).astype(np.int8).view(past.dtype)
    halves = (steps.clip(-8, 7) + 8).astype(np.uint8)
    return (halves[..., ::2] | halves[..., 1::2] << 4).view(past.dtype)


def _decoded(x: Array, scale: Array, size: int) -> Array:
    if x.shape[-1] == size:
        steps = x.view(np.int8)
    else:
        x = x.view(np.uint8)
        steps = np.stack([x & 15, x >> 4], -1).reshape(*x.shape[:-1], size).view(np.int8) - 8
    return steps * _per_value(scale, x.shape[1])


def _cached(form: AttentionForm, step: _Step, part: int, new: Array) -> tuple[Array, Array, Array]:
    """For the keys (part 0) or the values (1): the rows to attend to, their places, and the next cache."""
    past, size = (form.past_key, form.past_value)[part], new.shape[3]
    if form.cache_scales:
        new = _encoded(new, form.cache_scales[part], past)
    elif past is not None and past.dtype != new.dtype:
        raise ValueError(f"a past of {past.dtype} needs k_quant_type and v_quant_type")
    if form.rolling:
        rows, places, present = _rolled(form, step, past, new)
    else:
        present = _appended(step, past, new)
        rows, places = present[:, :, : step.total], np.arange(step.total)[None]
    return _decoded(rows, form.cache_scales[part], size) if form.cache_scales else rows, places, present


def _visible_keys(form: AttentionForm, step: _Step, places: Array) -> Array:
    """Which of the keys at these places each query sees: [batch, 1, query, key]."""
    age = step.places[:, :, None] - places[:, None]
    visible = ((places >= 0) & (places < step.lengths))[:, None] & ((age >= 0) | form.bidirectional)
    return (visible if form.window is None else visible & (age < form.window))[:, None]


def _grouped_scores(form: AttentionForm, q: Array, k: Array) -> Array:
    batch, heads, count, size = q.shape
    grouped = q.reshape(batch, form.kv_heads, heads // form.kv_heads * count, size)
    return scaled_scores(grouped, k, form.scale).reshape(batch, heads, count, k.shape[2])


def _weights_of(form: AttentionForm, scores: Array) -> Array:
    """The softmax with its sinks. A query that sees no key gets zeros."""
    sink = np.float32(0 if form.zero_sink else -np.inf) if form.sinks is None else form.sinks[:, None, None]
    peak = np.maximum(scores.max(-1, keepdims=True, initial=np.finfo(np.float32).min), sink)
    powers = np.exp(scores - peak)
    total = powers.sum(-1, keepdims=True) + np.exp(sink - peak)
    return powers / np.where(total == 0, 1, total)


def _weighted(weights: Array, v: Array) -> Array:
    batch, heads, count, keys = weights.shape
    grouped = weights.reshape(batch, v.shape[1], heads // v.shape[1] * count, keys)
    return join_heads((grouped @ v).reshape(batch, heads, count, v.shape[3]))


def _attend(form: AttentionForm, pattern: Callable[[Array, Array], Array] | None = None) -> tuple[Array, ...]:
    """`pattern` hides more keys, given the places of the queries and of the keys."""
    q, k, v = unpacked(form)
    if k.shape[2] not in (0, q.shape[2]):
        raise ValueError("it needs a key for each query, or none")
    step = _step_of(form, len(q), q.shape[2])
    q, k = _positioned(form, step, q, k)
    k, places, present_key = _cached(form, step, 0, k)
    v, _, present_value = _cached(form, step, 1, v)
    scores = _grouped_scores(form, q, k)
    if form.softcap:
        scores = form.softcap * np.tanh(scores / form.softcap)
    if form.attention_bias is not None:
        columns = np.where(places < step.lengths, places, 0)[:, None, None]
        scores = scores + np.broadcast_to(np.take_along_axis(form.attention_bias, columns, 3), scores.shape)
    visible = _visible_keys(form, step, places)
    if pattern:
        visible = visible & pattern(step.places, places[0])
    weights = _weights_of(form, np.where(visible, scores, -np.inf))
    outputs = _weighted(weights, v), present_key, present_value
    if not form.scores_output:
        return outputs
    if form.rolling:
        raise ValueError("it cannot have both qk_output and sliding_window_cache")
    return *outputs, weights if form.scores_output == "weights" else np.where(visible, scores, 0)


@op("GroupQueryAttention", domain=MICROSOFT, widen=True, blas=True, check=partial(check_attention, extras=_EXTRAS))
def group_query_attention(*inputs: Array | None, **attributes: Any) -> tuple[Array, ...]:
    return _attend(read_attention("GroupQueryAttention", inputs, attributes))


def _in_blocks(starts: Array, columns: Array, heads: int, block_size: int, queries: Array, keys: Array) -> Array:
    """Which keys lie in the blocks that each head's layout lists for a query: [batch, head, query, key]."""
    count = starts.shape[1] - 1
    layouts = np.zeros((len(starts), count, count), bool)
    for layout, own_starts, own_columns in zip(layouts, starts, columns, strict=True):
        layout[np.arange(count).repeat(np.diff(own_starts)), own_columns[: own_starts[-1]]] = True
    of_head = np.arange(heads)[:, None, None] % len(layouts)
    return layouts[of_head, queries[:, None, :, None] // block_size, keys // block_size]


@op("SparseAttention", domain=MICROSOFT, widen=True, blas=True, max_inputs=11)
def sparse_attention(
    *inputs: Any,
    num_heads: int,
    kv_num_heads: int,
    sparse_block_size: int,
    scale: float = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
) -> tuple[Array, ...]:
    starts, columns, total, lengths, *tables = inputs[5:]
    attributes = {"num_heads": num_heads, "kv_num_heads": kv_num_heads, "scale": scale}
    attributes |= {"do_rotary": do_rotary, "rotary_interleaved": rotary_interleaved}
    form = read_attention("GroupQueryAttention", [*inputs[:5], lengths - 1, total, *tables], attributes)
    return _attend(form, partial(_in_blocks, starts, columns, num_heads, sparse_block_size))
