"""Turn a schedule into a listing: give each buffer its place, and each routine its machine code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from splice_fused import pages
from splice_fused.generate.code import Routine
from splice_fused.layout.arena import plan_slots
from splice_fused.layout.schedule import Argument, Schedule
from splice_fused.layout.views import Buffer, View
from splice_fused.native.abi import header_bytes
from splice_fused.primitives import Flow, Table
from splice_fused.run.program import Listing
from splice_fused.sizes import Size, Sym, Trace, largest, round_up, same, split_constant

_PAGE_STAGGER = 5 * pages.ALIGNMENT  # Between slots, so that a load and a store do not alias at multiples of 4 KiB.


def link(
    flow: Flow, schedule: Schedule, trace: Trace, names: Mapping[Routine, str], threads: Size, guarded: bool
) -> tuple[Listing, list[Size], list[Buffer]]:
    """The listing, the sizes that its `measure` gives, and its constants. `names` has those of the routines' code.

    If `guarded`, every buffer is a block of its own. Otherwise there is one block, the arena.
    """
    tables: Sequence[Table] = list(schedule.tables)
    feeds = {buffer: i for i, buffer in enumerate(schedule.inputs)}
    fresh = {
        buffer: tensor for buffer, tensor in zip(schedule.outputs, flow.outputs, strict=True) if buffer not in feeds
    }
    outside = (*schedule.inputs, *schedule.tables.values(), *fresh)
    places: dict[Buffer, tuple[int, Size]] = {buffer: (i, 0) for i, buffer in enumerate(outside, 1)}
    scratch = round_up(largest(step.scratch for step in schedule.steps), pages.ALIGNMENT)
    planned, blocks = plan_slots(schedule, share=not guarded), list[Size]()
    arena = header_bytes(len(outside) + (len(planned) if guarded else 0) + 1) + scratch * threads
    for slot in planned:
        block = len(outside) + len(blocks) + 1
        places.update(dict.fromkeys(slot.buffers, (block, 0 if guarded else arena)))
        if guarded:
            blocks.append(slot.size)
        else:
            arena = trace.named(arena + round_up(slot.size, pages.ALIGNMENT) + _PAGE_STAGGER)
    blocks.append(arena)

    parts: dict[str | Buffer, int] = {}

    def part(which: str | Buffer) -> int:
        return parts.setdefault(which, len(parts) + 1)

    def value(argument: Argument) -> tuple[int, int, Size]:
        """The numbers of the run's array and of the part whose address is added, or 0; and the rest."""
        if isinstance(argument, int | Sym):
            return 0, 0, argument
        if not isinstance(argument, View):
            return 0, part(names[argument]), 0
        buffer, offset = argument.buffer, argument.offset * argument.itemsize
        if buffer.array is None:
            number, start = places[buffer]
            return number, 0, start + offset
        return 0, part(buffer), offset

    slots: dict[str, tuple[int, Size]] = {"0": (0, 0)}
    words: list[int] = []
    bases: list[int] = []
    nodes = {}
    for step in schedule.steps:
        nodes[len(words) * 8] = step.node
        words += 0, len(step.arguments) + 1
        bases += part(names[step.routine]), 0
        for argument in (step.tasks, *step.arguments):
            if type(argument) is int:
                words += 0, argument
                bases += 0, 0
            else:
                number, base, rest = value(argument)
                key, varying, addend = split_constant(rest)
                index, _ = slots.setdefault(key, (len(slots), varying))
                words += index | number << 32, addend
                bases += 0, base

    tasks = 1 if same(threads, 1) else largest(step.tasks for step in schedule.steps)
    sizes = [schedule.work, tasks, scratch, *blocks, *(size for tensor in fresh.values() for size in tensor.shape)]
    sizes += [*(size for table in tables for size in table.sizes), *(size for _, size in slots.values())]
    listing = Listing(
        ranks=[len(tensor.shape) for tensor in flow.inputs],
        measure=trace.formula("feeds", sizes, guarded=True),
        reads_values=trace.reads_values,
        blocks=len(blocks),
        outputs=[(len(tensor.shape), np.dtype(tensor.dtype)) for tensor in fresh.values()],
        tables=[(each.make, len(each.sizes), each.volatile) for each in tables],
        words=np.array(words, np.int64),
        bases=np.array(bases, np.int64),
        parts=[each if isinstance(each, str) else np.asarray(each.array) for each in parts],
        nodes=nodes,
        overwrites=[(feeds[buffer], o) for o, buffer in enumerate(schedule.outputs) if buffer in feeds],
    )
    return listing, sizes, [each for each in parts if isinstance(each, Buffer)]
