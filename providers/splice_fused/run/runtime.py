"""Run programs: allocate the outputs, lend an arena, and make the one native call."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice import Unsupported
from splice.errors import InvalidArgument
from splice_fused import pages
from splice_fused.generate.code import Status
from splice_fused.run.pool import Pool, State
from splice_fused.run.program import Program

_PROBLEMS = {Status.BAD_INDEX: "an index is out of range", Status.ZERO_DIVISOR: "an integer is divided by zero"}


@dataclass
class _Workspace:
    """What one run needs to itself."""

    state: State = field(default_factory=lambda: State(1))
    arena: NDArray[np.uint8] = field(default_factory=lambda: pages.allocate(0))
    address: int = 0

    def reserve(self, size: int) -> int:
        if size > len(self.arena):
            self.arena = pages.allocate(size + size // 4)  # Room to grow costs nothing until it is touched.
            self.address = pages.address(self.arena)
        return self.address


class Runtime:
    """A session's pool and arenas, shared by all its partitions. There are as many arenas as runs at once."""

    def __init__(self, pool: Pool, keep_arenas: bool, guarded: bool) -> None:
        self.guarded = guarded
        self._pool, self._keep = pool, keep_arenas
        self._idle: list[_Workspace] = []

    def run(self, program: Program, sizes: Sequence[int], feeds: Sequence[NDArray[Any]]) -> list[NDArray[Any]] | None:
        """`sizes` is what the program measured. Returns None if Winograd met a value that is not finite."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace()
        try:
            return self._run(program, sizes, feeds, workspace)
        finally:
            if self._keep:
                self._idle.append(workspace)

    def _run(
        self, program: Program, sizes: Sequence[int], feeds: Sequence[NDArray[Any]], workspace: _Workspace
    ) -> list[NDArray[Any]] | None:
        try:
            outputs = [np.empty(sizes[span], dtype) for span, dtype in program.outputs]
            if self.guarded:
                feeds, outputs = list(map(pages.guarded_copy, feeds)), list(map(pages.guarded_copy, outputs))
                blocks = list(map(pages.allocate_guarded, sizes[1 : 1 + program.blocks]))
                addresses = list(map(pages.address, (*feeds, *outputs, *blocks)))
            else:
                addresses = [*map(pages.address, feeds), *map(pages.address, outputs), workspace.reserve(sizes[1])]
        except (MemoryError, ValueError) as error:
            raise InvalidArgument(f"The run needs more memory than there is ({error}). Feed smaller inputs.") from None
        try:
            values = array("q", program.values(feeds, addresses))
        except OverflowError:
            raise Unsupported("a size does not fit in 64 bits") from None
        job = *program.bounds, values.buffer_info()[0], addresses[-program.blocks], sizes[0]
        failure = self._pool.run(workspace.state, program.parallel, *job)
        if not failure:
            return [output.copy() for output in outputs] if self.guarded else outputs
        status = Status(failure % 8)
        if status == Status.NOT_FINITE:
            return None
        raise InvalidArgument(
            f"Cannot run {program.nodes[failure - status]}: {_PROBLEMS[status]}. Check the feeds' values."
        )

    def close(self) -> None:
        self._pool.close()
        self._idle.clear()
