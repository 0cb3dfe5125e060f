"""Weights quantised in blocks and packed several to a byte."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

import splice
from splice_numpy.imports import importing
from splice_numpy.ops.index import gather
from splice_numpy.ops.matmul import matmul
from splice_numpy.table import MICROSOFT, Array, axis_of, numpy_type, op, option_of, remembering

if TYPE_CHECKING:
    from onnx_ir import Node


def unpack(x: Array, bits: int) -> Array:
    """The numbers that the bytes hold, along the last axis, low bits first."""
    if bits == 3:  # These run on from one byte into the next.
        count = x.shape[-1] * 8 // 3
        triples = np.unpackbits(x, -1, 3 * count, "little").reshape(*x.shape[:-1], count, 3)
        return triples @ np.array([1, 2, 4], np.uint8)
    if bits == 4 and x.dtype == np.uint8:
        pairs = x.astype("<u2", order="C")  # Each half moves into a byte of its own.
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8)
    shifts = option_of({b: np.arange(0, 8, b, dtype=np.uint8) for b in (1, 2, 4, 8)}, bits, "bits")
    return ((x[..., None] >> shifts) & (2**bits - 1)).reshape(*x.shape[:-1], x.shape[-1] * len(shifts))


@remembering
def _matrix(packed: Array, scales: Array, zeros: Array | None, groups: Array | None, sizes: tuple[int, ...]) -> Array:
    depth, columns, bits, block_size = sizes
    blocks = np.arange(depth) // block_size if groups is None else groups[:depth]
    values = unpack(packed.reshape(columns, -1), bits)[:, :depth].astype(np.float32)
    if zeros is None:
        values -= 2 ** (bits - 1)
    else:
        zeros = zeros.reshape(columns, -1)
        values -= (unpack(zeros, bits) if zeros.dtype == np.uint8 else zeros.astype(np.float32)).take(blocks, 1)
    return (values * scales.reshape(columns, -1).astype(np.float32).take(blocks, 1)).T


@op("MatMulNBits", domain=MICROSOFT, blas=True, max_inputs=6, neutral={"weight_prepacked": 0})
def matmul_nbits(
    a: Array,
    b: Array,
    scales: Array,
    zeros: Array | None = None,
    groups: Array | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int,
    accuracy_level: int,
    weight_prepacked: int,
) -> Array:
    """The product with the unpacked weights. `accuracy_level` only permits less precision, and is not used."""
    y = matmul(a.astype(np.float32, copy=False), _matrix(b, scales, zeros, groups, (K, N, bits, block_size)))
    return (y if bias is None else y + bias.astype(np.float32)).astype(a.dtype, copy=False)


@op("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    data: Array,
    indices: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    gather_axis: int,
    quantize_axis: int,
    block_size: int,
    bits: int,
) -> Array:
    gathered, blocked = axis_of(gather_axis, data.ndim), axis_of(quantize_axis, data.ndim)
    packed = data.dtype == np.uint8
    values = gather(data, indices, axis=gathered)
    values = (unpack(values, bits) if packed else values).astype(np.float32)

    def per_value(parameter: Array) -> Array:
        if gathered == blocked:
            return parameter.take(indices % data.shape[gathered] // block_size, gathered).astype(np.float32)
        axis = blocked + indices.ndim - 1 if blocked > gathered else blocked
        counts = np.bincount(np.arange(values.shape[axis]) // block_size)
        blocks = parameter.take(indices, gathered).take(np.arange(len(counts)), axis)
        return blocks.astype(np.float32, copy=False).repeat(counts, axis)

    if zeros is not None:
        values = values - per_value(unpack(zeros, bits) if packed else zeros)
    elif packed:
        values -= 2 ** (bits - 1)
    return (values * per_value(scales)).astype(scales.dtype, copy=False)


def _half(blocks: Array) -> Array:
    return blocks[:, :2].copy().view("<f2").astype(np.float32)


# The formats that the gguf package does not decode: bytes per block, and the decoder.
_FORMATS: dict[str, tuple[int, Callable[[Array], Array]]] = {
    "gguf:q8_1": (36, lambda b: _half(b) * b[:, 4:].view(np.int8)),
    "gguf:q8_k": (292, lambda b: b[:, :4].copy().view("<f4") * b[:, 4:260].view(np.int8)),
    "gguf:q1_0": (18, lambda b: _half(b) * (unpack(b[:, 2:], 1).astype(np.int8) * 2 - 1)),
    "gguf:q2_0": (18, lambda b: _half(b) * (unpack(b[:, 2:], 2).astype(np.int8) - 1)),
}


def _needs_gguf(node: Node, ctx: splice.Context) -> str | None:
    usable = ctx.attributes(node)["format"] in _FORMATS or importlib.util.find_spec("gguf")
    return None if usable else "it needs the gguf package: install Splice with the extra [gguf]"


@op("DequantizePacked", check=_needs_gguf)
def dequantize_packed(x: Array, *, format: str, shape: list[int], output_dtype: int) -> Array:
    x = np.ascontiguousarray(x)  # The decoders view bytes as wider types.
    if not x.size and not math.prod(shape):
        y = np.zeros(0)
    elif format in _FORMATS:
        y = _FORMATS[format][1](x.reshape(-1, _FORMATS[format][0]))
    else:
        with importing:
            import gguf

        kinds = {f"gguf:{kind.name.lower()}": kind for kind in gguf.GGMLQuantizationType}
        y = gguf.dequantize(x, option_of(kinds, format, "format"))
    return y.reshape(shape).astype(numpy_type(output_dtype))
