"""Activations, and Softmax with its kin."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from splice_numpy.ops.arithmetic import erf
from splice_numpy.table import Array, axis_of, op


@op("Relu", widen=True)
def relu(x: Array) -> Array:
    return np.maximum(x, 0)


@op("LeakyRelu", widen=True)
def leaky_relu(x: Array, *, alpha: float) -> Array:
    return np.where(x < 0, alpha * x, x)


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


def _below_maximum(x: Array, axis: int) -> Array:
    return x - x.max(axis_of(axis, x.ndim), keepdims=True, initial=-np.inf)


def softmax(x: Array, *, axis: int) -> Array:
    powers = np.exp(_below_maximum(x, axis))
    return powers / powers.sum(axis, keepdims=True)


def log_softmax(x: Array, *, axis: int) -> Array:
    shifted = _below_maximum(x, axis)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _along_axis(name: str, function: Callable[..., Array]) -> None:
    def flattened(x: Array, *, axis: int) -> Array:
        """Before opset 13 the axis and all those after it count as one."""
        axis = axis_of(axis, x.ndim)
        return function(x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])), axis=1).reshape(x.shape)

    op(name, widen=True)(flattened)
    op(name, since=13, widen=True)(function)


_along_axis("Softmax", softmax)
_along_axis("LogSoftmax", log_softmax)
