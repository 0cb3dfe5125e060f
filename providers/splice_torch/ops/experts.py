"""Mixtures of experts.

Which experts a run picks is known only on the device. So tokens are laid out in a fixed number of equal blocks, each
for one expert, and a batched product takes each block's weights by index.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from splice_torch.ops.packed import unpacked
from splice_torch.table import MICROSOFT, Kind, op, option_of

_NEUTRAL = {"use_sparse_mixer": 0, "swiglu_limit_after_activation": 0}
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": torch.relu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
_WEIGHTS_ON_CPU = 1 << 21  # Taken at once. As floats they stay in the last level of cache.
_WEIGHTS_ON_GPU = 1 << 28


@dataclass(frozen=True)
class _Layer:
    """One layer of every expert. With `scales`, its weights are packed."""

    weights: Tensor
    bias: Tensor | None = None
    scales: Tensor | None = None
    zeros: Tensor | None = None
    bits: int = 8

    def __call__(self, experts: Tensor, x: Tensor) -> Tensor:
        """For blocks of [block, token, input], each with its expert, the float32 [block, token, output]."""
        # Early models state the two sizes of a matrix swapped.
        weights = self._matrices(experts, x.dtype).reshape(x.shape[0], -1, x.shape[2])
        y = x.bmm(weights.mT).float()
        return y if self.bias is None else y + self.bias.index_select(0, experts)[:, None]

    def _matrices(self, experts: Tensor, dtype: torch.dtype) -> Tensor:
        weights = self.weights.index_select(0, experts)
        if self.scales is None:
            return weights.to(dtype)
        rows, blocks = self.scales.shape[1], math.prod(self.scales.shape[2:])
        values = unpacked(weights.flatten(1), self.bits).reshape(experts.shape[0], rows, blocks, -1).to(dtype)
        if self.zeros is None:
            values -= 2 ** (self.bits - 1)
        else:
            zeros = unpacked(self.zeros.index_select(0, experts), self.bits)
            values -= zeros[:, :rows, None, None] if zeros.ndim == 2 else zeros[:, :, :blocks, None]
        return values.mul_(self.scales.index_select(0, experts).reshape(-1, rows, blocks, 1))


@dataclass(frozen=True)
class _Activation:
    name: str
    alpha: float
    beta: float
    fusion: int
    limit: float

    def __call__(self, hidden: Tensor, linear: Tensor | None = None) -> Tensor:
        """`linear` is the result of the layer beside the first. SwiGLU may have it within `hidden` instead."""
        if self.name != "swiglu":
            hidden = option_of(_ACTIVATIONS, self.name, "activation_type")(hidden)
            return hidden if linear is None else hidden * linear
        if linear is None:
            hidden, linear = hidden.chunk(2, -1) if self.fusion == 2 else (hidden[..., ::2], hidden[..., 1::2])
        gate = hidden.clamp(max=self.limit)
        return gate * (self.alpha * gate).sigmoid() * (linear.clamp(-self.limit, self.limit) + self.beta)


def _chosen(x: Tensor, logits: Tensor, k: int, layers: Sequence[_Layer]) -> Tensor:
    """Each token's k best experts. As in onnxruntime, the later of two equals wins."""
    for layer in layers:
        others = [each for each in (layer.bias, layer.scales, layer.zeros) if each is not None]
        if layer.weights.ndim != 3 or any(each.shape[0] != logits.shape[-1] for each in (layer.weights, *others)):
            raise ValueError("its weights must have a matrix for each column of router_probs")
    if logits.ndim != 2 or logits.shape[0] != math.prod(x.shape[:-1]) or not 0 < k <= logits.shape[1]:
        raise ValueError(f"its router_probs must have a row for each token, with k = {k} experts or more to pick from")
    return logits.argsort(dim=1, stable=True)[:, -k:]


def _layout(picks: Tensor, count: int) -> tuple[Tensor, Tensor, int]:
    """For picks among `count` experts: the slot of each pick, the expert of each block, and the slots in a block.

    A block holds an expert's even share. Each expert leaves at most one block part empty, so twice `count` suffice.
    """
    size = (picks.shape[0] + count - 1) // count
    so_far = (picks == torch.arange(count, device=picks.device)[:, None]).cumsum(1)
    blocks = (so_far[:, -1] + (size - 1)) // size
    ends = blocks.cumsum(0)
    slots = (ends - blocks)[picks] * size + so_far.gather(0, picks[None])[0] - 1
    experts = (torch.arange(2 * count, device=picks.device)[:, None] >= ends[:-1]).sum(1)
    return slots, experts, size


