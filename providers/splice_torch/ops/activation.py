"""Activations, and Softmax with its kin."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from splice_torch.symbols import can_look_at
from splice_torch.table import MICROSOFT, axis_of, op, option_of


@op("Relu")
def relu(x: Tensor) -> Tensor:
    return x.relu()


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return functional.leaky_relu(x, alpha)


@op("PRelu", since=7)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x < 0, slope * x, x)


@op("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return x.sigmoid()


@op("HardSigmoid", widen=True)
def hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return (alpha * x + beta).clamp(0, 1)


@op("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return functional.hardswish(x)


@op("Softplus")
def softplus(x: Tensor) -> Tensor:
    return functional.softplus(x, threshold=40)  # From there on the result rounds to x even in float64.


@op("Gelu", widen=True)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "none" and x.is_cpu:  # There torch's own uses a rough erf, which loses the negative tail.
        half = 0.5 * x
        return half.addcmul(half, (x * math.sqrt(0.5)).erf_())
    return functional.gelu(x, approximate=approximate)


def fused_gelu(x: Tensor) -> Tensor:
    """Gelu by torch's own kernel, except where it would turn an infinity into NaN."""
    return gelu(x) if can_look_at(x) and x.numel() and not x.detach().max() < math.inf else functional.gelu(x)


def is_exact_gelu(function: Callable[..., Any]) -> bool:
    """Whether the function of a call is Gelu without an approximation."""
    is_operator = isinstance(function, partial) and function.func is gelu
    return function is fused_gelu or (is_operator and getattr(function, "keywords", {}).get("approximate") == "none")


def tanh_gelu(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


@op("Elu")
def elu(x: Tensor, *, alpha: float) -> Tensor:
    return functional.elu(x, alpha)


@op("Selu", widen=True)
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return gamma * functional.elu(x, alpha)


@op("Celu")
def celu(x: Tensor, *, alpha: float) -> Tensor:
    return functional.celu(x, alpha)


@op("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float) -> Tensor:
    return torch.where(x > alpha, x, 0)


@op("Softsign", widen=True)
def softsign(x: Tensor) -> Tensor:
    return x / (1 + x.abs())


@op("Mish", widen=True)
def mish(x: Tensor) -> Tensor:
    return x * softplus(x).tanh()


@op("Shrink", floats=True, widen=True)
def shrink(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    return torch.where(x < -lambd, x + bias, torch.where(x > lambd, x - bias, 0))


@op("Gelu", domain=MICROSOFT, widen=True)
@op("BiasGelu", domain=MICROSOFT, widen=True)
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(x if bias is None else x + bias)


@op("FastGelu", domain=MICROSOFT, widen=True)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(x if bias is None else x + bias, approximate="tanh")


@op("Swish", widen=True)
@op("QuickGelu", domain=MICROSOFT, widen=True)
def swish(x: Tensor, *, alpha: float) -> Tensor:
    return x * (alpha * x).sigmoid()


# By the names that recurrent layers and fused operators use: a function of x, alpha and beta, and their defaults.
NAMED: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    **{f.__name__.replace("_", ""): (f, ()) for f in (relu, sigmoid, softsign, softplus, hard_swish)},
    "tanh": (torch.tanh, ()),
    "leakyrelu": (functional.leaky_relu, (0.01,)),
    "elu": (functional.elu, (1.0,)),
    "clip": (torch.clamp, (-math.inf, math.inf)),
    "thresholdedrelu": (lambda x, a: thresholded_relu(x, alpha=a), (1.0,)),
    "selu": (lambda x, a, b: selu(x, alpha=a, gamma=b), (1.67326319, 1.05070102)),
    "affine": (lambda x, a, b: a * x + b, (1.0, 0.0)),
    "scaledtanh": (lambda x, a, b: a * (b * x).tanh(), (1.0, 1.0)),
    "hardsigmoid": (lambda x, a, b: hard_sigmoid(x, alpha=a, beta=b), (0.2, 0.5)),
}


def activate(x: Tensor, name: str, parameters: Sequence[float | None]) -> Tensor:
    if not name:
        return x
    function, defaults = option_of(NAMED, name.lower(), "the activation")
    return function(x, *(d if p is None else p for p, d in zip([*parameters, None, None], defaults, strict=False)))


def softmax(x: Tensor, *, axis: int) -> Tensor:
    return x.softmax(axis_of(axis, x.ndim))


def log_softmax(x: Tensor, *, axis: int) -> Tensor:
    """LogSoftmax in which one peak's 1 stays out of the sum. torch's own rounds a result near 0 to 0."""
    if not x.shape[axis_of(axis, x.ndim)]:
        return x
    peak, place = x.max(axis, keepdim=True)
    shifted = x - peak
    return shifted - shifted.exp().scatter(axis, place, peak.detach() * 0).sum(axis, keepdim=True).log1p()


def hardmax(x: Tensor, *, axis: int) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1) if x.numel() else x


def _along_axis(name: str, function: Callable[..., Tensor], widen: bool) -> None:
    def flattened(x: Tensor, *, axis: int) -> Tensor:
        """The form before opset 13, where the axis and all those after it count as one."""
        return function(x.flatten(axis_of(axis, x.ndim)), axis=-1).reshape(x.shape)

    op(name, widen=widen)(flattened)
    op(name, since=13, widen=widen)(function)


_along_axis("Softmax", softmax, False)
_along_axis("LogSoftmax", log_softmax, True)
_along_axis("Hardmax", hardmax, False)
