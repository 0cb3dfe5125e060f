"""Matrix products."""

from __future__ import annotations

import math

import numpy as np

from splice import reserve
from splice_numpy.ops.activation import activate
from splice_numpy.table import MICROSOFT, Array, op, option_of


def _swapped(x: Array) -> Array:
    return x.swapaxes(-1, -2) if x.ndim > 1 else x


def _fits_float64(a: Array, b: Array) -> bool:
    """Whether they are integer matrices whose every sum of products is exact in float64."""
    if a.dtype.kind not in "iu" or a.dtype != b.dtype or min(a.ndim, b.ndim) < 2:
        return False
    left, right = (max(int(x.max(initial=0)), -int(x.min(initial=0))) for x in (a, b))
    return left * right * a.shape[-1] < 2**53


@op("MatMul", widen=True, blas=True)
def matmul(a: Array, b: Array) -> Array:
    if _fits_float64(a, b):  # BLAS has no integers, and numpy's own loop is ten times slower.
        return matmul(a.astype(np.float64), b.astype(np.float64)).astype(np.int64).astype(a.dtype, copy=False)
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
    if b.ndim != 2:
        raise ValueError("the right factor must be a matrix")
    y = np.asarray(matmul(_swapped(a) if transA else a, b.T if transB else b))
    y = y if alpha == 1 else alpha * y
    if c is not None and beta != 0:
        y = y + np.broadcast_to(c if beta == 1 else beta * c, y.shape)
    return y.astype(a.dtype, copy=False)


@op("FusedGemm", domain=MICROSOFT, widen=True, blas=True)
def fused_gemm(
    *inputs: Array,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Array:
    y = gemm(*inputs, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return activate(y, activation, [activation_alpha, activation_gamma if activation == "Selu" else activation_beta])


@op("FusedMatMul", domain=MICROSOFT, widen=True, blas=True)
def fused_matmul(
    a: Array, b: Array, *, alpha: float, transA: int, transB: int, transBatchA: int, transBatchB: int
) -> Array:
    a = np.moveaxis(a, 0, -2) if transBatchA else a
    b = np.moveaxis(b, 0, -2) if transBatchB else b
    return alpha * matmul(_swapped(a) if transA else a, _swapped(b) if transB else b)


@op("Einsum", widen=True, blas=True)
def einsum(*inputs: Array, equation: str) -> Array:
    terms, arrow, result = equation.replace(" ", "").partition("->")
    if arrow and "..." in terms and "..." not in result:  # ONNX sums over an ellipsis that the result leaves out.
        y = np.einsum(f"{terms}->...{result}", *inputs, optimize=True)
        return y.sum(tuple(range(y.ndim - len(result))), y.dtype)
    return np.einsum(terms + arrow + result, *inputs, optimize=True)


@op("Det", widen=True, blas=True)
def det(x: Array) -> Array:
    return np.linalg.det(x)


@op("Inverse", domain=MICROSOFT, widen=True, blas=True)
def inverse(x: Array) -> Array:
    return np.linalg.inv(x)


def _squared_distances(a: Array, b: Array) -> Array:
    """For float32: a² - 2ab + b² as one product in float64, and by differences where that cancels too much."""
    left, right = a.astype(np.float64), b.astype(np.float64)
    left_norms, right_norms = (np.square(x).sum(1, keepdims=True) for x in (left, right))
    product = np.hstack([-2 * left, left_norms, np.ones_like(left_norms)]) @ (
        np.hstack([right, np.ones_like(right_norms), right_norms]).T
    )
    sums = product.astype(np.float32)
    for row in np.flatnonzero(~(sums.min(1, initial=np.inf) > 1e-5 * left_norms[:, 0])):
        near = ~(sums[row] > 1e-5 * left_norms[row])
        sums[row, near] = np.square(right[near] - left[row]).sum(1)
    return sums


@op("CDist", domain=MICROSOFT, blas=True)
def pairwise_distances(a: Array, b: Array, *, metric: str, p: float = 2) -> Array:
    """sklearn-onnx also writes the last three metrics and the attribute `p`, which onnxruntime refuses."""
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1]:
        raise ValueError("it takes two matrices with equally many columns")
    powers = {"sqeuclidean": 2, "euclidean": 2, "cityblock": 1, "manhattan": 1, "minkowski": p}
    power = option_of(powers, metric, "metric")
    if not 0 < power < np.inf:
        raise ValueError(f"its attribute p must be positive and finite, but is {p}")
    reserve(3 * len(a) * len(b) * a.itemsize)
    if power == 2 and a.dtype == np.float32:
        squares = _squared_distances(a, b)
        return squares if metric == "sqeuclidean" else np.sqrt(squares, out=squares)
    sums = np.zeros((len(a), len(b)), a.dtype)
    for first, second in zip(a.T, b.T, strict=True):
        terms = first[:, None] - second
        sums += np.square(terms, out=terms) if power == 2 else np.power(np.abs(terms, out=terms), power, out=terms)
    return sums if metric == "sqeuclidean" else sums ** (1 / power)
