"""A schedule made runnable: a fixed table of steps, and two small functions that give its values for any shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice_fused import pages
from splice_fused.generate.jit import address_of
from splice_fused.layout.arena import plan_slots
from splice_fused.layout.schedule import Argument, Machine, Schedule
from splice_fused.layout.views import Buffer, View
from splice_fused.primitives import Flow
from splice_fused.sizes import Size, Sym, Trace, largest, round_up, same, split_constant

_PAGE_STAGGER = 5 * pages.ALIGNMENT  # Between slots, so that a load and a store do not alias at multiples of 4 KiB.


@dataclass(frozen=True)
class Program:
    ranks: list[int]
    measure: Callable[[Sequence[NDArray[Any]]], tuple[int, ...] | None]
    """From the feeds: None if a guard fails; else the scratch stride, each block's bytes and the outputs' sizes."""
    values: Callable[[Sequence[NDArray[Any]], Sequence[int]], tuple[int, ...]]
    """From the feeds and the addresses of feeds, outputs and blocks. The first block starts with the scratch."""
    blocks: int
    outputs: Sequence[tuple[slice, str]]
    """Where in the result of `measure` each output's shape is, and its type."""
    table: NDArray[np.int64]
    bounds: tuple[int, int]
    """The table's first address, and the one after its last."""
    nodes: dict[int, str]
    """By each step's offset in the table."""
    parallel: bool
    constants: Sequence[Buffer]
    """Keeps alive what the table points to."""


def link(flow: Flow, schedule: Schedule, trace: Trace, machine: Machine, guarded: bool) -> Program:
    """If `guarded`, every buffer is a block of its own. Otherwise there is one block, the arena."""
    addresses = (trace.atom(f"addresses[{i}]", (), 0) for i in range(1 << 62))
    bases: dict[Buffer, Size] = {buffer: next(addresses) for buffer in (*schedule.inputs, *schedule.outputs)}
    scratch = round_up(largest(step.scratch for step in schedule.steps), pages.ALIGNMENT)
    arena, blocks = next(addresses), [scratch * machine.threads]
    for slot in plan_slots(schedule, share=not guarded):
        bases.update(dict.fromkeys(slot.buffers, next(addresses) if guarded else arena + blocks[0]))
        if guarded:
            blocks.append(slot.size)
        else:
            blocks[0] += round_up(slot.size, pages.ALIGNMENT) + _PAGE_STAGGER

    constants: dict[Buffer, None] = {}

    def value(argument: Argument) -> Size:
        if isinstance(argument, int | Sym):
            return argument
        if not isinstance(argument, View):
            return address_of(argument, machine.target)
        if (array := argument.buffer.array) is not None:
            constants[argument.buffer] = None
            return pages.address(array) + argument.offset * argument.itemsize
        return bases[argument.buffer] + argument.offset * argument.itemsize

    slots: dict[str, tuple[int, Size]] = {}
    words: list[int] = []
    nodes = {}
    for step in schedule.steps:
        nodes[len(words) * 8] = step.node
        words += [address_of(step.routine, machine.target), len(step.arguments) + 1]
        for argument in (step.tasks, *step.arguments):
            key, varying, addend = split_constant(value(argument))
            words += [slots.setdefault(key, (len(slots), varying))[0], addend]
    table = np.array(words, np.int64)

    shapes = [tensor.shape for tensor in flow.outputs]
    spans = pairwise(accumulate(map(len, shapes), initial=1 + len(blocks)))
    return Program(
        ranks=[len(tensor.shape) for tensor in flow.inputs],
        measure=trace.function("feeds", [scratch, *blocks, *(size for s in shapes for size in s)], guarded=True),
        values=trace.function("feeds, addresses", [size for _, size in slots.values()], guarded=False),
        blocks=len(blocks),
        outputs=[(slice(*span), tensor.dtype) for span, tensor in zip(spans, flow.outputs, strict=True)],
        table=table,
        bounds=(pages.address(table), pages.address(table) + table.nbytes),
        nodes=nodes,
        parallel=not all(same(step.tasks, 1) for step in schedule.steps),
        constants=list(constants),
    )
