"""Attention and rotary embeddings. `splice.read_attention` says what their inputs and attributes mean."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from splice.errors import InvalidArgument
from splice.operators.attention import AttentionForm, read_attention, undescribed
from splice.operators.contrib.builder import Builder, NoBody, Term
from splice.operators.contrib.norms import rows_of
from splice.operators.contrib.schema import FLOAT, FLOATS_TO_32, INT, INTS, ContribSchema

_FLOAT32, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def _read(op_type: str, inputs: Sequence[Term | None], attributes: Mapping[str, Any]) -> AttentionForm:
    if undescribed(op_type, inputs, attributes) or any(x and x.shape is None for x in inputs):
        raise NoBody
    try:
        return read_attention(op_type, inputs, attributes)
    except InvalidArgument:  # The shapes are wrong, or too little is known of them.
        raise NoBody from None


def _heads(b: Builder, x: Term, count: int, width: int) -> Term:
    """[batch, token, hidden] as [batch, head, token, size]."""
    if not 0 < count <= width:
        raise NoBody
    return b.op("Transpose", b.op("Reshape", x, shape=[0, 0, count, width // count]), perm=[0, 2, 1, 3])


def _joined(b: Builder, x: Term, width: int) -> Term:
    return b.op("Reshape", b.op("Transpose", x, perm=[0, 2, 1, 3]), shape=[0, 0, width])


def _size(b: Builder, x: Term, axis: int) -> Term:
    return b.op("Gather", b.op("Shape", x), b.constant(axis, _INT64))


def _count(b: Builder, length: Term) -> Term:
    return b.op("Range", b.constant(0, _INT64), length, b.constant(1, _INT64))


def _visible(b: Builder, form: AttentionForm, keys: Term) -> Term:
    """The keys that the mask shows, for [batch, head, query, key]."""
    if form.mask_form in ("keys", "pairs"):
        flags = b.op("Unsqueeze", form.mask, axes=[1, 2] if form.mask_form == "keys" else [1])
        shown = b.op("Greater", flags, b.constant(0, flags.dtype))
        if form.mask_form == "pairs":
            return shown
        return b.op("Or", shown, b.op("Equal", _size(b, form.mask, 1), b.constant(1, _INT64)))  # One column is no mask.
    numbers = b.op("Unsqueeze", form.mask.cast(_INT64), axes=[1, 2, 3])
    batch = _size(b, form.query, 0)
    sequences = _count(b, batch)
    # The mask's real length tells whether it has starts. The names of its sizes may be used loosely.
    has_starts = b.op("Equal", _size(b, form.mask, 0), batch * 2).cast(_INT64)
    starts = b.op("Gather", numbers, sequences + batch * has_starts) * has_starts
    before_end = b.op("Less", keys, b.op("Gather", numbers, sequences))
    return b.op("And", before_end, b.op("Not", b.op("Less", keys, starts)))


def _attend(b: Builder, form: AttentionForm, q: Term, k: Term, v: Term, widths: Sequence[int]) -> Term:
    scale = form.scale or (widths[0] // form.heads) ** -0.5
    scores = b.op("MatMul", q, b.op("Transpose", k, perm=[0, 1, 3, 2])) * scale
    total = _size(b, k, 2)
    keys = _count(b, total)
    extra = b.constant(0, _FLOAT32)
    if form.mask_form:
        extra = b.op("Where", _visible(b, form, keys), extra, b.constant(form.mask_filler, _FLOAT32))
    if form.causal:
        queries = _size(b, q, 2)
        past = form.past or form.past_key
        rows = _count(b, queries)
        is_last = b.op("Equal", rows, queries - b.constant(1, _INT64))
        places = b.op("Where", is_last, total, rows + _size(b, past, past.rank - 2) if past else rows)
        ahead = b.op("Less", b.op("Unsqueeze", places, axes=[1]), keys)
        extra = b.op("Where", ahead, b.constant(np.finfo(np.float32).min, _FLOAT32), extra)
    if form.attention_bias:
        extra += form.attention_bias.widened()
    if form.mask_form or form.causal or form.attention_bias:
        scores += extra
    return _joined(b, b.op("MatMul", b.op("Softmax", scores, axis=-1), v), widths[2])


def _attention(b: Builder, x: Term, weights: Term, *rest: Term | None, **attributes: Any) -> list[Term]:
    projected = b.op("MatMul", x.widened(), weights.widened())
    bias = rest[0] if rest else None
    return attend_projected(b, projected + bias.widened() if bias else projected, [x, weights, *rest], attributes)


def _assumed_valid(
    x: Term, weights: Term, bias: Term | None = None, mask: Term | None = None, past: Term | None = None, *rest: Any
) -> list[Any]:
    """Attention's inputs, with what the operator requires of their shapes in place of what inference left open."""
    x = x if x.shape else replace(x, shape=ir.Shape([None] * 3))
    assert x.shape
    if mask and mask.shape and mask.rank == 1 and not (isinstance(mask.shape[0], int) and isinstance(x.shape[0], int)):
        x = replace(x, shape=ir.Shape(["batch", *x.shape[1:]]))
        mask = replace(mask, shape=ir.Shape(["batch"]))  # `_visible` goes by its real length.
    if past and not (past.shape and isinstance(past.shape[0], int)):
        past = replace(past, shape=ir.Shape([2, *[None] * 4]))
    return [x, weights, bias and replace(bias, shape=bias.shape or ir.Shape([None])), mask, past, *rest]


