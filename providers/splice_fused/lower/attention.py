"""The attention and rotary-embedding operators: the standard's, and onnxruntime's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from splice import AttentionForm, Unsupported, check_attention, read_attention
from splice_fused import primitives as p
from splice_fused.expr import RESULT, Expr
from splice_fused.lower.builder import Builder, constant, number, require, require_broadcast, require_shape
from splice_fused.lower.index import position, scatter_rows
from splice_fused.lower.products import matmul
from splice_fused.lower.rows import rms_normalization
from splice_fused.lower.rules import MICROSOFT, rule
from splice_fused.primitives import Tensor
from splice_fused.sizes import Size, fixed, product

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


def _attend(
    b: Builder, q: Tensor, k: Tensor, v: Tensor, scores: Expr, zeroed: Any = "never", ends: Tensor | None = None
) -> Tensor:
    require(len(q.shape) == len(k.shape) == len(v.shape) == 4, "Q, K and V must have four axes")
    if product(q.shape) * product(k.shape) == 0:
        raise Unsupported("no kernel for attention over nothing")
    require_shape(k, q.shape[0], *v.shape[1:3], q.shape[3])
    require(v.shape[0] == q.shape[0] and q.shape[1] % k.shape[1] == 0, "Q and V differ in their batch or heads")
    for tensor in scores.loads():
        require_broadcast(tensor, (*q.shape[:3], k.shape[2]))
    return b.add(p.Attention([q, k, v], Tensor((*q.shape[:3], v.shape[3]), "float32"), scores, zeroed, ends))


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


def _table_rows(b: Builder, positions: Tensor, table: Tensor) -> Tensor:
    """The positions, with a row that the kernel refuses in place of a negative one, which would count from the end."""
    require(positions.dtype in ("int64", "int32"), f"its positions must be integers, but are {positions.dtype}")
    at = positions.load().cast("int64")
    return b.map((at < 0).where(b.size(table.shape[0]), at), positions.shape)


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
        _table_rows(b, ids, rotation.cos),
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


class _Cache(NamedTuple):
    """Keys or values."""

    rows: Tensor
    """Those to attend to."""
    places: Expr
    """Their places in the sequence, as int32. An empty row's is beyond the sequence's end."""
    present: Tensor


def _row_numbers(b: Builder, like: Tensor, room: Size, rows: Expr) -> Tensor:
    """The numbers of rows of each head in a cache with that many for a head, when it is seen as one matrix."""
    heads = b.reshape(b.count(product(like.shape[:2])).payload, (*like.shape[:2], 1, 1)).load()
    return b.map(heads * b.size(room) + rows)


def _appended(b: Builder, past: Tensor | None, new: Tensor, before: Expr, total: Size) -> _Cache:
    """The cache with the new rows after each sequence's past, and zeros after those.

    A past that may be overwritten, and has the room, keeps what it has after them.
    """
    batch, heads, count, size = new.shape
    kept = past.shape[2] if past and len(past.shape) == 4 else 0
    in_place = past in b.overwritable and kept >= total
    room = kept if in_place or total < kept else total
    shape = (batch, heads, room, size)
    old = past if past and in_place else b.full(0, shape)
    if past:
        require_shape(past, batch, heads, kept, size)
    if past and not in_place:
        old = b.padded(b.map((b.count(kept, 1) < before).where(past.load(), 0), past.shape), 2, 0, room - kept)
    misfit = (before < 0).apply("or", b.size(kept) < before)  # It gets a place that the kernel refuses.
    places = b.map(misfit.where(b.size(room), before + b.count(count, 1)), (batch, 1, count, 1))
    rows = _row_numbers(b, new, room, position(b, places, room))
    present = b.reshape(scatter_rows(b, b.reshape(old, (product(shape[:3]), size)), rows, new), shape)
    return _Cache(b.slice(present, 2, 0, total), b.count(total, dtype="int32"), present)


def _shared(b: Builder, past: Tensor | None, new: Tensor, before: Expr, lengths: Expr, total: Size) -> _Cache:
    """A cache that another layer has filled, with zeros after each sequence. `new` has no rows."""
    require(past is not None and len(past.shape) == 4, "without new keys, it needs a past")
    assert past
    kept = past.shape[2]
    require_shape(past, *new.shape[:2], kept, new.shape[3])
    room = total if total >= kept else kept
    # A length that does not fit is, or is made, a place that the kernel refuses.
    ends = position(b, b.map((before < 0).where(b.size(kept + 1), lengths)), kept + 1)
    rows = b.map((b.count(kept, 1) < b.map(ends).load()).where(past.load(), 0), past.shape)
    present = b.padded(rows, 2, 0, room - kept)
    return _Cache(b.slice(present, 2, 0, total), b.count(total, dtype="int32"), present)


def _rolled(b: Builder, past: Tensor, new: Tensor, before: Expr, lengths: Expr, window: int) -> _Cache:
    """A rolling cache. Queries attend to the old rows and the new ones, from which the next cache is then picked."""
    batch, heads, count, size = new.shape
    room = past.shape[2]
    require_shape(past, batch, heads, room, size)
    capacity, gap = b.size(room), b.size(room - window + 1)
    first, next_first = (
        b.map(((n - capacity).apply("max", 0) + gap - 1) / gap * gap).load() for n in (before, lengths)
    )
    rows = b.concat([b.map((first + b.count(room, 1) < before).where(past.load(), 0), past.shape), new], 2)
    numbers = b.count(room + count)
    old = (first + numbers < before).where(first + numbers, lengths)
    places = b.map((numbers < capacity).where(old, before + numbers - capacity).cast("int32"))
    kept = next_first + b.count(room, 1)
    sources = (kept < lengths).where((kept < before).where(kept - first, capacity + kept - before), 0)
    checked = position(b, b.map((before < 0).where(b.size(room + count), sources)), room + count)
    picked = b.gather(b.reshape(rows, (product(rows.shape[:3]), size)), _row_numbers(b, new, room + count, checked))
    present = b.map((kept < lengths).where(b.reshape(picked, past.shape).load(), 0), past.shape)
    return _Cache(rows, places.load(), present)


def _bias_of_rows(b: Builder, bias: Tensor, places: Expr, lengths: Expr) -> Expr:
    """The columns of a bias that belong to the rows of a rolling cache."""
    *lines, width = bias.shape
    starts = b.reshape(b.count(product(lines)).payload, (*lines, 1)).load() * b.size(width)
    columns = position(b, b.map((places < lengths).where(places, 0)), width)
    return b.gather(b.reshape(bias, (product(bias.shape),)), b.map(starts + columns)).load()


def _turned(b: Builder, form: AttentionForm, q: Tensor, k: Tensor, places: Tensor, first_prompt: bool) -> list[Tensor]:
    """Q and the new keys, normalised and turned. `places` is [batch, token]."""
    parts = [q, k]
    for i, (weights, epsilon) in enumerate(form.norms):
        parts[i] = rms_normalization(b, parts[i], weights, axis=-1, epsilon=epsilon)
    if not (rotation := form.rotation):
        return parts
    at = rotation.positions or places
    if rotation.positions and first_prompt:
        require(product(at.shape) > 0, "its position_ids are empty")
        at = b.map(places.load() + b.scalar(b.slice(b.reshape(at, (product(at.shape),)), 0, 0, 1)))
    at = _table_rows(b, at, rotation.cos)
    cos, sin = b.gather(rotation.cos, at), b.gather(rotation.sin, at)
    return [_rotated(b, x, cos, sin, rotation.pairs, rotation.interleaved) if x.shape[2] != 0 else x for x in parts]


_check_group_query = partial(check_attention, sinks=False, extras=("bidirectional", "rolling", "norms"))


@rule("GroupQueryAttention", domain=MICROSOFT, sizes=[6], outputs=3, check=_check_group_query)
def group_query_attention(b: Builder, *inputs: Tensor | None, **attributes: Any) -> list[Tensor]:
    form = read_attention("GroupQueryAttention", inputs, attributes)
    q, k, v = _unpacked(b, form)
    batch, _, count, _ = q.shape
    shared = k.shape[2] != count
    if shared:
        require(k.shape[2] == 0, "it needs a key for each query, or none")
        if form.rolling:
            raise Unsupported("no kernel for a rolling cache without a key for each query")
    require(product(form.last_positions.shape) == batch, "it needs one length for each sequence")
    require(product(form.total_length.shape) == 1, "its total length is wrong")
    (total,) = b.sizes(form.total_length)
    require(total >= count, "its total length is wrong")
    lengths = b.reshape(form.last_positions, (batch, 1, 1, 1)).load().cast("int64") + 1
    first_prompt = count == total  # It is padded on the right.
    before = lengths - b.size(count)
    if first_prompt:  # A length that does not fit gets a start that the kernel refuses.
        before = (lengths < 0).apply("or", b.size(count) < lengths).where(lengths.like(-1), 0)
    places = b.map(before + b.count(count, 1), (batch, 1, count, 1))
    q, k = _turned(b, form, q, k, b.reshape(places, (batch, count)), first_prompt)

    def cached(past: Tensor, new: Tensor) -> _Cache:
        if form.rolling:
            return _rolled(b, past, new, before, lengths, form.window or 1)
        return _shared(b, past, new, before, lengths, total) if shared else _appended(b, past, new, before, total)

    keys, values = cached(form.past_key, k), cached(form.past_value, v)
    own, ends = b.map(places.load().cast("int32")).load(), b.map(lengths.cast("int32")).load()
    scores = _scaled(q, form.scale)
    if form.softcap:
        scores = (scores / number(form.softcap)).apply("tanh") * number(form.softcap)
    if bias := form.attention_bias:
        require(len(bias.shape) == 4 and bias.shape[3] >= total, "its bias is shorter than the keys")
        scores += _bias_of_rows(b, bias, keys.places, ends) if form.rolling else b.slice(bias, 3, 0, total).load()
    visible = keys.places < ends
    if form.causal:
        visible = (own < keys.places).apply("not").apply("and", visible)
    if form.window is not None:
        visible = visible.apply("and", own - keys.places < min(form.window, 2**31 - 1))
    limits = None
    if not form.rolling:
        limits = b.reshape(b.map((own + 1).apply("min", ends) if form.causal else ends, places.shape), (batch, count))
    y = _attend(b, q, keys.rows, values.rows, visible.where(scores, -math.inf), "masked", limits)
    return [_joined(b, y), keys.present, values.present]
