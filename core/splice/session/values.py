"""Tensors that may live on a device, and the ways in which other libraries' tensors come in."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from splice.contract import HOST, Device
from splice.errors import InvalidArgument
from splice.ort.terms.missing import naming_what_it_lacks
from splice.plugins.devices import find_device
from splice.plugins.lineup import blaming
from splice.system.wording import shape_text

_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_PINNED = 1, 2, 3


@naming_what_it_lacks
class OrtValue:
    """A tensor in the host's memory or a device's. It is fed and bound like an array, without a copy.

    `device_type` is "cpu", "cuda", the name of an installed provider's device, or a `Device`.
    """

    def __init__(self, tensor: Any, device: Device = HOST, dtype: np.dtype[Any] | None = None) -> None:
        """Not public: use the static methods."""
        self._tensor, self._device, self._known_dtype = tensor, device, dtype

    @staticmethod
    def ortvalue_from_numpy(
        numpy_obj: NDArray[Any], /, device_type: str | Device = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """On the host it shares the array's memory. On a device it is a copy."""
        if not isinstance(numpy_obj, np.ndarray):
            raise InvalidArgument(f"ortvalue_from_numpy takes a numpy array, but got {type(numpy_obj).__name__}.")
        if (device := find_device(device_type, device_id)) == HOST:
            return OrtValue(numpy_obj)
        array = np.asarray(numpy_obj, numpy_obj.dtype.newbyteorder("="), order="C")
        with blaming(device.name, "uploading a tensor"):
            return OrtValue(device.upload(array), device, array.dtype)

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
        device_type: str | Device = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """Zeros. `element_type` is a numpy type or an ONNX type's number."""
        zeros = np.zeros(_checked_shape(shape), numpy_type(element_type))
        return OrtValue.ortvalue_from_numpy(zeros, device_type, device_id)

    @staticmethod
    def from_dlpack(data: Any, /) -> OrtValue:
        """Share the memory of a torch tensor or of any other object with `__dlpack__`."""
        if not hasattr(data, "__dlpack_device__"):
            raise InvalidArgument(f"from_dlpack takes an object with __dlpack__, but got {type(data).__name__}.")
        torch = sys.modules.get("torch")
        try:
            if torch and isinstance(data, torch.Tensor):
                data = data.detach().resolve_conj().resolve_neg()
                name = str(data.dtype).removeprefix("torch.")
                if data.is_cpu and name.startswith(("bfloat", "float8")):  # numpy's DLPack lacks these.
                    return OrtValue(np.from_dlpack(data.view(getattr(torch, f"int{8 * data.itemsize}"))).view(name))
            kind, index = data.__dlpack_device__()
            if kind in (_DLPACK_CPU, _DLPACK_PINNED):
                return OrtValue(data if isinstance(data, np.ndarray) else np.from_dlpack(data))
            if kind != _DLPACK_CUDA:
                raise BufferError(f"DLPack's device type {int(kind)} is not known")
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidArgument(
                f"The {type(data).__name__} cannot be read through DLPack: {error}. Convert it to a numpy array."
            ) from None
        return _adopted(data, find_device("cuda", index))

    def numpy(self) -> Any:
        """On the host, the array itself. From a device, a copy."""
        with blaming(self._device.name, "downloading a tensor"):
            return self._device.download(self._tensor)

    def shape(self) -> list[int]:
        return list((self._tensor if hasattr(self._tensor, "shape") else self._array()).shape)

    def element_type(self) -> int:
        """ONNX's number for the type."""
        return onnx.helper.np_dtype_to_tensor_dtype(self._dtype())

    def data_type(self) -> str:
        """Such as `tensor(float)`."""
        return f"tensor({onnx.TensorProto.DataType.Name(self.element_type()).lower()})"

    def device_name(self) -> str:
        """Without the device's number: "cpu" or "cuda", say."""
        return self._device.name.partition(":")[0]

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self.shape()) * self._dtype().itemsize

    def has_value(self) -> bool:
        """False for an empty optional."""
        return self._tensor is not None

    def is_tensor(self) -> bool:
        return self._device != HOST or isinstance(self._tensor, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._tensor, list) and all(isinstance(item, np.ndarray) for item in self._tensor)

    def is_sparse_tensor(self) -> bool:
        return False

    def data_ptr(self) -> int:
        return self._array().ctypes.data if self._device == HOST else self._offering("data_ptr")()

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
        return self._offering("__dlpack__")(**options)

    def __dlpack_device__(self) -> Any:
        return self._offering("__dlpack_device__")()

    def __repr__(self) -> str:
        content = f"{self._dtype().name}{shape_text(self.shape())}" if self.is_tensor() else type(self._tensor).__name__
        return f"OrtValue({content} on {self._device.name})"

    @property
    def _ortvalue(self) -> OrtValue:
        """Programs reach through onnxruntime's wrapper by this name."""
        return self

    def _array(self) -> NDArray[Any]:
        if not self.is_tensor():
            raise InvalidArgument(f"{self!r} is not a tensor. Read it with .numpy().")
        return self.numpy()

    def _dtype(self) -> np.dtype[Any]:
        if self._known_dtype is None:
            try:
                self._known_dtype = np.dtype(str(self._tensor.dtype).removeprefix("torch."))
            except (AttributeError, TypeError):
                self._known_dtype = self._array().dtype
        return self._known_dtype

    def _wait(self) -> None:
        if self._device.wait:
            with blaming(self._device.name, "finishing its work"):
                self._device.wait(self._tensor)

    def _offering(self, method: str) -> Any:
        if not hasattr(self._tensor, method):
            raise InvalidArgument(f"Tensors on {self._device.name!r} have no {method}. Copy it with .numpy().")
        self._wait()
        return getattr(self._tensor, method)


