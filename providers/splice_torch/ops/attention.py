"""Attention and rotary embeddings, the standard's and onnxruntime's, through scaled_dot_product_attention."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from splice_torch.faults import OUT_OF_RANGE, positions, refuse
from splice_torch.ops.matmul import linear
from splice_torch.ops.shape import padded
from splice_torch.table import MICROSOFT, Kind, at_most, op


def _heads(x: Tensor, count: int) -> Tensor:
    """[batch, position, hidden] as [batch, head, position, size]."""
    return x.reshape(*x.shape[:2], count, x.shape[2] // count).transpose(1, 2)


def _joined(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _finite(*tensors: Tensor) -> bool:
    """torch's CPU kernel answers some rows of NaN with 0. On a device, looking would mean waiting."""
    return not tensors[0].is_cpu or all(math.isfinite(x.detach().sum(dtype=torch.float32)) for x in tensors)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """A query that may see no key gives zeros."""
    # torch's CPU kernel checks none of this, and would read past the values' end.
    if not (q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3] and q.shape[3] == k.shape[3]):
        raise ValueError(f"queries, keys and values of shapes {[list(x.shape) for x in (q, k, v)]} do not match")
    if not _finite(q, k):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
        if mask is not None:
            scores = scores + (torch.where(mask, 0, -math.inf).to(q.dtype) if mask.dtype == torch.bool else mask)
        return scores.softmax(-1).masked_fill((scores == -math.inf).all(-1, keepdim=True), 0) @ v
    return _attend_finite(q, k, v, mask, scale)


def _attend_finite(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    if mask is not None:
        mask = mask.expand(*q.shape[:-1], k.shape[-2])
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1])


def written_out(q: Tensor, keys: Tensor, v: Tensor, mask: Tensor | None, *, scale: float, zero_nan: bool) -> Tensor:
    """softmax(q @ keys * scale + mask) @ v, and with `zero_nan`, 0 for each NaN of the softmax."""
    scores = (*q.shape[:-1], keys.shape[-1])
    fits = mask is None or (
        mask.ndim <= 4 and all(a in (1, b) for a, b in zip(mask.shape[::-1], scores[::-1], strict=False))
    )
    alike = q.ndim == 4 and q.shape[:2] == keys.shape[:-2] == v.shape[:-2] and v.shape[-2] == keys.shape[-1]
    if not (fits and alike and keys.numel() and _finite(q, keys)):
        weights = (q @ keys * scale if mask is None else q @ keys * scale + mask).softmax(-1)
        return (weights.nan_to_num(0) if zero_nan else weights) @ v
    y = _attend_finite(q, keys.mT, v, mask, scale)
    if zero_nan:  # Weights of 0 still pass a NaN of v on.
        return torch.where(y.isnan(), v.detach().sum(-2, keepdim=True) * 0, y)
    return y if mask is None else y + mask.detach().amax(-1, keepdim=True) * 0  # A row of -inf is NaN.


def _causal(q: Tensor, total: int, offset: int) -> Tensor:
    return q.new_ones(q.shape[2], total, dtype=torch.bool).tril(offset)


@op("Attention", Kind.HEAVY, check=at_most(6, 3), widen=True)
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
    if flat := q.ndim == 3:
        q, k, v = _heads(q, q_num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    new = k.shape[2]
    if past_key is not None and past_value is not None:
        k, v = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2)
    if mask is not None:
        mask = q.new_zeros(mask.shape).masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else mask.to(q.dtype)
        mask = padded(mask, [(0, k.shape[2] - mask.shape[-1])], -math.inf)
    if is_causal:
        visible = _causal(q, k.shape[2], k.shape[2] - new)
        mask = visible if mask is None else torch.where(visible, mask, -math.inf)
    y = _attend(q, k, v, mask, scale)
    return _joined(y) if flat else y, k, v


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """[batch, head, position, size] by angles of [batch, position, pairs]."""
    turned, cos, sin = 2 * cos.shape[-1], cos[:, None], sin[:, None]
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
    heads = x if x.ndim == 4 else _heads(x, num_heads)
    if ids is not None:
        cos, sin = cos[ids := positions(ids, len(cos))], sin[ids]
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    if 2 * pairs > heads.shape[3] or min(cos.shape[-1], sin.shape[-1]) < pairs:
        raise ValueError(f"heads of {heads.shape[3]} and {cos.shape[-1]} angles do not turn {2 * pairs} values")
    y = _rotated(heads, cos[..., :pairs], sin[..., :pairs], interleaved)
    return y if x.ndim == 4 else _joined(y)


@op("RotaryEmbedding", domain=MICROSOFT, widen=True)
def microsoft_rotary_embedding(
    x: Tensor,
    ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
) -> Tensor:
    if ids.numel() == 1:  # The first position.
        ids = ids.reshape(1, 1) + torch.arange(x.shape[-2], device=x.device)
    turned = rotary_embedding_dim or 2 * cos.shape[1]
    heads = num_heads or x.shape[2] // (2 * cos.shape[1])
    return rotary_embedding(x, cos, sin, ids, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=turned)


