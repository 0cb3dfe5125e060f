"""What onnxruntime's quantiser makes of an optimised model. No provider has kernels for these: their bodies run."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from splice.operators.contrib.attention import attend_projected
from splice.operators.contrib.builder import Builder, NoBody, Term
from splice.operators.contrib.norms import embed
from splice.operators.contrib.schema import BYTES, FLOAT, FLOATS_TO_32, INT, INTS, ContribSchema, input_type

_FLOAT32, _INT32, _INT64 = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64

# The values of bitsandbytes' sixteen codes, by `quant_type`: FP4, whose top bit is the sign, and NF4.
_FP4 = [each / 12 for each in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_CODES = {
    0: [*_FP4, *(-each for each in _FP4)],
    1: [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
}


def _attention(
    b: Builder,
    x: Term,
    weights: Term,
    bias: Term,
    x_scale: Term,
    weight_scale: Term,
    mask: Term | None = None,
    x_zero: Term | None = None,
    weight_zero: Term | None = None,
    past: Term | None = None,
    **attributes: Any,
) -> list[Term]:
    sums = b.op("MatMulInteger", x, weights, x_zero, weight_zero).cast(_FLOAT32)
    projected = sums * (x_scale.widened() * weight_scale.widened()) + bias.widened()
    return attend_projected(b, projected, [x, weights, bias, mask, past], attributes)


def _dequantized(values: Term, scale: Term, zero: Term) -> Term:
    return (values.cast(_FLOAT32) - zero.cast(_FLOAT32)) * scale


def _embed(b: Builder, ids: Term, segment_ids: Term | None, *inputs: Any, epsilon: float) -> list[Term]:
    """The inputs are five tables, the mask, the tables' scales, and their zero points."""
    tables, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    parts = list(zip(tables, scales, zeros, strict=True))
    if any(table and not (scale and zero) for table, scale, zero in parts):
        raise NoBody
    words, positions, segments, scale, shift = (table and _dequantized(table, *rest) for table, *rest in parts)
    return embed(b, ids, segment_ids, words, positions, segments, scale, shift, mask, epsilon=epsilon)[:2]


def _matmul_bnb4(
    b: Builder,
    x: Term,
    packed: Term,
    peaks: Term,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int,
    training_mode: int,
) -> Term:
    if quant_type not in _CODES or block_size % 2:
        raise NoBody
    codes = _CODES[quant_type]
    pairs = b.constant([[codes[byte >> 4], codes[byte & 15]] for byte in range(256)], _FLOAT32)
    blocks = -(-K * N // block_size)
    whole = b.op("Reshape", packed.cast(_INT32), shape=[(K * N + 1) // 2])
    if missing := blocks * block_size // 2 - (K * N + 1) // 2:
        whole = b.op("Pad", whole, pads=[0, missing])
    values = b.op("Reshape", b.op("Gather", pairs, whole), shape=[blocks, block_size])
    scaled = b.op("Reshape", values * b.op("Reshape", peaks.widened(), shape=[blocks, 1]), shape=[-1])
    rows = b.op("Reshape", b.op("Slice", scaled, starts=[0], ends=[K * N]), shape=[N, K])
    return b.op("MatMul", x.widened(), b.op("Transpose", rows) if transB else rows)


def _max_pool(b: Builder, x: Term, **window: Any) -> Term:
    last = len(window["kernel_shape"]) + 1
    pooled = b.op("MaxPool", b.op("Transpose", x, perm=[0, last, *range(1, last)]), **window)
    return b.op("Transpose", pooled, perm=[0, *range(2, last + 1), 1])


def _sum_type(node: ir.Node) -> ir.DataType | None:
    kinds = {input_type(node, 0), input_type(node, 1)}
    return None if None in kinds else ir.DataType.UINT32 if kinds == {ir.DataType.UINT16} else _INT32


SCHEMAS = [
    ContribSchema(
        "QAttention",
        "Attention whose input and weights are 8-bit integers.",
        inputs="""input: T1, weight: T2, bias: T3, input_scale: T3, weight_scale: T3, mask_index?: T4,
            input_zero_point?: T1, weight_zero_point?: T2, past?: T3""",
        outputs="output: T3, present?: T3",
        types={"T1": BYTES, "T2": BYTES, "T3": "float float16", "T4": "int32"},
        attributes={
            "num_heads": INT,
            "scale": FLOAT,
            "unidirectional": 0,
            "mask_filter_value": FLOAT,
            "do_rotary": INT,
            "past_present_share_buffer": INT,
        },
        positive=["num_heads"],
        body=_attention,
    ),
    ContribSchema(
        "QEmbedLayerNormalization",
        "EmbedLayerNormalization whose tables, scale and shift are 8-bit integers.",
        inputs="""input_ids: T1, segment_ids?: T1, word_embedding_quant: T2, position_embedding_quant: T2,
            segment_embedding?: T2, gamma_quant: T2, beta_quant: T2, mask?: T1, word_embedding_scale: T,
            position_embedding_scale: T, segment_embedding_scale?: T, gamma_scale: T, beta_scale: T,
            word_embedding_zero_point: T2, position_embedding_zero_point: T2, segment_embedding_zero_point?: T2,
            gamma_zero_point: T2, beta_zero_point: T2""",
        outputs="layernorm_out: T, mask_index_out: T1",
        types={"T1": "int32", "T2": BYTES, "T": "float"},
        attributes={"epsilon": 1e-12},
        body=_embed,
    ),
    ContribSchema(
        "MatMulBnb4",
        "A times a matrix of bitsandbytes' 4-bit codes, high half first, with the largest magnitude of each block.",
        inputs="A: T1, B: T2, absmax: T1",
        outputs="Y: T1",
        types={"T1": FLOATS_TO_32, "T2": "uint8"},
        attributes={"K": INT, "N": INT, "block_size": INT, "quant_type": INT, "transB": 1, "training_mode": 0},
        required=["quant_type"],
        positive=["K", "N", "block_size"],
        body=_matmul_bnb4,
    ),
    ContribSchema(
        "MatMulInteger16",
        "The product of 16-bit integers, in 32 bits.",
        inputs="A: T1, B: T2",
        outputs="Y: T3",
        types={"T1": "int16 uint16", "T2": "int16 uint16", "T3": "int32 uint32"},
        output_type=_sum_type,
        body=lambda b, left, right: b.op("MatMul", left.cast(_INT64), right.cast(_INT64)),
    ),
    ContribSchema(
        "NhwcMaxPool",
        "MaxPool of 8-bit images with their channels last.",
        inputs="x: T",
        outputs="y: T",
        types={"T": BYTES},
        attributes={
            "kernel_shape": INTS,
            "strides": INTS,
            "dilations": INTS,
            "pads": INTS,
            "auto_pad": "NOTSET",
            "ceil_mode": 0,
        },
        required=["kernel_shape"],
        body=_max_pool,
    ),
]
