"""A partition's kernel: the programs made for it so far, each valid for all the shapes that pass its guards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from splice import Repetition, Timing, Unsupported
from splice.errors import InvalidArgument, OutOfMemory
from splice_fused.callouts.draws import Draw
from splice_fused.run.loops import Loop
from splice_fused.run.program import Listing, Program, Setup
from splice_fused.run.runtime import Runtime

MAX_PROGRAMS = 16
MAX_SETUPS = 256

Feeds = Sequence[NDArray[Any]]
Shared = tuple[tuple[int, int], ...]
"""Feeds that may be overwritten, each with the output that it would then be."""


class UnsupportedShapes(Unsupported):
    """No program can be made for feeds of these shapes, whatever their values."""


class Maker(Protocol):
    """Compiles one partition."""

    def listing(self, feeds: Feeds, winograd: bool, shared: Shared) -> tuple[Listing, object]:
        """A program for these feeds, and its `origin`."""

    def loop(self, program: Program, feeds: Feeds, how: Repetition) -> Loop | None:
        """The program's native loop, or None if a trip needs Python. `how` counts the program's own inputs."""

    def timings(self, feeds: Feeds, winograd: bool, runtime: Runtime) -> list[Timing]:
        """The time of each step."""


class Facts(NamedTuple):
    """What a kernel must know of its partition."""

    inputs: Sequence[tuple[int, np.dtype[Any]]]
    """The place of each feed among the partition's inputs, and its type in native code."""
    branches: bool
    """Whether it has an If."""
    winograd: bool
    caches: Sequence[int]
    """The feeds of which a node replaces some rows."""
    shared: Shared = ()


