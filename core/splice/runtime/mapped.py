"""Large weights, mapped from their file instead of read, so that a provider's packed copy is the only one in memory."""

from __future__ import annotations

import builtins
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

MIN_FILE_BYTES = 16 << 20
MIN_TENSOR_BYTES = 64 << 10
_COPY_STEP = 8 << 20
_READ_STEP = 120 << 10  # It stays in the CPU's cache, and malloc asks the system for no new pages.


class MappedFile(mmap.mmap):
    """A file that is mapped read-only, and that notices if it is written over."""

    path: Path
    start: int
    _handle: int
    _stamp: tuple[int, int]

    @classmethod
    def of(cls, path: Path) -> MappedFile | None:
        """Map the file. None if it is small, and where files cannot be mapped or a mapped one could not be replaced."""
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
        """Raise if the file was written over. Reading it would give wrong weights, or end the process."""
        if self._now() != self._stamp:
            raise written_over(self.path)

    def pieces(self, offset: int = 0, size: int | None = None) -> Iterator[builtins.bytes]:
        """A part of the file, read and not mapped: touching a mapped page that was just cut off ends the process."""
        end = len(self) if size is None else offset + size
        while offset < end:
            if not (piece := os.pread(self._handle, min(_READ_STEP, end - offset), offset)):
                raise written_over(self.path)
            offset += len(piece)
            yield piece

    @contextlib.contextmanager
    def comparing(self) -> Iterator[None]:
        """Surround a check that raises unless the file has its old bytes. A new time of change then does not count."""
        stamp = self._now()
        yield
        self._stamp = stamp

    def _now(self) -> tuple[int, int]:
        status = os.fstat(self._handle)
        return status.st_size, status.st_mtime_ns


def written_over(path: Path) -> InvalidModel:
    return InvalidModel(
        f"{path} was written over after the session loaded it, and the session needs its weights again. "
        f"Create a new session; or replace a model by renaming another file to its name."
    )


def file_behind(array: Any) -> MappedFile | None:
    """The mapped file that the array is a view of, if any."""
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return array if isinstance(array, MappedFile) else None


def check_files(arrays: Iterable[NDArray[Any]]) -> None:
    """Raise if a file that one of the arrays is mapped from was written over."""
    for file in filter(None, set(map(file_behind, arrays))):
        file.check()


@contextlib.contextmanager
def reading(constant: NDArray[Any]) -> Iterator[None]:
    """Surround a pass over a constant, or a part of one, that was baked with `copy=False`.

    If it is mapped, this raises should its file have changed, and gives its memory back afterwards.
    """
    if mapping := file_behind(constant):
        mapping.check()
    yield
    if mapping and constant.size:
        first, end = (address - mapping.start for address in byte_bounds(constant))
        first -= first % mmap.PAGESIZE
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_DONTNEED, first, end - first)


def private(array: NDArray[Any]) -> NDArray[Any]:
    """The constant, in memory that no file backs."""
    if file_behind(array) is None:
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
