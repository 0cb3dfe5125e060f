"""The devices of the providers that have been started, so that `OrtValue` finds them by name."""

from __future__ import annotations

import weakref

from splice.contract import Device

_devices: weakref.WeakValueDictionary[int, Device] = weakref.WeakValueDictionary()
"""By identity, since each session may have an object of its own for one device, and they end in any order."""


def note_in_use(device: Device) -> Device:
    _devices[id(device)] = device
    return device


def in_use() -> list[Device]:
    """The newest first."""
    return list(_devices.values())[::-1]
