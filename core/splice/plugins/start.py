"""Start one provider."""

from __future__ import annotations

import inspect
from numbers import Real
from typing import Any

from splice.contract import PRECISIONS, Device, ProviderSpec
from splice.errors import InvalidArgument, PluginError
from splice.options import Request
from splice.plugins.devices_in_use import note_in_use
from splice.plugins.registry import Registry, spec_problem
from splice.runtime.members import Member, blaming
from splice.system.locks import ForkSafeLock
from splice.system.wording import listed, suggestion


def resolve(registry: Registry, request: Request) -> tuple[ProviderSpec, dict[str, Any]]:
    """The spec, and the options of the plugins file with the request's laid over them."""
    wanted, options = request
    if isinstance(wanted, ProviderSpec):
        return wanted, options
    if not isinstance(wanted, str):
        raise InvalidArgument(f"A provider is given by its name or its ProviderSpec, but got {wanted!r}.")
    return registry.find(wanted), registry.options(wanted) | options


def start(spec: ProviderSpec, options: dict[str, Any]) -> Member:
    """Create the provider, once its options are known to fit."""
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
    device = note_in_use(device if isinstance(device, Device) else spec.device)
    if not (device.capacity is None or (isinstance(device.capacity, Real) and float(device.capacity) >= 0)):
        raise PluginError(f"The capacity of device {device.name!r} must be a number of bytes, not {device.capacity!r}.")
    turn = None if spec.reentrant else ForkSafeLock()
    precision = options.get("precision", spec.precision)
    lowered = precision if isinstance(precision, str) and precision in PRECISIONS else None
    return Member(spec.name, provider, device, turn, options, spec.static_shapes, lowered, spec.preview)
