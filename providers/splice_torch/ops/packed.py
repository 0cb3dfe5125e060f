"""Weights of a few bits, in blocks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from onnx_ir import Node
from torch import Tensor
from torch.nn import functional

import splice
from splice_torch.table import MICROSOFT, Kind, op


def unpacked(x: Tensor, bits: int) -> Tensor:
    """The numbers that the bytes hold, along the last axis, low bits first."""
    return torch.stack([(x >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1).flatten(-2)


def zero_points(zeros: Tensor | None, shape: Sequence[int], bits: int) -> Tensor | int:
    """One for each block, where the scales have that shape."""
    if zeros is None:
        return 2 ** (bits - 1)
    zeros = zeros.reshape(shape[0], -1)
    return (unpacked(zeros, bits) if zeros.dtype == torch.uint8 else zeros)[:, : shape[1]].float()


def matrix_of(packed: Tensor, scales: Tensor, zeros: Tensor | None, a: Mapping[str, Any]) -> Tensor:
    """MatMulNBits' weights as [N, K], in the type of the scales."""
    scales = scales.reshape(a["N"], -1)
    values = unpacked(packed.reshape(*scales.shape, -1), a["bits"]).float().movedim(2, 0)
    values = ((values - zero_points(zeros, scales.shape, a["bits"])) * scales).movedim(0, 2)
    return values.flatten(1)[:, : a["K"]].to(scales.dtype).contiguous()


def _unpack_once(constants: Sequence[Any], attributes: Mapping[str, Any]) -> dict[int, Callable[[], Tensor]]:
    zeros = constants[3] if len(constants) > 3 else None
    return {1: partial(matrix_of, constants[1], constants[2], zeros, attributes)}


def _constant_weights(node: Node, ctx: splice.Context) -> str | None:
    packed, scales, zeros, groups = (*ctx.inputs(node), None, None)[1:5]
    if groups or ctx.attributes(node)["bits"] not in (2, 4, 8):
        return "only weights of 2, 4 or 8 bits in consecutive blocks are implemented"
    fed = any(value and ctx.constant(value) is None for value in (packed, scales, zeros))
    return "its weights are not constants" if fed else None


@op("MatMulNBits", Kind.HEAVY, domain=MICROSOFT, check=_constant_weights, arrange=_unpack_once)
def matmul_nbits(
    a: Tensor, matrix: Tensor, *rest: Tensor, K: int, N: int, block_size: int, bits: int, accuracy_level: int
) -> Tensor:
    """The product with the unpacked weights, where passes/int4.py has no kernel for them."""
    return functional.linear(a, matrix, *rest[3:])
