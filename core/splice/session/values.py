"""`OrtValue`: a tensor that may live on a device."""

from __future__ import annotations

import ctypes
import math
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice.contract import HOST, Device
from splice.errors import InvalidArgument
from splice.ort.terms.devices import OrtDevice, OrtMemoryInfo, place_of
from splice.ort.terms.errors import Misuse
from splice.ort.terms.session import ValueExtras
from splice.ort.terms.sparse import SparseTensor
from splice.plugins.devices import find_device
from splice.runtime.members import blaming
from splice.runtime.values import DeviceValue, adopt, share_dlpack
from splice.system.imports import imported


class OrtValue(DeviceValue, ValueExtras):
    """A tensor in the host's memory or a device's. It is fed and bound like an array, without a copy.

    `device_type` is "cpu", "cuda", the name of an installed provider's device, a `Device` or an `OrtDevice`.
    """

    @staticmethod
    def ortvalue_from_numpy(
        numpy_obj: NDArray[Any],
        /,
        device_type: str | Device | OrtDevice = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """The array as a value. On the host it shares the array's memory, and on a device it is a copy."""
        if not isinstance(numpy_obj, np.ndarray):
            raise InvalidArgument(f"ortvalue_from_numpy takes a numpy array, but got {type(numpy_obj).__name__}.")
        if (device := find_device(*place_of(device_type, device_id, vendor_id))) == HOST:
            return OrtValue(numpy_obj)
        array = np.asarray(numpy_obj, numpy_obj.dtype.newbyteorder("="), order="C")
        with blaming(device.name, "uploading a tensor"):
            value = OrtValue(device.upload(array), device, array.dtype)
        value._known_shape = array.shape
        return value

    @staticmethod
    def ortvalue_from_numpy_with_onnx_type(data: NDArray[Any], /, onnx_element_type: int) -> OrtValue:
        """The array's bits as another type of the same width, such as uint16 as bfloat16."""
        dtype = numpy_type(onnx_element_type)
        if not isinstance(data, np.ndarray) or data.itemsize != dtype.itemsize or "O" in (data.dtype.kind, dtype.kind):
            raise InvalidArgument(f"Only an array of {dtype.itemsize}-byte numbers can be read as {dtype}.")
        return OrtValue(data.view(dtype))

    @staticmethod
    def ortvalue_from_shape_and_type(
        shape: Sequence[int],
        element_type: Any,
        device_type: str | Device | OrtDevice = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        """A tensor of zeros. `element_type` is a numpy type or an ONNX type's number.

        `memory_info` names the device in place of the three arguments before it.
        """
        if memory_info is not None:
            if not isinstance(memory_info, OrtMemoryInfo):
                raise InvalidArgument(f"memory_info must be an OrtMemoryInfo, but is {memory_info!r}.")
            if (device_type, device_id, vendor_id) != ("cpu", 0, -1):
                warnings.warn("memory_info names the device, so the other arguments for it are ignored.", stacklevel=2)
            (device_type, device_id), vendor_id = memory_info._place(), -1
        zeros = np.zeros(_checked_shape(shape), numpy_type(element_type))
        return OrtValue.ortvalue_from_numpy(zeros, device_type, device_id, vendor_id)

    @staticmethod
    def ort_value_from_sparse_tensor(sparse_tensor: SparseTensor) -> OrtValue:
        """The sparse tensor as a value, without a copy."""
        if not isinstance(sparse_tensor, SparseTensor):
            raise InvalidArgument(f"A SparseTensor is needed, but got {type(sparse_tensor).__name__}.")
        return OrtValue(sparse_tensor)

    @staticmethod
    def from_dlpack(data: Any, /) -> OrtValue:
        """Share the memory of a torch tensor or of any other object with `__dlpack__`."""
        return OrtValue(*share_dlpack(data, find_device))

    def element_type(self) -> int:
        """ONNX's number for the type of the elements."""
        if self.is_sparse_tensor():
            return OrtValue(self._tensor.values()).element_type()
        if self.is_tensor_sequence() and self._tensor:
            return OrtValue(self._tensor[0]).element_type()
        return imported("onnx").helper.np_dtype_to_tensor_dtype(self._dtype())

    def data_type(self) -> str:
        """The type in words, such as `tensor(float)`."""
        text = f"tensor({imported('onnx').TensorProto.DataType.Name(self.element_type()).lower()})"
        if self.is_sparse_tensor():
            return f"sparse_{text}"
        return f"seq({text})" if self.is_tensor_sequence() else text

    def device_name(self) -> str:
        """The kind of device, without its number: "cpu" or "cuda", say."""
        return self._device.name.partition(":")[0]

    def tensor_size_in_bytes(self) -> int:
        """The bytes that the elements take."""
        return math.prod(self.shape()) * self._dtype().itemsize

    def has_value(self) -> bool:
        """Whether it holds something. An empty optional does not."""
        return self._tensor is not None

    def is_tensor_sequence(self) -> bool:
        """Whether it is a list of tensors."""
        return isinstance(self._tensor, list) and all(isinstance(item, np.ndarray) for item in self._tensor)

    def is_sparse_tensor(self) -> bool:
        """Whether it holds a SparseTensor."""
        return isinstance(self._tensor, SparseTensor)

    def as_sparse_tensor(self) -> SparseTensor:
        """The SparseTensor that it holds."""
        if not self.is_sparse_tensor():
            raise Misuse(f"{self!r} is not a sparse tensor. Read it with .numpy().")
        return self._tensor

    def data_ptr(self) -> int:
        """The address of the first element, on its device. An array with gaps is first replaced by a copy without."""
        if self._device != HOST:
            return self._offering("data_ptr")()
        if not self._array().flags.c_contiguous:
            self._tensor = self._tensor.copy()
        return self._tensor.ctypes.data

    def update_inplace(self, data: NDArray[Any] | OrtValue) -> None:
        """Overwrite the elements with others of the same shape and type."""
        source = data if isinstance(data, OrtValue) else OrtValue(np.asarray(data))
        if (source.shape(), source._dtype()) != (self.shape(), self._dtype()):
            raise InvalidArgument(f"{self!r} cannot take the elements of {source!r}. Match its shape and type.")
        if self._device == HOST and not self._tensor.flags.writeable:
            raise InvalidArgument("The OrtValue shares a read-only array. Make it from a writable one.")
        source._wait()
        with blaming(self._device.name, "updating a tensor"):
            tensor = source._tensor if source._device == self._device else self._device.upload(source.numpy())
            if hasattr(self._tensor, "__setitem__"):
                self._tensor[...] = tensor
            else:  # Nothing outside can point into an opaque tensor, so replacing it is the same.
                self._tensor = self._device.upload(source.numpy()) if tensor is source._tensor else tensor

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self._array(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        if isinstance(self._tensor, np.ndarray):
            return _exportable(self._tensor).__dlpack__(**options)
        return self._offering("__dlpack__")(**options)

    def __dlpack_device__(self) -> Any:
        return self._offering("__dlpack_device__")()

    def _offering(self, method: str) -> Any:
        if not hasattr(self._tensor, method):
            raise InvalidArgument(f"Tensors on {self._device.name!r} have no {method}. Copy it with .numpy().")
        self._wait()
        return getattr(self._tensor, method)


def write_output(name: str, target: OrtValue, result: OrtValue) -> None:
    """Copy a run's result into the value to which that output is bound."""
    try:
        target.update_inplace(result)
    except InvalidArgument as error:
        raise InvalidArgument(f"Output {name!r} was not written. {error}") from None


def _exportable(array: NDArray[Any]) -> Any:
    """The array as something whose DLPack capsule other libraries can take."""
    if min(array.strides, default=0) < 0:  # torch aborts the process on these.
        array = array.copy()
    torch = sys.modules.get("torch")
    if torch and array.flags.writeable and array.dtype.name.startswith(("bfloat", "float8")):  # numpy exports neither.
        bits = torch.from_numpy(array.view(f"int{8 * array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name)) if hasattr(torch, array.dtype.name) else array
    return array


def numpy_type(element_type: Any) -> np.dtype[Any]:
    try:
        if isinstance(element_type, int):
            return imported("onnx").helper.tensor_dtype_to_np_dtype(element_type)
        if element_type is not None:
            return np.dtype(element_type)
    except (KeyError, TypeError):
        pass
    raise InvalidArgument(f"element_type must be a numpy type or an ONNX type's number, but is {element_type!r}.")


@dataclass(frozen=True)
class _DeviceMemory:
    __cuda_array_interface__: dict[str, Any]
    owner: object


def at_address(address: int, shape: Sequence[int], element_type: Any, device: Device, owner: object = None) -> OrtValue:
    """A value on another's memory. It keeps `owner` alive; without one, the caller keeps the memory."""
    dims, dtype = _checked_shape(shape), numpy_type(element_type)
    size = math.prod(dims) * dtype.itemsize
    lowest = 1 if size else 0  # Only an empty tensor may be at the null address.
    if not isinstance(address, int) or address < lowest or dtype.kind in "OSU":
        raise InvalidArgument(f"buffer_ptr must be the address of a tensor of numbers, but is {address!r} of {dtype}.")
    if device == HOST:
        memory: Any = (ctypes.c_char * size).from_address(address)
        memory.owner = owner
        return OrtValue(np.frombuffer(memoryview(memory), dtype).reshape(dims))
    if dtype.type.__module__ != "numpy":
        raise InvalidArgument(f"A device address cannot be bound as {dtype}. Bind OrtValue.from_dlpack(tensor).")
    interface = {"shape": dims, "typestr": dtype.str, "data": (address, False), "version": 2}
    return OrtValue(adopt(_DeviceMemory(interface, owner), device), device)


def _checked_shape(shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, Sequence | np.ndarray) or not all(
        isinstance(n, int | np.integer) and n >= 0 for n in shape
    ):
        raise InvalidArgument(f"shape must be a list of sizes, but is {shape!r}.")
    return tuple(map(int, shape))
