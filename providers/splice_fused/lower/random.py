"""Random numbers."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

import splice
from splice_fused.callouts.draws import Draw
from splice_fused.expr import Expr
from splice_fused.lower.builder import Builder, number
from splice_fused.lower.rules import ANY, rule
from splice_fused.primitives import Tensor
from splice_fused.sizes import Size, product

_MIX = (0x9E3779B97F4A7C15 - 2**64, 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)  # SplitMix64's.


def _random_bits(b: Builder, shape: tuple[Size, ...], seed: float | None) -> tuple[Expr, Expr]:
    """Two numbers from 0 to below 1 for each element, hashed from its position and from a key that each run draws."""
    draw = Draw(b.node, None if seed is None else int(np.float32(seed).view(np.uint32)))
    positions = b.reshape(b.count(product(shape)).payload, shape)
    key = b.table(draw, [], Tensor((), "int64"), volatile=True)
    z = positions.load() * _MIX[0] + key.load()

    def high_bits(x: Expr, count: int) -> Expr:
        return x.apply("shift", 64 - count).apply("and", 2**count - 1)

    for count, factor in ((34, _MIX[1]), (37, _MIX[2])):
        z = z.apply("xor", high_bits(z, count)) * factor
    z = z.apply("xor", high_bits(z, 33))
    first, second = (
        each.cast("int32").cast("float32") * 2.0**-24 for each in (high_bits(z, 24), z.apply("and", 2**24 - 1))
    )
    return first, second


def _of_float32(node: ir.Node, ctx: splice.Context) -> str | None:
    return None if node.outputs[0].dtype == ir.DataType.FLOAT else "random numbers have a kernel only in float32"


@rule("RandomNormalLike", ANY, check=_of_float32, pure=False)
def random_normal(
    b: Builder, x: Tensor, *, mean: float, scale: float, dtype: int = 0, seed: float | None = None
) -> Tensor:
    radius, angle = _random_bits(b, x.shape, seed)
    normal = ((radius + 2.0**-24).apply("log") * -2).apply("sqrt") * (angle * (2 * np.pi)).apply("cos")
    return b.map(normal * number(scale) + number(mean), x.shape)


@rule("RandomUniformLike", ANY, check=_of_float32, pure=False)
def random_uniform(
    b: Builder, x: Tensor, *, low: float, high: float, dtype: int = 0, seed: float | None = None
) -> Tensor:
    return b.map(_random_bits(b, x.shape, seed)[0] * number(high - low) + number(low), x.shape)
