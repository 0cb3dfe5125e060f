"""Constants where kernels read them: on a device, or on the host in memory that no file backs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from splice.contract import Device
from splice.runtime.mapped import file_behind, private, reading
from splice.system.imports import imported

Found = TypeVar("Found")
Weights = Mapping[str, Mapping[str, int]]
"""The bytes of weights, by device and hash."""


class Resident:
    """A constant on a device. It stays there for as long as something holds this."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor


class _ByArray(Generic[Found]):
    """What a function gives for each array, kept for as long as the array lives."""

    def __init__(self, function: Callable[[NDArray[Any]], Found]) -> None:
        self._function = function
        self._found: dict[int, tuple[weakref.ref[Any], Found]] = {}

    def __call__(self, array: NDArray[Any]) -> Found:
        key, owner = id(array), weakref.ref(self)

        def forget(_: object) -> None:
            if known := owner():
                known._found.pop(key, None)

        if key not in self._found:
            self._found[key] = weakref.ref(array, forget), self._function(array)
        return self._found[key][1]


class Uploads:
    """One session's copies of constants, which all its plans share.

    On a device they go by their content, since each plan folds its constants anew.
    """

    def __init__(self) -> None:
        self.digest = _ByArray(digest_of)
        self._private = _ByArray(private)
        self._resident: weakref.WeakValueDictionary[tuple[Device, str], Resident] = weakref.WeakValueDictionary()
        self._held: weakref.WeakKeyDictionary[object, Weights] = weakref.WeakKeyDictionary()

    def on_host(self, constant: NDArray[Any]) -> NDArray[Any]:
        return constant if file_behind(constant) is None else self._private(constant)

    def on_device(self, constant: NDArray[Any], device: Device) -> Resident:
        key = device, self.digest(constant)
        if (resident := self._resident.get(key)) is None:
            resident = self._resident[key] = Resident(device.upload(private(constant)))
        return resident

    def hold(self, owner: object, weights: Weights) -> None:
        """Count these weights against their devices' capacities, for as long as the owner lives."""
        if weights:
            self._held[owner] = weights

    def held(self, device: Device) -> dict[str, int]:
        """The bytes of each weight that counts against the device's capacity."""
        return {key: size for each in list(self._held.values()) for key, size in each.get(device.name, {}).items()}

    def has_room(self, weights: Weights, device: Device) -> bool:
        together = {**self.held(device), **weights.get(device.name, {})}
        return device.capacity is None or sum(together.values()) <= device.capacity


def digest_of(constant: NDArray[Any]) -> str:
    """A hash of the array's type, shape and elements."""
    with reading(constant):
        if constant.dtype.kind in "OT":
            elements: Any = repr(constant.tolist()).encode()
        else:
            elements = np.ascontiguousarray(constant).reshape(-1).view(np.uint8).data
        return imported("splice.system.hashing").digest_of_pieces(
            [f"{constant.dtype} {constant.shape} ".encode(), elements]
        )