def attend_projected(b: Builder, projected: Term, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Term]:
    """The outputs of an Attention node with these inputs, from its queries, keys and values side by side."""
    inputs[1].static_size(-1)  # The form divides it.
    form = _read("Attention", _assumed_valid(*inputs), attributes)
    columns = list(filter(None, form.columns))
    q, k, v = (
        _heads(b, b.op("Slice", projected, starts=[start], ends=[stop], axes=[2]), form.heads, stop - start)
        for start, stop in columns
    )
    if form.past:
        past_key, past_value = (b.op("Gather", form.past, b.constant(i, _INT64)).widened() for i in (0, 1))
        k, v = b.op("Concat", past_key, k, axis=2), b.op("Concat", past_value, v, axis=2)
    y = _attend(b, form, q, k, v, [stop - start for start, stop in columns])
    if 1 not in b.wanted:  # Keys and values of different widths cannot be stacked.
        return [y]
    return [y, b.op("Concat", b.op("Unsqueeze", k, axes=[0]), b.op("Unsqueeze", v, axes=[0]), axis=0)]


def _multi_head(b: Builder, *inputs: Term | None, **attributes: Any) -> list[Term]:
    form = _read("MultiHeadAttention", inputs, attributes)
    if form.packing != "separate" or form.query.rank != 3:
        raise NoBody
    parts, widths = [], []
    for x, columns in zip((form.query, form.key, form.value), form.columns, strict=True):
        width = x.static_size(2) if x.rank == 3 else form.heads * x.static_size(3)
        part = x.widened()
        if columns:
            part += b.op("Slice", form.bias, starts=[columns[0]], ends=[columns[0] + width]).widened()
        parts.append(_heads(b, part, form.heads, width) if x.rank == 3 else part)
        widths.append(width)
    q, k, v = parts
    if form.past_key:
        k = b.op("Concat", form.past_key.widened(), k, axis=2)
        v = b.op("Concat", form.past_value.widened(), v, axis=2)
    return [_attend(b, form, q, k, v, widths), k, v]


def _rotary(b: Builder, x: Term, positions: Term, cos: Term, sin: Term, **attributes: Any) -> Term:
    width = x.static_size(-1)
    cos.static_size(-1)  # The form compares it.
    form = _read("RotaryEmbedding", [x, positions, cos, sin], attributes)
    rotation = form.rotation
    assert rotation
    heads = x.widened() if x.rank == 4 else _heads(b, x.widened(), form.heads, width)
    size = width if x.rank == 4 else width // form.heads
    pairs = rotation.pairs
    if rotation.start:
        positions = b.op("Unsqueeze", _count(b, _size(b, heads, 2)) + rotation.start.scalar(), axes=[0])
    else:  # Too few positions fail here, and are not broadcast.
        positions = b.op("Reshape", positions, _size(b, heads, 2) * b.constant([0, 1], _INT64))
    places = b.op("Unsqueeze", positions, axes=[1])
    cos, sin = (_columns(b, rows_of(b, table, places), 0, pairs).widened() for table in (cos, sin))
    y = _rotated(b, heads, size, cos, sin, pairs, rotation.interleaved)
    return y if x.rank == 4 else _joined(b, y, width)


