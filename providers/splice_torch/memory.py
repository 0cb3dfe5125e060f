"""Between numpy and torch, and between the host and a GPU."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import from_dlpack

import splice
from splice.errors import InvalidArgument, OutOfMemory, ProviderUnavailable, Unsupported
from splice_torch.faults import raise_if_marked
from splice_torch.types import BFLOAT16, NUMPY_TYPES

CPU = torch.device("cpu")
_LARGEST_KEPT_BLOCK = 31 << 20  # Bytes. glibc adapts to blocks of up to 32 MiB.
MAX_PINNED = 64 << 20  # Bytes. torch never frees a pinned buffer, so larger tensors take the driver's own staging.


def open_device(name: str | torch.device) -> torch.device:
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d+))?", str(name))):
        raise InvalidArgument(f"Provider 'torch' takes device='cpu', 'cuda' or 'cuda:N', but got {name!r}.")
    if match[0] == "cpu":
        return CPU
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        raise ProviderUnavailable(
            f"Device {match[0]!r} needs a CUDA build of PyTorch, and {torch.__version__} is a build without it. "
            f"Install one, or pass device='cpu'."
        )
    if not torch.cuda.is_available():
        raise ProviderUnavailable(
            f"Device {match[0]!r} needs a GPU, and PyTorch finds none. "
            f"Check the NVIDIA driver and CUDA_VISIBLE_DEVICES, or pass device='cpu'."
        )
    index, count = int(match[1] or torch.cuda.current_device()), torch.cuda.device_count()
    if index >= count:
        raise ProviderUnavailable(f"There is no device {match[0]!r}. The last GPU is 'cuda:{count - 1}'.")
    return torch.device("cuda", index)


def as_splice_device(device: torch.device) -> splice.Device:
    if device == CPU:
        return splice.HOST
    return splice.Device(str(device), partial(_upload, device), _download, adopt=partial(_adopt, device), wait=_wait)


@dataclass(frozen=True)
class _Alias:
    """A read-only array passed off as writable, since torch warns of others. No operator writes to its inputs."""

    owner: NDArray[Any]
    __array_interface__: dict[str, Any]


def from_array(array: Any) -> Tensor:
    """A tensor on the host. It shares the array's memory where torch can."""
    if not isinstance(array, np.ndarray) or array.dtype not in NUMPY_TYPES:
        raise Unsupported(f"torch does not compute with {getattr(array, 'dtype', type(array).__name__)}")
    if array.dtype == BFLOAT16:
        return from_array(array.view(np.int16)).view(torch.bfloat16)
    flags = array.flags
    if not array.size or not flags.aligned or min(array.strides, default=0) < 0:
        array = array.copy()
    elif not flags.writeable:
        interface = array.__array_interface__
        array = np.asarray(_Alias(array, {**interface, "data": (interface["data"][0], False)}))
    return torch.from_numpy(array)


def to_array(tensor: Tensor) -> NDArray[Any]:
    return tensor.view(torch.int16).numpy().view(BFLOAT16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor from the host, without waiting. torch reuses a pinned buffer only when its copy is done."""
    if device.type != "cuda" or tensor.nbytes > MAX_PINNED:
        return tensor.to(device)
    staged = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return staged.to(device, non_blocking=True)


def fetch(tensor: Tensor) -> Tensor:
    """Copy a tensor to the host. This waits for the device."""
    if not tensor.is_cuda or tensor.nbytes > MAX_PINNED:
        return tensor.cpu()
    staged = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU, pin_memory=True)
    return staged.copy_(tensor).clone()


@contextmanager
def typed_exhaustion(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise exhausted(device, error) from None


def exhausted(device: torch.device, error: Exception) -> OutOfMemory:
    error.__traceback__ = None  # Its frames hold the run's tensors.
    return OutOfMemory(f"Device '{device}' is out of memory. Feed a smaller batch, or free some. torch says: {error}")


@dataclass(frozen=True)
class Parked:
    """A value that torch cannot hold, left on the host. A kernel that gets one hands the run to the next provider."""

    value: Any


def _upload(device: torch.device, array: Any) -> Tensor | Parked:
    try:
        with typed_exhaustion(device):
            return send(from_array(array), device)
    except Unsupported:
        return Parked(array)


def _download(tensor: Tensor | Parked) -> Any:
    if isinstance(tensor, Parked):
        return tensor.value
    raise_if_marked(tensor)
    with typed_exhaustion(tensor.device):
        return to_array(fetch(tensor))


def _adopt(device: torch.device, foreign: Any) -> Tensor:
    if isinstance(foreign, Tensor):
        return foreign.detach()
    # Negative strides, which torch.from_dlpack answers by aborting the process, show only in this interface.
    if min(getattr(foreign, "__cuda_array_interface__", {}).get("strides") or [0]) < 0:
        raise InvalidArgument("A device tensor with negative strides cannot be shared. Make it contiguous.")
    with torch.cuda.device(device):
        return from_dlpack(foreign) if hasattr(foreign, "__dlpack__") else torch.as_tensor(foreign, device=device)


def _wait(tensor: Tensor | Parked) -> None:
    if isinstance(tensor, Tensor):
        if tensor.is_cuda:
            torch.cuda.current_stream(tensor.device).synchronize()
        raise_if_marked(tensor)


def keep_freed_memory() -> None:
    """Have the C library reuse the memory of freed tensors. It would give it back, and then fault it in page by page.

    glibc does so for blocks up to the size of the largest that has been freed, unless the program has set its limits.
    """
    with suppress(RuntimeError):
        torch.empty(_LARGEST_KEPT_BLOCK, dtype=torch.uint8, device=CPU)
