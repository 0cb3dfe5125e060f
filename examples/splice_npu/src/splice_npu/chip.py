"""The simulated hardware and its driver: a small memory, and one queue whose commands run in order on a thread."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice_npu.instructions import execute

Program = dict[str, Any]
"""Plain data, so that Splice can store it."""


@dataclass(eq=False)
class Buffer:
    """A tensor on a chip, whose content may be yet to come. `dtype` is the model's: floats are held in 16 bits."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    content: Future[NDArray[Any]]
    host_copy: Future[NDArray[Any]] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _held_as(self.dtype).itemsize


class Chip:
    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._buffers: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()
        self._queue = ThreadPoolExecutor(1, "npu")

    def upload(self, array: NDArray[Any]) -> Buffer:
        with np.errstate(over="ignore"):
            staged = np.array(array, _held_as(array.dtype), order="C")  # The caller may change its array at once.
        return self._queued(array.shape, array.dtype, lambda: staged)

    def copy_from_peer(self, buffer: Buffer) -> Buffer:
        return self._queued(buffer.shape, buffer.dtype, buffer.content.result)

    def prefetch(self, buffer: Buffer) -> None:
        buffer.host_copy = self._queue.submit(lambda: buffer.content.result().astype(buffer.dtype))

    def download(self, buffer: Buffer) -> NDArray[Any]:
        copy, buffer.host_copy = buffer.host_copy, None
        return copy.result() if copy else buffer.content.result().astype(buffer.dtype)

    def wait(self, buffer: Buffer) -> None:
        buffer.content.result()

    def launch(self, program: Program, arguments: Sequence[Buffer]) -> list[Buffer]:
        """Queue the program, and return its results before they are computed."""

        def run() -> list[NDArray[Any]]:
            registers = [each.content.result() for each in arguments]
            for instruction in program["instructions"]:
                registers.append(execute(instruction, [registers[i] for i in instruction["sources"]]))
            return registers

        def reader(register: int) -> Callable[[], NDArray[Any]]:
            return lambda: done.result()[register]

        done = self._queue.submit(run)
        return [self._queued(shape, dtype, reader(register)) for register, shape, dtype in program["results"]]

    def _queued(self, shape: tuple[int, ...], dtype: np.dtype[Any], fill: Callable[[], NDArray[Any]]) -> Buffer:
        """A new buffer. Its memory is free again once Splice has dropped it."""
        buffer = Buffer(shape, dtype, self._queue.submit(fill))
        used = sum(each.nbytes for reference in self._buffers.valuerefs() if (each := reference()))
        if used + buffer.nbytes > self._memory:
            raise MemoryError(f"the chip has {self._memory - used} bytes free, and needs {buffer.nbytes}")
        self._buffers[id(buffer)] = buffer
        return buffer


@dataclass(frozen=True)
class Kernel:
    chip: Chip
    program: Program

    def __call__(self, inputs: Sequence[Buffer]) -> list[Buffer]:
        return self.chip.launch(self.program, inputs)


def _held_as(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float16) if dtype == np.float32 else dtype
