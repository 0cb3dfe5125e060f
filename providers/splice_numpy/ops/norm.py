"""Normalisations. Variance is always taken of centred values."""

from __future__ import annotations

import math

import numpy as np

from splice.errors import Unsupported
from splice_numpy.table import Array, axis_of, op


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    return x.sum(axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)


def standardize(x: Array, axes: tuple[int, ...], epsilon: float) -> tuple[Array, Array, Array]:
    """The standardised x, its mean and the inverse of its standard deviation."""
    mean = _mean(x, axes)
    centred = x - mean
    deviation = np.sqrt(_mean(centred * centred, axes) + epsilon)
    return centred / deviation, mean, 1 / deviation


def _per_channel(values: Array, x: Array) -> Array:
    return values.reshape(values.shape + (1,) * (x.ndim - 1 - values.ndim)).astype(x.dtype, copy=False)


@op("LayerNormalization")
def layer_normalization(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int, epsilon: float
) -> tuple[Array, Array, Array]:
    wide = x if x.dtype == np.float64 else x.astype(np.float32, copy=False)
    y, mean, inverse = standardize(wide, tuple(range(axis_of(axis, x.ndim), x.ndim)), epsilon)
    y = y * np.broadcast_to(scale, x.shape)
    y = y if bias is None else y + np.broadcast_to(bias, x.shape)
    return y.astype(x.dtype, copy=False), mean.astype(np.float32), inverse.astype(np.float32)


@op("InstanceNormalization", widen=True)
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float) -> Array:
    return standardize(x, tuple(range(2, x.ndim)), epsilon)[0] * _per_channel(scale, x) + _per_channel(bias, x)


@op("BatchNormalization", since=7, widen=True)
def batch_normalization(
    x: Array, scale: Array, bias: Array, mean: Array, variance: Array, *, epsilon: float, momentum: float
) -> Array:
    return (x - _per_channel(mean, x)) * _per_channel(scale / np.sqrt(variance + epsilon), x) + _per_channel(bias, x)


@op("Dropout", since=7)
def dropout(
    x: Array, ratio: Array | None = None, training_mode: Array | None = None, *, seed: int | None = None
) -> tuple[Array, Array]:
    if training_mode and (ratio is None or ratio != 0):
        raise Unsupported("Dropout in training mode is not implemented")
    return x, np.broadcast_to(True, x.shape)
