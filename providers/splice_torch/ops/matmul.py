"""Matrix products."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from splice_torch.ops.activation import activate
from splice_torch.table import MICROSOFT, Kind, op


def _swapped(x: Tensor) -> Tensor:
    return x.mT if x.ndim > 1 else x


@op("MatMul", Kind.HEAVY, floats=True)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def linear(x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, weights.T, bias)


@op("Gemm", Kind.HEAVY, floats=True, since=7)
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    if b.ndim != 2:
        raise ValueError("the right factor must be a matrix")
    a = _swapped(a) if transA else a
    b = b.T if transB else b
    if c is not None and a.ndim == 2 and alpha and beta:
        return torch.addmm(c, a, b, beta=beta, alpha=alpha)
    y = a @ b if alpha == 1 else alpha * (a @ b)
    return y if c is None or not beta else y + beta * c.expand(y.shape)


@op("FusedGemm", Kind.HEAVY, domain=MICROSOFT, floats=True)
def fused_gemm(
    *inputs: Tensor,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Tensor:
    y = gemm(*inputs, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return activate(y, activation, [activation_alpha, activation_gamma if activation == "Selu" else activation_beta])


@op("FusedMatMul", Kind.HEAVY, domain=MICROSOFT, floats=True)
def fused_matmul(
    a: Tensor, b: Tensor, *, alpha: float, transA: int, transB: int, transBatchA: int, transBatchB: int
) -> Tensor:
    a = a.movedim(0, -2) if transBatchA else a
    b = b.movedim(0, -2) if transBatchB else b
    return alpha * ((_swapped(a) if transA else a) @ (_swapped(b) if transB else b))


@op("Einsum", Kind.HEAVY, floats=True, widen=True)
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation.replace(" ", ""), *inputs)