def _through_experts(blocks: Tensor, experts: Tensor, layers: Sequence[_Layer], activation: _Activation) -> Tensor:
    """The layers are the first, the last, and maybe one beside the first."""
    first, last, *beside = layers

    def through(x: Tensor, chosen: Tensor) -> Tensor:
        return last(chosen, activation(*(layer(chosen, x) for layer in (first, *beside))).to(x.dtype))

    per_expert = math.prod(first.weights.shape[1:]) * 8 // first.bits
    step = max((_WEIGHTS_ON_CPU if blocks.is_cpu else _WEIGHTS_ON_GPU) // max(per_expert, 1), 1)
    if blocks.shape[0] <= step:
        return through(blocks, experts)
    return torch.cat([through(blocks[i : i + step], experts[i : i + step]) for i in range(0, blocks.shape[0], step)])


def _mixed(x: Tensor, chosen: Tensor, shares: Tensor, layers: Sequence[_Layer], activation: _Activation) -> Tensor:
    if not x.numel():
        return x.clone()
    (tokens, k), count, picks = chosen.shape, layers[0].weights.shape[0], chosen.flatten()
    rows = x.reshape(tokens, 1, x.shape[-1]).expand(-1, k, -1).flatten(0, 1)
    if tokens * k <= 2 * count:  # Each pick is a block.
        y = _through_experts(rows[:, None], picks, layers, activation)
    else:
        slots, experts, size = _layout(picks, count)
        blocks = rows.new_zeros(2 * count * size, x.shape[-1]).index_copy(0, slots, rows)
        y = _through_experts(blocks.reshape(2 * count, size, -1), experts, layers, activation)
        y = y.flatten(0, 1).index_select(0, slots)
    return (y.reshape(tokens, k, x.shape[-1]) * shares[..., None]).sum(1).reshape(x.shape).to(x.dtype)


@op("MoE", Kind.HEAVY, domain=MICROSOFT, floats=True, max_inputs=8, neutral=_NEUTRAL)
def moe(
    x: Tensor,
    logits: Tensor,
    *inputs: Any,
    k: int,
    normalize_routing_weights: int,
    activation_type: str,
    activation_alpha: float,
    activation_beta: float,
    swiglu_fusion: int,
    swiglu_limit: float = math.inf,
) -> Tensor:
    """`inputs` are the weights and the bias of each layer."""
    layers = [_Layer(*inputs[i : i + 2]) for i in range(0, len(inputs), 2) if inputs[i] is not None]
    logits = logits.float()
    chosen = _chosen(x, logits, k, layers)
    shares = logits.gather(1, chosen).softmax(1) if normalize_routing_weights else logits.softmax(1).gather(1, chosen)
    activation = _Activation(activation_type, activation_alpha, activation_beta, swiglu_fusion, swiglu_limit)
    return _mixed(x, chosen, shares, layers, activation)


@op(
    "QMoE",
    Kind.HEAVY,
    domain=MICROSOFT,
    floats=True,
    max_inputs=15,
    neutral={
        **_NEUTRAL,
        "quant_type": "int",
        "weights_prepacked": {-1, 0},
        "expert_weight_bits": {2, 4, 8},
        **{f"fc{layer}_expert_weight_bits": {0, 2, 4, 8} for layer in (1, 2, 3)},
    },
)
def qmoe(
    x: Tensor,
    logits: Tensor,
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
) -> Tensor:
    """`inputs` are the weights, scales and bias of each of three layers, their zero points, and the experts' shares.

    The scales' shape shows `block_size`. `accuracy_level` only permits less precision, and is not used.
    """
    inputs = (*inputs, *[None] * 13)
    layers = []
    for i, bits in enumerate((fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits)):
        packed, scales, bias = inputs[3 * i : 3 * i + 3]
        if packed is None:
            continue
        if packed.dtype != torch.uint8 or scales is None or scales.ndim not in (2, 3):
            raise ValueError("its weights must be uint8, and have scales of two or three axes")
        layers.append(_Layer(packed, bias, scales, inputs[9 + i], bits or expert_weight_bits))
    logits = logits.float()
    chosen = _chosen(x, logits, k, layers)
    if inputs[12] is None:  # onnxruntime's CPU kernel normalises these whatever the attribute says.
        shares = logits.gather(1, chosen).softmax(1)
    elif inputs[12].shape != logits.shape:
        raise ValueError("its router_weights must have the shape of its router_probs")
    else:
        shares = inputs[12].gather(1, chosen).float()
        total = shares.sum(1, keepdim=True)
        shares = shares / torch.where(total == 0, 1, total) if normalize_routing_weights else shares
    activation = _Activation(activation_type, activation_alpha, activation_beta, swiglu_fusion, swiglu_limit)
    return _mixed(x, chosen, shares, layers, activation)
