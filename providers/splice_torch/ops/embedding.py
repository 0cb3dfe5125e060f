"""Embedding tables that are quantised in blocks. A table stays packed, and only the gathered rows are unpacked."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from onnx_ir import DataType, Node
from torch import Tensor

import splice
from splice_torch.faults import positions
from splice_torch.ops.packed import unpacked
from splice_torch.table import MICROSOFT, Kind, axis_of, op


def _known_layout(node: Node, ctx: splice.Context) -> str | None:
    data, _, _, zeros = (*ctx.inputs(node), None)[:4]
    attributes = ctx.attributes(node)
    if data is None or data.dtype == DataType.UINT8:
        return None if attributes["bits"] in (2, 4, 8) else "only numbers of 2, 4 or 8 bits are implemented"
    table = ctx.constant(data)
    if table is None or data.dtype not in (DataType.INT4, DataType.UINT4):
        return "its table must be uint8, or a constant of 4-bit integers"
    if not table.size or table.ndim < 2 or table.shape[-1] % 2 or attributes["gather_axis"] in (-1, table.ndim - 1):
        return "a table of 4-bit integers must have whole rows gathered, of an even length"
    return "a table of uint4 must have zero points" if data.dtype == DataType.UINT4 and zeros is None else None


def _pack_nibbles(constants: Sequence[Tensor | None], _: Mapping[str, Any]) -> dict[int, Callable[[], Tensor]]:
    """A table of 4-bit integers, which arrives with one in each int8, as pairs of signed ones in each int8.

    Unsigned ones are moved into the signed range together with their zero points.
    """
    table, zeros = constants[0], constants[3] if len(constants) > 3 else None
    if table is None or table.dtype != torch.int8:
        return {}
    shift = 8 if table.max() > 7 else 0
    forms = {0: lambda: ((table[..., ::2] - shift) & 15) | ((table[..., 1::2] - shift) << 4)}
    return forms if zeros is None else {**forms, 3: lambda: zeros - shift}


def _numbers(packed: Tensor, bits: int) -> Tensor:
    if packed.dtype == torch.uint8:
        return unpacked(packed, bits)
    return torch.stack([(packed << 4) >> 4, packed >> 4], -1).flatten(-2)


@op("GatherBlockQuantized", Kind.HEAVY, domain=MICROSOFT, check=_known_layout, arrange=_pack_nibbles)
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    gather_axis: int,
    quantize_axis: int,
    block_size: int,
    bits: int,
) -> Tensor:
    gathered, blocked = axis_of(gather_axis, data.ndim), axis_of(quantize_axis, data.ndim)
    in_bytes = data.dtype == torch.uint8
    if in_bytes and gathered == data.ndim - 1 and bits != 8:
        raise ValueError("it cannot gather along the axis that is packed")
    if block_size < 1:
        raise ValueError("its block_size must be positive")
    rows = positions(indices, data.shape[gathered]).reshape(-1)
    values = _numbers(data.index_select(gathered, rows), bits).float()

    def per_value(parameter: Tensor, packed: bool = False) -> Tensor:
        needed = -(-data.shape[gathered] // block_size) if gathered == blocked else data.shape[gathered]
        if parameter.ndim != data.ndim or parameter.shape[gathered] < needed:
            raise ValueError("its scales or zero points do not match its table")
        picked = parameter.index_select(gathered, rows // block_size if gathered == blocked else rows)
        picked = (unpacked(picked, bits) if packed else picked).float()
        if gathered != blocked:
            picked = picked.repeat_interleave(min(block_size, values.shape[blocked]), blocked)
            picked = picked.narrow(blocked, 0, values.shape[blocked])
        return picked[..., : values.shape[-1]]

    if zeros is not None:
        values = values - per_value(zeros, in_bytes)
    elif in_bytes:
        values = values - 2 ** (bits - 1)
    y = (values * per_value(scales)).to(scales.dtype)
    return y.reshape(*y.shape[:gathered], *indices.shape, *y.shape[gathered + 1 :])
