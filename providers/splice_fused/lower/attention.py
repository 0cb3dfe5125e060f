"""The attention and rotary-embedding operators: the standard's, and onnxruntime's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from splice import AttentionForm, Unsupported, check_attention, read_attention
from splice_fused import primitives as p
from splice_fused.expr import RESULT, Expr
from splice_fused.lower.builder import Builder, constant, number, require, require_broadcast, require_shape
from splice_fused.lower.index import position, scatter_rows
from splice_fused.lower.products import matmul
from splice_fused.lower.rules import MICROSOFT, rule
from splice_fused.primitives import Tensor
from splice_fused.sizes import Size, fixed, product

_LOWEST = float(np.finfo(np.float32).min)
_without_sinks = partial(check_attention, sinks=False)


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


@rule("Attention", outputs=3, max_inputs=6)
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
    flat = len(q.shape) == 3
    if flat:
        q, k, v = _heads(b, q, q_num_heads), _heads(b, k, kv_num_heads), _heads(b, v, kv_num_heads)
    require(len(q.shape) == len(k.shape) == 4, "Q and K must have three or four axes")
    scores = _scaled(q, scale) if scale != 0 else RESULT * 0
    new = k.shape[2]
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
    """Turn x, [batch, head, position, size], by angles of [batch, position, pairs or more]."""
    require(len(x.shape) == 4 and len(cos.shape) == 3 and cos.shape == sin.shape, "its angles do not have three axes")
    require(pairs > 0 and pairs <= cos.shape[2] and 2 * pairs <= x.shape[3], "its angles do not match the heads")
    angles = [b.reshape(b.slice(each, 2, 0, pairs), (each.shape[0], 1, each.shape[1], pairs)) for each in (cos, sin)]
    first, second = (b.slice(x, 3, *((i, pairs, 2) if interleaved else (i * pairs, pairs, 1))) for i in (0, 1))
    require_broadcast(angles[0], first.shape)
    c, s, u, v = (each.load() for each in (*angles, first, second))
    halves = [b.map(u * c - v * s, first.shape), b.map(u * s + v * c, first.shape)]
    if interleaved:
        halves = [b.reshape(b.concat([b.reshape(h, (*h.shape, 1)) for h in halves], 4), (*x.shape[:3], 2 * pairs))]
    rest = [b.slice(x, 3, 2 * pairs, x.shape[3] - 2 * pairs)] if 2 * pairs != x.shape[3] else []
    return b.concat([*halves, *rest], 3)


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


@rule("RotaryEmbedding", domain=MICROSOFT, check=check_attention)
def microsoft_rotary_embedding(b: Builder, *inputs: Tensor, **attributes: Any) -> Tensor:
    form = read_attention("RotaryEmbedding", inputs, attributes)
    x, rotation = form.query, form.rotation
    assert rotation
    ids = rotation.positions or b.map(b.scalar(rotation.start) + b.count(x.shape[-2]), (1, x.shape[-2]))
    return rotary_embedding(
        b,
        x,
        rotation.cos,
        rotation.sin,
        ids,
        interleaved=rotation.interleaved,
        num_heads=fixed(form.heads) if len(x.shape) == 3 else 0,
        rotary_embedding_dim=2 * fixed(rotation.pairs),
    )


def _unpacked(b: Builder, form: AttentionForm) -> list[Tensor]:
    """Q, K and V, each as [batch, head, position, size]."""
    counts = form.heads, form.kv_heads, form.kv_heads
    if form.packing == "projected":
        projected = matmul(b, form.query, form.weights)
        if form.bias:
            require_shape(form.bias, form.weights.shape[1])
            projected = b.map(projected.load() + form.bias.load())
        parts = _split(b, projected, 2, [stop - start for start, stop in filter(None, form.columns)])
        return [_heads(b, part, form.heads) for part in parts]
    if form.packing == "concatenated":
        return _split(b, _heads(b, form.query, sum(counts)), 1, counts)
    if form.packing != "separate" or len(form.query.shape) == 4:
        raise Unsupported("no kernel for packed queries, keys and values")
    parts = [form.query, form.key, form.value]
    for i, columns in enumerate(form.columns):
        if columns:
            start, stop = columns
            require(start < stop <= form.bias.shape[0], "its bias does not cover the queries, keys and values")
            parts[i] = b.map(parts[i].load() + b.slice(form.bias, 0, start, stop - start).load())
    return [x if len(x.shape) == 4 else _heads(b, x, count) for x, count in zip(parts, counts, strict=True)]


def _visible(b: Builder, form: AttentionForm, batch: Size, total: Size) -> Expr:
    """Whether the mask shows a key, for [batch, head, query, key]."""
    mask: Tensor = form.mask
    if form.mask_form in ("keys", "pairs"):
        flags = b.reshape(mask, (mask.shape[0], *[1] * (4 - len(mask.shape)), *mask.shape[1:])).load()
        return flags.like(0) < flags

    def per_sequence(start: Size) -> Expr:
        return b.reshape(b.slice(mask, 0, start, batch), (batch, 1, 1, 1)).load()

    keys = b.count(total, dtype=mask.dtype)
    visible = keys < per_sequence(0)
    if form.mask_form == "ends_and_starts":
        visible = visible.apply("and", (keys < per_sequence(batch)).apply("not"))
    return visible


def _attend_masked(b: Builder, form: AttentionForm, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    queries, total = q.shape[2], k.shape[2]
    extra = None
    if form.mask_form:
        extra = b.map(_visible(b, form, q.shape[0], total).where(RESULT.like(0), number(form.mask_filler))).load()
    if form.causal:
        ahead = _ahead(b, queries, total, form.past_length)
        if total - form.past_length != queries:
            is_before_last = b.count(queries, 1, 1 - queries, "int32") < 0
            ahead = is_before_last.where(ahead, ahead.like(0))
        extra = ahead.where(RESULT.like(_LOWEST), extra or 0)
    if form.attention_bias:
        extra = form.attention_bias.load() if extra is None else extra + form.attention_bias.load()
    scores = _scaled(q, form.scale)
    return _joined(b, _attend(b, q, k, v, scores if extra is None else scores + extra))


@rule("Attention", domain=MICROSOFT, outputs=2, check=check_attention)
def packed_attention(b: Builder, *inputs: Tensor | None, num_outputs: int, **attributes: Any) -> list[Tensor]:
    form = read_attention("Attention", inputs, attributes)
    q, k, v = _unpacked(b, form)
    if past := form.past:
        k, v = (b.concat([b.reshape(b.slice(past, 0, i, 1), past.shape[1:]), new], 2) for i, new in enumerate((k, v)))
    y = _attend_masked(b, form, q, k, v)
    return [y] if num_outputs == 1 else [y, b.concat([b.reshape(each, (1, *each.shape)) for each in (k, v)], 0)]


@rule("MultiHeadAttention", domain=MICROSOFT, outputs=3, check=check_attention)
def multi_head_attention(b: Builder, *inputs: Tensor | None, **attributes: Any) -> list[Tensor]:
    form = read_attention("MultiHeadAttention", inputs, attributes)
    q, k, v = _unpacked(b, form)
    if form.past_key:
        k, v = b.concat([form.past_key, k], 2), b.concat([form.past_value, v], 2)
    return [_attend_masked(b, form, q, k, v), k, v]


@rule("GroupQueryAttention", domain=MICROSOFT, sizes=[6], outputs=3, check=_without_sinks)
def group_query_attention(b: Builder, *inputs: Tensor | None, **attributes: Any) -> list[Tensor]:
    form = read_attention("GroupQueryAttention", inputs, attributes)
    q, k, v = _unpacked(b, form)
    batch, _, count, _ = q.shape
    if k.shape[2] != count:
        raise Unsupported("no kernel for GroupQueryAttention without a key for each query")
    require(product(form.last_positions.shape) == batch, "it needs one length for each sequence")
    require(product(form.total_length.shape) == 1, "its total length is wrong")
    (total,) = b.sizes(form.total_length)
    require(total >= count, "its total length is wrong")
    kept = form.past_key.shape[2] if form.past_key and len(form.past_key.shape) == 4 else 0
    room = total if total >= kept else kept
    lengths = b.reshape(form.last_positions, (batch, 1, 1, 1)).load().cast("int64") + 1
    before = lengths * 0 if count == total else lengths - b.size(count)  # A first prompt is padded on the right.
    onward = before + b.count(count, 1)
    places = b.map((onward < 0).where(b.size(room), onward), (batch, 1, count, 1))
    if rotation := form.rotation:
        at = rotation.positions or b.reshape(places, (batch, count))
        q, k = (
            _rotated(b, x, b.gather(rotation.cos, at), b.gather(rotation.sin, at), rotation.pairs, rotation.interleaved)
            for x in (q, k)
        )
    heads = b.reshape(b.count(batch * form.kv_heads).payload, (batch, form.kv_heads, 1, 1)).load()
    rows = b.map(heads * b.size(room) + position(b, places, room))

    def cache(past: Tensor | None, new: Tensor) -> Tensor:
        shape = (batch, form.kv_heads, room, new.shape[3])
        old = b.full(0, shape)
        if past:
            require_shape(past, *shape[:2], kept, shape[3])
            old = b.padded(b.map((b.count(kept, 1) < before).where(past.load(), 0), past.shape), 2, 0, room - kept)
        return b.reshape(scatter_rows(b, b.reshape(old, (product(shape[:3]), shape[3])), rows, new), shape)

    k, v = cache(form.past_key, k), cache(form.past_value, v)
    scores = _scaled(q, form.scale)
    if form.softcap:
        scores = (scores / number(form.softcap)).apply("tanh") * number(form.softcap)
    if bias := form.attention_bias:
        require(len(bias.shape) == 4 and bias.shape[3] >= total, "its bias is shorter than the keys")
        scores += b.slice(bias, 3, 0, total).load()
    keys, own = b.count(total, dtype="int32"), b.map(places.load().cast("int32")).load()
    visible = (own < keys).apply("not").apply("and", keys < b.map(lengths.cast("int32")).load())
    if form.window is not None:
        visible = visible.apply("and", own - keys < min(form.window, 2**31 - 1))
    y = _attend(b, q, b.slice(k, 2, 0, total), b.slice(v, 2, 0, total), visible.where(scores, -math.inf), "masked")
    return [_joined(b, y), k, v]
