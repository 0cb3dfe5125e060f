"""CUDA's side of graphs: capturing one, and keeping those of a GPU in order whichever stream replays them."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import torch

import splice

Result = TypeVar("Result")


class Lane:
    """Where a GPU's graphs run, one after the other.

    A graph's inputs and outputs are shared among its callers, and its working memory among a partition's graphs.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lock = splice.ForkSafeLock()
        self._done = torch.cuda.Event()  # type: ignore[no-untyped-call]
        # torch lends out the same few streams again and again. Programs rarely ask for those of high priority.
        self._stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]

    def is_usable(self) -> bool:
        """False while the caller is capturing a graph of its own, which then takes the launches."""
        return not torch.cuda.is_current_stream_capturing()

    def in_turn(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Queue the work on the current stream, behind all that the lane has had."""
        stream = torch.cuda.current_stream(self._device)
        with self._lock:
            self._done.wait(stream)
            try:
                return work(*arguments)
            finally:
                self._done.record(stream)

    def drain(self) -> None:
        """Wait until nothing is running, so that a graph's memory can be freed."""
        self._done.synchronize()

    def record(self, rehearse: Callable[[], object], work: Callable[[], Result], beside: Any) -> tuple[Any, Result]:
        """A graph of the work's launches, which are not run, and what the work returned. Only within `in_turn`.

        rehearse: is run first, since libraries set themselves up for each stream, which cannot be captured.
        beside: None, or a graph whose working memory this one is to share.
        """
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                rehearse()
                with _without_collection(), _own_workspace():
                    return self._captured(work, beside.pool() if beside else torch.cuda.graph_pool_handle())
        finally:
            current.wait_stream(self._stream)

    def _captured(self, work: Callable[[], Result], pool: Any) -> tuple[Any, Result]:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            result = work()
            graph.capture_end()
        except BaseException:
            self._abandon(graph, pool)
            raise
        return graph, result

    def _abandon(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        """Undo a capture that has failed. torch would leave its allocator and its random numbers set up for one."""
        with suppress(RuntimeError):
            graph.capture_end()
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(self._device.index, pool)
        with suppress(RuntimeError):  # Only a capture that succeeds releases the generator.
            trivial = torch.cuda.CUDAGraph()
            trivial.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._device)
            trivial.capture_end()


@contextmanager
def _without_collection() -> Iterator[None]:
    """Keep the garbage collector from freeing another graph, which would spoil the capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def _own_workspace() -> Iterator[None]:
    """Have cuBLAS take its workspace from the graph's memory. torch may free the usual one while the graph lives."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


_making = splice.ForkSafeLock()
_lane = cache(Lane)


def lane_of(device: torch.device) -> Lane:
    with _making:
        return _lane(device)
