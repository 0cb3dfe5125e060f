"""Running sums, products, maxima and minima."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from splice_fused.generate import functions
from splice_fused.generate.typed import Val

TERMS_PER_BLOCK = 128
"""Long sums are taken in blocks, which keeps small terms from being lost against a large total."""


@dataclass(frozen=True)
class Combiner:
    """An associative operation, and the value that it leaves others unchanged with."""

    neutral: float
    combine: Callable[[Val, Val], Val]


SUM = Combiner(0, operator.add)
_OTHERS = {
    "max": Combiner(-math.inf, functions.maximum),
    "min": Combiner(math.inf, functions.minimum),
    "product": Combiner(1, operator.mul),
}


def combiner(kind: str) -> Combiner:
    """The combiner for a kind of reduction. All but `max`, `min` and `product` are sums."""
    return _OTHERS.get(kind, SUM)
