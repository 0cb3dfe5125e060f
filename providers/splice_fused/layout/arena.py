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
    buffers: list[Buffer]
    most: int = 0
    """Its size for the shapes at hand."""

    @property
    def size(self) -> Size:
        return largest(buffer.size for buffer in self.buffers)


def plan_slots(schedule: Schedule, *, share: bool) -> list[Slot]:
    """A slot is as large as its largest buffer, whatever the shapes, so one plan serves them all."""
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
            # The slot that must grow least; among those the one used last, which is likeliest to be in the cache.
            recent = range(max(len(free) - _CANDIDATES, 0), len(free))
            _, number = free.pop(min(recent, key=lambda i: (max(need - slots[free[i][1]].most, 0), -free[i][0])))
        else:
            number = len(slots)
            slots.append(Slot([]))
        slots[number].most = max(slots[number].most, need)
        slots[number].buffers.append(buffer)
        heapq.heappush(busy, (steps[-1], number))
    return slots
