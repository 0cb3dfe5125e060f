"""Run a program as the body of a loop, with no Python between its trips."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice import Repetition, reserve
from splice_fused import pages
from splice_fused.native import loader
from splice_fused.run.program import Setup
from splice_fused.run.runtime import BRIEF, Runtime
from splice_fused.sizes import Formula

_BUDGET = 1 << 32  # Of work, for one native call: about a tenth of a second. Ctrl-C and `terminate` wait for it.
_SLACK = 4096  # Bytes that a state or the arena may grow by within one call, besides doubling.


class Loop:
    """A program's native loop, for one way of repeating it.

    `routine` names its `Trips`. `pin` gives the numbers which that takes from Python, for the feeds of the first trip.
    """

    def __init__(self, routine: str, pin: Formula, threads: int) -> None:
        self.routine, self.pin = routine, pin
        self._call, self._brief_call = loader.function(routine), loader.function(routine, brief=True)
        self._pinned = pin.compiled(threads)

    def run(
        self, runtime: Runtime, setup: Setup, feeds: Sequence[NDArray[Any]], how: Repetition, limit: int
    ) -> tuple[int, list[NDArray[Any]]]:
        """Make up to `limit` trips. `feeds` are the first one's, and each scanned one is a row of a dense array."""
        if how.condition is not None and math.prod(setup.outputs[how.condition][0]) != 1:
            return 0, []
        limit = min(limit, _BUDGET // setup.work + 1)
        feeds = [feed.copy() if i == how.counter else feed for i, feed in enumerate(feeds)]
        allocate = pages.allocate_guarded if runtime.guarded else _allocate

        def with_room(size: int) -> int:
            return size if runtime.guarded else (2 * size + _SLACK) // pages.ALIGNMENT * pages.ALIGNMENT

        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in setup.outputs]
        rooms = [size if i in how.stacked else with_room(size) for i, size in enumerate(sizes)]
        totals = [room * (limit if i in how.stacked else 2) for i, room in enumerate(rooms)]
        reserve(sum(totals) + sum(map(with_room, setup.blocks)))
        memory = list(map(allocate, totals))
        pinned, values = np.array(self._pinned(feeds), np.int64), np.empty_like(setup.job)
        shapes = np.empty(sum(len(shape) for shape, _ in setup.outputs), np.int64)
        with runtime.workspace() as workspace:
            if runtime.guarded:
                blocks = list(map(allocate, setup.blocks))
            else:
                workspace.grow(with_room(setup.blocks[0]))
                blocks = [workspace.arena]
            brief = limit * setup.work <= BRIEF
            arguments = [*setup.program.bounds, limit, BRIEF if brief else _BUDGET]  # As `TripArguments` has them.
            arguments += map(pages.address, (pinned, values, shapes))
            for block in blocks:
                arguments += pages.address(block), len(block)
            for i, feed in enumerate(feeds):
                arguments += pages.address(feed), feed.nbytes if i in how.scanned else 0, *feed.shape
            for start, room, (shape, _) in zip(map(pages.address, memory), rooms, setup.outputs, strict=True):
                arguments += start, start + room, room, *shape
            words, call = np.array(arguments, np.int64), self._brief_call if brief else self._call
            if setup.parallel:
                done = runtime.pool.run(call, pages.address(words), workspace.state)
            else:
                done = call(pages.address(words), workspace.state.address)
        if not done:
            return 0, []
        results, dims = [], iter(shapes.tolist())
        for i, (block, room, (rank, dtype)) in enumerate(
            zip(memory, rooms, setup.program.listing.outputs, strict=True)
        ):
            shape = tuple(islice(dims, rank))
            shape, start = ((done, *shape), 0) if i in how.stacked else (shape, room * ((done - 1) % 2))
            results.append(np.ndarray(shape, dtype, block, start).copy())
        return done, results


def _allocate(size: int) -> NDArray[np.uint8]:
    return np.empty(size, np.uint8)
