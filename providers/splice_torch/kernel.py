"""A program behind the kernel contract."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from splice.errors import Unsupported
from splice_torch import faults
from splice_torch.compiler import Compiled
from splice_torch.memory import from_array, to_array, typed_exhaustion
from splice_torch.program import Program
from splice_torch.replay import Replays
from splice_torch.settings import CPU_PRECISION, CUDA_PRECISION, limited_threads, without_autocast, without_gradients


class CpuKernel:
    """A kernel for the CPU. It takes and gives numpy arrays, which share their memory with its tensors."""

    def __init__(self, compiled: Compiled, threads: int) -> None:
        self._program, self._fed, self._threads = compiled.program, compiled.fed, threads

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        # Inference mode ends by putting autocast back as it found it, and after Ctrl-C it may end last.
        with limited_threads(self._threads), CPU_PRECISION.at("ieee"), torch.inference_mode(), without_autocast("cpu"):
            return list(map(to_array, self._program([from_array(inputs[i]) for i in self._fed])))


class DeviceKernel:
    """A kernel for a device. It queues the work on the current stream, and returns without waiting."""

    def __init__(self, compiled: Compiled, threads: int, graphs: bool, tf32: bool) -> None:
        program = compiled.program
        self._device, self._fed, self._threads = program.device, compiled.fed, threads
        self._host_inputs, self._host_outputs = compiled.host_inputs, compiled.host_outputs
        self._precision = "tf32" if tf32 else "ieee"
        self._weights = {_memory(slot) for slot in program.slots if isinstance(slot, Tensor)}
        self._program = program
        recordable = graphs and program.repeatable
        self._graphs = Replays(partial(_flagged, program, []), self._host_inputs) if recordable else None

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        tensors = [
            from_array(inputs[i]) if host else inputs[i] for i, host in zip(self._fed, self._host_inputs, strict=True)
        ]
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            raise Unsupported("torch does not compute with one of the inputs' types")
        with (
            torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext(),
            limited_threads(self._threads),
            CUDA_PRECISION.at(self._precision),
            without_autocast("cuda"),
            typed_exhaustion(self._device),
            without_gradients(),
        ):
            earlier = faults.marks(tensors)
            results = self._graphs(tensors) if self._graphs else _flagged(self._program, earlier, tensors)
            count = len(self._host_outputs)
            flag = faults.worst(results[count:] + (earlier if self._graphs else []))
            taken = self._weights | set(map(_memory, tensors))
            outputs: list[Any] = []
            for result, host in zip(results[:count], self._host_outputs, strict=True):
                outputs.append(to_array(result) if host else _own(result, taken, flag))
        return outputs


def _flagged(program: Program, earlier: list[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Run the program. The result is its outputs, and then a flag if a fault is possible."""
    flags = list(earlier)
    token = faults.noted.set((program.device.type, flags))
    try:
        outputs = program(inputs)
    finally:
        faults.noted.reset(token)
    flag = faults.worst(flags)
    return outputs if flag is None else [*outputs, flag]


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _own(result: Tensor, taken: set[int], flag: Tensor | None) -> Tensor:
    """The result in memory that no input, weight or other result shares, since it may reach the caller as it is."""
    if _memory(result) in taken or not result.is_contiguous():
        result = result.clone(memory_format=torch.contiguous_format)
    taken.add(_memory(result))
    if flag is not None:
        faults.mark(result, flag)
    return result
