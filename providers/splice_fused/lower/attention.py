"""The attention and rotary-embedding operators: the standard's, and onnxruntime's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from splice import Unsupported
from splice_fused import primitives as p
from splice_fused.expr import RESULT, Expr
from splice_fused.lower.builder import Builder, constant, number, require, require_broadcast, require_shape, with_absent
from splice_fused.lower.index import position, scatter_rows
from splice_fused.lower.products import matmul
from splice_fused.lower.rules import MICROSOFT, at_most, rule
from splice_fused.primitives import Tensor
from splice_fused.sizes import Size, fixed, larger, product

_LOWEST = float(np.finfo(np.float32).min)


def _heads(b: Builder, x: Tensor, count: int) -> Tensor:
    """[batch, position, hidden] as [batch, head, position, size]."""
    require(len(x.shape) == 3 and count > 0 and x.shape[2] % count == 0, f"{list(x.shape)} does not hold {count} heads")
    return b.transpose(b.reshape(x, (*x.shape[:2], count, x.shape[2] // count)), (0, 2, 1, 3))


def _joined(b: Builder, x: Tensor) -> Tensor:
    batch, heads, positions, size = x.shape
    return b.reshape(b.transpose(x, (0, 2, 1, 3)), (batch, positions, heads * size))


def _split(b: Builder, x: Tensor, axis: int, sizes: Sequence[Size]) -> list[Tensor]:
    require(sum(sizes) == x.shape[axis] and all(size > 0 for size in sizes), f"{sizes} do not split {list(x.shape)}")
    return [b.slice(x, axis, sum(sizes[:i]), size) for i, size in enumerate(sizes)]


def _scaled(q: Tensor, scale: float | None) -> Expr:
    return RESULT * number(scale or 1 / math.sqrt(max(fixed(q.shape[-1]), 1)))


def _attend(b: Builder, q: Tensor, k: Tensor, v: Tensor, scores: Expr, zeroed: Any = "never") -> Tensor:
    require(len(q.shape) == len(k.shape) == len(v.shape) == 4, "Q, K and V must have four axes")
    if product(q.shape) * product(k.shape) == 0:
        raise Unsupported("no kernel for attention over nothing")
    require_shape(k, q.shape[0], *v.shape[1:3], q.shape[3])
    require(v.shape[0] == q.shape[0] and q.shape[1] % k.shape[1] == 0, "Q and V differ in their batch or heads")
    for tensor in scores.loads():
        require_broadcast(tensor, (*q.shape[:3], k.shape[2]))
    return b.add(p.Attention([q, k, v], Tensor((*q.shape[:3], v.shape[3]), "float32"), scores, zeroed))


def _ahead(b: Builder, queries: Size, keys: Size, offset: Size) -> Expr:
    """Whether a key comes after the query."""
    return b.count(queries, 1, offset, "int32") < b.count(keys, dtype="int32")


@rule("Attention", outputs=3, check=at_most(6))
def attention(
    b: Builder,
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
) -> list[Tensor]:
    if flat := len(q.shape) == 3:
        q, k, v = _heads(b, q, q_num_heads), _heads(b, k, kv_num_heads), _heads(b, v, kv_num_heads)
    require(len(q.shape) == len(k.shape) == 4, "Q and K must have three or four axes")
    scores, new = _scaled(q, scale) if scale != 0 else RESULT * 0, k.shape[2]
    if past_key and past_value:
        k, v = b.concat([past_key, k], 2), b.concat([past_value, v], 2)
    if mask:
        require(bool(mask.shape) and mask.shape[-1] <= k.shape[2], "its mask is longer than the keys")
        bias = mask.load().where(RESULT.like(0), -math.inf) if mask.dtype == "bool" else mask.load().cast("float32")
        hidden = constant(np.array(-np.inf, np.float32))
        missing = k.shape[2] - mask.shape[-1]
        scores += bias if missing == 0 else b.padded(b.map(bias), len(mask.shape) - 1, 0, missing, hidden).load()
    if is_causal:
        scores += _ahead(b, q.shape[2], k.shape[2], k.shape[2] - new).where(RESULT.like(-math.inf), 0)
    y = _attend(b, q, k, v, scores, "masked")
    return [_joined(b, y) if flat else y, k, v]


def _rotated(b: Builder, x: Tensor, cos: Tensor, sin: Tensor, pairs: Size, interleaved: int) -> Tensor:
    """[batch, head, position, size] by angles of [batch, position, pairs or more]."""
    require(len(x.shape) == 4 and len(cos.shape) == 3 and cos.shape == sin.shape, "its angles do not have three axes")
    require(pairs > 0 and pairs <= cos.shape[2] and 2 * pairs <= x.shape[3], "its angles do not match the heads")
    angles = [b.reshape(b.slice(each, 2, 0, pairs), (each.shape[0], 1, each.shape[1], pairs)) for each in (cos, sin)]
    first, second = (b.slice(x, 3, *((i, pairs, 2) if interleaved else (i * pairs, pairs, 1))) for i in (0, 1))
    require_broadcast(angles[0], first.shape)
    c, s, u, v = (each.load() for each in (*angles, first, second))
    halves = [b.map(u * c - v * s, first.shape), b.map(u * s + v * c, first.shape)]
    if interleaved:
        halves = [b.reshape(b.concat([b.reshape(h, (*h.shape, 1)) for h in halves], 4), (*x.shape[:3], 2 * pairs))]
    return b.concat(halves + [b.slice(x, 3, 2 * pairs, x.shape[3] - 2 * pairs)] * (2 * pairs != x.shape[3]), 3)


@rule("RotaryEmbedding")
def rotary_embedding(
    b: Builder,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = x if len(x.shape) == 4 else _heads(b, x, num_heads)
    cos, sin = (b.gather(cos, ids), b.gather(sin, ids)) if ids else (cos, sin)
    y = _rotated(b, heads, cos, sin, (rotary_embedding_dim or heads.shape[3]) // 2, interleaved)
    return y if len(x.shape) == 4 else _joined(b, y)


@rule("RotaryEmbedding", domain=MICROSOFT)
def microsoft_rotary_embedding(
    b: Builder,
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
    require(len(x.shape) in (3, 4) and len(cos.shape) == 2 and cos.shape[1] > 0, "its inputs have the wrong ranks")
    if len(ids.shape) < 2 or ids.shape[1] != x.shape[-2]:  # Only the first position is given.
        ids = b.map(b.scalar(ids) + b.count(x.shape[-2]), (1, x.shape[-2]))
    turned, heads = rotary_embedding_dim or 2 * fixed(cos.shape[1]), num_heads
    heads = heads or (fixed(x.shape[2] // turned) if len(x.shape) == 3 else 0)
    return rotary_embedding(b, x, cos, sin, ids, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=turned)


def _masked(
    b: Builder, q: Tensor, total: Size, mask: Tensor | None, bias: Tensor | None, settings: tuple[float, float, int]
) -> Expr:
    """`mask` holds lengths, ends and then starts, or flags."""
    (scale, filler, causal), (batch, _, queries, _), extra = settings, q.shape, None
    if mask and len(mask.shape) == 1:
        require(mask.shape[0] in (batch, 2 * batch), "its mask must hold one or two numbers for each sequence")
        keys = b.count(total, dtype=mask.dtype)
        ends, starts = (
            b.reshape(b.slice(mask, 0, at, batch), (batch, 1, 1, 1)).load() for at in (0, mask.shape[0] - batch)
        )
        visible = keys < ends if mask.shape[0] == batch else (keys < ends).apply("and", (keys < starts).apply("not"))
        extra = b.map(visible.where(RESULT.like(0), number(filler))).load()
    elif mask:
        require(len(mask.shape) in (2, 3), "its mask has too many axes")
        flags = b.reshape(mask, (mask.shape[0], *[1] * (4 - len(mask.shape)), *mask.shape[1:])).load()
        extra = b.map((flags.like(0) < flags).where(RESULT.like(0), number(filler))).load()
    if causal:
        extra = _ahead(b, queries, total, larger(total - queries, 0)).where(RESULT.like(_LOWEST), extra or 0)
    if bias:
        extra = bias.load() if extra is None else extra + bias.load()
    return _scaled(q, scale) if extra is None else _scaled(q, scale) + extra


@rule("Attention", domain=MICROSOFT, outputs=2, check=at_most(6))
def packed_attention(
    b: Builder,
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
) -> list[Tensor]:
    require(len(x.shape) == 3 and len(weights.shape) == 2, "its input must have three axes, and its weights two")
    projected = matmul(b, x, weights)
    if bias:
        require_shape(bias, weights.shape[1])
        projected = b.map(projected.load() + bias.load())
    q, k, v = (
        _heads(b, part, num_heads) for part in _split(b, projected, 2, qkv_hidden_sizes or [weights.shape[1] // 3] * 3)
    )
    if past:
        require(len(past.shape) == 5 and past.shape[0] == 2, "its past must hold keys and values")
        k, v = (b.concat([b.reshape(b.slice(past, 0, i, 1), past.shape[1:]), new], 2) for i, new in enumerate((k, v)))
    scores = _masked(b, q, k.shape[2], mask, attention_bias, (scale, mask_filter_value, unidirectional))
    y = _joined(b, _attend(b, q, k, v, scores))
    return [y] if num_outputs == 1 else [y, b.concat([b.reshape(each, (1, *each.shape)) for each in (k, v)], 0)]


@rule("MultiHeadAttention", domain=MICROSOFT, outputs=3, check=at_most(8))
def multi_head_attention(
    b: Builder,
    *inputs: Any,
    num_heads: int,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
    scale: float = 0,
) -> list[Tensor]:
    bias, mask, attention_bias, past_key, past_value = with_absent(inputs, 8)[3:]
    parts = [x for x in inputs[:3] if x]
    if len(parts) < 3 or len(parts[0].shape) != 3:
        raise Unsupported("no kernel for packed queries, keys and values")
    if bias:
        require(len(bias.shape) == 1, "its bias must be a vector")
        shifts = _split(b, bias, 0, [width := parts[0].shape[2], width, bias.shape[0] - 2 * width])
        parts = [b.map(x.load() + s.load()) if len(x.shape) == 3 else x for x, s in zip(parts, shifts, strict=True)]
    q, k, v = (x if len(x.shape) == 4 else _heads(b, x, num_heads) for x in parts)
    if past_key and past_value:
        k, v = b.concat([past_key, k], 2), b.concat([past_value, v], 2)
    scores = _masked(b, q, k.shape[2], mask, attention_bias, (scale, mask_filter_value, unidirectional))
    return [_joined(b, _attend(b, q, k, v, scores)), k, v]


@rule("GroupQueryAttention", domain=MICROSOFT, sizes=[6], outputs=3, check=at_most(11))
def group_query_attention(
    b: Builder,
    *inputs: Any,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
) -> list[Tensor]:
    query, key, value, past_key, past_value, last, total_length, cos, sin, ids, bias = with_absent(inputs, 11)
    if key and value:
        q, k, v = _heads(b, query, num_heads), _heads(b, key, kv_num_heads), _heads(b, value, kv_num_heads)
    else:
        q, k, v = _split(b, _heads(b, query, num_heads + 2 * kv_num_heads), 1, [num_heads, kv_num_heads, kv_num_heads])
    batch, _, count, _ = q.shape
    require(bool(last and total_length) and product(last.shape) == batch, "it needs one length for each sequence")
    require(
        product(total_length.shape) == 1 and (total := b.sizes(total_length)[0]) >= count, "its total length is wrong"
    )
    kept = past_key.shape[2] if past_key and len(past_key.shape) == 4 else 0
    room = total if total >= kept else kept
    lengths = b.reshape(last, (batch, 1, 1, 1)).load().cast("int64") + 1
    before = lengths * 0 if count == total else lengths - b.size(count)  # A first prompt is padded on the right.
    onward = before + b.count(count, 1)
    places = b.map((onward < 0).where(b.size(room), onward), (batch, 1, count, 1))
    if do_rotary and cos and sin:
        at = ids or b.reshape(places, (batch, count))
        q, k = (_rotated(b, x, b.gather(cos, at), b.gather(sin, at), cos.shape[-1], rotary_interleaved) for x in (q, k))
    heads = b.reshape(b.count(batch * kv_num_heads).payload, (batch, kv_num_heads, 1, 1)).load()
    rows = b.map(heads * b.size(room) + position(b, places, room))

    def cache(past: Tensor | None, new: Tensor) -> Tensor:
        shape = (batch, kv_num_heads, room, new.shape[3])
        old = b.full(0, shape)
        if past:
            require_shape(past, *shape[:2], kept, shape[3])
            old = b.padded(b.map((b.count(kept, 1) < before).where(past.load(), 0), past.shape), 2, 0, room - kept)
        return b.reshape(scatter_rows(b, b.reshape(old, (product(shape[:3]), shape[3])), rows, new), shape)

    k, v = cache(past_key, k), cache(past_value, v)
    scores = _scaled(q, scale)
    scores = (scores / number(softcap)).apply("tanh") * number(softcap) if softcap else scores
    if bias:
        require(len(bias.shape) == 4 and bias.shape[3] >= total, "its bias is shorter than the keys")
        scores += b.slice(bias, 3, 0, total).load()
    keys, own = b.count(total, dtype="int32"), b.map(places.load().cast("int32")).load()
    visible = (own < keys).apply("not").apply("and", keys < b.map(lengths.cast("int32")).load())
    visible = (
        visible.apply("and", own - keys < min(local_window_size, 2**31 - 1)) if local_window_size >= 0 else visible
    )
    y = _attend(b, q, b.slice(k, 2, 0, total), b.slice(v, 2, 0, total), visible.where(scores, -math.inf), "masked")
    return [_joined(b, y), k, v]
