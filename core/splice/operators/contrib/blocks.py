"""Operators on weights that are quantised in blocks and packed several to a byte, low bits first."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from splice.operators.contrib.builder import Builder, NoBody, Term
from splice.operators.contrib.schema import FLOATS_TO_32, INT, ContribSchema

_FLOAT32, _INT32 = ir.DataType.FLOAT, ir.DataType.INT32


def _unpacked(b: Builder, packed: Term, bits: int, shape: Sequence[int]) -> Term:
    """The numbers that the bytes hold, as floats of the given shape."""
    if bits not in (2, 4, 8):
        raise NoBody
    if bits < 8:
        divisors = b.constant(2 ** np.arange(0, 8, bits), _INT32)
        shifted = b.op("Unsqueeze", packed.cast(_INT32), axes=[-1]) / divisors
        packed = b.op("Mod", shifted, b.constant(2**bits, _INT32))
    return b.op("Reshape", packed.cast(_FLOAT32), shape=shape)


def _first(b: Builder, x: Term, count: int) -> Term:
    """The first `count` columns of a matrix, or rows of each matrix in a stack."""
    return b.op("Slice", x, starts=[0], ends=[count], axes=[1])


def _matmul_nbits(
    b: Builder,
    x: Term,
    packed: Term,
    scales: Term,
    zeros: Term | None = None,
    groups: Term | None = None,
    bias: Term | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int,
    accuracy_level: int,
    weight_prepacked: int,
) -> Term:
    if groups or weight_prepacked:
        raise NoBody
    blocks = -(-K // block_size)
    values = _unpacked(b, packed, bits, [N, blocks, block_size])
    if zeros is None:
        values -= 2 ** (bits - 1)
    elif zeros.dtype == ir.DataType.UINT8:
        values -= _first(b, _unpacked(b, zeros, bits, [N, -1, 1]), blocks)
    else:
        values -= b.op("Reshape", zeros.widened(), shape=[N, blocks, 1])
    values *= b.op("Reshape", scales.widened(), shape=[N, blocks, 1])
    rows = _first(b, b.op("Reshape", values, shape=[N, -1]), K)
    y = b.op("MatMul", x.widened(), b.op("Transpose", rows))
    return y + bias.widened() if bias else y


def _gather_blocks(
    b: Builder,
    data: Term,
    indices: Term,
    scales: Term,
    zeros: Term | None = None,
    *,
    gather_axis: int,
    quantize_axis: int,
    block_size: int,
    bits: int,
) -> Term:
    if data.dtype in (ir.DataType.INT4, ir.DataType.UINT4):  # Gather does not take these types.
        table = b.op("DequantizeLinear", data, scales, zeros, axis=quantize_axis, block_size=block_size)
        return b.op("Gather", table, indices, axis=gather_axis)
    by_rows = data.rank == 2 and gather_axis in (0, -2) and quantize_axis in (1, -1)
    if data.dtype != ir.DataType.UINT8 or not by_rows or min(bits, block_size) < 1:
        raise NoBody
    block_of_column = b.op("Range", start=0, limit=data.static_size(1) * 8 // bits, delta=1) / block_size

    def unpacked_rows(table: Term) -> Term:
        same_rows = [0] * indices.rank + [table.static_size(1) * 8 // bits]
        return _unpacked(b, b.op("Gather", table, indices), bits, same_rows)

    def per_column(per_block: Term) -> Term:
        return b.op("Gather", per_block, block_of_column, axis=-1)

    centred = unpacked_rows(data) - (per_column(unpacked_rows(zeros)) if zeros else 2 ** (bits - 1))
    return centred * per_column(b.op("Gather", scales, indices).widened())


SCHEMAS = [
    ContribSchema(
        "MatMulNBits",
        "MatMul(A, W) + bias, where B holds the N columns of W, each of K numbers, in blocks that share a scale.",
        inputs="A: T1, B: T2, scales: T1, zero_points?: T3, g_idx?: T4, bias?: T1",
        outputs="Y: T1",
        types={"T1": FLOATS_TO_32, "T2": "uint8", "T3": f"uint8 {FLOATS_TO_32}", "T4": "int32"},
        attributes={"K": INT, "N": INT, "block_size": INT, "bits": 4, "accuracy_level": 0, "weight_prepacked": 0},
        positive=["K", "N", "block_size"],
        fixed_inputs=True,
        body=_matmul_nbits,
    ),
    ContribSchema(
        "GatherBlockQuantized",
        "Gather along gather_axis from a table that is quantised in blocks along quantize_axis.",
        inputs="data: T1, indices: Tind, scales: T2, zero_points?: T1",
        outputs="output: T2",
        types={
            "T1": "int4 uint4 uint8 float4e2m1 float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz",
            "T2": FLOATS_TO_32,
            "Tind": "int32 int64",
        },
        attributes={"gather_axis": 0, "quantize_axis": 1, "block_size": 128, "bits": 4},
        fixed_inputs=True,
        body=_gather_blocks,
    ),
]
