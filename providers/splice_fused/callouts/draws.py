"""The keys from which native code hashes random numbers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice_fused.native.imports import importing


@dataclass(frozen=True)
class Draw:
    """Gives a node's key for the next run. A kernel uses one of those that are equal, for all its programs."""

    node: str
    seed: int | None
    _generator: Any = field(init=False, compare=False)

    def __post_init__(self) -> None:
        with importing:  # numpy imports its generators only now.
            object.__setattr__(self, "_generator", np.random.default_rng(self.seed))

    def __call__(self) -> NDArray[Any]:
        return np.array(self._generator.integers(2**63))
