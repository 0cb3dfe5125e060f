"""All of a training session that is not a tensor. A checkpoint stores it as JSON, under these names."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from splice.errors import InvalidArgument


@dataclass
class Settings:
    """A training session's options and counters."""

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
    """The number of passes so far. With the seed, it fixes the next one's random numbers."""
    virtual_batch: int = 1
    virtual_learning_rate: float | None = None
    virtual_momentum: float | None = None
    gathered_steps: int = 0
    gathered_terms: int = 0
    shapes: dict[str, list[Any]] = field(default_factory=dict)
    command: dict[str, Any] = field(default_factory=dict)
    """What `splice train` needs to resume."""


def amount(name: str, value: Any, maximum: float = math.inf) -> float:
    """An argument as a float, which must be finite and from 0 to `maximum`."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and 0 <= float(value) <= maximum and math.isfinite(value)):
        bounds = "that is not negative" if maximum == math.inf else f"from 0 to {maximum:g}"
        raise InvalidArgument(f"{name} must be a number {bounds}, but is {value!r}.")
    return float(value)


def whole(name: str, value: Any) -> int:
    """An argument as an int, which it must be."""
    if not isinstance(value, Integral):
        raise InvalidArgument(f"{name} must be a whole number, but is {value!r}.")
    return int(value)
