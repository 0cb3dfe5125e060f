"""onnxruntime's descriptions of devices and their memory, and the names that Splice has for those devices."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

from splice.contract import HOST, Device
from splice.errors import InvalidArgument


class OrtAllocatorType(enum.IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(enum.IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = CPU = -1
    DEFAULT = 0


class OrtDeviceMemoryType(enum.IntEnum):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtMemoryInfoDeviceType(enum.IntEnum):
    CPU = 0
    GPU = 1
    FPGA = 2
    NPU = 3


class OrtDeviceVendorId(enum.IntEnum):
    """The vendors' PCI numbers."""

    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


_Type, _Vendor, _Memory = OrtMemoryInfoDeviceType, OrtDeviceVendorId, OrtDeviceMemoryType
_DIRECT_ML = 4  # An older type, which now stands for a GPU of Microsoft's.

_KINDS: dict[str, tuple[int, int]] = {  # A type and a vendor. Of two names for the same pair, the first is Splice's.
    "cpu": (_Type.CPU, _Vendor.NONE),
    "cuda": (_Type.GPU, _Vendor.NVIDIA),
    "gpu": (_Type.GPU, _Vendor.NONE),
    "webgpu": (_Type.GPU, _Vendor.NONE),
    "dml": (_Type.GPU, _Vendor.MICROSOFT),
    "npu": (_Type.NPU, _Vendor.NONE),
    "cann": (_Type.NPU, _Vendor.HUAWEI),
}
_ALLOCATORS: dict[str, tuple[int, int, int]] = {  # A type, a kind of memory and a vendor.
    "Cpu": (_Type.CPU, _Memory.DEFAULT, _Vendor.NONE),
    "Cuda": (_Type.GPU, _Memory.DEFAULT, _Vendor.NVIDIA),
    "CudaPinned": (_Type.GPU, _Memory.HOST_ACCESSIBLE, _Vendor.NVIDIA),
    "Hip": (_Type.GPU, _Memory.DEFAULT, _Vendor.AMD),
    "HipPinned": (_Type.GPU, _Memory.HOST_ACCESSIBLE, _Vendor.AMD),
    "DML": (_Type.GPU, _Memory.DEFAULT, _Vendor.MICROSOFT),
    "OpenVINO_GPU": (_Type.GPU, _Memory.DEFAULT, _Vendor.INTEL),
    "WebGPU_Buf": (_Type.GPU, _Memory.DEFAULT, _Vendor.NONE),
}


class OrtDevice:
    """Describes a device, without opening it. Make one with `OrtDevice.make("cuda", 0)`.

    It stands for onnxruntime's native class too, whose arguments are a type, a kind of memory, optionally a vendor,
    and the device's number.
    """

    def __init__(self, *numbers: Any) -> None:
        match numbers:
            case [OrtDevice() as other]:
                vars(self).update(vars(other))
                return
            case [Integral(), Integral(), Integral()]:
                numbers = (*numbers[:2], _Vendor.NONE, numbers[2])
            case [Integral(), Integral(), Integral(), Integral()]:
                pass
            case _:
                raise InvalidArgument(f"{numbers!r} does not describe a device. Use OrtDevice.make('cpu', 0).")
        self._type, self._memory, self._vendor, self._index = map(int, numbers)
        if self._type == _DIRECT_ML:
            self._type, self._vendor = map(int, _KINDS["dml"])

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        """The device of that kind and number. "gpu" with NVIDIA's `vendor_id` is the same as "cuda"."""
        if ort_device_name not in _KINDS:
            raise InvalidArgument(f"There is no kind of device {ort_device_name!r}. Use one of {list(_KINDS)}.")
        device_type, usual_vendor = _KINDS[ort_device_name]
        return OrtDevice(device_type, _Memory.DEFAULT, usual_vendor if vendor_id < 0 else vendor_id, device_id)

    def device_id(self) -> int:
        """Its number among the devices of its kind."""
        return self._index

    def device_type(self) -> int:
        """One of `OrtMemoryInfoDeviceType`."""
        return self._type

    def device_vendor_id(self) -> int:
        """The vendor's PCI number, as in `OrtDeviceVendorId`."""
        return self._vendor

    def device_mem_type(self) -> int:
        """One of `OrtDeviceMemoryType`."""
        return self._memory

    vendor_id, mem_type = device_vendor_id, device_mem_type

    @staticmethod
    def cpu() -> int:
        """The type of the host."""
        return int(_Type.CPU)

    @staticmethod
    def gpu() -> int:
        """The type of a GPU."""
        return int(_Type.GPU)

    @staticmethod
    def npu() -> int:
        """The type of an NPU."""
        return int(_Type.NPU)

    @staticmethod
    def fpga() -> int:
        """The type of an FPGA."""
        return int(_Type.FPGA)

    @staticmethod
    def dml() -> int:
        """The type of a DirectML device."""
        return _DIRECT_ML

    @staticmethod
    def default_memory() -> int:
        """The kind of a device's own memory."""
        return int(_Memory.DEFAULT)

    cuda, webgpu, cann = gpu, gpu, npu

    def __repr__(self) -> str:
        return f"OrtDevice({self._type}, {self._memory}, {self._vendor}, {self._index})"

    def _get_c_device(self) -> Self:
        """The device itself. Programs reach through onnxruntime's wrapper by this name."""
        return self

    def _place(self) -> tuple[str, int]:
        if self._type == _Type.CPU or self._memory == _Memory.HOST_ACCESSIBLE:
            return HOST.name, 0
        described = self._type, self._vendor
        if described == _KINDS["gpu"]:  # Programs from before there were vendors name CUDA in this way.
            return "cuda", self._index
        kinds = [kind for kind, known in _KINDS.items() if known == described]
        kinds += [each.name.lower() for each in _Type if each == self._type]
        return next(iter(kinds), repr(self)), self._index


