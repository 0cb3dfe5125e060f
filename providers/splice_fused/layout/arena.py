"""Share memory between buffers whose lifetimes do not overlap."""

from __future__ import annotations

import heapq
from collections import defaultdict
from dataclasses import dataclass

from splice_fused.layout.schedule import Schedule
from splice_fused.layout.views import Buffer, View
from splice_fused.sizes import Size, hint, largest

_CANDIDATES = 128  # More would make planning quadratic in a wide graph.


@dataclass(eq=False)
class Slot:
    """A stretch of the arena, and the buffers that use it one after another."""

    buffers: list[Buffer]
    max_bytes: int = 0
    """The size of its largest buffer, for the shapes at hand."""

    @property
    def size(self) -> Size:
        return largest(buffer.size for buffer in self.buffers)


def plan_slots(schedule: Schedule, *, share: bool) -> list[Slot]:
    """Assign the schedule's buffers to slots: one each, unless they may `share`.

    A slot is as large as its largest buffer, whatever the shapes, so one plan serves them all.
    """
    lives: dict[Buffer, list[int]] = defaultdict(list)
    for i, step in enumerate(schedule.steps):
        for argument in step.arguments:
            if isinstance(argument, View) and not argument.buffer.external:
                lives[argument.buffer].append(i)
    slots: list[Slot] = []
    busy: list[tuple[int, int]] = []  # A heap of each slot's last step and its number.
    free: list[tuple[int, int]] = []
    for buffer, steps in lives.items():
        need = hint(buffer.size)
        while share and busy and busy[0][0] < steps[0]:
            free.append(heapq.heappop(busy))
        if free:
            _, number = free.pop(_best_fit(free, slots, need))
        else:
            number = len(slots)
            slots.append(Slot([]))
        slots[number].max_bytes = max(slots[number].max_bytes, need)
        slots[number].buffers.append(buffer)
        heapq.heappush(busy, (steps[-1], number))
    return slots


def _best_fit(free: list[tuple[int, int]], slots: list[Slot], need: int) -> int:
    """The index in `free` of the slot that must grow least. Of equals, the one used last is likeliest to be cached."""

    def cost(i: int) -> tuple[int, int]:
        last_step, number = free[i]
        return max(need - slots[number].max_bytes, 0), -last_step

    return min(range(max(len(free) - _CANDIDATES, 0), len(free)), key=cost)
