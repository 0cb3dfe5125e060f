"""A partition's kernel: the programs made for it so far, each valid for all the shapes that pass its guards."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice import Repetition, Timing, Unsupported
from splice.errors import InvalidArgument, OutOfMemory
from splice_fused.fuse import fuse
from splice_fused.layout import lay_out
from splice_fused.layout.schedule import Machine, Step
from splice_fused.lower import HALVES, Recipe, lower
from splice_fused.run.loops import Loop
from splice_fused.run.profile import time_steps
from splice_fused.run.program import Program, Setup, link
from splice_fused.run.runtime import Runtime
from splice_fused.sizes import Trace

MAX_PROGRAMS = 16
MAX_SETUPS = 256
_ASSUMED_SIZE = 64  # For an open dimension, until a run shows a real one.


class FusedKernel:
    """Runs one partition, in which a string is an int64.

    It keeps its programs, with and without Winograd, and a setup for each recent shape.
    """

    self_contained = True

    def __init__(self, recipe: Recipe, machine: Machine, runtime: Runtime, fusing: bool) -> None:
        self._recipe, self._machine, self._runtime, self._fusing = recipe, machine, runtime, fusing
        self._inputs = [(port.position, _native(port.dtype)) for port in recipe.inputs]
        self._loops: dict[tuple[Program, Repetition], Loop | None] = {}
        self._programs: dict[bool, list[Program]] = {False: [], True: []}
        self._setups: dict[tuple[tuple[int, ...], ...], Setup] = {}
        self._profiled: tuple[list[tuple[int, ...]], Program, Sequence[Step]] | None = None
        self._compile_ahead()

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
            if any(call.op_type == "If" for call in self._recipe.calls):  # The branch that is taken may need less.
                raise Unsupported("there is not memory enough for both branches of an If") from None
            raise
        assert outputs is not None
        return outputs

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
            loop = self._loops.get((setup.program, how)) or self._new_loop(setup.program, feeds, how)
            return loop.run(self._runtime, setup, feeds, how, limit) if loop else (0, [])
        except (InvalidArgument, Unsupported, MemoryError, OverflowError):
            return 0, []

    def profile(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], list[Timing]]:
        """The outputs, and each step's time.

        It lowers the partition anew for these very shapes, whose primitives then tell each step's work.
        """
        outputs = self(inputs)
        feeds = [_readable(inputs[position], dtype) for position, dtype in self._inputs]
        shapes = [feed.shape for feed in feeds]
        if not self._profiled or self._profiled[0] != shapes:
            self._profiled = (shapes, *self._compile(shapes, feeds, self._machine.winograd))
        _, program, steps = self._profiled
        timings: list[Timing] = []
        if setup := program.setup(feeds):
            self._runtime.run(setup, feeds, lambda call: timings.extend(time_steps(steps, setup, call)))
        return outputs, timings

    def _new_setup(self, feeds: Sequence[NDArray[Any]]) -> Setup:
        setup = self._setup(feeds, self._machine.winograd)
        if not setup.program.reads_values:
            if len(self._setups) >= MAX_SETUPS or (setup.tables and len(self._setups) >= MAX_PROGRAMS):
                self._setups = {}
            self._setups[tuple([feed.shape for feed in feeds])] = setup
        return setup

    def _new_loop(self, program: Program, feeds: Sequence[NDArray[Any]], how: Repetition) -> Loop | None:
        loops = self._loops if len(self._loops) < MAX_PROGRAMS else {}
        if (program, how) not in loops:
            loops[program, how] = Loop.of(program, feeds, how, self._machine.target)
        self._loops = loops
        return loops[program, how]

    def _setup(self, feeds: Sequence[NDArray[Any]], winograd: bool) -> Setup:
        """A setup from the newest program whose guards the feeds pass, or else from a new program."""
        for program in self._programs[winograd]:
            if setup := program.setup(feeds):
                return setup
        program, _ = self._compile([feed.shape for feed in feeds], feeds, winograd)
        setup = program.setup(feeds)
        assert setup
        return setup

    def _compile(
        self, shapes: Sequence[tuple[int, ...]], feeds: Sequence[NDArray[Any] | None], winograd: bool
    ) -> tuple[Program, Sequence[Step]]:
        """Make and keep a program for these shapes. A feed is None where its shape is only assumed."""
        trace, machine = Trace(), replace(self._machine, winograd=winograd)
        flow = lower(self._recipe, trace, shapes, feeds, machine.target.byte_products, self._fusing)
        if self._fusing:
            fuse(flow)
        try:
            schedule = lay_out(flow, machine)
            program = link(flow, schedule, trace, machine, self._runtime.guarded)
        except OverflowError:
            raise Unsupported("a size does not fit in 64 bits") from None
        declared = (port.dtype for port in self._recipe.outputs)  # The flow knows a 16-bit float only as a uint16.
        outputs = [
            (rank, t if t is not None and t in HALVES else own)
            for (rank, own), t in zip(program.outputs, declared, strict=True)
        ]
        program = replace(program, outputs=outputs)
        self._programs[winograd] = [program, *self._programs[winograd]][:MAX_PROGRAMS]
        return program, schedule.steps

    def _compile_ahead(self) -> None:
        """Generate code and pack weights at load time. If the guessed shapes do not work, the first run does it."""
        dims = [port.dims for port in self._recipe.inputs]
        shapes = [tuple(d if isinstance(d, int) and d >= 0 else _ASSUMED_SIZE for d in each or ()) for each in dims]
        if None not in dims:
            with contextlib.suppress(InvalidArgument, Unsupported):
                self._compile(shapes, [None] * len(shapes), self._machine.winograd)


def _native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.int64) if dtype.kind == "O" else dtype


def _readable(tensor: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The tensor as native code reads it: dense and aligned. Another provider may hand over any view."""
    array = np.asarray(tensor)
    if array.dtype != dtype:
        raise Unsupported(f"an input arrived as {array.dtype}, where the model says {dtype}")
    return array if array.flags.c_contiguous and array.flags.aligned else array.astype(dtype, order="C")
