"""A provider that has been started, and how its faults are reported."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from splice.contract import Device, Provider
from splice.errors import OutOfMemory, ProviderError, SpliceError
from splice.options.restriction import Restriction
from splice.system.locks import ForkSafeLock
from splice.system.wording import listed, memory_text


@dataclass(frozen=True)
class Member:
    """One provider of a session's line-up."""

    name: str
    provider: Provider
    device: Device
    turn: ForkSafeLock | None
    """The lock that is held while one of its kernels runs. None if the provider is reentrant."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """What it was started with."""
    static_shapes: bool = False
    precision: str | None = None
    preview: bool = False
    restriction: Restriction = Restriction()  # noqa: RUF009  It is a tuple.

    @property
    def base_name(self) -> str:
        """The provider's own name, without the device that tells a second listing from the first."""
        return self.name.removesuffix(f"@{self.device.name}")

    def close(self) -> None:
        if close := getattr(self.provider, "close", None):
            close()


def failure(provider: str, doing: str, nodes: Iterable[object], error: Exception) -> SpliceError:
    """The error that reports a provider's own exception. `nodes` are the names of those concerned."""
    names = list(nodes)
    where = f" {listed(names, 4)}" if names else ""
    if isinstance(error, MemoryError):
        return OutOfMemory(f"Provider {provider!r} failed while {doing}{where}. {memory_text(error)}")
    return ProviderError(f"Provider {provider!r} failed while {doing}{where}: {type(error).__name__}: {error}")


@contextmanager
def blaming(provider: str, doing: str, nodes: Iterable[object] = ()) -> Iterator[None]:
    """Let a provider's bug surface with the provider and the nodes named."""
    try:
        yield
    except SpliceError:
        raise
    except Exception as error:
        raise failure(provider, doing, nodes, error) from error
