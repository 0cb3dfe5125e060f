"""Operators whose weights are quantised in blocks, and stay packed."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

import splice
from splice_fused import primitives as p
from splice_fused.expr import Expr
from splice_fused.generate.blocks import Blocks
from splice_fused.lower.builder import Builder, constant, require, require_shape, with_absent
from splice_fused.lower.quantize import by_column
from splice_fused.lower.rules import MICROSOFT, NIBBLES, rule
from splice_fused.primitives import Tensor
from splice_fused.sizes import fixed, product

_IN_BYTES = 4  # The accuracy_level that asks for it.
_BYTE_PRODUCTS = ("quads", "signed_quads", "pairs")


def _in_whole_blocks(node: ir.Node, ctx: splice.Context) -> str | None:
    a, inputs = ctx.attributes(node), [*ctx.inputs(node), None, None]
    if a["bits"] not in (2, 4, 8) or a["block_size"] not in (16, 32, 64, 128, 256) or inputs[4]:
        return "MatMulNBits has a kernel only for 2, 4 or 8 bits in consecutive blocks of 16 to 256"
    return None


@rule(
    "MatMulNBits",
    domain=MICROSOFT,
    constants=[1, 2, 3],
    max_inputs=6,
    neutral={"weight_prepacked": 0},
    check=_in_whole_blocks,
)
def matmul_nbits(
    b: Builder, a: Tensor, *inputs: Any, K: int, N: int, block_size: int, bits: int, accuracy_level: int
) -> Tensor:
    """The product with the packed weights. At `accuracy_level` 4 the left factor is rounded to bytes, if that pays."""
    packed, scales, zeros, _, bias = with_absent(inputs, 5)
    blocks = -(-K // block_size)
    require(bool(a.shape) and a.shape[-1] == K > 0 and N > 0, f"its input {list(a.shape)} does not end in K, {K}")
    counts = [N * blocks * block_size * bits // 8, N * blocks]
    if zeros:
        counts.append(N * -(-blocks * bits // 8) if zeros.dtype == "uint8" else N * blocks)
    weights = [packed, scales, *filter(None, [zeros])]
    require(
        [product(each.shape) for each in weights] == counts and packed.dtype == "uint8",
        "its weights do not match K and N",
    )
    left = b.padded(a, len(a.shape) - 1, 0, blocks * block_size - K)
    # Only VNNI takes a whole unsigned byte by a signed one without overflow.
    rounded = accuracy_level == _IN_BYTES and b.byte_products in (("quads",) if bits == 8 else _BYTE_PRODUCTS)
    if rounded:
        left = _rounded(b, left, bits, block_size, centred=not zeros)
    y = b.add(p.BlockProduct([left, *weights], Tensor((*a.shape[:-1], N), "float32"), bits, block_size, rounded))
    return b.map(y.load() + by_column(b, bias, y)) if bias else y


def _rounded(b: Builder, x: Tensor, bits: int, block: int, centred: bool) -> Tensor:
    """The left factor as bytes. The products of one input share it."""
    words = Tensor((*x.shape[:-1], x.shape[-1] // block * Blocks(bits, block, centred).row_words), "float32")
    return b.shared(
        ("rounded", x, bits, block, centred), lambda: b.add(p.RoundedBlocks([x], words, bits, block, centred))
    )


def _rows_of_a_table(node: ir.Node, ctx: splice.Context) -> str | None:
    a, data = ctx.attributes(node), node.inputs[0]
    is_table = data is not None and len(data.shape or ()) == 2
    if not is_table or a["gather_axis"] not in (0, -2) or a["quantize_axis"] not in (1, -1):
        return "GatherBlockQuantized has a kernel only for whole rows of a matrix"
    if a["bits"] not in (2, 4, 8) or a["block_size"] < 1:
        return "GatherBlockQuantized has a kernel only for 2, 4 or 8 bits"
    return None


@rule("GatherBlockQuantized", ("uint8", *NIBBLES), domain=MICROSOFT, constants=[0, 3], check=_rows_of_a_table)
def gather_block_quantized(
    b: Builder,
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
    per_byte = 8 // bits if data.dtype == "uint8" else 1
    columns = fixed(data.shape[1]) * per_byte
    blocks = -(-columns // block_size)
    require_shape(scales, data.shape[0], blocks)
    require(scales.dtype == "float32", f"its scales must be floats, but are {scales.dtype}")

    def numbers(table: Tensor, count: int) -> Tensor:
        require_shape(table, data.shape[0], -(-count // per_byte))
        require(table.dtype == data.dtype, "its zero points must have the type of its data")
        return b.slice(_unpacked_rows(b, table, indices, bits), len(indices.shape), 0, count)

    def per_column(per_block: Tensor) -> Expr:
        repeated = b.expand(b.reshape(per_block, (*indices.shape, blocks, 1)), (*indices.shape, blocks, block_size))
        return b.slice(
            b.reshape(repeated, (*indices.shape, blocks * block_size)), len(indices.shape), 0, columns
        ).load()

    middle = 2 ** (bits - 1) if data.dtype == "uint8" else 0
    centred = numbers(data, columns).load() - (per_column(numbers(zeros, blocks)) if zeros else middle)
    return b.map(centred * per_column(b.gather(scales, indices)))


def _unpacked_rows(b: Builder, table: Tensor, indices: Tensor, bits: int) -> Tensor:
    """The numbers in the table's rows, as floats. A byte holds several, low bits first, or else one of ONNX's int4."""
    assert table.constant is not None
    rows = b.gather(Tensor(table.shape, "uint8", table.constant.view(np.uint8)), indices)
    whole = b.reshape(rows, (*rows.shape, 1)).load().cast("int32")
    if table.dtype in NIBBLES:
        sign = 8 if table.dtype == "int4" else 0
        return b.reshape(b.map((whole.apply("and", 15).apply("xor", sign) - sign).cast("float32")), rows.shape)
    shifts = constant(np.arange(0, 8, bits, dtype=np.int32)).load()
    numbers = b.map(whole.apply("shift", shifts).apply("and", 2**bits - 1).cast("float32"))
    return b.reshape(numbers, (*indices.shape, rows.shape[-1] * (8 // bits)))
