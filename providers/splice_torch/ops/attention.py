"""Attention and rotary embeddings, the standard's and onnxruntime's, through scaled_dot_product_attention."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from splice import AttentionForm, Unsupported, check_attention, read_attention
from splice_torch.faults import OUT_OF_RANGE, positions, refuse
from splice_torch.ops.matmul import linear
from splice_torch.ops.norm import rms_normalization
from splice_torch.ops.scores import attend, product, repeated
from splice_torch.ops.shape import padded
from splice_torch.table import MICROSOFT, Kind, op


def split_heads(x: Tensor, count: int) -> Tensor:
    """[batch, position, hidden] as [batch, head, position, size]."""
    return x.reshape(*x.shape[:2], count, x.shape[2] // count).transpose(1, 2)


def _joined(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _mask_type(q: Tensor) -> torch.dtype:
    return torch.promote_types(q.dtype, torch.float32)


def _causal(q: Tensor, total: int, offset: int) -> Tensor:
    return q.new_ones(q.shape[2], total, dtype=torch.bool).tril(offset)


@op("Attention", Kind.HEAVY, max_inputs=6, max_outputs=3, widen=True, masks=[3])
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    is_causal: int,
) -> tuple[Tensor, Tensor, Tensor]:
    flat = q.ndim == 3
    if flat:
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    new = k.shape[2]
    if past_key is not None and past_value is not None:
        k, v = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2)
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = q.new_zeros(mask.shape).masked_fill(~mask, -math.inf)
        mask = padded(mask.to(_mask_type(q)), [(0, k.shape[2] - mask.shape[-1])], -math.inf)
    if is_causal:
        visible = _causal(q, k.shape[2], k.shape[2] - new)
        mask = visible if mask is None else torch.where(visible, mask, -math.inf)
    y = attend(q, k, v, mask, scale)
    return _joined(y) if flat else y, k, v


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Turn x, [batch, head, position, size], by angles of [batch, position, pairs]."""
    turned = 2 * cos.shape[-1]
    cos, sin = cos[:, None], sin[:, None]
    a, b = (x[..., 0:turned:2], x[..., 1:turned:2]) if interleaved else x[..., :turned].chunk(2, -1)
    pairs = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    return torch.cat([pairs.flatten(-2), x[..., turned:]], -1) if turned < x.shape[-1] else pairs.flatten(-2)


@op("RotaryEmbedding", widen=True)
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = x if x.ndim == 4 else split_heads(x, num_heads)
    if ids is not None:
        ids = positions(ids, cos.shape[0])
        cos, sin = cos[ids], sin[ids]
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    if 2 * pairs > heads.shape[3] or min(cos.shape[-1], sin.shape[-1]) < pairs:
        raise ValueError(f"heads of {heads.shape[3]} and {cos.shape[-1]} angles do not turn {2 * pairs} values")
    y = _rotated(heads, cos[..., :pairs], sin[..., :pairs], interleaved)
    return y if x.ndim == 4 else _joined(y)


_without_sinks = partial(check_attention, sinks=False)


@op("RotaryEmbedding", domain=MICROSOFT, widen=True, check=check_attention)
def microsoft_rotary_embedding(*inputs: Tensor, **attributes: Any) -> Tensor:
    form = read_attention("RotaryEmbedding", inputs, attributes)
    x, rotation = form.query, form.rotation
    assert rotation
    ids = rotation.positions
    if rotation.start is not None:
        ids = rotation.start.reshape(1, 1) + torch.arange(x.shape[-2], device=x.device)
    return rotary_embedding(
        x,
        rotation.cos,
        rotation.sin,
        positions(ids, len(rotation.cos), from_end=False),
        interleaved=rotation.interleaved,
        num_heads=form.heads,
        rotary_embedding_dim=2 * rotation.pairs,
    )


