"""CUDA graphs: record a program's launches for shapes that come again, and replay them with one call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import splice
from splice_torch import staging

MAX_GRAPHS = 8  # Per partition. Each holds a run's worth of memory.
MAX_SHAPES = 256  # Remembered as seen once.

Work = Callable[[Sequence[Tensor]], list[Tensor]]
Recorder = Callable[[Callable[[], list[Tensor]]], tuple[Callable[[], None], list[Tensor]]]
"""From a function, to one that repeats its launches and the tensors that those write."""


def record_cuda_graph(work: Callable[[], list[Tensor]]) -> tuple[Callable[[], None], list[Tensor]]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()  # A rehearsal: libraries set themselves up per stream, which cannot be recorded.
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        outputs = work()
    return graph.replay, outputs


@dataclass(frozen=True)
class _Graph:
    replay: Callable[[], None]
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    staged: dict[Hashable, Tensor]


class Replays:
    """`work`, replayed from CUDA graphs where it can be.

    A graph is recorded when its shapes come a second time, so a decoder's ever-growing cache records none.
    """

    def __init__(self, work: Work, on_host: Sequence[bool], record: Recorder = record_cuda_graph) -> None:
        self._work, self._on_host, self._record = work, on_host, record
        self._seen: dict[Hashable, None] = {}
        self._graphs: dict[Hashable, _Graph] = {}
        self._lock = splice.ForkSafeLock()

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        sides = list(zip(inputs, self._on_host, strict=True))
        key = tuple(staging.content(x) if on_host else (x.shape, x.dtype) for x, on_host in sides)
        with self._lock:
            graph = self._graphs.pop(key, None)
            if graph is None and key in self._seen:
                graph = self._recorded([x.clone(memory_format=torch.contiguous_format) for x in inputs])
            if graph:
                self._graphs[key] = graph
                if len(self._graphs) > MAX_GRAPHS:
                    del self._graphs[next(iter(self._graphs))]
                for own, (x, on_host) in zip(graph.inputs, sides, strict=True):
                    if not on_host:
                        own.copy_(x)
                graph.replay()
                return [y.clone() for y in graph.outputs]
        outputs = self._work(inputs)
        with self._lock:
            self._seen[key] = None
            if len(self._seen) > MAX_SHAPES:
                del self._seen[next(iter(self._seen))]
        return outputs

    def _recorded(self, inputs: list[Tensor]) -> _Graph:
        copies: dict[Hashable, Tensor] = {}
        token = staging.kept.set(copies)
        try:
            replay, outputs = self._record(lambda: self._work(inputs))
        finally:
            staging.kept.reset(token)
        return _Graph(replay, inputs, outputs, copies)
