"""Devices by name, for tensors that are made outside a session."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from splice.contract import HOST, Device
from splice.errors import InvalidArgument
from splice.plugins.devices_in_use import in_use
from splice.plugins.registry import Registry
from splice.plugins.start import start
from splice.system.wording import listed


def find_device(kind: str | Device, index: int = 0, known: Iterable[Device] = ()) -> Device:
    """The device of that kind and number: one of `known`, or else a started or an installed provider's."""
    if isinstance(kind, Device):
        return kind
    for device in (HOST, *known, *in_use()):
        if device.name in (kind, f"{kind}:{index}"):
            return device
    return _installed(str(kind), index)


@cache
def _installed(name: str, index: int) -> Device:
    registry = Registry()
    kind, numbered = name.partition(":")[0], name if ":" in name else f"{name}:{index}"
    if spec := registry.opener(kind):  # It is asked first, so that no other plugin is imported.
        return start(spec, {"device": numbered}).device
    specs = [listing.spec for listing in registry.listings() if listing.spec]
    devices = {spec.device.name: spec.device for spec in specs}
    if device := devices.get(name) or devices.get(numbered):
        return device
    for spec in specs:
        if kind in spec.device_kinds:
            return start(spec, {"device": numbered}).device
    kinds = dict.fromkeys(
        [*devices, *(each.name for each in in_use()), *(kind for spec in specs for kind in spec.device_kinds)]
    )
    raise InvalidArgument(f"There is no device {name!r}. Use one of {listed(kinds)}.")
