"""Constants in the forms that calls take them in. A provider keeps one copy of each form."""

from __future__ import annotations

from collections.abc import Callable, Hashable, MutableMapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

import splice
from splice_torch.memory import from_array

Weights = MutableMapping[Hashable, Any]
"""What a provider has made of its constants, for all its partitions and plans. It holds them weakly."""


class Group(list[Tensor]):
    """Tensors that are made together. Unlike a plain list, it can be held weakly."""


@dataclass(frozen=True, eq=False)
class Weight:
    """An input of a call that is made of constants, once."""

    sources: Sequence[NDArray[Any] | None]
    form: Hashable
    """With the sources, it says all that `make` depends on."""
    make: Callable[[], Any]
    """Gives a tensor on the device, in memory of its own, or an object that holds such tensors."""

    def made(self, weights: Weights) -> Any:
        key = *map(id, self.sources), self.form
        made = weights.get(key)
        if made is None:
            with ExitStack() as stack:
                for source in self.sources:
                    if source is not None:
                        stack.enter_context(splice.reading(source))
                made = self.make()
            made.__dict__["sources"] = self.sources  # So that their ids are not reused while the entry lives.
            weights[key] = made
        return made


def plain_weight(array: NDArray[Any], device: torch.device, dtype: torch.dtype | None) -> Weight:
    """The constant as it is, or in another type."""
    return Weight([array], dtype, partial(_copied, array, device, dtype))


def _copied(array: NDArray[Any], device: torch.device, dtype: torch.dtype | None) -> Tensor:
    return from_array(array).to(device, dtype, copy=True)
