"""ai.onnx.ml: linear models and support vector machines."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

import splice
from splice_fused import primitives as p
from splice_fused.lower.builder import Builder, constant, number, require
from splice_fused.lower.features import listed, per_feature
from splice_fused.lower.products import precise_product
from splice_fused.lower.rows import position_of
from splice_fused.lower.rules import ML, NUMBERS, rule
from splice_fused.primitives import Tensor
from splice_fused.sizes import fixed

_MAX_EXPONENT = 64  # Of an RBF kernel's terms. Their difference is then good to about 1e-5.
_MAX_DEGREE = 8
_rule = partial(
    rule,
    dtypes=NUMBERS,
    domain=ML,
    outputs=None,
    text=True,
    neutral={"post_transform": {"NONE", "SOFTMAX", "LOGISTIC"}},
)


def transformed(b: Builder, scores: Tensor, post_transform: str) -> Tensor:
    if post_transform == "SOFTMAX":
        return b.normalize(scores, [1], "softmax")
    return b.map(scores.load().apply("sigmoid")) if post_transform == "LOGISTIC" else scores


def labelled(b: Builder, scores: Tensor, labels: Sequence[Any]) -> Tensor:
    """The label of each row's first highest score."""
    require(bool(labels), "it has no labels")
    best, codes = b.reshape(position_of(b, scores, 1, "max"), scores.shape[:1]), b.codes(labels)
    return best if np.array_equal(codes, np.arange(fixed(scores.shape[1]))) else b.gather(constant(codes), best)


def _rows(b: Builder, x: Tensor) -> Tensor:
    require(len(x.shape) in (1, 2) and x.shape[-1] != 0, "it takes one row of features, or a batch of rows")
    rows = b.reshape(x, (1, *x.shape)) if len(x.shape) == 1 else x
    return rows if x.dtype == "float32" else b.map(rows.load().cast("float32"))


def _floats(values: Any) -> Tensor:
    return constant(np.asarray(values, np.float32))


