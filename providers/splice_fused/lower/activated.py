"""onnxruntime's convolution and product with an activation built in."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

import splice
from splice_fused.expr import Expr
from splice_fused.lower import elementwise
from splice_fused.lower.builder import Builder, number, require_broadcast
from splice_fused.lower.products import gemm, matrices
from splice_fused.lower.rules import MICROSOFT, Check, rule
from splice_fused.lower.windows import conv, up_to_three_axes
from splice_fused.primitives import Tensor

# Each activation, and the defaults of its parameters.
_NAMED: dict[str, tuple[Callable[..., Expr], Sequence[float]]] = {
    "": (lambda x: x, ()),
    "relu": (lambda x: x.apply("max", 0), ()),
    "tanh": (lambda x: x.apply("tanh"), ()),
    "sigmoid": (lambda x: x.apply("sigmoid"), ()),
    "softplus": (lambda x: x.apply("softplus"), ()),
    "hardswish": (elementwise.hard_swish, ()),
    "leakyrelu": (lambda x, alpha: elementwise.leaky_relu(x, alpha=alpha), (0.01,)),
    "elu": (lambda x, alpha: elementwise.elu(x, alpha=alpha), (1.0,)),
    "hardsigmoid": (lambda x, alpha, beta: elementwise.hard_sigmoid(x, alpha=alpha, beta=beta), (0.2, 0.5)),
    "clip": (lambda x, low, high: x.apply("max", number(low)).apply("min", number(high)), (-math.inf, math.inf)),
}


def _with_known_activation(check: Check) -> Check:
    def both(node: ir.Node, ctx: splice.Context) -> str | None:
        name = ctx.attributes(node).get("activation", "")
        return check(node, ctx) if name.lower() in _NAMED else f"no kernel for the activation {name!r}"

    return both


def _activated(x: Expr, name: str, parameters: Sequence[float | None]) -> Expr:
    function, defaults = _NAMED[name.lower()]
    pairs = zip([*parameters, None, None], defaults, strict=False)
    return function(x, *(default if given is None else given for given, default in pairs))


@rule("FusedConv", domain=MICROSOFT, constants=[1], check=_with_known_activation(up_to_three_axes(1)))
def fused_conv(
    b: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Tensor:
    y = conv(b, x, w, bias, **window)
    if residual:
        require_broadcast(residual, y.shape)
    return b.map(_activated(y.load() + residual.load() if residual else y.load(), activation, activation_params))


@rule("FusedGemm", domain=MICROSOFT, check=_with_known_activation(matrices))
def fused_gemm(
    b: Builder,
    x: Tensor,
    y: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
) -> Tensor:
    z = gemm(b, x, y, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return b.map(_activated(z.load(), activation, [activation_alpha, activation_beta]))
