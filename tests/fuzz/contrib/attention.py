"""Moves for attention and rotary embeddings."""

import numpy as np

from fuzz.contrib.inputs import MS, divisor, exact_bytes, given, whole
from fuzz.patterns import alike

HEAD_SIZE = 16


def _mask(g, batch, queries, keys, causal, starts):
    """A mask of any form. No query is left without a key: its scores would be rounded to the filler's precision."""
    match g.rng.integers(5):
        case 0:
            return ""
        case 1:
            mask = g.rng.integers(1, keys + 1, batch)
        case 2 if starts:
            ends = g.rng.integers(1, keys + 1, batch)
            mask = np.concatenate([ends, 0 * ends if causal else g.rng.integers(ends)])
        case form:
            mask = g.rng.random((batch, keys) if form <= 3 else (batch, queries, keys)) < 0.7
            mask[..., 0 if causal else -1] = True
    return given(g, mask.astype(np.int32))


def packed_attention(g, x, shape):
    heads, size, causal, past = g.pick([1, 2, 3]), g.pick([4, 8]), g.pick([0, 1]), g.pick([0, 0, 3])
    quantised = exact_bytes(g) if g.chance(0.4) else None
    batch, count, depth = g.array(quantised[0]).shape if quantised else shape
    node, width = f"Attention<num_heads = {heads}, unidirectional = {causal}>", 3 * heads * size
    mask = _mask(g, batch, count, past + count, causal, starts=True)
    cache = [given(g, g.normal(2, batch, heads, past, size))] if past else []
    if quantised:  # Larger weights saturate onnxruntime's pairs without VNNI.
        weights = g.constant(whole(g, np.int8, depth, width, limit=60))
        scales = g.constant(np.float32(g.rng.uniform(0.002, 0.006, g.pick([(), width]))))
        inputs = quantised[0], weights, g.weight(width), quantised[1], scales, mask, quantised[2], ""
        g.add_many(1 + len(cache), f"{MS}Q{node}", *inputs, *cache)
    else:
        inputs = x, g.weight(depth, width, scale=depth**-0.5), g.weight(width), mask
        g.add_many(1 + len(cache), f"{MS}{node}", *inputs, *cache)


def multi_head_attention(g, x, shape):
    batch, count, width = shape
    heads, causal, past = divisor(g, width), g.pick([0, 1]), g.pick([0, 0, 3])
    biases = g.weight(g.pick([1, batch]), g.pick([1, heads]), count, past + count)
    inputs = x, g.add("Tanh", alike(g, shape)), alike(g, shape), g.pick(["", g.weight(3 * width)])
    masks = _mask(g, batch, count, past + count, causal, starts=False), g.pick(["", biases])
    cache = [given(g, g.normal(batch, heads, past, width // heads)) for _ in range(2 if past else 0)]
    node = f"{MS}MultiHeadAttention<num_heads = {heads}, unidirectional = {causal}>"
    g.add_many(1 + len(cache), node, *inputs, *masks, *cache)


def _angles(g, *shape):
    angles = g.rng.uniform(-3, 3, shape).astype(np.float32)
    return g.constant(np.cos(angles)), g.constant(np.sin(angles))


def rotary_embedding(g, x, shape):
    heads = shape[1] if len(shape) == 4 else divisor(g, shape[2])
    half, count = (shape[-1] if len(shape) == 4 else shape[2] // heads) // 2, shape[-2]
    pairs = g.pick([half, max(half // 2, 1)])
    positions = g.rng.integers(3, size=1) if g.chance(0.4) else g.rng.integers(count + 3, size=(shape[0], count))
    op = f"{MS}RotaryEmbedding<num_heads = {heads}, rotary_embedding_dim = {2 * pairs}, interleaved = {g.pick([0, 1])}>"
    g.add(op, x, given(g, positions), *_angles(g, count + 3, pairs))


def multimodal_rotary_embedding(g, x, shape):
    heads = shape[1] if len(shape) == 4 else divisor(g, shape[2])
    pairs = (shape[-1] if len(shape) == 4 else shape[2] // heads) // 2
    if len(shape) > 4 or not pairs:
        return
    sections = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    layout = f"mrope_section = {sections}, mrope_layout = {g.pick([0, 1])}, interleaved = {g.pick([0, 1])}"
    node = f"{MS}MRotaryEmbedding<num_heads = {heads}, rotary_embedding_dim = {2 * pairs}, {layout}>"
    g.add(node, x, given(g, g.rng.integers(9, size=(3, shape[0], shape[-2]))), *_angles(g, shape[-2] + 9, pairs))


def _projections(g, x, heads, kv_heads):
    """Query, key and value, or all three in the first."""
    depth, counts = g.array(x).shape[2], (heads, kv_heads, kv_heads)
    widths = [sum(counts) * HEAD_SIZE] if g.chance(0.5) else [n * HEAD_SIZE for n in counts]
    parts = [g.add("MatMul", x, g.weight(depth, width, scale=depth**-0.5)) for width in widths]
    return (*parts, "", "")[:3]


def group_query_attention(g, x, shape):
    batch, count, _ = shape
    kv_heads = g.pick([1, 2])
    heads, past = kv_heads * g.pick([1, 2]), g.pick([0, 1, 6, 11]) if batch == 1 or count == 1 else 0
    total, kind = past + count, g.pick(["plain", "plain", "bidirectional", "rolling", "shared"])
    last = np.full(batch, total - 1, np.int32)
    last[1:] -= g.rng.integers(past + 1, size=batch - 1, dtype=np.int32)
    sources, room = _projections(g, x, heads, kv_heads), g.pick([past, total + 2])
    more = g.pick(["scale = 0.2", "softcap = 2.0", "local_window_size = 3", "smooth_softmax = 1"])
    if kind == "bidirectional":
        more = "causal = 0"
    elif kind == "rolling":  # The cache must end full, since onnxruntime does not write its other rows.
        rooms = [size for size in range(3, 9) if all(n >= size and (n - size) % (size - 2) == 0 for n in last + 1)]
        more, room = "local_window_size = 3, sliding_window_cache = 1", g.pick(rooms)
    elif kind == "shared" and sources[1]:  # Another layer has put the new keys and values into the cache.
        nothing = g.constant(g.normal(batch, 0, kv_heads * HEAD_SIZE))
        sources, room = (sources[0], nothing, nothing), total
    cache = [given(g, g.normal(batch, kv_heads, room, HEAD_SIZE)) for _ in range(2)]
    rotary = g.chance(0.6)
    angles = _angles(g, total + 2, HEAD_SIZE // 2) if rotary else ("", "")
    bias = g.weight(g.pick([1, batch]), g.pick([1, heads]), count, total) if g.chance(0.25) else ""
    sinks = g.weight(heads) if g.chance(0.2) else ""
    norms = [g.weight(HEAD_SIZE), g.weight(HEAD_SIZE)] if g.chance(0.2) else []  # onnxruntime refuses these.
    node = f"GroupQueryAttention<num_heads = {heads}, kv_num_heads = {kv_heads}, do_rotary = {int(rotary)}, {more}>"
    inputs = *sources, *cache, g.feed(last), given(g, np.int32(total)), *angles, "", bias, sinks, "", "", *norms
    g.add_many(3, MS + node, *inputs)


ATTENTION = [
    *(packed_attention, multi_head_attention, rotary_embedding, multimodal_rotary_embedding),
    *(packed_attention, multi_head_attention, rotary_embedding),
    *[group_query_attention] * 4,
]
