"""A schedule made runnable: a fixed table of steps, and a small function that gives its values for any shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice import Unsupported
from splice_fused import pages
from splice_fused.generate.jit import address_of, prepare
from splice_fused.generate.walk import header_bytes
from splice_fused.layout.arena import plan_slots
from splice_fused.layout.schedule import Argument, Machine, Schedule
from splice_fused.layout.views import Buffer, View
from splice_fused.primitives import Flow, Table
from splice_fused.sizes import Size, Sym, Trace, largest, round_up, split_constant

_PAGE_STAGGER = 5 * pages.ALIGNMENT  # Between slots, so that a load and a store do not alias at multiples of 4 KiB.


@dataclass(frozen=True)
class Setup:
    """All that a program needs for one set of shapes."""

    program: Program
    job: NDArray[np.int64]
    """The table's bounds, the scratch's stride, and the values."""
    outputs: Sequence[tuple[tuple[int, ...], np.dtype[Any]]]
    blocks: Sequence[int]
    """The size of each block of working memory, in bytes. The last starts with the header and the scratch."""
    tables: Sequence[Callable[[], NDArray[Any]]]
    bytes: int
    """The size of the outputs and the blocks together."""
    result_bytes: int
    work: int
    parallel: bool
    """Whether a step has more than one task."""


@dataclass(frozen=True, eq=False)
class Program:
    """A partition as a table of steps, for all the shapes that pass its guards.

    A run's arrays are the feeds, the tables, the outputs and the blocks, in that order.
    """

    ranks: list[int]
    measure: Callable[[Sequence[NDArray[Any]]], tuple[int, ...] | None]
    """Gives the sizes that `setup` reads for some feeds, or None if a guard fails."""
    reads_values: bool
    blocks: int
    outputs: Sequence[tuple[int, np.dtype[Any]]]
    """Each output's rank and type."""
    tables: Sequence[tuple[Callable[..., NDArray[Any]], int, bool]]
    """For each Table primitive: its function, how many sizes that takes, and whether it is volatile."""
    table: NDArray[np.int64]
    """The steps, in the form that `generate.walk` describes."""
    bounds: tuple[int, int]
    """The addresses of the table's start and end."""
    nodes: dict[int, str]
    """The node of each step, by the step's offset in the table."""
    trace: Trace
    sizes: Sequence[Size]
    """What `measure` gives: the work, the most tasks, the scratch, the blocks, the shapes, and the rest."""
    constants: Sequence[Buffer]
    """Keeps alive what the table points to."""

    def setup(self, feeds: Sequence[NDArray[Any]]) -> Setup | None:
        """The setup for these feeds, or None if the program does not serve them."""
        if self.ranks != [feed.ndim for feed in feeds] or (measured := self.measure(feeds)) is None:
            return None
        sizes = iter(measured)
        work, tasks, scratch, *blocks = islice(sizes, 3 + self.blocks)
        outputs = [(tuple(islice(sizes, rank)), dtype) for rank, dtype in self.outputs]
        factories = [(partial(make, *islice(sizes, count)), volatile) for make, count, volatile in self.tables]
        try:
            job = np.array([*self.bounds, scratch, *sizes], np.int64)
        except OverflowError:
            raise Unsupported("a size does not fit in 64 bits") from None
        size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in outputs)
        tables = [make if volatile else cache(make) for make, volatile in factories]
        return Setup(self, job, outputs, blocks, tables, size + sum(blocks), size, work, tasks > 1)


def link(flow: Flow, schedule: Schedule, trace: Trace, machine: Machine, guarded: bool) -> Program:
    """Turn a schedule into a program: give each buffer its place, and each routine its machine code.

    If `guarded`, every buffer is a block of its own. Otherwise there is one block, the arena.
    """
    tables: Sequence[Table] = list(schedule.tables)
    outside = (*schedule.inputs, *schedule.tables.values(), *schedule.outputs)
    bases: dict[Buffer, tuple[int, Size]] = {buffer: (i, 0) for i, buffer in enumerate(outside, 1)}
    scratch = round_up(largest(step.scratch for step in schedule.steps), pages.ALIGNMENT)
    planned, blocks = plan_slots(schedule, share=not guarded), list[Size]()
    arena = header_bytes(len(outside) + (len(planned) if guarded else 0) + 1) + scratch * machine.threads
    for slot in planned:
        block = len(outside) + len(blocks) + 1
        bases.update(dict.fromkeys(slot.buffers, (block, 0 if guarded else arena)))
        if guarded:
            blocks.append(slot.size)
        else:
            arena = trace.named(arena + round_up(slot.size, pages.ALIGNMENT) + _PAGE_STAGGER)
    blocks.append(arena)

    constants: dict[Buffer, int] = {}

    def value(argument: Argument) -> tuple[int, Size]:
        """The number of the array whose address is added, or 0; and the rest."""
        if isinstance(argument, int | Sym):
            return 0, argument
        if not isinstance(argument, View):
            return 0, address_of(argument, machine.target)
        buffer, offset = argument.buffer, argument.offset * argument.itemsize
        if buffer.array is None:
            number, base = bases[buffer]
            return number, base + offset
        if buffer not in constants:
            constants[buffer] = pages.address(buffer.array)
        return 0, constants[buffer] + offset

    prepare([each for step in schedule.steps for each in step.routines()], machine.target)
    slots: dict[str, tuple[int, Size]] = {"0": (0, 0)}
    words: list[int] = []
    nodes = {}
    for step in schedule.steps:
        nodes[len(words) * 8] = step.node
        words += [address_of(step.routine, machine.target), len(step.arguments) + 1]
        for argument in (step.tasks, *step.arguments):
            if type(argument) is int:
                words += (0, argument)
            else:
                number, rest = value(argument)
                key, varying, addend = split_constant(rest)
                index, _ = slots.setdefault(key, (len(slots), varying))
                words += (index | number << 32, addend)

    tasks = largest(step.tasks for step in schedule.steps) if machine.threads > 1 else 1
    sizes = [schedule.work, tasks, scratch, *blocks, *(size for tensor in flow.outputs for size in tensor.shape)]
    sizes += [*(size for table in tables for size in table.sizes), *(size for _, size in slots.values())]
    table = np.array(words, np.int64)
    return Program(
        ranks=[len(tensor.shape) for tensor in flow.inputs],
        measure=trace.function("feeds", sizes, guarded=True),
        reads_values=trace.reads_values,
        blocks=len(blocks),
        outputs=[(len(tensor.shape), np.dtype(tensor.dtype)) for tensor in flow.outputs],
        tables=[(each.make, len(each.sizes), each.volatile) for each in tables],
        table=table,
        bounds=(pages.address(table), pages.address(table) + table.nbytes),
        nodes=nodes,
        trace=trace,
        sizes=sizes,
        constants=list(constants),
    )
