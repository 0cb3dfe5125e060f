"""Matrix products."""

from __future__ import annotations

import math

import numpy as np

from splice_numpy.table import Array, op


@op("MatMul", widen=True, blas=True)
def matmul(a: Array, b: Array) -> Array:
    if a.ndim > 2 and b.ndim == 2:  # One large product is faster than numpy's loop over the batch.
        return (a.reshape(math.prod(a.shape[:-1]), a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
    return np.matmul(a, b)


@op("Gemm", widen=True, blas=True)
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    broadcast: int = 0,
) -> Array:
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError("both factors must be matrices")
    y = (a.T if transA else a) @ (b.T if transB else b)
    y = y if alpha == 1 else alpha * y
    if c is not None and beta != 0:
        y = y + np.broadcast_to(c if beta == 1 else beta * c, y.shape)
    return y.astype(a.dtype, copy=False)
