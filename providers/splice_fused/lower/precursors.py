"""Operators that onnxruntime had before the standard did, and the standard's early experiments."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from splice_fused.expr import Expr
from splice_fused.lower.builder import Builder, constant, number, require
from splice_fused.lower.elementwise import formula
from splice_fused.lower.index import gather_nd, pad, trilu
from splice_fused.lower.rules import ANY, MICROSOFT, rule
from splice_fused.lower.sample import grid_sample
from splice_fused.lower.windows import per_channel
from splice_fused.primitives import Tensor

rule("GatherND", ANY, domain=MICROSOFT)(gather_nd)
rule("Pad", domain=MICROSOFT, sizes=[1], light=True)(pad)
rule("Trilu", ANY, domain=MICROSOFT)(trilu)
rule(
    "GridSample",
    domain=MICROSOFT,
    neutral={"mode": {"nearest", "bilinear"}, "padding_mode": {"zeros", "border"}},
)(grid_sample)


@formula("Affine")
def affine(x: Expr, *, alpha: float, beta: float) -> Expr:
    return x * number(alpha) + number(beta)


@formula("Scale")
def scaled(x: Expr, *, scale: float) -> Expr:
    return x * number(scale)


@formula("ScaledTanh")
def scaled_tanh(x: Expr, *, alpha: float = 1, beta: float = 1) -> Expr:
    return (x * number(beta)).apply("tanh") * number(alpha)


@formula("ParametricSoftplus")
def parametric_softplus(x: Expr, *, alpha: float = 1, beta: float = 1) -> Expr:
    return (x * number(beta)).apply("softplus") * number(alpha)


@rule("ImageScaler")
def image_scaler(b: Builder, x: Tensor, *, scale: float, bias: Sequence[float] = ()) -> Tensor:
    require(len(x.shape) == 4, "it takes images of four axes")
    y = x.load() * number(scale)
    return b.map(y + per_channel(b, constant(np.array(bias, np.float32)), x.shape) if bias else y, x.shape)