def _multimodal_rotary(
    b: Builder, x: Term, positions: Term, cos: Term, sin: Term, *, mrope_section: Sequence[int], **attributes: Any
) -> Term:
    width, turned = x.static_size(-1), attributes.get("rotary_embedding_dim")
    pairs = turned // 2 if turned else cos.static_size(1)
    count = 1 if x.rank == 4 else attributes.get("num_heads") or width // max(2 * pairs, 1)
    heads = x.widened() if x.rank == 4 else _heads(b, x.widened(), count, width)
    layout, size = attributes.get("mrope_layout", 0), width // count
    if len(mrope_section) != 3 or min(mrope_section) < 0 or not 0 < sum(mrope_section) == pairs <= size // 2:
        raise NoBody
    # For each pair, which of the three positions turns it.
    if layout == 0:
        streams = np.repeat([0, 1, 2], mrope_section)
    else:
        streams = np.array([i % 3 if i < 3 * mrope_section[i % 3] else 0 for i in range(pairs)])

    def angles(table: Term) -> Term:
        rows = _columns(b, rows_of(b, table, positions), 0, pairs).widened()  # [stream, batch, token, pair]
        time, height, across = (b.op("Gather", rows, b.constant(i, _INT64)) for i in range(3))
        spatial = b.op("Where", b.constant(streams == 1, ir.DataType.BOOL), height, across)
        mixed = b.op("Where", b.constant(streams == 0, ir.DataType.BOOL), time, spatial)
        return b.op("Unsqueeze", mixed * attributes.get("scale", 1.0), axes=[1])

    y = _rotated(b, heads, size, angles(cos), angles(sin), pairs, attributes.get("interleaved") == 1)
    return y if x.rank == 4 else _joined(b, y, width)


def _columns(b: Builder, x: Term, start: int, stop: int, step: int = 1) -> Term:
    return b.op("Slice", x, starts=[start], ends=[stop], axes=[3], steps=[step])


def _rotated(b: Builder, heads: Term, size: int, cos: Term, sin: Term, pairs: int, interleaved: bool) -> Term:
    """Turn [batch, head, token, size] by angles of [batch, 1, token, pairs]."""
    columns = partial(_columns, b)
    if interleaved:
        first, second = columns(heads, 0, 2 * pairs, 2), columns(heads, 1, 2 * pairs, 2)
    else:
        first, second = columns(heads, 0, pairs), columns(heads, pairs, 2 * pairs)
    parts = [first * cos - second * sin, first * sin + second * cos]
    if interleaved:
        paired = b.op("Concat", *(b.op("Unsqueeze", part, axes=[4]) for part in parts), axis=4)
        parts = [b.op("Reshape", paired, shape=[0, 0, 0, 2 * pairs])]
    if 2 * pairs < size:
        parts.append(columns(heads, 2 * pairs, size))
    return b.op("Concat", *parts, axis=3)


