"""Random operators. Each node has a generator of its own, which goes on from run to run."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from splice_numpy.ops.activation import softmax
from splice_numpy.table import Array, numpy_type, op


def _generator(seed: float | None) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else int(np.float32(seed).view(np.uint32)))


def _drawing(draw: Callable[[tuple[int, ...]], Array], shape: list[int] | None, dtype: int) -> Callable[..., Array]:
    if shape is not None:
        return lambda: draw(tuple(shape)).astype(numpy_type(dtype))
    return lambda like: draw(like.shape).astype(numpy_type(dtype) if dtype else like.dtype)


@op("RandomNormal", factory=True)
@op("RandomNormalLike", factory=True)
def random_normal(
    *, mean: float, scale: float, shape: list[int] | None = None, dtype: int = 0, seed: float | None = None
) -> Callable[..., Array]:
    generator = _generator(seed)
    return _drawing(lambda size: np.asarray(generator.standard_normal(size) * scale + mean), shape, dtype)


@op("RandomUniform", factory=True)
@op("RandomUniformLike", factory=True)
def random_uniform(
    *, low: float, high: float, shape: list[int] | None = None, dtype: int = 0, seed: float | None = None
) -> Callable[..., Array]:
    generator = _generator(seed)
    return _drawing(lambda size: np.asarray(generator.random(size, np.float32) * (high - low) + low), shape, dtype)


@op("Bernoulli", factory=True)
def bernoulli(*, dtype: int = 0, seed: float | None = None) -> Callable[..., Array]:
    generator = _generator(seed)
    return lambda p: np.asarray(generator.random(p.shape) < p).astype(numpy_type(dtype) if dtype else p.dtype)


@op("Multinomial", factory=True)
def multinomial(*, dtype: int, sample_size: int, seed: float | None = None) -> Callable[..., Array]:
    generator = _generator(seed)

    def run(logits: Array) -> Array:
        bounds = softmax(logits.astype(np.float64), axis=1).cumsum(1)[:, None, :-1]
        return (generator.random((len(logits), sample_size, 1)) >= bounds).sum(2).astype(numpy_type(dtype))

    return run


@op("Dropout")
def old_dropout(x: Array, ratio: Array, *, is_test: int = 1) -> tuple[Array, Array]:
    """Dropout at inference, as nothing in so old a graph can ask for training. The mask has the input's type."""
    return x, np.broadcast_to(np.ones((), x.dtype), x.shape)


@op("Dropout", since=10, factory=True)
def dropout(*, seed: int | None = None) -> Callable[..., tuple[Array, Array]]:
    generator = np.random.RandomState(None if seed is None else seed % 2**32)  # The standard's cases assume this one.

    def run(x: Array, ratio: Array | None = None, training_mode: Array | None = None) -> tuple[Array, Array]:
        rate = 0.5 if ratio is None else float(ratio.item())
        if not training_mode or rate == 0:
            return x, np.broadcast_to(True, x.shape)
        if not 0 <= rate < 1:
            raise ValueError(f"the ratio must be from 0 to below 1, but is {rate}")
        mask = np.asarray(generator.random_sample(x.shape) >= rate)
        return np.asarray(x * mask / (1 - rate)).astype(x.dtype), mask

    return run
