"""Normalisations."""

from __future__ import annotations

import torch
from onnx_ir import Node
from torch import Tensor
from torch.nn import functional

import splice
from splice_torch.faults import positions
from splice_torch.table import MICROSOFT, Kind, axis_of, op
from splice_torch.types import HALVES, torch_type


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype in HALVES else x


def _standardized(x: Tensor, axes: tuple[int, ...], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The standardised x, its mean and the inverse of its standard deviation."""
    mean = x.mean(axes, keepdim=True)
    centred = x - mean
    inverse = ((centred * centred).mean(axes, keepdim=True) + epsilon).rsqrt()
    return centred * inverse, mean, inverse


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(x.shape[1] if x.ndim > 1 else 1, *[1] * (x.ndim - 2)).to(x.dtype)


def last_axis(x: Tensor, scale: Tensor, bias: Tensor | None, *, epsilon: float) -> Tensor:
    row = x.shape[-1:]
    if scale.shape == row and (bias is None or bias.shape == row):
        return torch.layer_norm(x, row, scale, bias, epsilon)
    y = functional.layer_norm(x, row, eps=epsilon) * scale
    return y if bias is None else y + bias


@op("LayerNormalization", Kind.HEAVY)
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int = 1,
    num_outputs: int,
) -> tuple[Tensor, ...]:
    if scale.shape != x.shape[-1:]:
        scale.expand(x.shape)  # Raises if the scale would enlarge x.
    if num_outputs == 1 and axis_of(axis, x.ndim) == x.ndim - 1:
        return (last_axis(x, scale, bias, epsilon=epsilon),)
    y, *statistics = _standardized(_wide(x), tuple(range(axis_of(axis, x.ndim), x.ndim)), epsilon)
    y = y * scale if bias is None else y * scale + bias
    return y.to(x.dtype), *(each.to(torch_type(stash_type)) for each in statistics)


def last_axis_rms(x: Tensor, scale: Tensor, *, epsilon: float) -> Tensor:
    if scale.shape == x.shape[-1:] and x.numel():
        return functional.rms_norm(x, scale.shape, scale, epsilon)
    return rms_normalization(x, x.new_ones(()), axis=-1, epsilon=epsilon)[0] * scale


@op("RMSNormalization", Kind.HEAVY)
@op("SimplifiedLayerNormalization", Kind.HEAVY)
@op("SimplifiedLayerNormalization", Kind.HEAVY, domain=MICROSOFT)
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int = 1, num_outputs: int = 2
) -> tuple[Tensor, ...]:
    is_plain = axis_of(axis, x.ndim) == x.ndim - 1 and scale.shape == x.shape[-1:] and scale.dtype == x.dtype
    if num_outputs == 1 and is_plain and x.numel():
        return (functional.rms_norm(x, scale.shape, scale, epsilon),)
    wide = _wide(x)
    inverse = ((wide * wide).mean(tuple(range(axis_of(axis, x.ndim), x.ndim)), keepdim=True) + epsilon).rsqrt()
    return (wide * inverse * scale.expand(x.shape)).to(scale.dtype), inverse


@op("InstanceNormalization", Kind.HEAVY, widen=True)
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return group_normalization(x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


@op("GroupNormalization", Kind.HEAVY, widen=True)
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float, stash_type: int = 1
) -> Tensor:
    """Standardise each group of channels. Scale and bias are per group in opset 18, and per channel from 21."""
    if not x.numel():
        return x
    y = _standardized(x.reshape(x.shape[0], num_groups, -1), (2,), epsilon)[0].reshape(x.shape)
    scale, bias = (_per_channel(each[:, None].expand(-1, x.shape[1] // len(each)), x) for each in (scale, bias))
    return y * scale + bias


def _at_inference(node: Node, ctx: splice.Context) -> str | None:
    old_training = ctx.since_version(node) < 14 and len(node.outputs) > 1
    return "training is implemented from opset 14" if old_training else None


@op("BatchNormalization", since=7, widen=True, check=_at_inference)
def batch_normalization(
    x: Tensor, *parameters: Tensor, epsilon: float, momentum: float, training_mode: int = 0
) -> tuple[Tensor, ...]:
    scale, bias, mean, variance = parameters
    running: tuple[Tensor, ...] = ()
    if training_mode:
        seen = torch.var_mean(x, (0, *range(2, x.ndim)), correction=0)[::-1]
        pairs = zip((mean, variance), seen, strict=True)
        running = tuple((old * momentum + new * (1 - momentum)).to(old.dtype) for old, new in pairs)
        mean, variance = seen
    factor = _per_channel(scale * (variance + epsilon).rsqrt(), x)
    return torch.addcmul(_per_channel(bias, x), x - _per_channel(mean, x), factor), *running


@op("LpNormalization", widen=True)
def lp_normalization(x: Tensor, *, axis: int, p: int) -> Tensor:
    norm = (x.abs() ** p).sum(axis, keepdim=True) ** (1 / p)
    return x / torch.where(norm == 0, 1, norm)


@op("LRN", Kind.HEAVY, widen=True)
def lrn(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    squares = functional.pad((x * x).movedim(1, -1), [(size - 1) // 2, size // 2])
    return x / (bias + alpha / size * squares.unfold(-1, size, 1).sum(-1).movedim(-1, 1)) ** beta


@op("SkipLayerNormalization", Kind.HEAVY, domain=MICROSOFT)
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float,
    num_outputs: int,
) -> tuple[Tensor, ...]:
    total = _wide(x) + skip if bias is None else _wide(x) + skip + bias
    shift = None if shift is None else _wide(shift)
    y, *statistics = layer_normalization(total, _wide(scale), shift, axis=-1, epsilon=epsilon, num_outputs=num_outputs)
    return y.to(x.dtype), *statistics, total.to(x.dtype)


@op("SkipSimplifiedLayerNormalization", Kind.HEAVY, domain=MICROSOFT)
def skip_rms_normalization(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float
) -> tuple[Tensor, ...]:
    total = _wide(x) + skip if bias is None else _wide(x) + skip + bias
    y, inverse = rms_normalization(total, scale, axis=-1, epsilon=epsilon)
    return y.to(x.dtype), torch.zeros_like(inverse), inverse, total.to(x.dtype)


@op("EmbedLayerNormalization", Kind.HEAVY, domain=MICROSOFT)
def embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    places: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    place_ids: Tensor | None = None,
    *,
    epsilon: float,
    mask_index_type: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    def rows(table: Tensor, indices: Tensor) -> Tensor:
        return functional.embedding(positions(indices, len(table), from_end=False), table)

    total = rows(words, ids) + (places.narrow(0, 0, ids.shape[1]) if place_ids is None else rows(places, place_ids))
    total = total if segments is None or segment_ids is None else total + rows(segments, segment_ids)
    lengths = ids.new_zeros(ids.shape[0]) if mask is None else (mask == 1).sum(1)
    return last_axis(total, scale, shift, epsilon=epsilon), lengths.int(), total
