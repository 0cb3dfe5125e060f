"""Mixtures of experts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from splice_numpy.ops.activation import gelu, relu, sigmoid, softmax
from splice_numpy.ops.matmul import matmul
from splice_numpy.ops.packed import unpack
from splice_numpy.table import MICROSOFT, Array, op, option_of

_NEUTRAL = {"use_sparse_mixer": 0, "swiglu_limit_after_activation": 0}
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "relu": relu,
    "gelu": partial(gelu, approximate="tanh"),
    "silu": lambda x: x * sigmoid(x),
}


@dataclass(frozen=True)
class _Layer:
    """One layer of every expert."""

    weights: Callable[[int], Array]
    """An expert's weights in float32, each output's in a row. Only the experts that a run picks are converted."""
    bias: Array | None
    scales: Array | None = None
    """For each expert and output, a factor that its weights still lack."""

    def __call__(self, expert: int, x: Array) -> Array:
        weights = self.weights(expert).reshape(-1, x.shape[1])  # Early models state the two sizes swapped.
        y = matmul(weights, x.T).T  # BLAS is quicker with the few tokens on the right.
        if self.scales is not None:
            y *= self.scales[expert].astype(np.float32)
        return y if self.bias is None else y + self.bias[expert].astype(np.float32)


@dataclass(frozen=True)
class _Activation:
    name: str
    alpha: float
    beta: float
    fusion: int
    limit: float

    def __call__(self, hidden: Array, linear: Array | None = None) -> Array:
        """`linear` is the result of the layer beside the first. SwiGLU may have it within `hidden` instead."""
        if self.name != "swiglu":
            hidden = option_of(_ACTIVATIONS, self.name, "activation_type")(hidden)
            return hidden if linear is None else hidden * linear
        if linear is None:
            hidden, linear = np.split(hidden, 2, 1) if self.fusion == 2 else (hidden[:, ::2], hidden[:, 1::2])
        gate = np.minimum(hidden, self.limit)
        return gate * sigmoid(self.alpha * gate) * (linear.clip(-self.limit, self.limit) + self.beta)


def _chosen(x: Array, logits: Array, k: int) -> Array:
    """Each token's k best experts. As in onnxruntime, the later of two equals wins."""
    if logits.ndim != 2 or len(logits) != math.prod(x.shape[:-1]) or not 0 < k <= logits.shape[1]:
        raise ValueError(f"its router_probs must have a row for each token, with k = {k} experts or more to pick from")
    return np.argsort(logits, 1, kind="stable")[:, -k:]


def _mixed(x: Array, chosen: Array, shares: Array, layers: Sequence[_Layer], activation: _Activation) -> Array:
    """The layers are the first, the last, and maybe one beside the first."""
    first, last, *beside = layers
    rows = x.reshape(len(chosen), x.shape[-1]).astype(np.float32, copy=False)
    y = np.zeros_like(rows)
    for expert in np.unique(chosen).tolist():
        tokens, ranks = np.nonzero(chosen == expert)
        hidden = activation(*(layer(expert, rows[tokens]) for layer in (first, *beside)))
        y[tokens] += shares[tokens, ranks, None] * last(expert, hidden)
    return y.reshape(x.shape).astype(x.dtype, copy=False)


def _check_experts(logits: Array, weights: Array) -> None:
    if weights.ndim != 3 or len(weights) != logits.shape[-1]:
        raise ValueError("its weights must have a matrix for each column of router_probs")


@op("MoE", domain=MICROSOFT, blas=True, max_inputs=8, neutral=_NEUTRAL)
def moe(
    x: Array,
    logits: Array,
    *inputs: Any,
    k: int,
    normalize_routing_weights: int,
    activation_type: str,
    activation_alpha: float,
    activation_beta: float,
    swiglu_fusion: int,
    swiglu_limit: float = math.inf,
) -> Array:
    """`inputs` are the weights and the bias of each layer."""

    def layer(weights: Array, bias: Array | None = None) -> _Layer:
        _check_experts(logits, weights)
        return _Layer(lambda expert: weights[expert].astype(np.float32, copy=False), bias)

    layers = [layer(*inputs[i : i + 2]) for i in range(0, len(inputs), 2) if inputs[i] is not None]
    logits = logits.astype(np.float32, copy=False)
    chosen = _chosen(x, logits, k)
    if normalize_routing_weights:
        shares = softmax(np.take_along_axis(logits, chosen, 1), axis=1)
    else:
        shares = np.take_along_axis(softmax(logits, axis=1), chosen, 1)
    activation = _Activation(activation_type, activation_alpha, activation_beta, swiglu_fusion, swiglu_limit)
    return _mixed(x, chosen, shares, layers, activation)


def _dequantized(packed: Array, scales: Array, zeros: Array | None, bits: int, expert: int) -> Array:
    """One expert's weights. Scales of [expert, row, block] are applied; those of [expert, row] cost less later."""
    rows, blocks = scales.shape[1], math.prod(scales.shape[2:])
    values = unpack(packed[expert].reshape(rows, -1), bits).reshape(rows, blocks, -1)
    if zeros is None:  # The difference wraps around to the signed byte that it is.
        values = (values - 2 ** (bits - 1)).view(np.int8).astype(np.float32)
    elif zeros.ndim == 2:
        values = values.astype(np.float32) - unpack(zeros[expert], bits)[:rows, None, None]
    else:
        values = values.astype(np.float32) - unpack(zeros[expert], bits)[:, :blocks, None]
    if scales.ndim == 3:
        values *= scales[expert].astype(np.float32)[..., None]
    return values


@op(
    "QMoE",
    domain=MICROSOFT,
    blas=True,
    max_inputs=15,
    neutral={**_NEUTRAL, "quant_type": "int", "weights_prepacked": {-1, 0}},
)
def qmoe(
    x: Array,
    logits: Array,
    *inputs: Any,
    k: int,
    normalize_routing_weights: int,
    expert_weight_bits: int,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,
    accuracy_level: int = 0,
    activation_type: str,
    activation_alpha: float,
    activation_beta: float,
    swiglu_fusion: int,
    swiglu_limit: float = math.inf,
) -> Array:
    """`inputs` are the weights, scales and bias of each of three layers, their zero points, and the experts' shares.

    The scales' shape shows `block_size`. `accuracy_level` only permits less precision, and is not used.
    """
    inputs = (*inputs, *[None] * 13)
    layers = []
    for i, bits in enumerate((fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits)):
        packed, scales, bias = inputs[3 * i : 3 * i + 3]
        if packed is None:
            continue
        _check_experts(logits, packed)
        if packed.dtype != np.uint8 or scales is None or scales.ndim not in (2, 3):
            raise ValueError("its weights must be uint8, and have scales of two or three axes")
        weights = partial(_dequantized, packed, scales, inputs[9 + i], bits or expert_weight_bits)
        layers.append(_Layer(weights, bias, scales if scales.ndim == 2 else None))
    logits = logits.astype(np.float32, copy=False)
    chosen = _chosen(x, logits, k)
    if inputs[12] is None:  # onnxruntime's CPU kernel normalises these whatever the attribute says.
        shares = softmax(np.take_along_axis(logits, chosen, 1), axis=1)
    else:
        shares = np.take_along_axis(inputs[12], chosen, 1).astype(np.float32)
        total = shares.sum(1, keepdims=True)
        shares = shares / np.where(total == 0, 1, total) if normalize_routing_weights else shares
    activation = _Activation(activation_type, activation_alpha, activation_beta, swiglu_fusion, swiglu_limit)
    return _mixed(x, chosen, shares, layers, activation)
