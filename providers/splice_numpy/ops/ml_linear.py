"""ai.onnx.ml: linear models and support vector machines."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from splice_numpy.ops.activation import sigmoid, softmax
from splice_numpy.ops.arithmetic import erf
from splice_numpy.ops.ml_features import listed
from splice_numpy.table import ML, Array, op, option_of


def _probit(p: Array) -> Array:
    """The inverse of the normal distribution function, by Newton's method from the logit."""
    x = np.log(p / (1 - p), dtype=np.float64) * 0.3
    for _ in range(12):
        x = np.where(
            np.isfinite(x), x - ((1 + erf(x * math.sqrt(0.5))) / 2 - p) * np.exp(x * x / 2) * math.sqrt(2 * math.pi), x
        )
    return x.astype(p.dtype)


def _softmax_zero(x: Array) -> Array:
    return np.nan_to_num(softmax(np.where(np.abs(x) > 1e-7, x, -np.inf), axis=-1))


TRANSFORMS: dict[str, Callable[[Array], Array]] = {
    "NONE": lambda x: x,
    "SOFTMAX": lambda x: softmax(x, axis=-1),
    "LOGISTIC": sigmoid,
    "SOFTMAX_ZERO": _softmax_zero,
    "PROBIT": _probit,
}


def transformed(scores: Array, post_transform: str) -> Array:
    return option_of(TRANSFORMS, post_transform, "post_transform")(scores).astype(np.float32)


def _rows(x: Array) -> Array:
    return np.atleast_2d(x).astype(np.float32, copy=False)


def _affine(coefficients: Sequence[float], intercepts: Sequence[float]) -> Callable[[Array], Array]:
    weights, bias = np.array(coefficients, np.float32), np.array(intercepts or [0], np.float32)

    def run(x: Array) -> Array:
        y = _rows(x) @ weights.reshape(-1, x.shape[-1]).T
        return y + np.broadcast_to(bias, y.shape)

    return run


@op("LinearRegressor", domain=ML, factory=True, blas=True)
def linear_regressor(
    *, coefficients: list[float], targets: int, post_transform: str, intercepts: Sequence[float] = ()
) -> Callable[[Array], Array]:
    affine = _affine(coefficients, intercepts)
    return lambda x: transformed(affine(x), post_transform)


@op("LinearClassifier", domain=ML, factory=True, blas=True)
def linear_classifier(
    *, coefficients: list[float], post_transform: str, intercepts: Sequence[float] = (), **attributes: Any
) -> Callable[[Array], tuple[Array, Array]]:
    affine, labels = _affine(coefficients, intercepts), listed(attributes, "classlabels")

    def run(x: Array) -> tuple[Array, Array]:
        scores = affine(x)
        scores = np.hstack([-scores, scores]) if scores.shape[1] == 1 and len(labels) == 2 else scores
        return labels[scores.argmax(1)], transformed(scores, post_transform)

    return run


def _square_distances(x: Array, vectors: Array) -> Array:
    own = (x * x).sum(1)[:, None]
    return np.where(own == np.inf, own, own - 2 * (x @ vectors.T) + (vectors * vectors).sum(1))


def _kernel(vectors: Sequence[float], kernel_type: str, kernel_params: Sequence[float]) -> Callable[[Array], Array]:
    gamma, shift, degree = kernel_params or (0, 0, 0)
    flat = np.array(vectors, np.float64)
    kernels: dict[str, Callable[[Array, Array], Array]] = {
        "LINEAR": lambda x, v: x @ v.T,
        "POLY": lambda x, v: (gamma * (x @ v.T) + shift) ** degree,
        "SIGMOID": lambda x, v: np.tanh(gamma * (x @ v.T) + shift),
        "RBF": lambda x, v: np.exp(-gamma * _square_distances(x, v)),
    }
    kernel = option_of(kernels, kernel_type, "kernel_type")
    return lambda x: kernel(_rows(x).astype(np.float64), flat.reshape(-1, x.shape[-1]))


@op("SVMRegressor", domain=ML, factory=True, blas=True)
def svm_regressor(
    *,
    coefficients: list[float],
    rho: list[float],
    kernel_type: str,
    n_supports: int,
    one_class: int,
    post_transform: str,
    support_vectors: Sequence[float] = (),
    kernel_params: Sequence[float] = (),
) -> Callable[[Array], Array]:
    features = _kernel(support_vectors, kernel_type, kernel_params) if n_supports else _rows
    weights = np.array(coefficients)[:, None]

    def run(x: Array) -> Array:
        y = features(x) @ weights + rho[0]
        return transformed(np.where(y > 0, 1.0, -1.0) if one_class else y, post_transform)

    return run


def _coupled(pairwise: Array) -> Array:
    """Class probabilities from P(i wins over j), by the second method of Wu, Lin and Weng, iterated as in libsvm."""
    rows, count = pairwise.shape[:2]
    q = -pairwise * pairwise.mT + (pairwise**2).sum(1)[:, None] * np.eye(count)
    p = np.full((rows, count), 1 / count)
    for _ in range(max(100, count)):
        product = np.einsum("nij,nj->ni", q, p)
        unsettled = np.abs(product - (p * product).sum(1, keepdims=True)).max(1) >= 0.005 / count
        if not unsettled.any():
            break
        for i in range(count):
            product = np.einsum("nij,nj->ni", q, p)
            p[:, i] += unsettled * ((p * product).sum(1) - product[:, i]) / q[:, i, i]
            p /= p.sum(1, keepdims=True)
    return p


@op("SVMClassifier", domain=ML, factory=True, blas=True)
def svm_classifier(
    *,
    coefficients: list[float],
    rho: list[float],
    kernel_type: str,
    post_transform: str,
    vectors_per_class: Sequence[int] = (),
    support_vectors: Sequence[float] = (),
    kernel_params: Sequence[float] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    **attributes: Any,
) -> Callable[[Array], tuple[Array, Array]]:
    labels = listed(attributes, "classlabels")
    if not sum(vectors_per_class):
        return linear_classifier(
            coefficients=coefficients, intercepts=rho[:1], post_transform=post_transform, **attributes
        )
    count, kernel = len(labels), _kernel(support_vectors, kernel_type, kernel_params)
    first, second = np.triu_indices(count, 1)
    owner, duals = np.arange(count).repeat(vectors_per_class), np.reshape(coefficients, (count - 1, -1))
    weights = duals[second - 1] * (owner == first[:, None]) + duals[first] * (owner == second[:, None])

    def run(x: Array) -> tuple[Array, Array]:
        scores = kernel(x) @ weights.T + rho
        votes = (np.where(scores > 0, first, second)[..., None] == np.arange(count)).sum(1)
        if prob_a:
            wins = np.clip(sigmoid(-(scores * prob_a + prob_b)), 1e-7, 1 - 1e-7)
            pairwise = np.zeros((len(scores), count, count))
            pairwise[:, first, second], pairwise[:, second, first] = wins, 1 - wins
            scores = _coupled(pairwise)
        elif count == 2:
            scores = np.hstack([-scores, scores])
        return labels[votes.argmax(1)], transformed(scores, post_transform)

    return run