SCHEMAS = [
    ContribSchema(
        "Attention",
        "Self-attention whose queries, keys and values are input @ weights + bias.",
        inputs="input: T, weights: T, bias?: T, mask_index?: M, past?: T, attention_bias?: T, past_sequence_length?: M",
        outputs="output: T, present?: T",
        types={"T": FLOATS_TO_32, "M": "int32"},
        attributes={
            "num_heads": INT,
            "qkv_hidden_sizes": INTS,
            "scale": FLOAT,
            "unidirectional": 0,
            "mask_filter_value": FLOAT,
            "do_rotary": INT,
            "rotary_embedding_dim": INT,
            "past_present_share_buffer": INT,
        },
        positive=["num_heads"],
        body=_attention,
    ),
    ContribSchema(
        "MultiHeadAttention",
        "Attention of queries over keys and values that have as many heads.",
        inputs="""
            query: T, key?: T, value?: T, bias?: T, key_padding_mask?: M, attention_bias?: T,
            past_key?: T, past_value?: T, past_sequence_length?: M, cache_indirection?: M
        """,
        outputs="output: T, present_key?: T, present_value?: T, qk?: QK",
        types={"T": FLOATS_TO_32, "QK": FLOATS_TO_32, "M": "int32"},
        attributes={"num_heads": INT, "scale": FLOAT, "unidirectional": 0, "mask_filter_value": FLOAT},
        positive=["num_heads"],
        body=_multi_head,
    ),
    ContribSchema(
        "GroupQueryAttention",
        "Attention in which groups of query heads share a head of a cache, whose sequences differ in length.",
        inputs="""
            query: T, key?: T, value?: T, past_key?: T_CACHE, past_value?: T_CACHE,
            seqlens_k: M, total_sequence_length: M, cos_cache?: T, sin_cache?: T, position_ids?: int64,
            attention_bias?: T, head_sink?: T, k_scale?: T_KV_SCALE, v_scale?: T_KV_SCALE,
            q_norm_weight?: T, k_norm_weight?: T, query_seqlens?: M
        """,
        outputs="output: T, present_key?: T_CACHE, present_value?: T_CACHE, output_qk?: T",
        types={
            "T": FLOATS_TO_32,
            "T_CACHE": f"{FLOATS_TO_32} int8 uint8 float8e4m3fn",
            "T_KV_SCALE": "float",
            "M": "int32",
        },
        attributes={
            "num_heads": INT,
            "kv_num_heads": INT,
            "scale": FLOAT,
            "softcap": FLOAT,
            "smooth_softmax": -1,
            "causal": 1,
            "local_window_size": -1,
            "sliding_window_cache": 0,
            "do_rotary": INT,
            "rotary_interleaved": INT,
            "qk_output": 0,
            "k_quant_type": "NONE",
            "v_quant_type": "NONE",
            "kv_cache_bit_width": INT,
            "qk_norm_epsilon": 1e-6,
            "q_norm_epsilon": FLOAT,
            "k_norm_epsilon": FLOAT,
        },
        positive=["num_heads", "kv_num_heads"],
    ),
    ContribSchema(
        "SparseAttention",
        "GroupQueryAttention in which a head sees only the blocks of keys that its layout, a CSR matrix, lists.",
        inputs="""
            query: T, key?: T, value?: T, past_key: T, past_value: T, block_row_indices: M, block_col_indices: M,
            total_sequence_length: M, key_total_sequence_lengths: M, cos_cache?: T, sin_cache?: T
        """,
        outputs="output: T, present_key: T, present_value: T",
        types={"T": FLOATS_TO_32, "M": "int32"},
        attributes={
            "num_heads": INT,
            "kv_num_heads": INT,
            "sparse_block_size": INT,
            "scale": FLOAT,
            "do_rotary": INT,
            "rotary_interleaved": INT,
        },
        positive=["num_heads", "kv_num_heads", "sparse_block_size"],
    ),
    ContribSchema(
        "RotaryEmbedding",
        "Turns pairs of values in each head by angles that depend on the position.",
        inputs="input: T, position_ids: M, cos_cache: T, sin_cache: T",
        outputs="output: T",
        types={"T": FLOATS_TO_32, "M": "int64"},
        attributes={
            "num_heads": INT,
            "rotary_embedding_dim": INT,
            "interleaved": INT,
            "scale": FLOAT,
            "is_packed_batching": INT,
        },
        fixed_inputs=True,
        body=_rotary,
    ),
    ContribSchema(
        "MRotaryEmbedding",
        "RotaryEmbedding with three positions for a token (time, height, width), each for its share of the pairs.",
        inputs="input: T, position_ids: M, cos_cache: T, sin_cache: T",
        outputs="output: T",
        types={"T": FLOATS_TO_32, "M": "int64"},
        attributes={
            "mrope_section": INTS,
            "mrope_layout": INT,
            "num_heads": INT,
            "rotary_embedding_dim": INT,
            "interleaved": INT,
            "scale": FLOAT,
            "is_packed_batching": INT,
        },
        required=["mrope_section"],
        body=_multimodal_rotary,
    ),
]
