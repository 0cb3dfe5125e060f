"""Matrix products."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from splice_torch.ops.activation import activate
from splice_torch.table import MICROSOFT, Kind, op


@op("MatMul", Kind.HEAVY, floats=True)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def linear(x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, weights.T, bias)


@op("Gemm", Kind.HEAVY, floats=True, since=7)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if b.ndim != 2:
        raise ValueError("the right factor must be a matrix")
    a, b = a.mT if transA and a.ndim > 1 else a, b.T if transB else b
    if c is not None and a.ndim == 2 and alpha and beta:
        return torch.addmm(c, a, b, beta=beta, alpha=alpha)
    y = a @ b if alpha == 1 else alpha * (a @ b)
    return y if c is None or not beta else y + beta * c.expand(y.shape)


@op("FusedGemm", Kind.HEAVY, domain=MICROSOFT, floats=True)
def fused_gemm(*inputs: Tensor, activation: str = "", **attributes: Any) -> Tensor:
    alpha, beta, gamma = (attributes.pop(f"activation_{name}", None) for name in ("alpha", "beta", "gamma"))
    return activate(gemm(*inputs, **attributes), activation, [alpha, gamma if activation == "Selu" else beta])


@op("FusedMatMul", Kind.HEAVY, domain=MICROSOFT, floats=True)
def fused_matmul(
    *inputs: Tensor, alpha: float = 1, transA: int = 0, transB: int = 0, transBatchA: int = 0, transBatchB: int = 0
) -> Tensor:
    a, b = (x.movedim(0, -2) if moved else x for x, moved in zip(inputs, (transBatchA, transBatchB), strict=True))
    return alpha * ((a.mT if transA and a.ndim > 1 else a) @ (b.mT if transB and b.ndim > 1 else b))


@op("Einsum", Kind.HEAVY, floats=True, widen=True)
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation.replace(" ", ""), *inputs)
