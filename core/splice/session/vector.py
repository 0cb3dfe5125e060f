"""`OrtValueVector`: the values of a run, as a list."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from splice.errors import InvalidArgument
from splice.ort.terms.devices import OrtDevice, place_of
from splice.plugins.devices import find_device
from splice.session.values import OrtValue, at_address


class OrtValueVector(list[OrtValue]):
    """A list of OrtValues, with the methods of onnxruntime's class of this name."""

    def push_back(self, value: Any, /) -> None:
        """Append an OrtValue, or share the memory of a DLPack capsule or of an object with `__dlpack__`."""
        self.append(value if isinstance(value, OrtValue) else OrtValue.from_dlpack(value))

    def push_back_batch(
        self,
        owners: Sequence[Any],
        addresses: Sequence[int],
        element_types: Sequence[Any],
        shapes: Sequence[Sequence[int]],
        devices: Sequence[OrtDevice],
        /,
    ) -> None:
        """Append tensors by their addresses. Each value keeps its owner, such as a torch tensor, alive."""
        if len({len(each) for each in (owners, addresses, element_types, shapes, devices)}) > 1:
            raise InvalidArgument("The five lists of push_back_batch differ in length. Give each an item per tensor.")
        self += [
            at_address(address, shape, element_type, find_device(*place_of(device)), owner)
            for owner, address, element_type, shape, device in zip(
                owners, addresses, element_types, shapes, devices, strict=True
            )
        ]

    def element_type_at(self, idx: int) -> int:
        """ONNX's number for the type of one value."""
        return self[idx].element_type()

    def dlpack_at(self, idx: int) -> Any:
        """One value as a DLPack capsule."""
        return self[idx].to_dlpack()

    def to_dlpacks(self, to_tensor: Callable[[Any], Any] | None) -> list[Any]:
        """A DLPack capsule for each value, or what `to_tensor` makes of it."""
        capsules = [value.to_dlpack() for value in self]
        return capsules if to_tensor is None else list(map(to_tensor, capsules))

    def reserve(self, size: int, /) -> None:
        """Does nothing: a list manages its own room."""

    def shrink_to_fit(self) -> None:
        """Does nothing, like `reserve`."""
