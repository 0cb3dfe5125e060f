"""Compile one recipe, as often as new shapes call for it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from splice import Repetition, Timing, Unsupported
from splice.errors import InvalidArgument
from splice_fused.fuse import fuse
from splice_fused.generate import jit
from splice_fused.generate.code import Routine
from splice_fused.generate.measure import fits_natively
from splice_fused.generate.trips import TripInput, TripOutput, Trips
from splice_fused.layout import lay_out
from splice_fused.layout.schedule import Machine, Rounding, Step
from splice_fused.layout.views import Buffer
from splice_fused.layout.weights import Weights
from splice_fused.link.listing import link
from splice_fused.link.profile import time_steps
from splice_fused.lower import HALVES, Recipe, lower
from splice_fused.native.target import Target
from splice_fused.run.kernel import Feeds, Shared, UnsupportedShapes
from splice_fused.run.loops import Loop
from splice_fused.run.program import Listing, Program, Setup
from splice_fused.run.runtime import Runtime
from splice_fused.sizes import THREADS, Size, Trace

_ASSUMED_SIZE = 64  # For an open dimension, until a run shows a real one.
_MAX_GUESSES = 4


@dataclass(frozen=True)
class Workshop:
    """What all the partitions of a session are compiled with."""

    target: Target
    threads: int
    portable: bool
    """Whether programs are to serve any number of threads."""
    fusing: bool
    guarded: bool
    rounding: Rounding
    weights: Weights
    cache_dir: Path | None

    def loaded(self, routines: Iterable[Routine]) -> dict[Routine, str]:
        return jit.loaded(routines, self.target, self.cache_dir)


class _Origin(NamedTuple):
    trace: Trace
    sizes: Sequence[Size]
    """What the program's `measure` gives."""
    constants: Sequence[Buffer]
    """`Weights` finds a packed weight again for as long as its buffer lives."""


class RecipeMaker:
    """A kernel's `Maker`."""

    def __init__(self, recipe: Recipe, shop: Workshop) -> None:
        self._recipe, self._shop = recipe, shop
        self._profiled: tuple[list[tuple[int, ...]], Program, Sequence[Step]] | None = None

    def listing(self, feeds: Feeds, winograd: bool, shared: Shared) -> tuple[Listing, object]:
        trace = Trace()
        try:
            return self._compile(trace, [feed.shape for feed in feeds], feeds, winograd, shared)[:2]
        except Unsupported as refusal:
            if trace.reads_values:
                raise
            raise UnsupportedShapes(str(refusal)) from refusal

    def guessed(self, winograd: bool) -> list[tuple[Listing, object]]:
        """Programs for shapes that are likely to come, if those can be guessed.

        What a lowering has compared an open size with corrects the guess: if it failed, the size may have to be that.
        If it took another way for a batch of one, that gets a program too.
        """
        dims = [port.dims for port in self._recipe.inputs]
        if None in dims:
            return []
        names = [[_open_name(dim, (i, axis)) for axis, dim in enumerate(each or ())] for i, each in enumerate(dims)]
        assumed: dict[Hashable, int] = {}
        made: list[tuple[Listing, object]] = []
        for _ in range(_MAX_GUESSES):
            trace = Trace()
            shapes = [tuple(n if isinstance(n, int) else assumed.get(n, _ASSUMED_SIZE) for n in each) for each in names]
            try:
                made.append(self._compile(trace, shapes, [None] * len(shapes), winograd)[:2])
                others = [each for each in trace.other_extents() if each[1:] == (0, 1)]
            except Unsupported:
                break
            except InvalidArgument:
                others = [] if made else [each for each in trace.other_extents() if each[2] > 1][-1:]
            new = {names[i][axis]: size for i, axis, size in others if not isinstance(names[i][axis], int)}
            if len(made) > 1 or new.keys() <= assumed.keys():
                break
            assumed |= new
        return made

    def loop(self, program: Program, feeds: Feeds, how: Repetition) -> Loop | None:
        assert isinstance(program.origin, _Origin)
        listing, (trace, sizes, _) = program.listing, program.origin
        sources: dict[int | None, int | Literal["counter"]] = {how.counter: "counter", **dict(how.carried)}
        roles: dict[int | None, Any] = {how.condition: "condition", **dict.fromkeys(how.stacked, "stacked")}
        arithmetic, pinned = trace.arithmetic(sizes)
        alike = all((feeds[i].ndim, feeds[i].dtype) == listing.outputs[o] for i, o in how.carried)
        boolean = how.condition is None or listing.outputs[how.condition][1] == np.bool
        counts = how.counter is None or (feeds[how.counter].dtype == np.int64 and feeds[how.counter].size == 1)
        if listing.tables or not (alike and boolean and counts and fits_natively(arithmetic)):
            return None
        routine = Trips(
            arithmetic,
            listing.blocks,
            tuple(TripInput(feed.dtype.name, feed.ndim, sources.get(i)) for i, feed in enumerate(feeds)),
            tuple(TripOutput(t.itemsize, rank, roles.get(i, "state")) for i, (rank, t) in enumerate(listing.outputs)),
        )
        pin = trace.formula("feeds", pinned, guarded=False)
        return Loop(self._shop.loaded([routine])[routine], pin, self._shop.threads)

    def timings(self, feeds: Feeds, winograd: bool, runtime: Runtime) -> list[Timing]:
        """It lowers the partition anew for these very shapes, whose primitives then tell each step's work."""
        shapes = [feed.shape for feed in feeds]
        if not self._profiled or self._profiled[0] != shapes:
            listing, _, steps = self._compile(Trace(), shapes, feeds, winograd)
            self._profiled = shapes, Program(listing, runtime.threads), steps
        _, program, steps = self._profiled
        timings: list[Timing] = []
        if setup := program.setup(feeds):

            def drive(call: Callable[[Setup], int]) -> None:
                timings.extend(time_steps(steps, setup, call))

            runtime.run(setup, feeds, drive)
        return timings

    def _compile(
        self,
        trace: Trace,
        shapes: Sequence[tuple[int, ...]],
        feeds: Sequence[NDArray[Any] | None],
        winograd: bool,
        shared: Shared = (),
    ) -> tuple[Listing, _Origin, Sequence[Step]]:
        """A program for these shapes. A feed is None where its shape is only assumed."""
        shop = self._shop
        threads = trace.atom(THREADS, (), shop.threads) if shop.portable else shop.threads
        flow = lower(self._recipe, trace, shapes, feeds, shop.target.byte_products, shop.fusing, shared)
        if shop.fusing:
            fuse(flow)
        try:
            schedule = lay_out(flow, Machine(shop.target, threads, winograd, shop.rounding, shop.weights))
            names = shop.loaded(each for step in schedule.steps for each in step.routines())
            listing, sizes, constants = link(flow, schedule, trace, names, threads, shop.guarded)
        except OverflowError:
            raise Unsupported("a size does not fit in 64 bits") from None
        overwritten = {position for _, position in listing.overwrites}
        # The flow knows a 16-bit float only as a uint16.
        declared = (port.dtype for i, port in enumerate(self._recipe.outputs) if i not in overwritten)
        outputs = [
            (rank, t if t is not None and t in HALVES else own)
            for (rank, own), t in zip(listing.outputs, declared, strict=True)
        ]
        return listing._replace(outputs=outputs), _Origin(trace, sizes, constants), schedule.steps


def _open_name(dim: int | str | None, place: tuple[int, int]) -> Hashable:
    """A fixed size as it is, and for an open one its name, or else its place."""
    return place if dim is None or (isinstance(dim, int) and dim < 0) else dim
