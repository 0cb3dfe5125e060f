"""How much host memory a run may take, and how much it holds."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np

from splice.errors import OutOfMemory
from splice.system.machine import usable_memory
from splice.system.wording import size_text

_SHARES = 4096  # A tensor under this share of the limit is not counted.
_machine_limit = cache(usable_memory)


class _Budget:
    """The bytes that one run holds, counted by weak references to its tensors."""

    def __init__(self, limit: int) -> None:
        self.limit, self.held = limit, 0
        self.tensors: dict[int, weakref.ref[Any]] = {}

    def count(self, tensor: Any) -> None:
        if isinstance(tensor, np.ndarray):
            if not tensor.flags.writeable:  # A view of a feed or a constant.
                return
            while isinstance(tensor.base, np.ndarray):
                tensor = tensor.base
        key, size = id(tensor), getattr(tensor, "nbytes", 0)

        def freed(_: object) -> None:
            self.held -= size
            self.tensors.pop(key, None)

        if size > max(self.limit // _SHARES, 16) and key not in self.tensors:
            self.tensors[key] = weakref.ref(tensor, freed)
            self.held += size


_budget: ContextVar[_Budget | None] = ContextVar("budget", default=None)


@contextmanager
def limited(limit: int | None) -> Iterator[None]:
    """Hold a run, or the loading of a model, to `limit` bytes."""
    budget = None if limit is None else _Budget(int(limit))
    token = _budget.set(budget)
    try:
        yield
    finally:
        _budget.reset(token)
        if budget:
            budget.tensors.clear()


def reserve(size: int) -> None:
    """Call it before a kernel allocates `size` bytes on the host. Raises OutOfMemory if the run may not take them."""
    if (budget := _budget.get()) and budget.held + size > budget.limit:
        raise OutOfMemory(
            f"It needs {size_text(budget.held + size)} of memory, and SessionOptions.memory_limit is "
            f"{size_text(budget.limit)}. Feed smaller inputs, or raise the limit."
        )
    if size > _machine_limit():
        raise OutOfMemory(
            f"It needs {size_text(size)} of memory, and this process can have {size_text(_machine_limit())}. "
            f"Feed smaller inputs, or check the sizes that the model asks for."
        )


def count(made: Any) -> None:
    """Hold new host tensors against the limit for as long as they live."""
    if budget := _budget.get():
        for each in made if isinstance(made, list | tuple) else [made]:
            budget.count(each)
        reserve(0)
