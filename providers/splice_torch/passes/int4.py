"""MatMulNBits by torch's kernels for 4-bit weights. They are for bfloat16, and else slow or missing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

import splice
from splice_torch.calls import Call
from splice_torch.memory import from_array
from splice_torch.ops.packed import unpacked, zero_points
from splice_torch.table import Kind, Traits
from splice_torch.types import declared_type
from splice_torch.weights import Group, Weight

_BLOCK_SIZES = (32, 64, 128, 256)
_AMPERE = (8, 0)  # The first GPUs that have the kernel.
_TILE = 16  # Rows, and columns.
_BFLOAT16_LEVEL = 3  # From this `accuracy_level` on, a model permits bfloat16.
_MIDDLE = 8  # torch's kernels subtract it from each number.
MAX_FEW_ROWS = 64  # For more, a GPU is faster if it unpacks the matrix for the one product.


def keeping_packed(call: Call, ctx: splice.Context, device: torch.device) -> Call | None:
    """The call with its weights in 4 bits, if it is a MatMulNBits that can be so."""
    if call.operator != "MatMulNBits":
        return None
    attributes = ctx.attributes(call.node)
    block = attributes["block_size"]
    is_permitted = (call.floats or declared_type(call.values[0])) == torch.bfloat16
    is_permitted |= attributes["accuracy_level"] >= _BFLOAT16_LEVEL
    fits = block in _BLOCK_SIZES and attributes["K"] % block == 0 and attributes["N"] % _TILE == 0
    if not (is_permitted and fits and attributes["bits"] == 4 and attributes["K"] > 0 < attributes["N"]):
        return None
    if not (device.type == "cpu" or (device.type == "cuda" and torch.cuda.get_device_capability(device) >= _AMPERE)):
        return None
    inputs = [*call.inputs, None, None, None]
    arrays = [*call.constants(ctx), None][1:4]
    weights = Weight(arrays, ("int4", repr(attributes)), partial(_packed, arrays, attributes, device))
    return replace(
        call,
        function=partial(_product, block),
        traits=Traits(Kind.HEAVY),
        inputs=[call.inputs[0], weights, inputs[5]],
        operator="PackedLinear",
        fused=True,
    )


def _packed(arrays: Sequence[NDArray[Any] | None], attributes: Mapping[str, Any], device: torch.device) -> Group:
    """The numbers in the kernel's layout, and each block's scale and offset. For a GPU, the numbers in rows too."""
    blocks, scales, zeros = arrays
    rows = from_array(blocks).reshape(attributes["N"], -1).to(device, copy=True)
    factors = from_array(scales).reshape(attributes["N"], -1).float()
    points = zero_points(None if zeros is None else from_array(zeros), factors.shape, bits=4)
    table = torch.stack([factors.T, ((_MIDDLE - points) * factors).T], -1).to(device, torch.bfloat16).contiguous()
    if device.type == "cpu":
        return Group([torch._convert_weight_to_int4pack_for_cpu(unpacked(rows, 4).int(), 2), table])
    inner_tiles = next(count for count in (8, 4, 2) if attributes["K"] % (count * _TILE) == 0)
    return Group([torch._convert_weight_to_int4pack(rows << 4 | rows >> 4, inner_tiles), table, rows])


def _product(block: int, a: Tensor, weights: Group, bias: Tensor | None) -> Tensor:
    numbers, table, *in_rows = weights
    inputs, outputs = table.shape[0] * block, table.shape[1]
    if not a.ndim or a.shape[-1] != inputs:
        raise ValueError(f"an input of shape {list(a.shape)} does not match weights for {inputs} values")
    x = a.reshape(-1, inputs).bfloat16().contiguous()
    if not x.numel():
        y = x.new_empty(0, outputs)
    elif not in_rows:
        y = torch._weight_int4pack_mm_for_cpu(x, numbers, block, table)
    elif x.shape[0] <= MAX_FEW_ROWS:
        y = torch._weight_int4pack_mm(x, numbers, block, table)
    else:
        scales, offsets = table.transpose(0, 1).chunk(2, -1)
        centred = unpacked(in_rows[0], 4).reshape(outputs, -1, block).bfloat16() - _MIDDLE
        y = functional.linear(x, torch.addcmul(offsets, centred, scales).flatten(1))
    y = y.to(a.dtype).reshape(*a.shape[:-1], outputs)
    return y if bias is None else y + bias
