"""Convolutions and matrix products with the nodes around them fused in."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from splice.operators.contrib.builder import Builder, NoBody, Term
from splice.operators.contrib.schema import ALL_FLOATS, FLOAT, FLOATS, INTS, STRING, ContribSchema

CONV_ATTRIBUTES = {
    "auto_pad": "NOTSET",
    "dilations": INTS,
    "group": 1,
    "kernel_shape": INTS,
    "pads": INTS,
    "strides": INTS,
}

# The standard operators that `activation` may name, and what they call their parameters.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"], ()),
    **dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _activated(b: Builder, x: Term, activation: str, parameters: Sequence[float | None]) -> Term:
    if not activation:
        return x
    if activation not in _ACTIVATIONS:
        raise NoBody
    return b.op(activation, x, **dict(zip(_ACTIVATIONS[activation], parameters, strict=False)))


def _fused_conv(
    b: Builder,
    x: Term,
    weights: Term,
    bias: Term | None = None,
    residual: Term | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Term:
    y = b.op("Conv", x.widened(), weights.widened(), bias and bias.widened(), **window)
    return _activated(b, y + residual.widened() if residual else y, activation, activation_params)


def _fused_gemm(
    b: Builder,
    *inputs: Term,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Term:
    second = activation_gamma if activation == "Selu" else activation_beta
    y = b.op("Gemm", *(x.widened() for x in inputs), **attributes)
    return _activated(b, y, activation, [activation_alpha, second])


def _factor(b: Builder, x: Term, transposed: int, batch_transposed: int) -> Term:
    if not (transposed or batch_transposed) or x.rank < 2:
        return x
    order = list(range(x.rank))
    if batch_transposed:
        order = [*order[1:-1], 0, order[-1]]
    if transposed:
        order = [*order[:-2], order[-1], order[-2]]
    return b.op("Transpose", x, perm=order)


def _fused_matmul(
    b: Builder, left: Term, right: Term, *, alpha: float, transA: int, transB: int, transBatchA: int, transBatchB: int
) -> Term:
    y = b.op(
        "MatMul", _factor(b, left, transA, transBatchA).widened(), _factor(b, right, transB, transBatchB).widened()
    )
    return y if alpha == 1 else y * alpha


SCHEMAS = [
    ContribSchema(
        "FusedConv",
        "activation(Conv(X, W, B) + Z).",
        inputs="X: T, W: T, B?: T, Z?: T",
        outputs="Y: T",
        types={"T": "float16 float double"},
        attributes={**CONV_ATTRIBUTES, "activation": STRING, "activation_params": FLOATS},
        fixed_inputs=True,
        body=_fused_conv,
    ),
    ContribSchema(
        "FusedGemm",
        "activation(Gemm(A, B, C)).",
        inputs="A: T, B: T, C?: T",
        outputs="Y: T",
        types={"T": "float16 float double int32 int64 uint32 uint64"},
        attributes={
            "alpha": 1.0,
            "beta": 1.0,
            "transA": 0,
            "transB": 0,
            "activation": STRING,
            "activation_alpha": FLOAT,
            "activation_beta": FLOAT,
            "activation_gamma": FLOAT,
        },
        fixed_inputs=True,
        body=_fused_gemm,
    ),
    ContribSchema(
        "FusedMatMul",
        "alpha * MatMul(A, B). transBatch moves a factor's first axis to before its last; trans then swaps those two.",
        inputs="A: T, B: T",
        outputs="Y: T",
        types={"T": ALL_FLOATS},
        attributes={"alpha": 1.0, "transA": 0, "transB": 0, "transBatchA": 0, "transBatchB": 0},
        fixed_inputs=True,
        body=_fused_matmul,
    ),
    ContribSchema(
        "TransposeMatMul",
        "FusedMatMul's earlier name.",
        inputs="A: T, B: T",
        outputs="Y: T",
        types={"T": ALL_FLOATS},
        attributes={"alpha": 1.0, "transA": 0, "transB": 0},
        body=partial(_fused_matmul, transBatchA=0, transBatchB=0),
    ),
]
