"""The memories that tensors live in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, SupportsIndex

from numpy.typing import NDArray


@dataclass(frozen=True)
class Device:
    """A memory that tensors live in. Devices of one name are one device."""

    name: str
    upload: Callable[[NDArray[Any]], Any] = field(compare=False)
    download: Callable[[Any], NDArray[Any]] = field(compare=False)
    adopt: Callable[[Any], Any] | None = field(default=None, compare=False, kw_only=True)
    """Shares, as a tensor of its own, memory offered by `__dlpack__` or `__cuda_array_interface__`."""
    wait: Callable[[Any], None] | None = field(default=None, compare=False, kw_only=True)
    """Returns once a tensor is computed, or raises what went wrong. For a device that works in the background."""
    prefetch: Callable[[Any], None] | None = field(default=None, compare=False, kw_only=True)
    """Is given a tensor that will be downloaded, as soon as its kernel has returned, to queue that copy."""
    copy_from: Callable[[Device], Callable[[Any], Any] | None] | None = field(default=None, compare=False, kw_only=True)
    """Gives the function that copies another device's tensors here. With None they pass through numpy."""
    capacity: int | None = field(default=None, compare=False, kw_only=True)
    """The bytes of weights that it holds. Nodes beyond that go to the next provider."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return "HOST" if self is HOST else super().__reduce_ex__(protocol)


HOST = Device("cpu", lambda array: array, lambda array: array)
"""The host's memory, where tensors are numpy arrays."""
