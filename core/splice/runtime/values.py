"""A tensor together with the device that holds it, and the way in for other libraries' tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice.contract import HOST, Device
from splice.errors import InvalidArgument
from splice.ort.terms.errors import Misuse
from splice.ort.terms.sparse import SparseTensor
from splice.runtime.members import blaming
from splice.system.imports import imported
from splice.system.wording import shape_text

FindDevice = Callable[[str, int], Device]
"""Gives the device of a kind, such as "cuda", and a number."""

_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_PINNED = 1, 2, 3


class DeviceValue:
    """A value in the host's memory or a device's. Users meet it as `OrtValue`."""

    _known_shape: tuple[int, ...] | None = None
    """That of a device's tensor which does not tell it, once it has been seen on the host."""

    def __init__(self, tensor: Any, device: Device = HOST, dtype: np.dtype[Any] | None = None) -> None:
        """Not public: use the static methods."""
        self._tensor, self._device, self._known_dtype = tensor, device, dtype

    def numpy(self) -> Any:
        """The value on the host: the array itself if it lies there, and else a copy."""
        if isinstance(self._tensor, SparseTensor):
            raise Misuse(f"{self!r} is sparse. Read it with .as_sparse_tensor().")
        try:
            return self._device.download(self._tensor)
        except Exception:
            with blaming(self._device.name, "downloading a tensor"):
                raise

    def shape(self) -> list[int]:
        """The tensor's dimensions."""
        if isinstance(self._tensor, SparseTensor):
            return self._tensor.dense_shape()
        if hasattr(self._tensor, "shape"):
            return list(self._tensor.shape)
        if self._known_shape is None:
            self._known_shape = self._array().shape
        return list(self._known_shape)

    def is_tensor(self) -> bool:
        """Whether it is a tensor, and not a sparse one, a sequence, a map or an empty optional."""
        return self._device != HOST or isinstance(self._tensor, np.ndarray)

    def __repr__(self) -> str:
        content = f"{self._dtype().name}{shape_text(self.shape())}" if self.is_tensor() else type(self._tensor).__name__
        return f"OrtValue({content} on {self._device.name})"

    def _array(self) -> NDArray[Any]:
        if not self.is_tensor():
            reader = "as_sparse_tensor" if isinstance(self._tensor, SparseTensor) else "numpy"
            raise Misuse(f"{self!r} is not a tensor. Read it with .{reader}().")
        return self.numpy()

    def _dtype(self) -> np.dtype[Any]:
        if self._known_dtype is None:
            try:
                self._known_dtype = _numpy_type(self._tensor.dtype)
            except (AttributeError, TypeError):
                self._known_dtype = self._array().dtype
        return self._known_dtype

    def _wait(self) -> None:
        try:
            if self._device.wait:
                self._device.wait(self._tensor)
        except Exception:
            with blaming(self._device.name, "finishing its work"):
                raise


class _Capsule:
    """A bare DLPack capsule, as an object that offers it. numpy refuses one that is not in the host's memory."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> object:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, 0


class _Writable:
    """An array's memory, without its flag. numpy takes a capsule that has no such flag for read-only, and it is not."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array
        self.__array_interface__ = {**array.__array_interface__, "data": (array.ctypes.data, False)}


def share_dlpack(data: Any, find_device: FindDevice) -> tuple[Any, Device]:
    """A tensor that shares the memory of an object with `__dlpack__`, and its device."""
    unflagged = type(data).__name__ == "PyCapsule" and '"dltensor"' in repr(data)
    if type(data).__name__ == "PyCapsule":
        data = _Capsule(data)
    if not hasattr(data, "__dlpack_device__"):
        raise InvalidArgument(f"from_dlpack takes an object with __dlpack__, but got {type(data).__name__}.")
    torch = sys.modules.get("torch")
    try:
        if torch and isinstance(data, torch.Tensor):
            data = data.detach().resolve_conj().resolve_neg()
            if data.is_cpu and str(data.dtype).startswith(
                ("torch.bfloat", "torch.float8")
            ):  # numpy's DLPack lacks these.
                bits = data.view(getattr(torch, f"int{8 * data.itemsize}"))
                return np.from_dlpack(bits).view(_numpy_type(data.dtype)), HOST
        if unflagged:
            return np.asarray(_Writable(np.from_dlpack(data))), HOST
        kind, index = data.__dlpack_device__()
        if kind in (_DLPACK_CPU, _DLPACK_PINNED):
            return data if isinstance(data, np.ndarray) else np.from_dlpack(data), HOST
        if kind != _DLPACK_CUDA:
            raise BufferError(f"DLPack's device type {int(kind)} is not known")
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgument(
            f"The {type(data).__name__} cannot be read through DLPack: {error}. Convert it to a numpy array."
        ) from None
    device = find_device("cuda", index)
    return adopt(data, device), device


def adopt(foreign: Any, device: Device) -> Any:
    """The device's own tensor on memory that another library holds there."""
    if device.adopt is None:
        raise InvalidArgument(f"Device {device.name!r} cannot share another library's memory. Pass a numpy array.")
    with blaming(device.name, "adopting a tensor"):
        return device.adopt(foreign)


def _numpy_type(foreign: object) -> np.dtype[Any]:
    """numpy's type of the same name as another library's."""
    name = str(foreign).removeprefix("torch.")
    if name not in np.sctypeDict:
        imported("ml_dtypes")  # It teaches numpy such names as bfloat16.
    return np.dtype(name)
