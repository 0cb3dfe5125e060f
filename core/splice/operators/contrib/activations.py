"""GELU and its approximations."""

from __future__ import annotations

import math

from splice.operators.contrib.builder import Builder, Term
from splice.operators.contrib.schema import ALL_FLOATS, ContribSchema


def _gelu(b: Builder, x: Term, bias: Term | None = None) -> Term:
    x = x.widened() + bias.widened() if bias else x.widened()
    if b.opset >= 20:
        return b.op("Gelu", x)
    return x * 0.5 * (b.op("Erf", x * math.sqrt(0.5)) + 1)


def _fast_gelu(b: Builder, x: Term, bias: Term | None = None) -> Term:
    x = x.widened() + bias.widened() if bias else x.widened()
    if b.opset >= 20:
        return b.op("Gelu", x, approximate="tanh")
    return x * 0.5 * (b.op("Tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def _quick_gelu(b: Builder, x: Term, *, alpha: float) -> Term:
    x = x.widened()
    return x * b.op("Sigmoid", x * alpha)


SCHEMAS = [
    ContribSchema(
        "Gelu",
        "X times the standard normal distribution function of X.",
        inputs="X: T",
        outputs="Y: T",
        types={"T": ALL_FLOATS},
        fixed_inputs=True,
        body=_gelu,
    ),
    ContribSchema(
        "BiasGelu",
        "Gelu(A + B), where B runs along the last axis.",
        inputs="A: T, B: T",
        outputs="C: T",
        types={"T": ALL_FLOATS},
        fixed_inputs=True,
        body=_gelu,
    ),
    ContribSchema(
        "FastGelu",
        "Gelu(X + bias), approximated with tanh.",
        inputs="X: T, bias?: T",
        outputs="Y: T",
        types={"T": ALL_FLOATS},
        fixed_inputs=True,
        body=_fast_gelu,
    ),
    ContribSchema(
        "QuickGelu",
        "X * Sigmoid(alpha * X).",
        inputs="X: T",
        outputs="Y: T",
        types={"T": ALL_FLOATS},
        attributes={"alpha": 1.702},
        fixed_inputs=True,
        body=_quick_gelu,
    ),
]
