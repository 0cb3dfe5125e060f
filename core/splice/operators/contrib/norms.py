"""Layer normalisations, alone or with the sum that comes before them."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from splice.operators.contrib.builder import Builder, NoBody, Term
from splice.operators.contrib.schema import ALL_FLOATS, FLOATS_TO_32, INT, MICROSOFT, ContribSchema


def _sum(first: Term, *others: Term | None) -> Term:
    total = first.widened()
    for term in filter(None, others):
        total += term.widened()
    return total


def _root_mean_square(b: Builder, x: Term, axes: Sequence[int], epsilon: float) -> Term:
    return b.op("Sqrt", b.op("ReduceMean", x * x, axes=axes) + epsilon)


def _layer_norm(b: Builder, x: Term, scale: Term, shift: Term | None, epsilon: float, statistics: bool) -> list[Term]:
    """Along the last axis: the result and, with `statistics`, the mean and the inverse standard deviation."""
    scale, shift = scale.widened(), shift and shift.widened()
    if b.opset >= 17:
        return b.op_with_outputs(3 if statistics else 1, "LayerNormalization", x, scale, shift, epsilon=epsilon)
    mean = b.op("ReduceMean", x, axes=[-1])
    centred = x - mean
    deviation = _root_mean_square(b, centred, [-1], epsilon)
    y = _sum(centred / deviation * scale, shift)
    return [y, mean, b.op("Reciprocal", deviation)] if statistics else [y]


def rms_norm(b: Builder, x: Term, scale: Term, axis: int, epsilon: float, statistics: bool) -> list[Term]:
    """From `axis` on: the result and, with `statistics`, the inverse root mean square."""
    if axis != -1 and not -x.rank <= axis < x.rank:
        raise NoBody
    axes = list(range(axis, 0 if axis < 0 else x.rank))
    x = x.widened()
    scale = scale.cast(x.dtype)
    if b.opset >= 23 and not statistics:
        return [b.op("RMSNormalization", x, scale, axis=axis, epsilon=epsilon)]
    root = _root_mean_square(b, x, axes, epsilon)
    y = x / root * scale
    return [y, b.op("Reciprocal", root)] if statistics else [y]


def _simplified(b: Builder, x: Term, scale: Term, *, axis: int, epsilon: float, stash_type: int) -> list[Term]:
    return rms_norm(b, x, scale, axis, epsilon, statistics=1 in b.wanted)


def _skip(
    b: Builder, x: Term, skip: Term, scale: Term, shift: Term | None = None, bias: Term | None = None, *, epsilon: float
) -> list[Term | None]:
    total = _sum(x, skip, bias)
    if 1 in b.wanted or 2 in b.wanted:
        return [*_layer_norm(b, total, scale, shift, epsilon, statistics=True), total]
    return [*_layer_norm(b, total, scale, shift, epsilon, statistics=False), None, None, total]


def _skip_simplified(
    b: Builder, x: Term, skip: Term, scale: Term, bias: Term | None = None, *, epsilon: float
) -> list[Term | None]:
    total = _sum(x, skip, bias)
    if 1 in b.wanted or 2 in b.wanted:
        y, inverse = rms_norm(b, total, scale, -1, epsilon, statistics=True)
        return [y, b.op("ConstantOfShape", b.op("Shape", inverse)), inverse, total]
    return [*rms_norm(b, total, scale, -1, epsilon, statistics=False), None, None, total]


def rows_of(b: Builder, table: Term, ids: Term) -> Term:
    """The table's rows by number. A negative one is out of range, where Gather would count from the end."""
    negative = b.op("Less", ids, b.constant(0, ids.dtype))
    return b.op("Gather", table, b.op("Where", negative, b.constant(2**31 - 1, ids.dtype), ids))


def embed(
    b: Builder,
    ids: Term,
    segment_ids: Term | None,
    words: Term,
    positions: Term,
    segments: Term | None,
    scale: Term,
    shift: Term,
    mask: Term | None = None,
    position_ids: Term | None = None,
    *,
    epsilon: float,
    mask_index_type: int | None = None,
) -> list[Term]:
    if position_ids:
        of_position = rows_of(b, positions, position_ids)
    else:
        length = b.op("Slice", b.op("Shape", ids), starts=[1], ends=[2])
        of_position = b.op("Slice", positions, None, length, starts=[0])
    of_segment = rows_of(b, segments, segment_ids) if segments and segment_ids else None
    total = _sum(rows_of(b, words, ids), of_position, of_segment)
    ones = b.op("Equal", mask, b.constant(1, mask.dtype)).cast(ir.DataType.INT32) if mask else ids * 0
    lengths = b.op("ReduceSum", ones, axes=[1], keepdims=0)
    return [*_layer_norm(b, total, scale, shift, epsilon, statistics=False), lengths, total]


def _simplified_schema(domain: str) -> ContribSchema:
    return ContribSchema(
        "SimplifiedLayerNormalization",
        "X over its root mean square along the axes from `axis` on, times scale.",
        domain=domain,
        inputs="X: T, scale: V",
        outputs="Y: V, inv_std_var?: U",
        types={"T": ALL_FLOATS, "U": "float double", "V": ALL_FLOATS},
        attributes={"axis": -1, "epsilon": 1e-5, "stash_type": 1},
        body=_simplified,
    )


SCHEMAS = [
    _simplified_schema(""),  # onnxruntime has it in the default domain, and some exporters write it in the other.
    _simplified_schema(MICROSOFT),
    ContribSchema(
        "SkipLayerNormalization",
        "LayerNormalization(input + skip + bias, gamma, beta) along the last axis.",
        inputs="input: T, skip: T, gamma: T, beta?: T, bias?: T",
        outputs="output: T, mean?: U, inv_std_var?: U, input_skip_bias_sum?: T",
        types={"T": FLOATS_TO_32, "U": "float"},
        attributes={"epsilon": 1e-12},
        fixed_inputs=True,
        body=_skip,
    ),
    ContribSchema(
        "SkipSimplifiedLayerNormalization",
        "SimplifiedLayerNormalization(input + skip + bias, gamma) along the last axis. The mean is 0.",
        inputs="input: T, skip: T, gamma: T, bias?: T",
        outputs="output: T, mean?: U, inv_std_var?: U, input_skip_bias_sum?: T",
        types={"T": FLOATS_TO_32, "U": "float"},
        attributes={"epsilon": 1e-12},
        fixed_inputs=True,
        body=_skip_simplified,
    ),
    ContribSchema(
        "EmbedLayerNormalization",
        "LayerNormalization of the sum of three embeddings. mask_index counts the ones in each row of the mask.",
        inputs="""
            input_ids: T1, segment_ids?: T1, word_embedding: T, position_embedding: T, segment_embedding?: T,
            gamma: T, beta: T, mask?: T1, position_ids?: T1
        """,
        outputs="output: T, mask_index?: T1, embedding_sum?: T",
        types={"T": "float16 float", "T1": "int32"},
        attributes={"epsilon": 1e-12, "mask_index_type": INT},
        fixed_inputs=True,
        body=embed,
    ),
]
