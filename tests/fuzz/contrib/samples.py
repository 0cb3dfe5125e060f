"""Small models of the operators that have fused kernels, for `files` to spoil."""

import numpy as np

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
