"""Inputs and outputs that stay where they are between runs."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from splice.contract import HOST, Device
from splice.errors import InvalidArgument
from splice.ort.terms.devices import OrtDevice, place_of
from splice.ort.terms.session import BindingExtras, NativeSession, taking_an_ort_device
from splice.plugins.devices import find_device
from splice.runtime.engine import Engine
from splice.session.in_place import WRITTEN, InPlace
from splice.session.on_device import OnDevice, lies_on_device
from splice.session.values import OrtValue, at_address, write_output
from splice.session.vector import OrtValueVector


class IOBinding(BindingExtras):
    """Inputs and outputs for `session.run_with_iobinding`, from `session.io_binding()`. For one thread at a time."""

    def __init__(self, session: Any) -> None:
        self._session = session._session if isinstance(session, NativeSession) else session
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Device | OrtValue] = {}
        self._results: list[OrtValue] | None = None
        self._in_place: InPlace | None = None
        self._on_device: OnDevice | None = None
        self._uses_device = False
        """Whether anything has been bound on a device."""

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """Bind anything that `run` takes as a feed. Each run reads it anew."""
        self._session._open().engine.feeds.check_one(name, arr_on_cpu)
        if self._in_place and (name in self._in_place.buffers or isinstance(arr_on_cpu, OrtValue)):
            self._in_place = None
        if self._on_device and self._on_device.is_changed_by(name, arr_on_cpu):
            self._on_device = None
        self._uses_device = self._uses_device or lies_on_device(arr_on_cpu)
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Bind a value, on whichever device it lies."""
        self.bind_cpu_input(name, _required(ortvalue))

    @taking_an_ort_device
    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        """Bind memory by its address. The caller keeps it alive."""
        self.bind_cpu_input(name, at_address(buffer_ptr, shape, element_type, self._device(device_type, device_id)))

    @taking_an_ort_device
    def bind_output(
        self,
        name: str,
        device_type: str | Device = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Have each run leave a new tensor on the device; or, given `buffer_ptr`, write into that memory."""
        device = self._device(device_type, device_id)
        if buffer_ptr is not None and shape is None:
            raise InvalidArgument("buffer_ptr needs element_type and shape as well.")
        self._bind(name, device if buffer_ptr is None else at_address(buffer_ptr, shape or (), element_type, device))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Have each run write into the value, which must have the result's shape and type.

        If it is bound as an input too, as a decoder's cache is, a provider may write only what changes.
        """
        self._bind(name, _required(ortvalue))

    def get_outputs(self) -> OrtValueVector:
        """The last run's results, in the order in which they were bound."""
        if self._results is None:
            raise InvalidArgument("There are no outputs yet. Bind them, and call session.run_with_iobinding.")
        return OrtValueVector(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Copies of the last run's results, on the host."""
        return [copy.copy(value._tensor) if value._device == HOST else value.numpy() for value in self.get_outputs()]

    def synchronize_inputs(self) -> None:
        """Wait until their devices have computed the bound inputs."""
        for value in self._inputs.values():
            if isinstance(value, OrtValue):
                value._wait()

    def synchronize_outputs(self) -> None:
        """Wait until the device has computed the results, and raise what went wrong there."""
        for value in self._results or ():
            value._wait()

    def clear_binding_inputs(self) -> None:
        """Forget the bound inputs."""
        self._inputs, self._in_place, self._on_device = {}, None, None

    def clear_binding_outputs(self) -> None:
        """Forget the bound outputs, and the last run's results."""
        self._outputs, self._results, self._in_place, self._on_device = {}, None, None, None

    def _device(self, kind: str | Device | OrtDevice, index: int = 0, vendor_id: int = -1) -> Device:
        own = (member.device for member in self._session._open().lineup.members)
        return find_device(*place_of(kind, index, vendor_id), own)

    def _bind(self, name: str, target: Device | OrtValue) -> None:
        self._session._open().engine.check_tensor_name(name)
        if self._outputs.get(name) is not target or isinstance(target, OrtValue):
            self._outputs[name], self._in_place, self._on_device = target, None, None
        self._uses_device = self._uses_device or (target if isinstance(target, Device) else target._device) != HOST

    def _run(self, engine: Engine, feeds: Mapping[str, Any]) -> None:
        if not self._outputs:
            raise InvalidArgument("No output is bound. Call bind_output for each that you need.")
        if self._uses_device and (results := self._run_on_device(engine, feeds)):
            self._results = results
            return
        results = self._run_in_place(engine, feeds) or self._run_apart(engine, feeds)
        for i, (name, target) in enumerate(self._outputs.items()):
            if isinstance(target, OrtValue):
                if results[i] is not WRITTEN:
                    write_output(name, target, results[i])
                results[i] = target
        self._results = results

    def _run_on_device(self, engine: Engine, feeds: Mapping[str, Any]) -> list[OrtValue] | None:
        if self._on_device is None or not self._on_device.serves(engine):
            self._on_device = OnDevice(engine, self._inputs, self._outputs)
        return self._on_device.run(engine, feeds)

    def _run_in_place(self, engine: Engine, feeds: Mapping[str, Any]) -> list[Any] | None:
        if not any(isinstance(target, OrtValue) for target in self._outputs.values()):
            return None
        if self._in_place is None or not self._in_place.serves(engine):
            self._in_place = InPlace(engine, self._inputs, self._outputs)
        tensors = self._in_place.run(feeds)
        return tensors and [each if each is WRITTEN else OrtValue(each) for each in tensors]

    def _run_apart(self, engine: Engine, feeds: Mapping[str, Any]) -> list[Any]:
        devices = {name: to if isinstance(to, Device) else to._device for name, to in self._outputs.items()}
        types = {port.name: port.dtype for port in engine.outputs}
        tensors = engine.run_to(devices, feeds)
        return [
            OrtValue(tensor) if device == HOST else OrtValue(tensor, device, types.get(name))
            for (name, device), tensor in zip(devices.items(), tensors, strict=True)
        ]


def _required(value: Any) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise InvalidArgument(f"An OrtValue is needed, but got {type(value).__name__}. Use ortvalue_from_numpy.")
    return value