def numpy_type(element_type: Any) -> np.dtype[Any]:
    try:
        if isinstance(element_type, int):
            return onnx.helper.tensor_dtype_to_np_dtype(element_type)
        if element_type is not None:
            return np.dtype(element_type)
    except (KeyError, TypeError):
        pass
    raise InvalidArgument(f"element_type must be a numpy type or an ONNX type's number, but is {element_type!r}.")


@dataclass(frozen=True)
class _DeviceMemory:
    __cuda_array_interface__: dict[str, Any]


def at_address(address: int, shape: Sequence[int], element_type: Any, device: Device) -> OrtValue:
    """Memory that the caller owns, and keeps alive for as long as it is bound."""
    dims, dtype = _checked_shape(shape), numpy_type(element_type)
    size = math.prod(dims) * dtype.itemsize
    if not isinstance(address, int) or address < (size > 0) or dtype.kind in "OSU":
        raise InvalidArgument(f"buffer_ptr must be the address of a tensor of numbers, but is {address!r} of {dtype}.")
    if device == HOST:
        return OrtValue(np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype).reshape(dims))
    if dtype.type.__module__ != "numpy":
        raise InvalidArgument(f"A device address cannot be bound as {dtype}. Bind OrtValue.from_dlpack(tensor).")
    interface = {"shape": dims, "typestr": dtype.str, "data": (address, False), "version": 2}
    return _adopted(_DeviceMemory(interface), device)


def _adopted(foreign: Any, device: Device) -> OrtValue:
    if device.adopt is None:
        raise InvalidArgument(f"Device {device.name!r} cannot share another library's memory. Pass a numpy array.")
    with blaming(device.name, "adopting a tensor"):
        return OrtValue(device.adopt(foreign), device)


def _checked_shape(shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, Sequence | np.ndarray) or not all(
        isinstance(n, int | np.integer) and n >= 0 for n in shape
    ):
        raise InvalidArgument(f"shape must be a list of sizes, but is {shape!r}.")
    return tuple(map(int, shape))
