"""Activations, and Softmax with its kin."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from splice_numpy.ops.arithmetic import erf
from splice_numpy.table import MICROSOFT, Array, axis_of, op, option_of


@op("Relu", widen=True)
def relu(x: Array) -> Array:
    return np.maximum(x, 0)


@op("LeakyRelu", widen=True)
def leaky_relu(x: Array, *, alpha: float) -> Array:
    return np.where(x < 0, alpha * x, x)


@op("PRelu")
def prelu_per_channel(x: Array, slope: Array) -> Array:
    return prelu(x, slope.reshape(-1, *[1] * (x.ndim - 2)) if slope.ndim == 1 else slope)


@op("PRelu", since=7)
def prelu(x: Array, slope: Array) -> Array:
    return np.where(x < 0, slope * x, x)


@op("Sigmoid", widen=True)
def sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))  # Never overflows.
    return np.where(x < 0, small, 1) / (1 + small)


@op("HardSigmoid", widen=True)
def hard_sigmoid(x: Array, *, alpha: float, beta: float) -> Array:
    return np.clip(alpha * x + beta, 0, 1)


@op("HardSwish", widen=True)
def hard_swish(x: Array) -> Array:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@op("Softplus", widen=True)
def softplus(x: Array) -> Array:
    return np.logaddexp(x, 0)


@op("Gelu", widen=True)
def gelu(x: Array, *, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


@op("Elu", widen=True)
def elu(x: Array, *, alpha: float) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


@op("Selu", widen=True)
def selu(x: Array, *, alpha: float, gamma: float) -> Array:
    return gamma * elu(x, alpha=alpha)


@op("Celu", widen=True)
def celu(x: Array, *, alpha: float) -> Array:
    return np.maximum(x, 0) + np.minimum(alpha * np.expm1(x / alpha), 0)


@op("ThresholdedRelu")
def thresholded_relu(x: Array, *, alpha: float) -> Array:
    return np.where(x > alpha, x, np.zeros((), x.dtype))


@op("Softsign", widen=True)
def softsign(x: Array) -> Array:
    return x / (1 + np.abs(x))


@op("Mish", widen=True)
def mish(x: Array) -> Array:
    return x * np.tanh(softplus(x))


@op("Shrink", widen=True)
def shrink(x: Array, *, bias: float, lambd: float) -> Array:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)).astype(x.dtype)


@op("Gelu", domain=MICROSOFT, widen=True)
@op("BiasGelu", domain=MICROSOFT, widen=True)
def bias_gelu(x: Array, bias: Array | None = None) -> Array:
    return gelu(x if bias is None else x + bias)


@op("FastGelu", domain=MICROSOFT, widen=True)
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return gelu(x if bias is None else x + bias, approximate="tanh")


@op("Swish", widen=True)
@op("QuickGelu", domain=MICROSOFT, widen=True)
def swish(x: Array, *, alpha: float) -> Array:
    return x * sigmoid(alpha * x)


# By the names that recurrent layers and fused operators use: a function of x, alpha and beta, and their defaults.
NAMED: dict[str, tuple[Callable[..., Array], tuple[float, ...]]] = {
    "relu": (relu, ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (sigmoid, ()),
    "softsign": (softsign, ()),
    "softplus": (softplus, ()),
    "hardswish": (hard_swish, ()),
    "leakyrelu": (lambda x, alpha: leaky_relu(x, alpha=alpha), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: thresholded_relu(x, alpha=alpha), (1.0,)),
    "elu": (lambda x, alpha: elu(x, alpha=alpha), (1.0,)),
    "selu": (lambda x, alpha, beta: selu(x, alpha=alpha, gamma=beta), (1.67326319, 1.05070102)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: hard_sigmoid(x, alpha=alpha, beta=beta), (0.2, 0.5)),
    "clip": (np.clip, (-np.inf, np.inf)),
}


def activate(x: Array, name: str, parameters: Sequence[float | None]) -> Array:
    if not name:
        return x
    function, defaults = option_of(NAMED, name.lower(), "the activation")
    given = [*parameters, None, None]
    return function(x, *(default if value is None else value for value, default in zip(given, defaults, strict=False)))


def _below_maximum(x: Array, axis: int) -> Array:
    return x - x.max(axis_of(axis, x.ndim), keepdims=True, initial=-np.inf)


def softmax(x: Array, *, axis: int) -> Array:
    powers = np.exp(_below_maximum(x, axis))
    return powers / powers.sum(axis, keepdims=True)


def log_softmax(x: Array, *, axis: int) -> Array:
    shifted = _below_maximum(x, axis)
    peaks = shifted == 0  # One peak's own 1 stays out of the sum, so that a result near 0 keeps its digits.
    return shifted - np.log1p(
        (np.exp(shifted) - peaks).sum(axis, keepdims=True) + (peaks.sum(axis, x.dtype, keepdims=True) - 1)
    )


def hardmax(x: Array, *, axis: int) -> Array:
    y = np.zeros_like(x)
    if x.size:
        np.put_along_axis(y, x.argmax(axis, keepdims=True), 1, axis)
    return y


def flattened(function: Callable[..., Array], x: Array, axis: int) -> Array:
    """Apply a function as before opset 13, where the axis and all those after it count as one."""
    axis = axis_of(axis, x.ndim)
    return function(x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])), axis=1).reshape(x.shape)


def _along_axis(name: str, function: Callable[..., Array]) -> None:
    op(name, widen=True)(lambda x, *, axis: flattened(function, x, axis))
    op(name, since=13, widen=True)(function)


_along_axis("Softmax", softmax)
_along_axis("LogSoftmax", log_softmax)
_along_axis("Hardmax", hardmax)
