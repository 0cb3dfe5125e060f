"""A program behind the kernel contract."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

import splice
from splice.errors import Unsupported
from splice_torch import faults, inductor
from splice_torch.capture import lane_of
from splice_torch.compiler import Compiled
from splice_torch.memory import from_array, to_array, typed_exhaustion
from splice_torch.options import Options
from splice_torch.program import Needs, Program
from splice_torch.replay import Replays
from splice_torch.results import Pairs, Results, memory_of, owned, write_back
from splice_torch.settings import (
    CPU_PRECISION,
    CUDA_PRECISION,
    CUDNN_ATTENTION,
    limited_threads,
    without_autocast,
    without_gradients,
    without_inference_mode,
)
from splice_torch.stages import Work, split


def _work(program: Program, compiled: Compiled, options: Options) -> Work:
    if not options.compile:
        return program
    return inductor.compiled(program, compiled.host_inputs, compiled.open_axes, compiled.name)


class CpuKernel:
    """A kernel for the CPU. It takes and gives numpy arrays, which share their memory with its tensors."""

    def __init__(self, compiled: Compiled, threads: int, options: Options) -> None:
        self._program, self._fed, self._threads = compiled.program, compiled.fed, threads
        self._work = _work(compiled.program, compiled, options)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        # Inference mode ends by putting autocast back as it found it, and after Ctrl-C it may end last.
        with limited_threads(self._threads), CPU_PRECISION.at("ieee"), torch.inference_mode(), without_autocast("cpu"):
            return list(map(to_array, self._work([from_array(inputs[i]) for i in self._fed])))


class DeviceKernel:
    """A kernel for a device. It queues the work on the current stream, and returns without waiting."""

    def __init__(self, compiled: Compiled, threads: int, options: Options) -> None:
        self._program = program = compiled.program
        self._fed = list(zip(compiled.fed, compiled.host_inputs, strict=True))
        self._host_outputs = compiled.host_outputs
        settings = partial(_settings, program.device, threads, "tf32" if options.allow_tf32 else "ieee")
        self._settings = partial(settings, shapes_repeat=options.compile)
        self._weights = {memory_of(each) for each in program.constants.values() if isinstance(each, Tensor)}
        stages = split(program, Needs.EACH_TIME) if options.cuda_graphs else None
        self._tail = stages.tail if stages else None
        self._head = partial(_computed, _work(stages.head if stages else program, compiled, options), program.device)
        self._replays = None
        if stages:
            head = partial(self._head, self._weights, [])
            recording = partial(settings, shapes_repeat=True)
            self._replays = Replays(head, recording, compiled.host_inputs, lane_of(program.device), compiled.name)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        return self._run((), inputs)

    def overwriting(self, pairs: Pairs) -> splice.Kernel:
        """The kernel for when these inputs and outputs are one tensor. A CUDA graph then uses it where it lies."""
        if self._tail:  # It may still read the inputs.
            return self
        places = {position: i for i, (position, on_host) in enumerate(self._fed) if not on_host}
        return partial(self._run, [(places[i], o) for i, o in pairs if i in places and not self._host_outputs[o]])

    def _run(self, pairs: Pairs, inputs: Sequence[Any]) -> list[Any]:
        tensors = [from_array(inputs[i]) if on_host else inputs[i] for i, on_host in self._fed]
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            raise Unsupported("torch does not compute with one of the inputs' types")
        earlier = faults.marks(tensors)
        with typed_exhaustion(self._program.device), without_inference_mode():
            if self._replays and (replayed := self._replays(tensors, pairs)):
                results, flag = replayed
                flag = faults.worst(earlier if flag is None else [*earlier, flag])
            else:
                with self._settings():
                    results, flag = self._head(self._weights, earlier, tensors)
                    results = write_back(results, tensors, pairs)
            if self._tail:
                with self._settings():
                    earlier, given = [] if flag is None else [flag], [*tensors, *results]
                    results, flag = _computed(self._tail, self._program.device, self._weights, earlier, given, tensors)
        if flag is not None:
            _mark(results, flag, [tensors[i] for i, _ in pairs])
        return [to_array(y) if on_host else y for y, on_host in zip(results, self._host_outputs, strict=True)]


@contextmanager
def _settings(device: torch.device, threads: int, precision: str, shapes_repeat: bool) -> Iterator[None]:
    """All that a run depends on is the same whatever the caller's modes, as a CUDA graph and compiled code need."""
    with (
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        limited_threads(threads),
        CUDA_PRECISION.at(precision),
        nullcontext() if shapes_repeat else CUDNN_ATTENTION.off(),
        without_autocast("cuda"),
        without_gradients(),
    ):
        yield


def _computed(
    work: Work,
    device: torch.device,
    weights: set[int],
    earlier: Sequence[Tensor],
    inputs: Sequence[Tensor],
    callers: Sequence[Tensor] | None = None,
) -> Results:
    """Run the work. `earlier` are the flags of its inputs, and `callers` those of them that are the caller's."""

    def run() -> list[Tensor]:
        faults.flags().extend(earlier)
        return work(inputs)

    results, flag = faults.noting(lambda tensor: tensor.device.type == device.type, run)
    return owned(results, inputs if callers is None else callers, weights), flag


def _mark(results: Sequence[Tensor], flag: Tensor, buffers: Sequence[Tensor]) -> None:
    """A buffer outlives the run, so it is marked only if no other result can tell of the fault."""
    lasting = set(map(id, buffers))
    for result in [each for each in results if id(each) not in lasting] or results:
        faults.mark(result, flag)