def _bias(q: Tensor, total: int, mask: Tensor | None, bias: Tensor | None, filler: float, causal: int) -> Tensor | None:
    """`mask` holds lengths, ends and then starts, or flags."""
    extra = None
    if mask is not None:
        if mask.ndim == 1:
            keys = torch.arange(total, device=q.device)
            mask = (keys < mask[: len(q), None]) & (keys >= (mask[len(q) :, None] if len(mask) == 2 * len(q) else 0))
        hidden = (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) <= 0
        extra = q.new_zeros(hidden.shape).masked_fill(hidden, filler)
    if causal and q.shape[2] > 1:
        visible = _causal(q, total, max(total - q.shape[2], 0))
        extra = torch.where(visible, q.new_zeros(()) if extra is None else extra, torch.finfo(q.dtype).min)
    return extra if bias is None else bias if extra is None else extra + bias


@op("Attention", Kind.HEAVY, domain=MICROSOFT, check=at_most(6, 2))
def packed_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
    scale: float = 0,
    num_outputs: int,
) -> tuple[Tensor, ...]:
    parts = linear(x, weights, bias).split_with_sizes(qkv_hidden_sizes or [weights.shape[1] // 3] * 3, -1)
    q, k, v = (_heads(part, num_heads) for part in parts)
    if past is not None:
        k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
    extra = _bias(q, k.shape[2], mask, attention_bias, max(mask_filter_value, torch.finfo(q.dtype).min), unidirectional)
    y = _joined(_attend(q, k, v, extra, scale or None))
    return (y,) if num_outputs == 1 else (y, torch.stack([k, v]))


@op("MultiHeadAttention", Kind.HEAVY, domain=MICROSOFT, check=at_most(8, 3))
def multi_head_attention(
    *inputs: Tensor, num_heads: int, unidirectional: int = 0, mask_filter_value: float = -10000, scale: float = 0
) -> tuple[Tensor, Tensor, Tensor]:
    bias, mask, attention_bias, past_key, past_value = (*inputs, *[None] * 8)[3:8]
    given = [x for x in inputs[:3] if x is not None]
    # Five axes are [batch, position, head, part, size].
    parts = [part for x in given for part in (x.transpose(1, 2).unbind(3) if x.ndim == 5 else [x])]
    q, k, v = (_heads(x, num_heads) if x.ndim == 3 else x for x in parts)
    if bias is not None:
        width = num_heads * q.shape[3]
        shifts = [part.reshape(num_heads, 1, -1) for part in bias.tensor_split([width, 2 * width])]
        q = q + shifts[0]
        k, v = (k, v) if given[-1].ndim == 4 else (k + shifts[1], v + shifts[2])
    if past_key is not None and past_value is not None:
        k, v = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2)
    extra = _bias(q, k.shape[2], mask, attention_bias, max(mask_filter_value, torch.finfo(q.dtype).min), unidirectional)
    return _joined(_attend(q, k, v, extra, scale or None)), k, v


@op("GroupQueryAttention", Kind.HEAVY, domain=MICROSOFT, sizes=[6], check=at_most(11, 3))
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Sequence[int],
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    if key is None or value is None:
        q, k, v = _heads(query, num_heads + 2 * kv_num_heads).tensor_split([num_heads, num_heads + kv_num_heads], 1)
    else:
        q, k, v = _heads(query, num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    count, (total,) = q.shape[2], total_length
    room = max(total, 0 if past_key is None else past_key.shape[2])
    lengths, keys = last_positions.reshape(len(q), 1).long() + 1, torch.arange(room, device=q.device)
    before = lengths * 0 if count == total else lengths - count  # A first prompt is padded on the right.
    refuse(before < 0, OUT_OF_RANGE)
    places = positions(before + keys[:count], room)
    if do_rotary and cos is not None and sin is not None:
        angles = positions(places if position_ids is None else position_ids, len(cos))
        q, k = (_rotated(x, cos[angles], sin[angles], rotary_interleaved) for x in (q, k))

    def cache(past: Tensor | None, new: Tensor) -> Tensor:
        old = new[:, :, :0] if past is None else past
        old = padded(old, [(0, room - old.shape[2]), (0, 0)]).masked_fill((keys >= before)[:, None, :, None], 0)
        return old.scatter(2, places[:, None, :, None].expand(new.shape), new)

    k, v = cache(past_key, k), cache(past_value, v)
    age = places[:, None, :, None] - keys[:total]
    visible = (
        (age >= 0) & (keys[:total] < lengths[:, None, None]) & ((age < local_window_size) | (local_window_size < 0))
    )
    mask = torch.where(visible, q.new_zeros(()) if bias is None else bias[..., :total], -math.inf)
    if not softcap:
        return _joined(_attend(q, k[:, :, :total], v[:, :, :total], mask, scale or None)), k, v
    each_k, each_v = (x[:, :, :total].repeat_interleave(num_heads // kv_num_heads, 1) for x in (k, v))
    scores = softcap * (q @ each_k.mT * ((scale or q.shape[3] ** -0.5) / softcap)).tanh()
    return _joined((scores + mask).softmax(-1).nan_to_num(0) @ each_v), k, v