def _unpacked(form: AttentionForm) -> list[Tensor]:
    """Q, K and V, each as [batch, head, position, size]."""
    counts = form.heads, form.kv_heads, form.kv_heads
    match form.packing:
        case "projected":
            widths = [stop - start for start, stop in filter(None, form.columns)]
            projected = linear(form.query, form.weights, form.bias)
            return [split_heads(part, form.heads) for part in projected.split_with_sizes(widths, -1)]
        case "concatenated":
            return list(split_heads(form.query, sum(counts)).split_with_sizes(counts, 1))
        case "qkv":
            parts = list(form.query.transpose(1, 2).unbind(3))
        case "kv":
            parts = [form.query, *form.key.transpose(1, 2).unbind(3)]
        case "separate":
            parts = [form.query, form.key, form.value]
    parts = [split_heads(x, count) if x.ndim == 3 else x for x, count in zip(parts, counts, strict=True)]
    for i, columns in enumerate(form.columns):
        if columns:
            parts[i] = parts[i] + form.bias[slice(*columns)].reshape(form.heads, 1, -1)
    return parts


def _hidden(form: AttentionForm, batch: int, total: int) -> Tensor:
    """The keys that the mask hides, for [batch, head, query, key]."""
    if form.mask_form == "pairs":
        return form.mask[:, None] <= 0
    if form.mask_form == "keys":
        return form.mask[:, None, None] <= 0
    keys = torch.arange(total, device=form.query.device)
    hidden = keys >= form.mask[:batch, None]
    if form.mask_form == "ends_and_starts":
        hidden = hidden | (keys < form.mask[batch:, None])
    return hidden[:, None, None]


