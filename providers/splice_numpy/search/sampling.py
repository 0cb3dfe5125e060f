"""Drawing the next token from the likeliest ones."""

from __future__ import annotations

import numpy as np

from splice_numpy.table import Array

_MULTIPLIER, _MODULUS = 16807, 2**31 - 1


class Draws:
    """Park and Miller's minimal standard generator. With it a seed gives the tokens that onnxruntime gives on Linux."""

    def __init__(self, seed: int) -> None:
        self._state = seed % _MODULUS or 1

    def tokens(self, scores: Array) -> Array:
        """A token for each row, drawn by the softmax of its scores."""
        bounds = np.exp(scores.astype(np.float64) - scores.max(1, keepdims=True)).cumsum(1)
        targets = np.array([self._uniform() for _ in scores]) * bounds[:, -1]
        return (bounds[:, :-1] <= targets[:, None]).sum(1)

    def _uniform(self) -> float:
        low, high = self._digit(), self._digit()
        return (low + high * (_MODULUS - 1)) / (_MODULUS - 1) ** 2

    def _digit(self) -> int:
        self._state = self._state * _MULTIPLIER % _MODULUS
        return self._state - 1


def unlikely(scores: Array, top_p: float, min_kept: int, from_the_top: bool) -> Array:
    """Which tokens lie outside the likeliest of their row, whose probabilities sum to `top_p`.

    The sum runs from the least likely token up, or `from_the_top` down. The likeliest token always stays.
    """
    order = np.argsort(-scores if from_the_top else scores, 1)
    powers = np.exp(np.take_along_axis(scores, order, 1) - scores.max(1, keepdims=True))
    mass = (powers / powers.sum(1, keepdims=True)).cumsum(1)
    dropped = np.zeros(scores.shape, bool)
    if from_the_top:
        dropped[:, 1:] = mass[:, :-1] > top_p
    else:
        dropped = mass <= 1 - np.float32(top_p)
        dropped[:, -max(min_kept, 1) :] = False
    outside = np.empty_like(dropped)
    np.put_along_axis(outside, order, dropped, 1)
    return outside
