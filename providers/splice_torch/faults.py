"""Bad indices and divisors on a device that nothing may wait for.

A GPU answers a bad index with an assertion that ruins the process's context, and looking first would mean waiting.
So an operator notes the fault in a flag on the device, and goes on with harmless values. The flag travels with the
kernel's results, and whoever reads one of them gets the error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar

import torch
from torch import Tensor

from splice.errors import InvalidArgument

OUT_OF_RANGE, ZERO_DIVISOR = 1, 2
_MESSAGES = {OUT_OF_RANGE: "an index is out of range", ZERO_DIVISOR: "an integer is divided by zero"}
_MARK = "splice_fault"

_noted: ContextVar[tuple[Callable[[Tensor], bool], list[Tensor]] | None] = ContextVar("faults", default=None)
"""Which tensors may not be looked at, and the flags so far."""


def noting(
    is_hidden: Callable[[Tensor], bool], work: Callable[..., list[Tensor]], *arguments: object
) -> tuple[list[Tensor], Tensor | None]:
    """The results of `work`, and a flag if it may have met a fault in a hidden tensor."""
    noted: list[Tensor] = []
    token = _noted.set((is_hidden, noted))
    try:
        return work(*arguments), worst(noted)
    finally:
        _noted.reset(token)


def flags() -> list[Tensor]:
    noted = _noted.get()
    return noted[1] if noted else []


def note(flag: Tensor) -> None:
    """Add a flag to those of the kernel that is running. If it keeps none, look at this one now."""
    if noted := _noted.get():
        noted[1].append(flag)
    else:
        raise_if_noted(flag)


def refuse(bad: Tensor, fault: int) -> None:
    noted = _noted.get()
    if noted and noted[0](bad):
        noted[1].append(bad.any() * fault)  # On the device, where an `if` would wait.
    elif bad.any():
        raise ValueError(_MESSAGES[fault])


def positions(indices: Tensor, size: int, *, from_end: bool = True) -> Tensor:
    """The indices as int64 from 0 to below `size`. With `from_end`, negative ones count from the end."""
    indices = indices.long()
    if not indices.numel():
        return indices
    if not size:
        raise ValueError(_MESSAGES[OUT_OF_RANGE])
    min_index = -size if from_end else 0
    if _noted.get() is None and indices.is_cpu:  # Looking is quicker here, and most indices need no change.
        low, high = map(int, indices.aminmax())
        if low >= 0 and high < size:
            return indices
    refuse(indices.clamp(min_index, size - 1) != indices, OUT_OF_RANGE)
    return indices % size


def marks(tensors: Iterable[object]) -> list[Tensor]:
    return list({id(flag): flag for tensor in tensors if (flag := getattr(tensor, _MARK, None)) is not None}.values())


def worst(flags: list[Tensor]) -> Tensor | None:
    return torch.stack(flags).amax() if len(flags) > 1 else next(iter(flags), None)


def mark(tensor: Tensor, flag: Tensor) -> None:
    setattr(tensor, _MARK, flag)


def raise_if_noted(flag: Tensor | None) -> None:
    if flag is not None and (fault := int(flag)):
        raise InvalidArgument(f"On device '{flag.device}', {_MESSAGES[fault]}. Check the feeds' values.")


def raise_if_marked(tensor: Tensor) -> None:
    raise_if_noted(getattr(tensor, _MARK, None))
