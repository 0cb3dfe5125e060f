"""Share memory between buffers whose lifetimes do not overlap."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from splice_fused.layout.schedule import Schedule
from splice_fused.layout.views import Buffer, View
from splice_fused.sizes import Size, hint, largest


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
    busy_until: dict[Slot, int] = {}
    for buffer, steps in lives.items():
        need = hint(buffer.size)
        free = [slot for slot in slots if share and busy_until[slot] < steps[0]]
        # The slot that must grow least; among those the one used last, which is likeliest to be in the cache.
        slot = min(free, key=lambda slot: (max(need - slot.most, 0), -busy_until[slot]), default=None)
        if slot is None:
            slots.append(slot := Slot([]))
        slot.most = max(slot.most, need)
        slot.buffers.append(buffer)
        busy_until[slot] = steps[-1]
    return slots
