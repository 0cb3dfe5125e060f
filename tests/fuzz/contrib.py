"""The operators from outside the standard: moves for the generated graphs, and small models for `files` to spoil."""

import numpy as np

from fuzz.patterns import alike, exact
from support.models import graph, ints, normal

X, ROW, SCALE = normal(2, 5, 32), normal(32), np.float32(0.1)
PAST, ANGLES = [normal(2, 2, 3, 16)] * 2, [normal(12, 8)] * 2
FLAGS = np.ones((2, 5), np.int32)


def _octets(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


# One for each operator that has a fused kernel: the node with its outputs, the feeds, and the constants that follow.
NODES = [
    ("y = Attention<num_heads = 2>", [X], [normal(32, 96), normal(96), FLAGS]),
    ("y, p = Attention<num_heads = 2, unidirectional = 1>", [X], [normal(32, 96), normal(96), None, np.stack(PAST)]),
    ("y = MultiHeadAttention<num_heads = 2>", [X, X, X], [normal(96), np.int32([3, 5]), normal(1, 2, 5, 5)]),
    ("y, k, v = MultiHeadAttention<num_heads = 2>", [X, X, X, None, None, None, *PAST], []),
    (
        "y, k, v = GroupQueryAttention<num_heads = 2, kv_num_heads = 2, do_rotary = 1>",
        [X[:, :1], X[:, :1], X[:, :1], *PAST, np.int32([3, 2]), np.array(4, np.int32)],
        ANGLES,
    ),
    ("y = RotaryEmbedding<interleaved = 1>", [X, ints(*range(10)).reshape(2, 5)], ANGLES),
    ("y = SkipLayerNormalization<epsilon = 0.01>", [X, X], [ROW, ROW, ROW]),
    ("y = SkipSimplifiedLayerNormalization", [X, X], [ROW]),
    ("y, n = EmbedLayerNormalization", [FLAGS, FLAGS], [normal(9, 32), normal(6, 32), normal(2, 32), ROW, ROW, FLAGS]),
    ("y = BiasGelu", [X], [ROW]),
    ("y = FusedMatMul<alpha = 0.5, transB = 1>", [X], [normal(3, 32)]),
    ("y = MatMulNBits<K = 32, N = 5, bits = 4, block_size = 16>", [X], [_octets(5, 2, 8), normal(5, 2), _octets(5, 1)]),
    ("y = DynamicQuantizeMatMul", [X], [_octets(32, 6), normal(6), _octets(6), normal(6)]),
    ("y = MatMulIntegerToFloat", [_octets(5, 32)], [_octets(32, 6), SCALE, normal(6), _octets(), _octets(6)]),
]


def written(node, fed, constants):
    """The model and its feeds."""
    names = ['""' if x is None else f"i{n}" for n, x in enumerate([*fed, *constants])]
    feeds = {f"i{n}": x for n, x in enumerate(fed) if x is not None}
    weights = {f"i{n}": x for n, x in enumerate(constants, len(fed)) if x is not None}
    body = f"{node.replace('= ', '= com.microsoft.', 1)}({', '.join(names)})"
    return graph(body, feeds, node.partition("=")[0].replace(",", ""), **weights), [feeds]


MS = "com.microsoft."


def _whole(g, dtype, *shape, limit=None):
    """Random integers, over the type's range or to `limit` on either side of 0."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return g.rng.integers(max(low, -limit) if limit else low, limit or high, shape, dtype, endpoint=True)


def _given(g, array):
    return g.pick([g.feed, g.constant])(array)


def _small(g, whole, factor):
    return g.add("Mul", g.add("Cast<to = 1>", whole), g.number(factor))


def _divisor(g, width):
    return g.pick([n for n in (1, 2, 3, 4) if width % n == 0])


def experiment(g, x, shape):
    alpha, beta = g.pick([0.5, 1.0, -2.0]), g.pick([0.25, 1.0, -1.5])
    match g.rng.integers(5):
        case 0:
            g.add(f"{g.pick(['Affine', 'ScaledTanh', 'ParametricSoftplus'])}<alpha = {alpha}, beta = {beta}>", x)
        case 1:
            g.add(f"Scale<scale = {alpha}>", x)
        case 2:
            g.add(f"ImageScaler<scale = {alpha}, bias = {[beta * i for i in range(max(shape[1], 1))]}>", x)
        case 3:
            border = [g.pick([0, 1, 2]) for _ in range(4)]
            g.add(f"Crop<border = {border}{g.pick(['', ', scale = [2, 3]'])}>", x)
        case _:
            axis = g.optional(g.ints(g.rng.integers(len(shape))))
            g.add("DynamicSlice", x, g.ints(g.pick([0, 1, -2])), g.ints(g.pick([2, -1, 99])), *axis)


def classical(g, x, shape):
    match g.rng.integers(3):
        case 0:
            metric = g.pick(["euclidean", "sqeuclidean"])
            g.add(f'{MS}CDist<metric = "{metric}">', g.add("Flatten", x), g.weight(5, int(np.prod(shape[1:]))))
        case 1:  # A heavy diagonal keeps the matrices well conditioned.
            square = g.add("MatMul", x, g.weight(shape[-1], shape[-2]))
            diagonal = g.constant(2 * shape[-2] * np.eye(shape[-2], dtype=np.float32))
            g.add(f"{MS}Inverse", g.add("Add", g.add("Tanh", square), diagonal))
        case _:
            keys = g.add("Abs", _given(g, _whole(g, g.pick([np.int32, np.int64]), *shape[-2:], limit=10**9)))
            hashes = g.add(f"{MS}MurmurHash3<seed = {g.pick([0, 42])}, positive = {g.pick([0, 1])}>", keys)
            g.add("Add", x, _small(g, hashes, 2**-31))


def product(g, x, shape):
    depth, width, block = shape[-1], g.pick([1, 5, 16, 33]), g.pick([16, 32])
    match g.rng.integers(4):
        case 0:
            flipped, op = g.pick([0, 1]), g.pick(["TransposeMatMul", "FusedMatMul"])
            weights = g.weight(*(depth, width)[:: -1 if flipped else 1], scale=depth**-0.5)
            g.add(f"{MS}{op}<alpha = {g.pick([1.0, 0.5])}, transB = {flipped}>", x, weights)
        case 1:
            packed = g.constant(_whole(g, np.uint8, (depth * width + 1) // 2))
            peaks = g.weight(-(-depth * width // block), scale=depth**-0.5)
            sizes = f"K = {depth}, N = {width}, block_size = {block}"
            g.add(f"{MS}MatMulBnb4<{sizes}, quant_type = {g.pick([0, 1])}>", x, packed, peaks)
        case 2:
            bits, blocks = g.pick([4, 8]), -(-depth // block)
            packed = g.constant(_whole(g, np.uint8, width, blocks, block * bits // 8))
            zeros = g.optional(g.constant(_whole(g, np.uint8, width, (blocks * bits + 7) // 8)))
            op = f"{MS}MatMulNBits<K = {depth}, N = {width}, block_size = {block}, bits = {bits}>"
            g.add(op, x, packed, g.weight(width, blocks, scale=2.0**-bits), *zeros)
        case _:
            left, right = _whole(g, np.int16, 3, depth, limit=3000), _whole(g, np.int16, depth, width, limit=3000)
            _small(g, g.add(f"{MS}MatMulInteger16", g.feed(left), _given(g, right)), 2**-24)


def _quantised(g):
    """An exact value as bytes, with its scale and zero point. One rounding that flips would spread."""
    settings = g.constant(np.float32(1 / 32)), g.constant(np.uint8(g.pick([120, 128])))
    return g.add("QuantizeLinear", exact(g), *settings), *settings


def quantised_pool(g, x, shape):
    x, *settings = _quantised(g)
    if (rank := g.array(x).ndim - 2) > 0:
        more = g.pick([f"pads = {[1] * 2 * rank}", f"strides = {[2] * rank}, ceil_mode = 1", f"strides = {[1] * rank}"])
        g.add("DequantizeLinear", g.add(f"{MS}NhwcMaxPool<kernel_shape = {[2] * rank}, {more}>", x), *settings)


def quantised_embedding(g, x, shape):
    ids = g.rng.integers(9, size=(g.pick([1, 2]), g.pick([1, 5])), dtype=np.int32)
    width, segments = g.pick([8, 17]), g.chance(0.5)

    def five(make):
        sizes = (9, width), (6, width), (2, width) if segments else None, (width,), (width,)
        return [g.constant(make(each)) if each else "" for each in sizes]

    tables = five(lambda sizes: _whole(g, np.uint8, *sizes))
    scales, zeros = five(lambda _: np.float32(g.pick([0.01, 0.02]))), five(lambda _: _whole(g, np.uint8))
    inputs = g.feed(ids), g.feed(ids % 2) if segments else "", *tables, g.pick(["", g.feed(ids % 2)])
    g.add_many(2, f"{MS}QEmbedLayerNormalization", *inputs, *scales, *zeros)


def _mask(g, batch, queries, keys, causal):
    """A mask of any form. No query is left without a key: its scores would be rounded to the filler's precision."""
    match g.rng.integers(5):
        case 0:
            return ""
        case 1:
            mask = g.rng.integers(1, keys + 1, batch)
        case 2:
            ends = g.rng.integers(1, keys + 1, batch)
            mask = np.concatenate([ends, 0 * ends if causal else g.rng.integers(ends)])
        case form:
            mask = g.rng.random((batch, keys) if form == 3 else (batch, queries, keys)) < 0.7
            mask[..., 0 if causal else -1] = True
    return _given(g, mask.astype(np.int32))


def packed_attention(g, x, shape):
    heads, size, causal, past = g.pick([1, 2, 3]), g.pick([4, 8]), g.pick([0, 1]), g.pick([0, 0, 3])
    quantised = _quantised(g) if g.chance(0.4) else None
    batch, count, depth = g.array(quantised[0]).shape if quantised else shape
    node, width = f"Attention<num_heads = {heads}, unidirectional = {causal}>", 3 * heads * size
    mask = _mask(g, batch, count, past + count, causal)
    cache = [_given(g, g.normal(2, batch, heads, past, size))] if past else []
    if quantised:  # Larger weights saturate onnxruntime's pairs without VNNI.
        weights = g.constant(_whole(g, np.int8, depth, width, limit=60))
        scales = g.constant(np.float32(g.rng.uniform(0.002, 0.006, g.pick([(), width]))))
        inputs = quantised[0], weights, g.weight(width), quantised[1], scales, mask, quantised[2], ""
        g.add_many(1 + len(cache), f"{MS}Q{node}", *inputs, *cache)
    else:
        inputs = x, g.weight(depth, width, scale=depth**-0.5), g.weight(width), mask
        g.add_many(1 + len(cache), f"{MS}{node}", *inputs, *cache)


def multi_head_attention(g, x, shape):
    batch, count, width = shape
    heads, causal, past = _divisor(g, width), g.pick([0, 1]), g.pick([0, 0, 3])
    biases = g.weight(g.pick([1, batch]), g.pick([1, heads]), count, past + count)
    inputs = x, g.add("Tanh", alike(g, shape)), alike(g, shape), g.pick(["", g.weight(3 * width)])
    masks = _mask(g, batch, count, past + count, causal), g.pick(["", biases])
    cache = [_given(g, g.normal(batch, heads, past, width // heads)) for _ in range(2 if past else 0)]
    node = f"{MS}MultiHeadAttention<num_heads = {heads}, unidirectional = {causal}>"
    g.add_many(1 + len(cache), node, *inputs, *masks, *cache)


def _angles(g, *shape):
    angles = g.rng.uniform(-3, 3, shape).astype(np.float32)
    return g.constant(np.cos(angles)), g.constant(np.sin(angles))


def rotary_embedding(g, x, shape):
    heads = shape[1] if len(shape) == 4 else _divisor(g, shape[2])
    half, count = (shape[-1] if len(shape) == 4 else shape[2] // heads) // 2, shape[-2]
    pairs = g.pick([half, max(half // 2, 1)])
    positions = g.rng.integers(3, size=1) if g.chance(0.4) else g.rng.integers(count + 3, size=(shape[0], count))
    op = f"{MS}RotaryEmbedding<num_heads = {heads}, rotary_embedding_dim = {2 * pairs}, interleaved = {g.pick([0, 1])}>"
    g.add(op, x, _given(g, positions), *_angles(g, count + 3, pairs))


def group_query_attention(g, x, shape):
    batch, count, depth = shape
    kv_heads, group, size = g.pick([1, 2]), g.pick([1, 2]), 16
    past = g.pick([0, 1, 6]) if batch == 1 or count == 1 else 0
    total, counts = past + count, (kv_heads * group, kv_heads, kv_heads)
    widths = [sum(counts) * size] if g.chance(0.5) else [n * size for n in counts]
    parts = [g.add("MatMul", x, g.weight(depth, width, scale=depth**-0.5)) for width in widths]
    last = np.full(batch, total - 1, np.int32)
    last[1:] -= g.rng.integers(past + 1, size=batch - 1, dtype=np.int32)
    more = g.pick(["scale = 0.2", "softcap = 2.0", "local_window_size = 3"])
    room = g.pick([past, total + 2])
    cache = [_given(g, g.normal(batch, kv_heads, room, size)) for _ in range(2)]
    angles = _angles(g, total + 2, size // 2) if g.chance(0.6) else ()
    node = f"GroupQueryAttention<num_heads = {counts[0]}, kv_num_heads = {kv_heads}, do_rotary = {len(angles) // 2}"
    inputs = *(*parts, "", "")[:3], *cache, g.feed(last), _given(g, np.int32(total)), *angles
    g.add_many(3, f"{MS}{node}, {more}>", *inputs)


def skip_norm(g, x, shape):
    if len(shape) == 3:
        op = g.pick(["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
        g.add(f"{MS}{op}<epsilon = 0.1>", x, alike(g, shape), g.weight(shape[2]), *g.optional(g.weight(shape[2])))


CONTRIB = [
    *(experiment, classical, product, quantised_pool, quantised_embedding, skip_norm),
    *(packed_attention, multi_head_attention, group_query_attention, rotary_embedding) * 2,
]
