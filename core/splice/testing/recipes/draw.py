"""What a recipe is made of."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from splice.testing.judge import Tolerance

Array = NDArray[Any]
Shape = Sequence[int]

# No size is a multiple of a vector, a tile or a block. The largest is past the sizes at which threads start.
SMALL, RAGGED, LARGE = (2, 3, 5), (3, 67), (67, 1031)
ELEMENTWISE, SUMS = Tolerance(slack=1, of_largest=False), Tolerance(slack=3)


@dataclass(frozen=True)
class Constant:
    """An input that is an initializer."""

    array: Array


def ints(*values: int) -> Constant:
    return Constant(np.array(values, np.int64))


@dataclass(frozen=True)
class Variant:
    """The inputs and attributes of one node. An array is fed, and None is an input left out."""

    label: str
    inputs: Sequence[Array | Constant | None]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    since: int = 1
    """The first opset that gives it a meaning."""
    outputs: int = 1


class Draw:
    """Seeded tensors of one type."""

    def __init__(self, dtype: np.dtype[Any], seed: int, opset: int) -> None:
        self.dtype, self.opset, self.rng = dtype, opset, np.random.default_rng(seed)
        self.is_float, self.is_integer = "float" in dtype.name, dtype.kind in "iu"

    def __call__(self, *shape: int, low: float = -3, high: float = 3) -> Array:
        if self.dtype == bool:
            return np.asarray(self.rng.random(shape) < 0.5)
        if self.is_integer:
            lowest = int(np.ceil(max(low, 0) if self.dtype.kind == "u" else low))
            return np.asarray(self.rng.integers(lowest, int(high) + 1, shape)).astype(self.dtype)
        return np.asarray(self.rng.uniform(low, high, shape)).astype(self.dtype)

    def indices(self, size: int, *shape: int, negative: bool = False) -> Array:
        return np.asarray(self.rng.integers(-size if negative else 0, size, shape))

    def of(self, *values: float) -> Array:
        with np.errstate(over="ignore"):
            return np.array(values, None if self.is_float else self.dtype).astype(self.dtype)

    def holding(self, values: Sequence[float], *shape: int, low: float = -3, high: float = 3) -> Array:
        """A random tensor with `values` at its start, in its middle and at its end."""
        x = self(*shape, low=low, high=high)
        for start in (0, x.size // 2, x.size - len(values)):
            x.flat[start : start + len(values)] = self.of(*values)
        return x

    @property
    def limits(self) -> tuple[int, int]:
        info = ml_dtypes.iinfo(self.dtype)
        return int(info.min), int(info.max)


Recipe = Callable[[Draw], Iterator[Variant]]
Function = TypeVar("Function", bound=Recipe)


class Entry(NamedTuple):
    recipe: Recipe
    tolerance: Tolerance
    typed_input: int
    """The position of the input whose type is varied."""


RECIPES: dict[str, Entry] = {}
"""The recipe of each operator."""


def recipe(*operators: str, tolerance: Tolerance = ELEMENTWISE, typed: int = 0) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RECIPES.update(dict.fromkeys(operators, Entry(function, tolerance, typed)))
        return function

    return register