def _affine(b: Builder, x: Tensor, coefficients: Sequence[float], intercepts: Sequence[float]) -> Tensor:
    width = fixed(x.shape[1])
    require(bool(coefficients) and len(coefficients) % width == 0, f"its coefficients do not suit {width} features")
    weights = b.reshape(b.once("coefficients", lambda: _floats(coefficients)), (len(coefficients) // width, width))
    y = precise_product(b, x, b.transpose(weights, (1, 0)))
    return b.map(y.load() + per_feature(y, intercepts or [0]).load())


def _for_both_classes(b: Builder, scores: Tensor) -> Tensor:
    return b.map(scores.load() * _floats([-1, 1]).load())


@_rule("LinearRegressor")
def linear_regressor(
    b: Builder,
    x: Tensor,
    *,
    coefficients: Sequence[float],
    post_transform: str,
    intercepts: Sequence[float] = (),
    **_: Any,
) -> Tensor:
    return transformed(b, _affine(b, _rows(b, x), coefficients, intercepts), post_transform)


@_rule("LinearClassifier")
def linear_classifier(
    b: Builder,
    x: Tensor,
    *,
    coefficients: Sequence[float],
    post_transform: str,
    intercepts: Sequence[float] = (),
    **attributes: Any,
) -> list[Tensor]:
    scores, labels = _affine(b, _rows(b, x), coefficients, intercepts), listed(attributes, "classlabels")
    if scores.shape[1] == 1 and len(labels) == 2:
        scores = _for_both_classes(b, scores)
    return [labelled(b, scores, labels), transformed(b, scores, post_transform)]


def _support(attributes: Mapping[str, Any]) -> NDArray[np.float64] | None:
    """The support vectors as rows, or None for a linear model. Raises ValueError if they are not whole."""
    count = attributes.get("n_supports") or sum(attributes.get("vectors_per_class") or ())
    return np.reshape(attributes.get("support_vectors") or (), (count, -1)) if count else None


def _accurate(node: ir.Node, ctx: splice.Context) -> str | None:
    """Whether float32 products give the kernel's values, and the attributes fit one another."""
    attributes = ctx.attributes(node)
    try:
        vectors = _support(attributes)
        gamma, _, degree = attributes.get("kernel_params") or (0, 0, 0)
    except ValueError:
        return "its support vectors or its kernel's parameters are malformed"
    if not attributes.get("rho") or not attributes.get("coefficients") or (vectors is not None and not vectors.size):
        return "it lacks rho, its coefficients or its support vectors"
    if vectors is None or attributes["kernel_type"] in ("LINEAR", "SIGMOID"):
        return None
    if attributes["kernel_type"] == "POLY":
        return None if degree in range(1, _MAX_DEGREE + 1) else f"no kernel for a polynomial of degree {degree}"
    exponent = abs(gamma) * np.square(vectors - vectors.mean(0)).sum(1).max()
    if attributes["kernel_type"] == "RBF" and exponent <= _MAX_EXPONENT:
        return None
    return "its support vectors lie too far apart for its kernel to be computed in float32"


def _kernel_values(b: Builder, x: Tensor, vectors: NDArray[np.float64], attributes: Mapping[str, Any]) -> Tensor:
    """The kernel function of each row and each support vector."""
    kind, (gamma, shift, degree) = attributes["kernel_type"], attributes.get("kernel_params") or (0, 0, 0)
    require(x.shape[1] == vectors.shape[1], f"it takes {vectors.shape[1]} features, but got {x.shape[1]}")
    if kind == "RBF":  # Measured from the middle, the squares cancel least.
        middle = vectors.mean(0).astype(np.float32)
        x, vectors = b.map(x.load() - _floats(middle).load()), vectors - middle
    dots = precise_product(b, x, b.once("vectors", lambda: _floats(vectors.T)))
    if kind == "LINEAR":
        return dots
    if kind == "RBF":
        own = b.reduce(b.map(x.load() * x.load()), [1], "sum").load()
        squares = own + _floats(np.square(vectors).sum(1)).load() - dots.load() * 2
        squares = own.apply("equal", math.inf, dtype="bool").where(own, squares)
        return b.map((squares * number(-gamma)).apply("exp"))
    y = base = dots.load() * number(gamma) + number(shift)
    if kind == "SIGMOID":
        return b.map(base.apply("tanh"))
    for _ in range(int(degree) - 1):
        y *= base
    return b.map(y)


@_rule("SVMRegressor", check=_accurate)
def svm_regressor(b: Builder, x: Tensor, *, one_class: int, post_transform: str, **attributes: Any) -> Tensor:
    vectors = b.once("support", lambda: _support(attributes))
    features = _rows(b, x) if vectors is None else _kernel_values(b, _rows(b, x), vectors, attributes)
    require(features.shape[1] == len(attributes["coefficients"]), "its coefficients do not match its input")
    y = _affine(b, features, attributes["coefficients"], attributes["rho"][:1])
    if one_class:
        y = b.map((y.load().like(0) < y.load()).where(y.load().like(1), -1))
    return transformed(b, y, post_transform)


@_rule("SVMClassifier", check=_accurate)
def svm_classifier(b: Builder, x: Tensor, *, post_transform: str, **attributes: Any) -> list[Tensor]:
    vectors, labels = b.once("support", lambda: _support(attributes)), listed(attributes, "classlabels")
    if vectors is None:
        return linear_classifier(b, x, post_transform=post_transform, intercepts=attributes["rho"][:1], **attributes)
    count, sizes = len(labels), attributes["vectors_per_class"]
    require(
        len(sizes) == count > 1 and min(sizes) >= 0 and len(attributes["coefficients"]) == (count - 1) * len(vectors),
        "its coefficients do not match its classes",
    )
    first, second = np.triu_indices(count, 1)

    def by_pair() -> Tensor:
        owner, duals = np.arange(count).repeat(sizes), np.reshape(attributes["coefficients"], (count - 1, -1))
        return _floats((duals[second - 1] * (owner == first[:, None]) + duals[first] * (owner == second[:, None])).T)

    scores = precise_product(b, _kernel_values(b, _rows(b, x), vectors, attributes), b.once("pairs", by_pair))
    scores = b.map(scores.load() + per_feature(scores, attributes["rho"]).load())
    # The second of each pair has its vote, unless the first wins it.
    swings = b.once("swings", lambda: _floats(np.eye(count)[first] - np.eye(count)[second]))
    votes = precise_product(b, b.map((scores.load().like(0) < scores.load()).cast("float32")), swings)
    label = labelled(b, b.map(votes.load() + _floats(np.arange(count)).load()), labels)
    if attributes.get("prob_a"):
        slope, offset = (per_feature(scores, attributes.get(name, ())).load() for name in ("prob_a", "prob_b"))
        wins = b.map((scores.load() * slope + offset).apply("neg").apply("sigmoid"))
        scores = b.add(p.Coupling([wins], Tensor((scores.shape[0], count), "float32")))
    elif count == 2:
        scores = _for_both_classes(b, scores)
    return [label, transformed(b, scores, post_transform)]
