"""Run a program as the body of a loop, with no Python between its trips."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from splice import Repetition, reserve
from splice_fused import pages
from splice_fused.generate.measure import fits_natively
from splice_fused.generate.target import Target
from splice_fused.generate.trips import TripArguments, TripInput, TripOutput, Trips
from splice_fused.run.pool import Native, native
from splice_fused.run.program import Program, Setup
from splice_fused.run.runtime import BRIEF, Runtime

_BUDGET = 1 << 32  # Of work, for one native call: about a tenth of a second. Ctrl-C and `terminate` wait for it.
_SLACK = 4096  # Bytes that a state or the arena may grow by within one call, besides doubling.


@dataclass(frozen=True)
class Loop:
    """A program's native loop, for one way of repeating it."""

    routine: Trips
    call: Native
    brief_call: Native
    pin: Callable[[Sequence[NDArray[Any]]], tuple[int, ...]]
    """Gives the numbers that the routine takes from Python, for the feeds of its first trip."""

    @staticmethod
    def of(program: Program, feeds: Sequence[NDArray[Any]], how: Repetition, target: Target) -> Loop | None:
        """The loop, or None if a trip needs Python. `how` counts the program's own inputs."""
        sources: dict[int | None, int | Literal["counter"]] = {how.counter: "counter", **dict(how.carried)}
        roles: dict[int | None, Any] = {how.condition: "condition", **dict.fromkeys(how.stacked, "stacked")}
        arithmetic, pinned = program.trace.arithmetic(program.sizes)
        alike = all((feeds[i].ndim, feeds[i].dtype) == program.outputs[o] for i, o in how.carried)
        boolean = how.condition is None or program.outputs[how.condition][1] == np.bool
        counts = how.counter is None or (feeds[how.counter].dtype == np.int64 and feeds[how.counter].size == 1)
        if program.tables or not (alike and boolean and counts and fits_natively(arithmetic)):
            return None
        routine = Trips(
            arithmetic,
            program.blocks,
            tuple(TripInput(feed.dtype.name, feed.ndim, sources.get(i)) for i, feed in enumerate(feeds)),
            tuple(TripOutput(t.itemsize, rank, roles.get(i, "state")) for i, (rank, t) in enumerate(program.outputs)),
        )
        pin = program.trace.function("feeds", pinned, guarded=False)
        return Loop(routine, native(routine, target), native(routine, target, brief=True), pin)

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
        pinned, values = np.array(self.pin(feeds), np.int64), np.empty_like(setup.job)
        shapes = np.empty(sum(len(shape) for shape, _ in setup.outputs), np.int64)
        with runtime.workspace() as workspace:
            if runtime.guarded:
                blocks = list(map(allocate, setup.blocks))
            else:
                workspace.grow(with_room(setup.blocks[0]))
                blocks = [workspace.arena]
            brief = limit * setup.work <= BRIEF
            first: Any = (
                *setup.program.bounds,
                limit,
                BRIEF if brief else _BUDGET,
                *map(pages.address, (pinned, values, shapes)),
            )
            arguments: list[Any] = list(TripArguments(*first))
            for block in blocks:
                arguments += pages.address(block), len(block)
            for i, feed in enumerate(feeds):
                arguments += pages.address(feed), feed.nbytes if i in how.scanned else 0, *feed.shape
            for start, room, (shape, _) in zip(map(pages.address, memory), rooms, setup.outputs, strict=True):
                arguments += start, start + room, room, *shape
            words, call = np.array(arguments, np.int64), self.brief_call if brief else self.call
            if setup.parallel:
                done = runtime.pool.run(call, pages.address(words), workspace.state)
            else:
                done = call(pages.address(words), workspace.state.address)
        if not done:
            return 0, []
        results, dims = [], iter(shapes.tolist())
        for i, (block, room, (rank, dtype)) in enumerate(zip(memory, rooms, setup.program.outputs, strict=True)):
            shape = tuple(islice(dims, rank))
            shape, start = ((done, *shape), 0) if i in how.stacked else (shape, room * ((done - 1) % 2))
            results.append(np.ndarray(shape, dtype, block, start).copy())
        return done, results


def _allocate(size: int) -> NDArray[np.uint8]:
    return np.empty(size, np.uint8)