class FusedKernel:
    """Runs one partition, in which a string is an int64.

    It keeps its programs, with and without Winograd, and a setup for each recent shape. It asks for its `maker` only
    when these do not serve, and calls `changed` when it has more of them.
    """

    self_contained = True

    def __init__(self, facts: Facts, runtime: Runtime, maker: Callable[[], Maker], changed: Callable[[], None]) -> None:
        self.facts, self._runtime, self._maker, self._changed = facts, runtime, maker, changed
        self._inputs = facts.inputs
        self.programs: dict[bool, list[Program]] = {False: [], True: []}
        """The newest first."""
        self.loops: dict[tuple[Program, Repetition], Loop | None] = {}
        self.refusals: dict[tuple[tuple[int, ...], ...], str] = {}
        """Why there is no program for some recent shapes."""
        self.variants: dict[Shared, FusedKernel] = {}
        """The kernels that overwrite feeds."""
        self._setups: dict[tuple[tuple[int, ...], ...], Setup] = {}
        self._draws: dict[Draw, Draw] = {}

    def add(self, listing: Listing, winograd: bool, origin: object = None) -> Program:
        """Keep another program."""
        tables = [
            (self._draws.setdefault(make, make) if isinstance(make, Draw) else make, count, volatile)
            for make, count, volatile in listing.tables
        ]
        program = Program(listing._replace(tables=tables), self._runtime.threads, origin)
        self.programs[winograd] = [program, *self.programs[winograd]][:MAX_PROGRAMS]
        return program

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        feeds, shapes = [], []
        for position, dtype in self._inputs:
            x = inputs[position]
            if type(x) is not np.ndarray or x.dtype is not dtype or not (x.flags.c_contiguous and x.flags.aligned):
                x = _readable(x, dtype)
            feeds.append(x)
            shapes.append(x.shape)
        setup = self._setups.get(tuple(shapes)) or self._new_setup(feeds)
        try:
            outputs = self._runtime.run(setup, feeds)
            if outputs is None:  # Winograd met an outlier, or a value that is not finite.
                outputs = self._runtime.run(self._setup(feeds, winograd=False), feeds)
        except OutOfMemory:
            if self.facts.branches:  # The branch that is taken may need less.
                raise Unsupported("there is not memory enough for both branches of an If") from None
            raise
        assert outputs is not None
        return outputs

    def overwriting(self, pairs: Sequence[tuple[int, int]]) -> FusedKernel:
        """The kernel for runs in which these inputs' memory is to take these outputs."""
        feeds = {self._inputs[i][0]: i for i in self.facts.caches}
        return self.variant(tuple((feeds[position], output) for position, output in pairs if position in feeds))

    def variant(self, shared: Shared) -> FusedKernel:
        if shared and shared not in self.variants:
            made = FusedKernel(self.facts._replace(shared=shared), self._runtime, self._maker, self._changed)
            made._draws = self._draws
            self.variants = {**(self.variants if len(self.variants) < MAX_PROGRAMS else {}), shared: made}
            return made
        return self.variants.get(shared, self)

    def repeat(self, inputs: Sequence[Any], how: Repetition, limit: int) -> tuple[int, Sequence[Any]]:
        """Make up to `limit` trips of a loop whose body this is. What goes wrong is left for an ordinary call."""
        own = {position: i for i, (position, _) in enumerate(self._inputs)}
        how = Repetition(
            carried=tuple((own[i], output) for i, output in how.carried if i in own),
            counter=None if how.counter is None else own.get(how.counter),
            condition=how.condition,
            scanned=tuple(own[i] for i in how.scanned if i in own),
            stacked=how.stacked,
        )
        try:
            feeds = [_readable(inputs[position], dtype) for position, dtype in self._inputs]
            limit = min([limit, *(len(feeds[i]) for i in how.scanned)])
            if limit < 1:
                return 0, []
            feeds = [feed[0, ...] if i in how.scanned else feed for i, feed in enumerate(feeds)]
            setup = self._setups.get(tuple([feed.shape for feed in feeds])) or self._new_setup(feeds)
            if (setup.program, how) not in self.loops and setup.program.origin is None:  # A stored one cannot say how.
                setup = self._kept(self._compile(feeds, self.facts.winograd), feeds)
            loop = self.loops.get((setup.program, how)) or self._new_loop(setup.program, feeds, how)
            return loop.run(self._runtime, setup, feeds, how, limit) if loop else (0, [])
        except (InvalidArgument, Unsupported, MemoryError, OverflowError):
            return 0, []

    def profile(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], list[Timing]]:
        """The outputs, and each step's time."""
        outputs = self(inputs)
        feeds = [_readable(inputs[position], dtype) for position, dtype in self._inputs]
        return outputs, self._maker().timings(feeds, self.facts.winograd, self._runtime)

    def _new_setup(self, feeds: Feeds) -> Setup:
        return self._kept(self._setup(feeds, self.facts.winograd), feeds)

    def _kept(self, setup: Setup, feeds: Feeds) -> Setup:
        if not setup.program.listing.reads_values:
            if len(self._setups) >= MAX_SETUPS or (setup.tables and len(self._setups) >= MAX_PROGRAMS):
                self._setups = {}
            self._setups[tuple([feed.shape for feed in feeds])] = setup
        return setup

    def _new_loop(self, program: Program, feeds: Feeds, how: Repetition) -> Loop | None:
        if (program, how) in self.loops:
            return self.loops.get((program, how))
        loop = self._maker().loop(program, feeds, how)
        self.loops = {**(self.loops if len(self.loops) < MAX_PROGRAMS else {}), (program, how): loop}
        self._changed()
        return loop

    def _setup(self, feeds: Feeds, winograd: bool) -> Setup:
        """A setup from the newest program whose guards the feeds pass, or else from a new program."""
        for program in self.programs[winograd]:
            if setup := program.setup(feeds):
                return setup
        return self._compile(feeds, winograd)

    def _compile(self, feeds: Feeds, winograd: bool) -> Setup:
        """Make and keep a program for these feeds, and give their setup."""
        shapes = tuple([feed.shape for feed in feeds])
        if reason := self.refusals.get(shapes):
            raise Unsupported(reason)
        try:
            listing, origin = self._maker().listing(feeds, winograd, self.facts.shared)
        except UnsupportedShapes as refusal:
            if len(self.refusals) < MAX_SETUPS:
                self.refusals = {**self.refusals, shapes: str(refusal)}
                self._changed()
            raise
        setup = self.add(listing, winograd, origin).setup(feeds)
        self._changed()
        assert setup
        return setup


def _readable(tensor: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The tensor as native code reads it: dense and aligned. Another provider may hand over any view."""
    array = np.asarray(tensor)
    if array.dtype != dtype:
        raise Unsupported(f"an input arrived as {array.dtype}, where the model says {dtype}")
    return array if array.flags.c_contiguous and array.flags.aligned else array.astype(dtype, order="C")
