"""Matrix products."""

from __future__ import annotations

import onnx_ir as ir

import splice
from splice import Unsupported
from splice_fused import primitives as p
from splice_fused.expr import result_of
from splice_fused.lower.builder import Builder, broadcast, number, require, require_broadcast
from splice_fused.lower.rules import MICROSOFT, REALS, rule
from splice_fused.primitives import Tensor


def _product(b: Builder, x: Tensor, y: Tensor, precise: bool = False) -> Tensor:
    require(x.shape[-1] == y.shape[-2], f"the shapes {list(x.shape)} and {list(y.shape)} cannot be multiplied")
    shape = (*broadcast(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
    if x.shape[-1] == 0:
        return b.map(result_of(x.dtype).like(0), shape)
    return b.add(p.Product([x, y], Tensor(shape, x.dtype), epilogue=result_of(x.dtype), precise=precise))


def precise_product(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    """The product of two matrices, whose factors are never rounded."""
    return _product(b, x, y, precise=True)


@rule("MatMul", REALS)
def matmul(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    require(bool(x.shape) and bool(y.shape), "a factor has no dimensions")
    row, column = len(x.shape) == 1, len(y.shape) == 1
    z = _product(b, b.reshape(x, (1, *x.shape)) if row else x, b.reshape(y, (*y.shape, 1)) if column else y)
    rows = () if row else z.shape[-2:-1]
    columns = () if column else z.shape[-1:]
    return b.reshape(z, (*z.shape[:-2], *rows, *columns))


@rule("FusedMatMul", domain=MICROSOFT)
def fused_matmul(b: Builder, x: Tensor, y: Tensor, *, alpha: float, transA: int, transB: int) -> Tensor:
    def swapped(factor: Tensor) -> Tensor:
        rank = len(factor.shape)
        return b.transpose(factor, [*range(rank - 2), rank - 1, rank - 2]) if rank > 1 else factor

    z = matmul(b, swapped(x) if transA else x, swapped(y) if transB else y)
    return z if alpha == 1 else b.map(z.load() * number(alpha))


def matrices(node: ir.Node, ctx: splice.Context) -> str | None:
    ranks = [len(value.shape) for value in node.inputs[:2] if value and value.shape is not None]
    return None if set(ranks) <= {2} else "Gemm has a kernel only for two matrices"


@rule("Gemm", REALS, since=7, check=matrices)
def gemm(
    b: Builder, x: Tensor, y: Tensor, c: Tensor | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    if len(x.shape) != 2 or len(y.shape) != 2:
        raise Unsupported("Gemm has a kernel only for two matrices")
    z = _product(b, b.transpose(x, (1, 0)) if transA else x, b.transpose(y, (1, 0)) if transB else y)
    total = z.load() if alpha == 1 else z.load() * number(alpha, z.dtype)
    if c is not None and beta != 0:
        require_broadcast(c, z.shape)
        total += c.load() if beta == 1 else c.load() * number(beta, z.dtype)
    return b.map(total, z.shape)
