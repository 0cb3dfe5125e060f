"""Constants where kernels read them: on a device, or on the host in memory that no file backs."""

from __future__ import annotations

import weakref
from typing import Any

from numpy.typing import NDArray

from splice.contract import HOST, Device
from splice.runtime.mapped import file_behind, private


class Uploads:
    """One session's copies of constants. All its plans share a weight's copy, which lives as long as the weight."""

    def __init__(self) -> None:
        self._copies: dict[tuple[int, Device], tuple[weakref.ref[Any], Any]] = {}

    def of(self, constant: NDArray[Any], device: Device) -> Any:
        if device == HOST and file_behind(constant) is None:
            return constant
        key, owner = (id(constant), device), weakref.ref(self)

        def forget(_: object) -> None:
            if uploads := owner():
                uploads._copies.pop(key, None)

        if key not in self._copies:
            self._copies[key] = weakref.ref(constant, forget), device.upload(private(constant))
        return self._copies[key][1]
