"""The numbers on which Python and native code agree."""

from __future__ import annotations

import enum
from typing import Any

MAX_ARGUMENTS = 1024
LINE = 16  # Words. Two cache lines, since CPUs fetch them in pairs.

# Indices into the state that a run's threads share.
OPEN = 0  # The number of the run that workers may join, or 0; negative tells them to stop.
THREADS, YIELD, RUNS, TABLE, TABLE_END, VALUES, SCRATCH_STRIDE, ADDRESSES, SCRATCH = range(LINE, LINE + 9)
INSIDE, DONE, FAILURE, CURSORS = range(2 * LINE, 6 * LINE, LINE)

TABLE_WIDTH = 8
"""Addresses per tap in a tile's table: the most rows that a tile has."""
FEW_ROWS = 3
"""Up to this many, a product uses each weight once, and is bound by memory."""
MAX_CHUNK_TAPS = 64
"""The most taps in one chunk of a product's depth."""

OBJECT_OFFSETS = object.__basicsize__, tuple.__basicsize__
"""Where a tuple's length or an array's data pointer lies, and a tuple's first item, by Python's and numpy's ABI."""


class Status(enum.IntEnum):
    """What a kernel returns."""

    OK = 0
    BAD_INDEX = 1
    ZERO_DIVISOR = 2
    INEXACT = 3  # Winograd met a value that would spoil its neighbours. The run is repeated without it.
    DECLINED = 4  # A value that the kernel cannot get right. The next provider takes the run.


def header_bytes(arrays: Any) -> Any:
    """The room at the start of a run's last array for the addresses of so many, after a 0. The scratch follows."""
    return (arrays + 8) // 8 * 64
