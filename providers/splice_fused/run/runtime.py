"""Run programs: allocate the outputs, lend an arena, and make the one native call."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice import Unsupported, reserve
from splice.errors import InvalidArgument, OutOfMemory, SpliceError
from splice_fused import pages
from splice_fused.generate.code import Status
from splice_fused.run.pool import Pool, State
from splice_fused.run.program import Setup

_PROBLEMS = {Status.BAD_INDEX: "an index is out of range", Status.ZERO_DIVISOR: "an integer is divided by zero"}


class _Workspace:
    """What one run needs to itself."""

    def __init__(self) -> None:
        self.state, self.arena = State(1), pages.allocate(0)


class Runtime:
    """A session's pool and arenas, shared by all its partitions. There are as many arenas as runs at once."""

    def __init__(self, pool: Pool, keep_arenas: bool, guarded: bool) -> None:
        self.guarded = guarded
        self._pool, self._keep = pool, keep_arenas
        self._idle: list[_Workspace] = []

    def run(
        self, setup: Setup, feeds: Sequence[NDArray[Any]], drive: Callable[[Callable[[Setup], int]], None] | None = None
    ) -> list[NDArray[Any]] | None:
        """The outputs of one run, or None if Winograd met an outlier.

        `drive`, if given, gets the function that makes the native call, and calls it in its own way.
        """
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace()
        try:
            try:
                reserve(setup.bytes)
                inputs = [*feeds, *[make() for make in setup.tables]] if setup.tables else feeds
                outputs = [np.empty(shape, dtype) for shape, dtype in setup.outputs]
                if self.guarded:
                    inputs, outputs = list(map(pages.guarded_copy, inputs)), list(map(pages.guarded_copy, outputs))
                    blocks = list(map(pages.allocate_guarded, setup.blocks))
                else:
                    if (size := setup.blocks[0]) > len(workspace.arena):
                        workspace.arena = pages.allocate(size + size // 4)  # Room to grow is free until it is touched.
                    blocks = [workspace.arena]
            except (MemoryError, ValueError) as error:
                if isinstance(error, SpliceError):
                    raise
                raise OutOfMemory(f"The run needs more memory than there is ({error}). Feed smaller inputs.") from None
            arrays = [0, *map(id, inputs), *map(id, outputs), *map(id, blocks)]
            if drive:
                drive(partial(self._call, workspace, arrays))
                return outputs
            failure = self._call(workspace, arrays, setup)
        finally:
            if self._keep:
                self._idle.append(workspace)
        if not failure:
            return [output.copy() for output in outputs] if self.guarded else outputs
        status = Status(failure % 8)
        node = f"node {setup.program.nodes[failure - status]!r}"
        if status == Status.INEXACT:
            return None
        if status == Status.DECLINED:
            raise Unsupported(f"{node} met a value too large for its kernel")
        raise InvalidArgument(f"Cannot run {node}: {_PROBLEMS[status]}. Check the feeds' values.")

    def _call(self, workspace: _Workspace, arrays: list[int], setup: Setup) -> int:
        addresses = array("q", arrays)
        return self._pool.run(workspace.state, setup.program.parallel, *setup.job, *addresses.buffer_info())

    def close(self) -> None:
        self._pool.close()
        self._idle.clear()
