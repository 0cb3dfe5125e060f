"""Devices by name, for tensors that are made outside a session."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from splice.contract import HOST, Device
from splice.errors import InvalidArgument
from splice.plugins.lineup import start
from splice.plugins.registry import Registry
from splice.system.wording import listed

GPU_PROVIDER = "torch"


def find_device(kind: str | Device, index: int = 0, known: Iterable[Device] = ()) -> Device:
    """Among `known` devices first, and then among those of the installed providers."""
    if isinstance(kind, Device):
        return kind
    for device in (HOST, *known):
        if device.name in (kind, f"{kind}:{index}"):
            return device
    return _installed(str(kind), index)


@cache
def _installed(kind: str, index: int) -> Device:
    registry = Registry()
    if kind.partition(":")[0] == "cuda":
        return start(registry.find(GPU_PROVIDER), {"device": kind if ":" in kind else f"cuda:{index}"}).device
    devices = {listing.spec.device.name: listing.spec.device for listing in registry.listings() if listing.spec}
    if device := devices.get(kind) or devices.get(f"{kind}:{index}"):
        return device
    raise InvalidArgument(f"There is no device {kind!r}. Use one of {listed([*devices, 'cuda'])}.")
