"""Losses, optimisers, and the nodes that the core rewrites Gradient into."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import splice
from splice_numpy.ops.activation import log_softmax, sigmoid
from splice_numpy.table import Array, op, option_of

if TYPE_CHECKING:
    from onnx_ir import Node

TRAINING = "ai.onnx.preview.training"


@op("NegativeLogLikelihoodLoss", widen=True)
def negative_log_likelihood(
    x: Array, labels: Array, weights: Array | None = None, *, reduction: str, ignore_index: int | None = None
) -> Array:
    counted = labels != ignore_index
    labels = np.where(counted, labels, 0)
    factor = (counted if weights is None else weights[labels] * counted).astype(x.dtype)
    losses = np.where(counted, -np.take_along_axis(x, labels[:, None], 1)[:, 0], 0) * factor
    return option_of({"none": losses, "sum": losses.sum(), "mean": losses.sum() / factor.sum()}, reduction, "reduction")


@op("SoftmaxCrossEntropyLoss", widen=True)
def cross_entropy(scores: Array, labels: Array, weights: Array | None = None, **options: Any) -> tuple[Array, Array]:
    log_probabilities = log_softmax(scores, axis=1)
    return negative_log_likelihood(log_probabilities, labels, weights, **options), log_probabilities


def _optimized(inputs: Sequence[Array], kinds: int, step: Callable[..., tuple[Array, ...]]) -> tuple[Array, ...]:
    """Take a step for each parameter. Inputs and outputs list all the tensors of one kind before the next kind."""
    count = len(inputs) // kinds
    results = [[np.asarray(y, inputs[i].dtype) for y in step(*inputs[i::count])] for i in range(count)]
    return tuple(y for kind in zip(*results, strict=True) for y in kind)


@op("Adagrad", domain=TRAINING)
def adagrad(
    rate: Array, count: Array, *inputs: Array, decay_factor: float, epsilon: float, norm_coefficient: float
) -> tuple[Array, ...]:
    def step(x: Array, g: Array, h: Array) -> tuple[Array, Array]:
        g = g + norm_coefficient * x
        h = h + g * g
        return x - rate / (1 + count * decay_factor) * g / (np.sqrt(h) + epsilon), h

    return _optimized(inputs, 3, step)


@op("Momentum", domain=TRAINING)
def momentum(
    rate: Array, count: Array, *inputs: Array, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> tuple[Array, ...]:
    def step(x: Array, g: Array, v: Array) -> tuple[Array, Array]:
        g = g + norm_coefficient * x
        v = alpha * v + (beta if count > 0 else 1) * g
        return x - rate * option_of({"standard": v, "nesterov": g + alpha * v}, mode, "mode"), v

    return _optimized(inputs, 3, step)


@op("Adam", domain=TRAINING)
def adam(
    rate: Array,
    count: Array,
    *inputs: Array,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> tuple[Array, ...]:
    def step(x: Array, g: Array, v: Array, h: Array) -> tuple[Array, Array, Array]:
        g = g + norm_coefficient * x
        v, h = alpha * v + (1 - alpha) * g, beta * h + (1 - beta) * g * g
        adjusted = rate * np.sqrt(1 - beta**count) / (1 - alpha**count) if count > 0 else rate
        return (1 - norm_coefficient_post) * (x - adjusted * v / (np.sqrt(h) + epsilon)), v, h

    return _optimized(inputs, 4, step)


def _matmul_slope(i: int, g: Array, y: Array, a: Array, b: Array) -> Array:
    left, right = np.atleast_2d(a), b[:, None] if b.ndim == 1 else b
    g = g.reshape(*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    if i == 0:
        return g @ right.mT
    return (left.mT @ g)[..., 0] if b.ndim == 1 else left.mT @ g


def _gemm_slope(
    i: int,
    g: Array,
    y: Array,
    a: Array,
    b: Array,
    *_: Array,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    if i == 2:
        return beta * g
    share = alpha * _matmul_slope(i, g, y, a.mT if transA else a, b.T if transB else b)
    return share.mT if (transB if i else transA) else share


def _sum_slope(i: int, g: Array, y: Array, x: Array, axes: Any = None, keepdims: int = 1, **_: Any) -> Array:
    return np.broadcast_to(g if keepdims or g.ndim in (0, x.ndim) else np.expand_dims(g, tuple(axes)), x.shape)


# From an input's position, the output's gradient, the output and the inputs, to that input's gradient.
_SLOPES: dict[str, Callable[..., Array]] = {
    "Add": lambda i, g, *_: g,
    "Sum": lambda i, g, *_: g,
    "Sub": lambda i, g, *_: -g if i else g,
    "Neg": lambda i, g, *_: -g,
    "Mul": lambda i, g, y, a, b: g * (a if i else b),
    "Div": lambda i, g, y, a, b: -g * y / b if i else g / b,
    "Pow": lambda i, g, y, a, b: g * y * np.log(a) if i else g * b * a ** (b - 1),
    "Exp": lambda i, g, y, x: g * y,
    "Log": lambda i, g, y, x: g / x,
    "Sqrt": lambda i, g, y, x: g / (2 * y),
    "Abs": lambda i, g, y, x: g * np.sign(x),
    "Sin": lambda i, g, y, x: g * np.cos(x),
    "Cos": lambda i, g, y, x: -g * np.sin(x),
    "Erf": lambda i, g, y, x: g * np.exp(-x * x) * (2 / math.sqrt(math.pi)),
    "Relu": lambda i, g, y, x: g * (x > 0),
    "Sigmoid": lambda i, g, y, x: g * y * (1 - y),
    "Softplus": lambda i, g, y, x: g * sigmoid(x),
    "Tanh": lambda i, g, y, x: g * (1 - y * y),
    "MatMul": _matmul_slope,
    "Gemm": _gemm_slope,
    "Transpose": lambda i, g, y, x, perm=None: g.T if perm is None else g.transpose(np.argsort(perm)),
    "ReduceSum": _sum_slope,
    "ReduceMean": lambda i, g, y, x, *rest, **options: _sum_slope(i, g, y, x, *rest, **options) * (y.size / x.size),
    **dict.fromkeys(
        ["Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"], lambda i, g, y, x, *_, **__: g.reshape(x.shape)
    ),
}


def _differentiable(node: Node, ctx: splice.Context) -> str | None:
    of = ctx.attributes(node)["of"]
    return None if of in _SLOPES else f"Gradient cannot pass through {of}, only through {', '.join(sorted(_SLOPES))}"


@op("Slope", domain="ai.splice", blas=True, check=_differentiable)
def slope(g: Array, y: Array, *inputs: Array, of: str, position: int, **attributes: Any) -> Array:
    x = inputs[position]
    if x.dtype.kind in "iub":
        return np.zeros_like(x)
    share = np.asarray(_SLOPES[of](position, g, y, *inputs, **attributes))
    shape = (1,) * (share.ndim - x.ndim) + x.shape
    return share.sum(tuple(i for i, size in enumerate(shape) if size == 1)).reshape(x.shape).astype(x.dtype)


@op("Ones", domain="ai.splice")
def ones(like: Array) -> Array:
    return np.ones_like(like)


@op("Total", domain="ai.splice")
def total(like: Array, *shares: Array) -> Array:
    return np.asarray(sum(shares, np.zeros_like(like)))
