"""All of a training session that is not a tensor. A checkpoint stores it as JSON, under these names."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from splice.errors import InvalidArgument


@dataclass
class Settings:
    loss: str | None
    """A built-in loss or a tensor's name. None for a callable."""
    outputs: list[str]
    optimizer: str
    learning_rate: float
    momentum: float
    weight_decay: float
    device: str
    seed: int
    trained: list[str]
    normalising: list[str]
    """The BatchNormalization nodes that have a train mode."""
    is_train: bool = True
    steps: int = 0
    draws: int = 0
    """Passes so far. With the seed, it fixes the next one's random numbers."""
    virtual_batch: int = 1
    virtual_learning_rate: float | None = None
    virtual_momentum: float | None = None
    gathered_steps: int = 0
    gathered_terms: int = 0
    shapes: dict[str, list[Any]] = field(default_factory=dict)
    command: dict[str, Any] = field(default_factory=dict)
    """What `splice train` needs to resume."""


def amount(name: str, value: Any, most: float = math.inf) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not (0 <= float(value) <= most and math.isfinite(value))
    ):
        bounds = "that is not negative" if most == math.inf else f"from 0 to {most:g}"
        raise InvalidArgument(f"{name} must be a number {bounds}, but is {value!r}.")
    return float(value)


def whole(name: str, value: Any) -> int:
    if not isinstance(value, Integral):
        raise InvalidArgument(f"{name} must be a whole number, but is {value!r}.")
    return int(value)