@dataclass(eq=False)
class OrtMemoryInfo:
    """Describes a kind of memory. `name` is "Cpu", "Cuda", another of onnxruntime's, or a provider's device."""

    name: str = "Cpu"
    allocator_type: OrtAllocatorType = OrtAllocatorType.ORT_DEVICE_ALLOCATOR
    device_id: int = 0
    mem_type: OrtMemType = OrtMemType.DEFAULT
    _device = None  # An OrtDevice, unless the name is that of a provider's device.

    def __post_init__(self) -> None:
        self.name = "WebGPU_Buf" if self.name == "WebGPU_Buffer" else self.name
        self.device_id = 0 if self.name == "Cpu" else self.device_id
        if self.name in _ALLOCATORS:
            self._device = OrtDevice(*_ALLOCATORS[self.name], self.device_id)

    @staticmethod
    def create_v2(
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        device_mem_type: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: OrtAllocatorType,
    ) -> OrtMemoryInfo:
        """The memory of the device with that type and vendor, under any name. `alignment` is a hint, and ignored."""
        mem_type = OrtMemType.CPU if device_mem_type == _Memory.HOST_ACCESSIBLE else OrtMemType.DEFAULT
        info = OrtMemoryInfo(name, allocator_type, device_id, mem_type)
        info.device_id, info._device = device_id, OrtDevice(device_type, device_mem_type, vendor_id, device_id)
        return info

    @property
    def device_mem_type(self) -> OrtDeviceMemoryType:
        """Whether it is the device's own memory, or the host's which the device can reach."""
        return _Memory(self._device.device_mem_type()) if self._device else _Memory.DEFAULT

    @property
    def device_vendor_id(self) -> int:
        """The vendor's PCI number, as in `OrtDeviceVendorId`."""
        return self._device.device_vendor_id() if self._device else 0

    def _place(self) -> tuple[str, int]:
        return self._device._place() if self._device else (self.name, self.device_id)


def place_of(device: str | Device | OrtDevice, index: int = 0, vendor_id: int = -1) -> tuple[str | Device, int]:
    """The kind and the number by which Splice finds a device that is described in any of onnxruntime's ways."""
    if (device, vendor_id) == ("gpu", _Vendor.NVIDIA):
        return "cuda", index
    return device._place() if isinstance(device, OrtDevice) else (device, index)


def memory_of(device: str, arena: bool) -> OrtMemoryInfo:
    """The memory of the device that a plan calls by that name, such as "cuda:1"."""
    allocator = OrtAllocatorType.ORT_ARENA_ALLOCATOR if arena else OrtAllocatorType.ORT_DEVICE_ALLOCATOR
    kind, _, number = device.partition(":")
    if number and not number.isdecimal():
        return OrtMemoryInfo(device, allocator)
    return OrtMemoryInfo({HOST.name: "Cpu", "cuda": "Cuda"}.get(kind, kind), allocator, int(number or 0))


def get_ort_device_type(device_type: str) -> int:
    """The native type of a kind of device, such as "cuda"."""
    return _DIRECT_ML if device_type == "dml" else OrtDevice.make(device_type, 0).device_type()
