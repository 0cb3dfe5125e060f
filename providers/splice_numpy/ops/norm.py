"""Normalisations. Variance is always taken of centred values."""

from __future__ import annotations

import math

import numpy as np

from splice_numpy.table import MICROSOFT, Array, axis_of, numpy_type, op


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    return x.sum(axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)


def standardize(x: Array, axes: tuple[int, ...], epsilon: float) -> tuple[Array, Array, Array]:
    """The standardised x, its mean and the inverse of its standard deviation."""
    mean = _mean(x, axes)
    centred = x - mean
    deviation = np.sqrt(_mean(centred * centred, axes) + epsilon)
    return centred / deviation, mean, 1 / deviation


def _per_channel(values: Array, x: Array) -> Array:
    if x.ndim > 1 and values.shape[:1] != x.shape[1:2]:
        raise ValueError(f"{list(values.shape)} is not one value per channel")
    return values.reshape(values.shape + (1,) * (x.ndim - 1 - values.ndim)).astype(x.dtype, copy=False)


@op("LayerNormalization")
def layer_normalization(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int, epsilon: float, stash_type: int = 1
) -> tuple[Array, Array, Array]:
    wide = x if x.dtype == np.float64 else x.astype(np.float32, copy=False)
    y, mean, inverse = standardize(wide, tuple(range(axis_of(axis, x.ndim), x.ndim)), epsilon)
    y = y * np.broadcast_to(scale, x.shape)
    y = y if bias is None else y + np.broadcast_to(bias, x.shape)
    return y.astype(x.dtype, copy=False), mean.astype(numpy_type(stash_type)), inverse.astype(numpy_type(stash_type))


@op("InstanceNormalization", widen=True)
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float) -> Array:
    return standardize(x, tuple(range(2, x.ndim)), epsilon)[0] * _per_channel(scale, x) + _per_channel(bias, x)


def _batch_normalization(
    x: Array, parameters: tuple[Array, ...], training: bool, epsilon: float, momentum: float, spatial: int = 1
) -> tuple[Array, ...]:
    scale, bias, mean, variance = parameters
    statistics: tuple[Array, ...] = ()
    if training:
        axes = (0, *range(2, x.ndim)) if spatial else (0,)
        seen = x.mean(axes), x.var(axes)
        running = (old * momentum + new * (1 - momentum) for old, new in zip((mean, variance), seen, strict=True))
        statistics = tuple(each.astype(mean.dtype) for each in (*running, *seen))
        mean, variance = seen
    factor = _per_channel(scale / np.sqrt(variance + epsilon), x)
    return (x - _per_channel(mean, x)) * factor + _per_channel(bias, x), *statistics


@op("BatchNormalization", widen=True)
def old_batch_normalization(
    x: Array, *parameters: Array, epsilon: float, momentum: float, num_outputs: int, spatial: int = 1, is_test: int = 0
) -> tuple[Array, ...]:
    """BatchNormalization before opset 14, where asking for the statistics is what turns training on."""
    return _batch_normalization(x, parameters, num_outputs > 1 and not is_test, epsilon, momentum, spatial)


@op("BatchNormalization", since=14, widen=True)
def batch_normalization(
    x: Array, *parameters: Array, epsilon: float, momentum: float, training_mode: int
) -> tuple[Array, ...]:
    return _batch_normalization(x, parameters, bool(training_mode), epsilon, momentum)


@op("GroupNormalization", widen=True)
def group_normalization(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float, stash_type: int = 1
) -> Array:
    """Standardise each group of channels. Scale and bias are per group in opset 18, and per channel from 21."""
    y = standardize(x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups), (2,), epsilon)[0]
    scale, bias = (_per_channel(each.repeat(x.shape[1] // len(each)), x) for each in (scale, bias))
    return y.reshape(x.shape) * scale + bias


@op("RMSNormalization")
@op("SimplifiedLayerNormalization")
@op("SimplifiedLayerNormalization", domain=MICROSOFT)
def rms_normalization(x: Array, scale: Array, *, axis: int, epsilon: float, stash_type: int = 1) -> tuple[Array, Array]:
    wide = x if x.dtype == np.float64 else x.astype(np.float32, copy=False)
    root = np.sqrt(_mean(wide * wide, tuple(range(axis_of(axis, x.ndim), x.ndim))) + epsilon)
    return (wide / root * np.broadcast_to(scale, x.shape)).astype(scale.dtype, copy=False), 1 / root


@op("LpNormalization", widen=True)
def lp_normalization(x: Array, *, axis: int, p: int) -> Array:
    norm = (np.abs(x) ** p).sum(axis, keepdims=True) ** (1 / p)
    return x / np.where(norm == 0, 1, norm)


@op("MeanVarianceNormalization", widen=True)
def mean_variance_normalization(x: Array, *, axes: list[int], epsilon: float = 1e-9) -> Array:
    over = tuple(axes) or tuple(range(x.ndim))
    centred = x - _mean(x, over)
    return centred / (np.sqrt(_mean(centred * centred, over)) + epsilon)


@op("LRN", widen=True)
def lrn(x: Array, *, size: int, alpha: float, beta: float, bias: float) -> Array:
    squares = np.pad(x * x, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    return x / (bias + alpha / size * sum(squares[:, i : i + x.shape[1]] for i in range(size))) ** beta


def _wide_sum(x: Array, skip: Array, bias: Array | None) -> Array:
    """In float32 at least, which is also the type of the statistics."""
    total = x.astype(np.promote_types(x.dtype, np.float32), copy=False) + np.broadcast_to(skip, x.shape)
    return total if bias is None else total + np.broadcast_to(bias, total.shape)


@op("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Array, skip: Array, scale: Array, shift: Array | None = None, bias: Array | None = None, *, epsilon: float
) -> tuple[Array, ...]:
    total = _wide_sum(x, skip, bias)
    y, *statistics = layer_normalization(total, scale, shift, axis=-1, epsilon=epsilon)
    return y.astype(x.dtype, copy=False), *statistics, total.astype(x.dtype, copy=False)


@op("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_normalization(
    x: Array, skip: Array, scale: Array, bias: Array | None = None, *, epsilon: float
) -> tuple[Array, ...]:
    total = _wide_sum(x, skip, bias)
    y, inverse = rms_normalization(total, scale, axis=-1, epsilon=epsilon)
    return y.astype(x.dtype, copy=False), np.zeros_like(inverse), inverse, total.astype(x.dtype, copy=False)


@op("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    scale: Array,
    shift: Array,
    mask: Array | None = None,
    position_ids: Array | None = None,
    *,
    epsilon: float,
    mask_index_type: int | None = None,
) -> tuple[Array, Array, Array]:
    if any(each is not None and (each < 0).any() for each in (ids, segment_ids, position_ids)):
        raise ValueError("an id is negative")
    total = words[ids] + positions[np.arange(ids.shape[1]) if position_ids is None else position_ids]
    total = total if segments is None or segment_ids is None else total + segments[segment_ids]
    lengths = np.zeros(len(ids), np.int32) if mask is None else (mask == 1).sum(1, np.int32)
    return layer_normalization(total, scale, shift, axis=-1, epsilon=epsilon)[0], lengths, total
