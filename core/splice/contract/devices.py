"""The memories that tensors live in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, SupportsIndex

from numpy.typing import NDArray


@dataclass(frozen=True)
class Device:
    """A memory that tensors live in. Devices of one name are one device; every transfer passes through numpy."""

    name: str
    upload: Callable[[NDArray[Any]], Any] = field(compare=False)
    download: Callable[[Any], NDArray[Any]] = field(compare=False)
    adopt: Callable[[Any], Any] | None = field(default=None, compare=False, kw_only=True)
    """Shares, as a tensor of its own, memory offered by `__dlpack__` or `__cuda_array_interface__`."""
    wait: Callable[[Any], None] | None = field(default=None, compare=False, kw_only=True)
    """Returns once a tensor is computed, or raises what went wrong. For a device that works in the background."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return "HOST" if self is HOST else super().__reduce_ex__(protocol)


HOST = Device("cpu", lambda array: array, lambda array: array)
"""The host's memory, where tensors are numpy arrays."""
