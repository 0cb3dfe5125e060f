"""Attention, and the other layers of language models."""

from typing import Any

import numpy as np

from benchmarks.operator_cases.case import Constant, Draw, Node, case


def _heads(d: Draw) -> int:
    return d.tokens[2] // 64


def _packed_attention(d: Draw) -> Node:
    width = d.tokens[2]
    return Node(d.normal(*d.tokens), d.weights(width, 3 * width), d.weights(3 * width), num_heads=_heads(d))


def _decoding_step(d: Draw) -> Node:
    heads, shared, past = d.pick((2, 1, 4), (32, 8, 512))
    query, new, cache = d.normal(1, 1, heads * 64), d.normal(2, 1, 1, shared * 64), d.normal(2, 1, shared, past, 64)
    lengths = np.array([past], np.int32), np.array(past + 1, np.int32)
    return Node(query, *new, *cache, *lengths, num_heads=heads, kv_num_heads=shared, outputs=3)


def _rotary(d: Draw, standard: bool) -> Node:
    length = d.tokens[1]
    x, positions, caches = d.normal(1, _heads(d), length, 64), np.arange(length)[None], [d.weights(512, 32)] * 2
    return Node(x, *caches, positions) if standard else Node(x, positions, *caches)


def _multimodal_rotary(d: Draw) -> Node:
    length = d.tokens[1]
    x, positions = d.normal(1, _heads(d), length, 64), d.integers(512, 3, 1, length)
    return Node(x, positions, d.weights(512, 32), d.weights(512, 32), mrope_section=[8, 12, 12])


def _embeddings(d: Draw) -> Node:
    _, length, width = d.tokens
    ids, segments = d.integers(2000, 1, length, dtype=np.int32), d.integers(2, 1, length, dtype=np.int32)
    tables = [d.weights(rows, width) for rows in (2000, 512, 2)]
    return Node(ids, segments, *tables, d.weights(width), d.weights(width), outputs=2)


def _experts(d: Draw, quantized: bool) -> Node:
    tokens, width = d.pick((2, 32), (16, 512))
    x, router = d.normal(tokens, width), d.normal(tokens, 8)
    attributes: dict[str, Any] = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1}
    if not quantized:
        return Node(x, router, d.weights(8, 2 * width, width), None, d.weights(8, width, width), **attributes)
    first, second = ([Constant(d.bytes(8, n, width // 2)), d.weights(8, n)] for n in (2 * width, width))
    return Node(x, router, *first, None, *second, expert_weight_bits=4, **attributes)


def _linear_attention(d: Draw) -> Node:
    heads, length = _heads(d), d.tokens[1]
    inputs, state = d.normal(3, *d.tokens) / 8, d.normal(1, heads, 64, 64)
    gates = d.uniform(-1, 0, 1, length, heads), d.uniform(0, 1, 1, length, heads)
    return Node(*inputs, state, *gates, q_num_heads=heads, kv_num_heads=heads, outputs=2)


def _causal_conv(d: Draw) -> Node:
    _, length, width = d.tokens
    weights = d.weights(width, 1, 4), d.weights(width)
    return Node(d.normal(1, width, length), *weights, d.normal(1, width, 3), activation="silu", outputs=2)


def _gates(d: Draw) -> Node:
    a, b = d.normal(2, *d.tokens[:2], 32)
    return Node(a, d.weights(32), d.weights(32), b, outputs=2)


case("Attention", lambda d: Node(*d.normal(3, *d.scores[:3], 64)), opset=23)
case("ms.Attention", _packed_attention)
case("ms.MultiHeadAttention", lambda d: Node(*d.normal(3, *d.tokens), num_heads=_heads(d)))
case("ms.GroupQueryAttention", _decoding_step)
case("RotaryEmbedding", lambda d: _rotary(d, standard=True), opset=23)
case("ms.RotaryEmbedding", lambda d: _rotary(d, standard=False))
case("ms.MRotaryEmbedding", _multimodal_rotary)
case("ms.EmbedLayerNormalization", _embeddings)
case("ms.MoE", lambda d: _experts(d, quantized=False))
case("ms.QMoE", lambda d: _experts(d, quantized=True))
case("ms.LinearAttention", _linear_attention)
case("ms.CausalConvWithState", _causal_conv)
case("ms.GatedRMSNorm", lambda d: Node(d.normal(*d.tokens), d.weights(64), d.normal(*d.tokens)))
case("ms.LinearAttentionGate", _gates)
case("ms.GatedAdd", lambda d: Node(*d.normal(2, *d.tokens), d.normal(*d.tokens[:2], 1)))
