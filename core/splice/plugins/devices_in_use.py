"""The devices of the providers that have been started, so that `OrtValue` finds them by name."""

from __future__ import annotations

import weakref

from splice.contract import Device

_devices: weakref.WeakValueDictionary[str, Device] = weakref.WeakValueDictionary()


def note_in_use(device: Device) -> Device:
    _devices[device.name] = device
    return device


def in_use() -> list[Device]:
    return list(_devices.values())
