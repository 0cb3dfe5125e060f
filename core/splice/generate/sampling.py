"""The choice of a token from a row of logits."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice.errors import Fail

_TEMPERATURES = 1e-20, 1e20  # Beyond these no choice changes, and float32 would overflow.


@dataclass(frozen=True)
class Sampling:
    """Applied in this order, as in transformers. A temperature of 0 is greedy, and a `top_k` of 0 sets no limit."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0


def choose(logits: NDArray[Any], sampling: Sampling, rng: np.random.Generator) -> int:
    best = int(logits.argmax())  # It finds a NaN first.
    if not math.isfinite(logits[best]):
        raise Fail(f"The model's logits hold {logits[best]}. If it computes in float16, export it in float32.")
    if sampling.temperature == 0 or sampling.top_k == 1:
        return best
    logits = logits.astype(np.float32, copy=False)
    peak, tokens = logits[best], None
    if 0 < sampling.top_k < len(logits):
        tokens = np.flatnonzero(logits >= np.partition(logits, -sampling.top_k)[-sampling.top_k])
        logits = logits[tokens]
    with np.errstate(over="ignore", under="ignore"):
        weights = np.exp((logits - peak) / min(max(sampling.temperature, _TEMPERATURES[0]), _TEMPERATURES[1]))
    if sampling.top_p < 1:
        nucleus = _nucleus(weights, sampling.top_p)
        place = nucleus[_draw(weights[nucleus], rng)]
    else:
        place = _draw(weights, rng)
    return int(place if tokens is None else tokens[place])


def _nucleus(weights: NDArray[np.float32], share: float) -> NDArray[np.intp]:
    """The places of the fewest weights that make up that share of the sum. The largest weight is 1."""
    total = float(weights.sum())
    # All the weights below this bound together are less than what is left out, so they need no sorting.
    places = np.flatnonzero(weights >= min((1 - share) * total / len(weights), 1))
    places = places[np.argsort(-weights[places])]
    return places[: np.searchsorted(weights[places].cumsum(dtype=np.float64), share * total) + 1]


def _draw(weights: NDArray[np.float32], rng: np.random.Generator) -> int:
    sums = weights.cumsum(dtype=np.float64)
    return int(np.searchsorted(sums, (1 - rng.random()) * sums[-1]))  # The point lies above 0, so no weight of 0 wins.
