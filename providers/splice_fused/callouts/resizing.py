"""The tables and sizes of a Resize."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import splice

TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4}


@dataclass(frozen=True, eq=False)
class Taps:
    """Gives the places that each output of an axis reads, or their weights, as [tap][output].

    There are always as many taps as the mode has. One that is not needed repeats the first, with no weight.
    """

    attributes: Mapping[str, Any]
    scale: float | None
    """None if the axis is resized to a given size."""
    weights: bool

    def __call__(self, size: int, output: int) -> NDArray[Any]:
        if self.scale:
            found = splice.resize_axes([size], self.attributes, scales=[self.scale])
        else:
            found = splice.resize_axes([size], self.attributes, sizes=[output])
        places = found[0].places if found else np.arange(size)[None]
        more = TAPS[self.attributes["mode"]] - len(places)
        if not self.weights:
            return np.ascontiguousarray(np.concatenate([places, places[[0] * more]]) if more else places)
        weights = found[0].weights if found and found[0].weights is not None else np.ones((1, output))
        return np.ascontiguousarray(np.pad(weights, [(0, more), (0, 0)]) if more else weights, np.float32)


@dataclass(frozen=True)
class Scaled:
    """Gives the size that a scale makes of another."""

    scale: float

    def __call__(self, size: int) -> tuple[int]:
        return (int(np.float32(self.scale) * np.float32(size)),)