def _attend_masked(form: AttentionForm, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    queries, total = q.shape[2], k.shape[2]
    dtype = _mask_type(q)
    lowest = torch.finfo(dtype).min
    extra = None
    if form.mask_form:
        hidden = _hidden(form, q.shape[0], total)
        extra = q.new_zeros(hidden.shape, dtype=dtype).masked_fill(hidden, max(form.mask_filler, lowest))
    if form.causal and queries > 1:
        visible = _causal(q, total, form.past_length)
        visible[-1].fill_(True)
        extra = torch.where(visible, q.new_zeros((), dtype=dtype) if extra is None else extra, lowest)
    if form.attention_bias is not None:
        extra = form.attention_bias if extra is None else extra + form.attention_bias
    return _joined(attend(q, k, v, extra, form.scale, zeroing=False))


@op("Attention", Kind.HEAVY, domain=MICROSOFT, max_outputs=2, check=_without_sinks, masks=[5])
def packed_attention(*inputs: Tensor | None, num_outputs: int, **attributes: Any) -> tuple[Tensor, ...]:
    form = read_attention("Attention", inputs, attributes)
    q, k, v = _unpacked(form)
    if form.past is not None:
        k, v = torch.cat([form.past[0], k], 2), torch.cat([form.past[1], v], 2)
    y = _attend_masked(form, q, k, v)
    return (y,) if num_outputs == 1 else (y, torch.stack([k, v]))


@op("MultiHeadAttention", Kind.HEAVY, domain=MICROSOFT, max_outputs=3, check=_without_sinks, masks=[5])
def multi_head_attention(*inputs: Tensor | None, **attributes: Any) -> tuple[Tensor, Tensor, Tensor]:
    form = read_attention("MultiHeadAttention", inputs, attributes)
    q, k, v = _unpacked(form)
    if form.past_key is not None:
        k, v = torch.cat([form.past_key, k], 2), torch.cat([form.past_value, v], 2)
    return _attend_masked(form, q, k, v), k, v


def _appended(past: Tensor | None, new: Tensor, before: Tensor, places: Tensor, room: int) -> Tensor:
    """The cache with the new rows after each sequence's past, and zeros after those."""
    old = new[:, :, :0] if past is None else past
    stale = torch.arange(room, device=new.device) >= before
    old = padded(old, [(0, room - old.shape[2]), (0, 0)]).masked_fill(stale[:, None, :, None], 0)
    return old.scatter_(2, positions(places, room)[:, None, :, None].expand(new.shape), new) if new.shape[2] else old


def _rolled(
    form: AttentionForm, past: Tensor, new: Tensor, before: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """A rolling cache: the rows to attend to, their places, and the next cache. An empty row's place is -1."""
    assert form.window
    room, count = past.shape[2], new.shape[2]
    gap, numbers = room - form.window + 1, torch.arange(room + count, device=new.device)
    first, next_first = (((n - room).clamp(min=0) + gap - 1) // gap * gap for n in (before, lengths))
    old, kept = first + numbers[:room], next_first + numbers[:room]
    rows = torch.cat([past.masked_fill((old >= before)[:, None, :, None], 0), new], 2)
    places = torch.cat([old.masked_fill(old >= before, -1), before + numbers[:count]], 1)
    sources = torch.where(kept < before, kept - first, room + kept - before).clamp(0, room + count - 1)
    present = rows.gather(2, sources[:, None, :, None].expand(past.shape))
    return rows, places, present.masked_fill((kept >= lengths)[:, None, :, None], 0)


_check_group_query = partial(check_attention, extras=("bidirectional", "rolling", "norms"))


@op(
    "GroupQueryAttention",
    Kind.HEAVY,
    domain=MICROSOFT,
    sizes=[6],
    masks=[10, 11],
    max_outputs=3,
    check=_check_group_query,
)
def group_query_attention(*inputs: Any, **attributes: Any) -> tuple[Tensor, Tensor, Tensor]:
    form = read_attention("GroupQueryAttention", inputs, attributes)
    q, k, v = _unpacked(form)
    count = q.shape[2]
    if k.shape[2] not in (0, count):
        raise ValueError("it needs a key for each query, or none")
    if form.rolling and k.shape[2] != count:
        raise Unsupported("torch has a rolling cache only with a key for each query")
    (total,) = form.total_length
    lengths = form.last_positions.reshape(q.shape[0], 1).long() + 1
    before = lengths * 0 if count == total else lengths - count  # A first prompt is padded on the right.
    filled = before if k.shape[2] else lengths  # Without new keys, the past holds those of the queries too.
    if not k.shape[2] and form.past_key is None:
        raise ValueError("without new keys, it needs a past")
    refuse(before < 0 if form.rolling else (before < 0) | (filled > form.past_length), OUT_OF_RANGE)
    own = before + torch.arange(count, device=q.device)
    if form.norms:
        q, k = (rms_normalization(x, w, axis=-1, epsilon=e)[0] for x, (w, e) in zip((q, k), form.norms, strict=True))
    if rotation := form.rotation:
        at = own
        if rotation.positions is not None:
            at = own + rotation.positions.flatten()[:1] if count == total else rotation.positions
        at = positions(at, len(rotation.cos), from_end=False)
        turned = partial(_rotated, cos=rotation.cos[at], sin=rotation.sin[at], interleaved=rotation.interleaved)
        q, k = turned(q), turned(k) if k.shape[2] else k
    bias = form.attention_bias
    if form.rolling:
        k, places, present_key = _rolled(form, form.past_key, k, before, lengths)
        v, _, present_value = _rolled(form, form.past_value, v, before, lengths)
        if bias is not None:
            bias = bias.take_along_dim(positions(places, bias.shape[3])[:, None, None], 3)
    else:
        room = max(total, form.past_length)
        present_key = _appended(form.past_key, k, filled, own, room)
        present_value = _appended(form.past_value, v, filled, own, room)
        k, v, places = (
            present_key[:, :, :total],
            present_value[:, :, :total],
            torch.arange(total, device=q.device)[None],
        )
        bias = None if bias is None else bias[..., :total]
    age = own[:, :, None] - places[:, None]
    visible = ((places >= 0) & (places < lengths))[:, None]
    if form.causal:
        visible = visible & (age >= 0)
    if form.window is not None:
        visible = visible & (age < form.window)
    mask = visible[:, None] if bias is None else torch.where(visible[:, None], bias, -math.inf)
    if form.softcap or form.sinks is not None or form.zero_sink:
        return _joined(_attend_by_scores(form, q, k, v, mask)), present_key, present_value
    return _joined(attend(q, k, v, mask, form.scale)), present_key, present_value


def _attend_by_scores(form: AttentionForm, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Attention with a cap on its scores, or with sinks. torch's kernels have neither."""
    scores = product(q, repeated(k, form.heads).mT) * (form.scale or q.shape[3] ** -0.5)
    if form.softcap:
        scores = form.softcap * (scores / form.softcap).tanh()
    scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    if form.sinks is not None or form.zero_sink:
        sinks = scores.new_zeros(()) if form.sinks is None else form.sinks.reshape(-1, 1, 1).to(scores.dtype)
        weights = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]
    else:
        weights = scores.softmax(-1).masked_fill((scores == -math.inf).all(-1, keepdim=True), 0)
    return weights.to(q.dtype) @ repeated(v, form.heads)
