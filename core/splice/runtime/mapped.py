"""Large weights, mapped from their file instead of read, so that a provider's packed copy is the only one in memory."""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from splice.errors import InvalidModel
from splice.model import wire

MIN_FILE_BYTES = 16 << 20
MIN_TENSOR_BYTES = 64 << 10
_COPY_STEP = 8 << 20


class Mapping(mmap.mmap):
    path: Path
    start: int
    _handle: int
    _stamp: tuple[int, int]

    @classmethod
    def of(cls, path: Path) -> Mapping | None:
        """None for a small file, and where files cannot be mapped or a mapped one could not be replaced."""
        with contextlib.suppress(OSError, ValueError):
            if hasattr(mmap, "MADV_DONTNEED") and path.stat().st_size >= MIN_FILE_BYTES:
                with path.open("rb") as file:
                    made = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
                    made._handle = os.dup(file.fileno())
                weakref.finalize(made, os.close, made._handle)
                made.path, made.start, made._stamp = path, made.bytes().ctypes.data, made._now()
                return made
        return None

    def bytes(self, offset: int = 0, size: int = -1) -> NDArray[np.uint8]:
        return np.frombuffer(self, np.uint8, size, offset)

    def check(self) -> None:
        """Reading a file that was written over would give wrong weights, or end the process."""
        if self._now() != self._stamp:
            raise InvalidModel(
                f"{self.path} was written over after the session loaded it, and the session needs its weights again. "
                f"Create a new session; or replace a model by renaming another file to its name."
            )

    def _now(self) -> tuple[int, int]:
        status = os.fstat(self._handle)
        return status.st_size, status.st_mtime_ns


def mapping_of(array: Any) -> Mapping | None:
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return array if isinstance(array, Mapping) else None


def check_files(arrays: Iterable[NDArray[Any]]) -> None:
    for file in filter(None, set(map(mapping_of, arrays))):
        file.check()


@contextlib.contextmanager
def reading(constant: NDArray[Any]) -> Iterator[None]:
    """Surround a pass over a constant, or a part of one, that was baked with `copy=False`.

    If it is mapped, this raises should its file have changed, and gives its memory back afterwards.
    """
    if mapping := mapping_of(constant):
        mapping.check()
    yield
    if mapping and constant.size:
        first, end = (address - mapping.start for address in byte_bounds(constant))
        first -= first % mmap.PAGESIZE
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_DONTNEED, first, end - first)


def private(array: NDArray[Any]) -> NDArray[Any]:
    """The constant, in memory that no file backs."""
    if mapping_of(array) is None:
        return array
    copy = np.empty_like(array)
    axis = int(np.argmax(array.strides)) if array.ndim else 0
    source, target = (np.moveaxis(np.atleast_1d(each), axis, 0) for each in (array, copy))
    step = max(len(source) * _COPY_STEP // max(array.nbytes, 1), 1)
    for start in range(0, len(source), step):
        with reading(part := source[start : start + step]):
            target[start : start + step] = part
    copy.flags.writeable = False
    return copy


def without_large_tensors(file: Mapping) -> tuple[bytes, dict[int, NDArray[np.uint8]]]:
    """A serialised model without the data of its large initializers, and that data by the initializer's number.

    Raises ValueError or IndexError if the file is no protobuf message.
    """
    data: dict[int, NDArray[np.uint8]] = {}
    count = -1

    def rewritten(start: int, end: int, path: tuple[int, ...]) -> bytes:
        nonlocal count
        pieces, kept = [], start
        for number, head, first, last in wire.fields(file, start, end):
            if number != path[0]:
                continue
            count += len(path) == 2
            if len(path) == 1:
                data.pop(count, None)  # Of a field that is given twice, the last counts.
            if last - first < MIN_TENSOR_BYTES and len(path) < 3:
                continue
            pieces.append(file[kept:head])
            kept = last
            if len(path) == 1:
                data[count] = file.bytes(first, last - first)
            else:
                inner = rewritten(first, last, path[1:])
                pieces += [bytes([number << 3 | 2]), wire.encoded(len(inner)), inner]
        return b"".join([*pieces, file[kept:end]])

    with reading(file.bytes()):
        return rewritten(0, len(file), (wire.GRAPH, wire.INITIALIZER, wire.RAW_DATA)), data
