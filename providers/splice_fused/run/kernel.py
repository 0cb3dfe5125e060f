"""A partition's kernel: the programs made for it so far, each valid for all the shapes that pass its guards."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice import Unsupported
from splice.errors import InvalidArgument
from splice_fused.fuse import fuse
from splice_fused.layout import lay_out
from splice_fused.layout.schedule import Machine
from splice_fused.lower import Recipe, lower
from splice_fused.run.program import Program, link
from splice_fused.run.runtime import Runtime
from splice_fused.sizes import Trace

MOST_PROGRAMS = 16
_ASSUMED_SIZE = 64  # For an open dimension, until a run shows a real one.


class FusedKernel:
    def __init__(self, recipe: Recipe, machine: Machine, runtime: Runtime, fusing: bool) -> None:
        self._recipe, self._machine, self._runtime, self._fusing = recipe, machine, runtime, fusing
        self._inputs = [(port.position, np.dtype(port.dtype)) for port in recipe.inputs]
        self._programs: dict[bool, list[Program]] = {False: [], True: []}
        self._compile_ahead()

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        feeds = [_readable(inputs[position], dtype) for position, dtype in self._inputs]
        outputs = self._run(feeds, self._machine.winograd)
        if outputs is None:
            outputs = self._run(feeds, winograd=False)
        assert outputs is not None
        return outputs

    def _run(self, feeds: Sequence[NDArray[Any]], winograd: bool) -> list[NDArray[Any]] | None:
        ranks = [feed.ndim for feed in feeds]
        for program in self._programs[winograd]:
            if program.ranks == ranks and (sizes := program.measure(feeds)):
                return self._runtime.run(program, sizes, feeds)
        program = self._compile([feed.shape for feed in feeds], feeds, winograd)
        sizes = program.measure(feeds)
        assert sizes
        return self._runtime.run(program, sizes, feeds)

    def _compile(
        self, shapes: Sequence[tuple[int, ...]], feeds: Sequence[NDArray[Any] | None], winograd: bool
    ) -> Program:
        trace, machine = Trace(), replace(self._machine, winograd=winograd)
        flow = lower(self._recipe, trace, shapes, feeds)
        if self._fusing:
            fuse(flow)
        try:
            program = link(flow, lay_out(flow, machine), trace, machine, self._runtime.guarded)
        except OverflowError:
            raise Unsupported("a size does not fit in 64 bits") from None
        self._programs[winograd] = [program, *self._programs[winograd]][:MOST_PROGRAMS]
        return program

    def _compile_ahead(self) -> None:
        """Generate code and pack weights at load time. If the guessed shapes do not work, the first run does it."""
        dims = [port.dims for port in self._recipe.inputs]
        shapes = [tuple(d if isinstance(d, int) and d >= 0 else _ASSUMED_SIZE for d in each or ()) for each in dims]
        if None not in dims:
            with contextlib.suppress(InvalidArgument, Unsupported):
                self._compile(shapes, [None] * len(shapes), self._machine.winograd)


def _readable(tensor: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Another provider may hand over any view."""
    array = np.asarray(tensor)
    if array.dtype != dtype:
        raise Unsupported(f"an input arrived as {array.dtype}, where the model says {dtype}")
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()
