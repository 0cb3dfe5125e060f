"""The providers of one session, started and in order of priority."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from onnx_ir import Node

from splice.contract import Device, Provider, ProviderSpec
from splice.errors import InvalidArgument, OutOfMemory, PluginError, ProviderError, SpliceError
from splice.options import Request
from splice.plugins.registry import FALLBACK, Registry, spec_problem
from splice.system.locks import Lock
from splice.system.wording import listed, memory_text, suggestion


@dataclass(frozen=True)
class Member:
    name: str
    provider: Provider
    device: Device
    turn: AbstractContextManager[Any] | None
    """Held while one of its kernels runs, unless it is reentrant. A kernel may run a body that holds another."""

    def close(self) -> None:
        if close := getattr(self.provider, "close", None):
            close()


def close_all(members: Sequence[Member]) -> None:
    for member in members:
        member.close()


def failure(provider: str, doing: str, nodes: Sequence[Node], error: Exception) -> SpliceError:
    where = f" {listed((node.name for node in nodes), 4)}" if nodes else ""
    if isinstance(error, MemoryError):
        return OutOfMemory(f"Provider {provider!r} failed while {doing}{where}. {memory_text(error)}")
    return ProviderError(f"Provider {provider!r} failed while {doing}{where}: {type(error).__name__}: {error}")


@contextmanager
def blaming(provider: str, doing: str, nodes: Sequence[Node] = ()) -> Iterator[None]:
    """Let a provider's bug surface with the provider and the nodes named."""
    try:
        yield
    except SpliceError:
        raise
    except Exception as error:
        raise failure(provider, doing, nodes, error) from error


def resolve(registry: Registry, request: Request) -> tuple[ProviderSpec, dict[str, Any]]:
    """The spec, and the options of the plugins file with the request's laid over them."""
    wanted, options = request
    if isinstance(wanted, ProviderSpec):
        return wanted, options
    if not isinstance(wanted, str):
        raise InvalidArgument(f"A provider is given by its name or its ProviderSpec, but got {wanted!r}.")
    entry = registry.config.entries.get(wanted)
    return registry.find(wanted), {**(entry.options if entry else {}), **options}


def start_lineup(registry: Registry, requests: Sequence[Request], allow_fallback: bool) -> list[Member]:
    """One member for each request, and then the fallback if it was not among them."""
    requests = requests or [(name, {}) for name in registry.config.order if allow_fallback or name != FALLBACK]
    chosen = [resolve(registry, request) for request in requests]
    if allow_fallback and registry.is_enabled(FALLBACK) and all(spec.name != FALLBACK for spec, _ in chosen):
        chosen.append(resolve(registry, (FALLBACK, {})))
    members: list[Member] = []
    try:
        seen: dict[str, list[Device]] = {}
        for spec, options in chosen:
            members.append(member := start(spec, options))
            if member.device in (devices := seen.setdefault(spec.name, [])):
                raise InvalidArgument(f"Provider {spec.name!r} is listed twice. List it once for each device.")
            if devices:
                members[-1] = replace(member, name=f"{spec.name}@{member.device.name}")
            devices.append(member.device)
    except BaseException:
        close_all(members)
        raise
    return members


def start(spec: ProviderSpec, options: dict[str, Any]) -> Member:
    if problem := spec_problem(spec):
        raise PluginError(f"Provider {spec.name!r} is unavailable: {problem}")
    signature = inspect.signature(spec.create)
    try:
        signature.bind(**options)
    except TypeError as error:
        hints = "".join(suggestion(key, signature.parameters) for key in options if key not in signature.parameters)
        raise InvalidArgument(
            f"Provider {spec.name!r} {error}.{hints} Its options are: {listed(signature.parameters)}."
        ) from None
    with blaming(spec.name, "starting"):
        provider = spec.create(**options)
    if not all(callable(getattr(provider, method, None)) for method in ("claim", "compile")):
        raise PluginError(f"Provider {spec.name!r} lacks claim or compile: its `create` returned {provider!r}.")
    device = getattr(provider, "device", None)
    turn = None if spec.reentrant else Lock()
    return Member(spec.name, provider, device if isinstance(device, Device) else spec.device, turn)
