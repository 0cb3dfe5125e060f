"""Operators on 8-bit and packed numbers."""

import numpy as np

from benchmarks.operator_cases.case import Constant, Draw, Node, case

_INPUT = (0.02, np.uint8(128))
_WEIGHT = (0.002, np.int8(0))
_OUTPUT = (0.05, np.uint8(120))


def _matrix(d: Draw) -> Constant:
    return d.byte_weights(d.tokens[2], d.tokens[2])


def _filters(d: Draw) -> Constant:
    return d.byte_weights(d.image[1], d.image[1], 3, 3)


def _lstm(d: Draw) -> Node:
    steps, width = d.pick((4, 8), (100, 256))
    weights = [d.byte_weights(1, width, 4 * width) for _ in range(2)]
    scale, zero = Constant(np.array([0.001], np.float32)), Constant(np.zeros(1, np.int8))
    return Node(d.normal(steps, 1, width), *weights, *[None] * 5, scale, zero, scale, zero, hidden_size=width)


def _four_bits(d: Draw, rows: int) -> Node:
    width = d.pick(64, 2048)
    weights, scales = Constant(d.bytes(width, width // 32, 16)), d.weights(width, width // 32)
    return Node(d.normal(1, rows, width), weights, scales, K=width, N=width, bits=4, block_size=32)


def _embedding(d: Draw) -> Node:
    rows, width = d.pick(10, 8000), d.tokens[2]
    ids = d.integers(rows, *d.tokens[:2])
    return Node(Constant(d.bytes(rows, width // 2)), ids, d.weights(rows, width // 32), bits=4, block_size=32)


def _bitsandbytes(d: Draw) -> Node:
    width = d.pick(64, 2048)
    weights, scales = Constant(d.bytes(width * width // 2)), d.weights(width * width // 64)
    return Node(d.normal(1, 1, width), weights, scales, K=width, N=width, block_size=64, quant_type=1)


def _attention(d: Draw) -> Node:
    width = d.tokens[2]
    weights = d.byte_weights(width, 3 * width), d.weights(3 * width)
    return Node(d.bytes(*d.tokens), *weights, 0.02, 0.002, None, np.uint8(128), num_heads=width // 64)


def _normalized_embeddings(d: Draw) -> Node:
    _, length, width = d.tokens
    ids, segments = d.integers(2000, 1, length, dtype=np.int32), d.integers(2, 1, length, dtype=np.int32)
    tables = [Constant(d.bytes(*rows, width)) for rows in ([2000], [512], [2], [], [])]
    return Node(ids, segments, *tables, None, *[0.02] * 5, *[np.uint8(128)] * 5, outputs=2)


def _sixteen_bits(d: Draw) -> Node:
    _, rows, width = d.tokens
    return Node(d.integers(1000, rows, width, dtype=np.int16), Constant(d.integers(1000, width, width, dtype=np.int16)))


case("QuantizeLinear ms.QuantizeLinear", lambda d: Node(d.normal(*d.image), *_INPUT), slack=1)
case("DequantizeLinear ms.DequantizeLinear", lambda d: Node(d.bytes(*d.image), *_INPUT))
case("DynamicQuantizeLinear", lambda d: Node(d.normal(*d.tokens), outputs=3), slack=1)
case("MatMulInteger", lambda d: Node(d.bytes(*d.tokens), _matrix(d), np.uint8(128)))
case("ConvInteger", lambda d: Node(d.bytes(*d.image), _filters(d), np.uint8(128), pads=[1] * 4))
case("QLinearMatMul", lambda d: Node(d.bytes(*d.tokens), *_INPUT, _matrix(d), *_WEIGHT, *_OUTPUT), slack=1)
case("ms.QGemm", lambda d: Node(d.bytes(*d.tokens[1:]), *_INPUT, _matrix(d), *_WEIGHT, None, *_OUTPUT), slack=1)
case(
    "QLinearConv ms.QLinearConv",
    lambda d: Node(d.bytes(*d.image), *_INPUT, _filters(d), *_WEIGHT, *_OUTPUT, pads=[1] * 4),
    slack=1,
)
case("ms.DynamicQuantizeMatMul", lambda d: Node(d.normal(*d.tokens), _matrix(d), *_WEIGHT))
case("ms.MatMulIntegerToFloat", lambda d: Node(d.bytes(*d.tokens), _matrix(d), 0.02, 0.002, np.uint8(128)))
case("ms.DynamicQuantizeLSTM", _lstm, slack=0.02)
case("ms.MatMulNBits", lambda d: _four_bits(d, 1))
case("ms.MatMulNBits", lambda d: _four_bits(d, d.pick(4, 64)), variant="on a prompt")
case("ms.GatherBlockQuantized", _embedding)
case(
    "ms.QLinearAdd ms.QLinearMul",
    lambda d: Node(d.bytes(*d.image), *_INPUT, d.bytes(*d.image), *_INPUT, *_OUTPUT),
    slack=1,
)
case(
    "ms.QLinearGlobalAveragePool ms.QLinearLeakyRelu ms.QLinearSigmoid",
    lambda d: Node(d.bytes(*d.image), *_INPUT, *_OUTPUT),
    slack=1,
)
case(
    "ms.QLinearAveragePool",
    lambda d: Node(d.bytes(*d.image), *_INPUT, *_OUTPUT, kernel_shape=[2, 2], strides=[2, 2]),
    slack=1,
)
case("ms.QLinearSoftmax", lambda d: Node(d.bytes(*d.scores), *_INPUT, 1 / 256, np.uint8(0), opset=13), slack=1)
case("ms.QLinearConcat", lambda d: Node(*_OUTPUT, *[d.bytes(*d.image), *_INPUT] * 2, axis=1), slack=1)
case("ms.QLinearWhere", lambda d: Node(d.mask(*d.scores), *[d.bytes(*d.scores), *_INPUT] * 2, *_OUTPUT), slack=1)
case("ms.NhwcMaxPool", lambda d: Node(d.bytes(1, *d.image[:0:-1]), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4))
case("ms.MatMulBnb4", _bitsandbytes)
case("ms.MatMulInteger16", _sixteen_bits)
case("ms.QAttention", _attention)
case("ms.QEmbedLayerNormalization", _normalized_embeddings)
