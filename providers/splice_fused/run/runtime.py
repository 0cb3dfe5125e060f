"""Run programs: allocate the outputs, lend an arena, and make the one native call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from splice import ResultPool, Unsupported, reserve
from splice.errors import InvalidArgument, OutOfMemory, SpliceError
from splice_fused import pages
from splice_fused.native import loader
from splice_fused.native.abi import Status
from splice_fused.run.pool import Pool, State
from splice_fused.run.program import Setup

BRIEF = 1 << 21
"""The most work for which a run keeps the GIL: some 40 microseconds. Getting it back can take 5 milliseconds."""

_PROBLEMS = {Status.BAD_INDEX: "an index is out of range", Status.ZERO_DIVISOR: "an integer is divided by zero"}
_POOLED = 1 << 19  # Bytes. Fewer are not worth pooling.

Drive = Callable[[Callable[[Setup], int]], None]


class Entries(NamedTuple):
    """The names of the routines with which threads enter a run."""

    lead: str
    serve: str | None
    """The workers'. None if there are none."""


class Workspace:
    """What one run needs to itself."""

    def __init__(self) -> None:
        self.state, self.arena = State(1), pages.allocate(0)

    def grow(self, size: int) -> None:
        if size > len(self.arena):
            self.arena = pages.allocate(size + size // 4)  # Room to grow is free until it is touched.


class Runtime:
    """A session's threads and arenas, shared by all its partitions. There are as many arenas as runs at once."""

    def __init__(self, entries: Entries, threads: int, bind: bool, keep_memory: bool, guarded: bool) -> None:
        self.entries, self.threads, self.guarded = entries, threads, guarded
        self._lead, self._brief_lead = loader.function(entries.lead), loader.function(entries.lead, brief=True)
        self.pool = Pool(threads, bind, loader.function(entries.serve) if entries.serve else None)
        self._keep, self._results = keep_memory, ResultPool()
        self._idle: list[Workspace] = []

    def run(self, setup: Setup, feeds: Sequence[NDArray[Any]], drive: Drive | None = None) -> list[Any] | None:
        """The outputs of one run, or None if Winograd met an outlier.

        `drive`, if given, gets the function that makes the native call, and calls it in its own way.
        A small model feels each call and each line here.
        """
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace()
        try:
            try:
                reserve(setup.bytes)
                inputs = [*feeds, *[make() for make in setup.tables]] if setup.tables else feeds
                empty: Any = self._results.empty if setup.result_bytes > _POOLED and self._keep else np.empty
                outputs = []
                for shape, dtype in setup.outputs:
                    outputs.append(empty(shape, dtype))
                if self.guarded:
                    inputs, outputs = list(map(pages.guarded_copy, inputs)), list(map(pages.guarded_copy, outputs))
                    arrays = (setup.job, *inputs, *outputs, *map(pages.allocate_guarded, setup.blocks))
                else:
                    if setup.blocks[0] > len(workspace.arena):
                        workspace.grow(setup.blocks[0])
                    arrays = (setup.job, *inputs, *outputs, workspace.arena)
            except (MemoryError, ValueError) as error:
                raise _without_memory(error) from None
            if drive:
                drive(partial(self._call, workspace, arrays[1:]))
                return outputs
            lead = self._lead if setup.work > BRIEF else self._brief_lead
            if setup.parallel:
                failure = self.pool.run(lead, id(arrays), workspace.state)
            else:
                failure = lead(id(arrays), workspace.state.address)
        finally:
            if self._keep:
                self._idle.append(workspace)
        if failure:
            _report(failure, setup)
            return None
        if setup.overwrites:
            for feed, position in setup.overwrites:
                outputs.insert(position, inputs[feed])
        return [output.copy() for output in outputs] if self.guarded else outputs

    @contextmanager
    def workspace(self) -> Iterator[Workspace]:
        """Lend one, as `run` does."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace()
        yield workspace
        if self._keep:
            self._idle.append(workspace)

    def _call(self, workspace: Workspace, arrays: Sequence[NDArray[Any]], setup: Setup) -> int:
        with_job = (setup.job, *arrays)
        return self.pool.run(self._lead, id(with_job), workspace.state)

    def close(self) -> None:
        self.pool.close()
        self._idle.clear()
        self._results.close()


def _without_memory(error: Exception) -> SpliceError:
    if isinstance(error, SpliceError):
        return error
    return OutOfMemory(f"The run needs more memory than there is ({error}). Feed smaller inputs.")


def _report(failure: int, setup: Setup) -> None:
    """Raise what a step's failure means, unless it only asks for a run without Winograd."""
    status = Status(failure % 8)
    node = f"node {setup.program.listing.nodes[failure - status]!r}"
    if status == Status.DECLINED:
        raise Unsupported(f"{node} met a value that its kernel does not take")
    if status != Status.INEXACT:
        raise InvalidArgument(f"Cannot run {node}: {_PROBLEMS[status]}. Check the feeds' values.")
