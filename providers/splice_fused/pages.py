"""Memory straight from the operating system, which gets it back when the last array over it is gone."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice_fused.sizes import round_up

HUGE_PAGE = 2 << 20
ALIGNMENT = 64
_libc = cache(lambda: ctypes.CDLL(None))


def allocate(size: int) -> NDArray[np.uint8]:
    """`size` bytes, zeroed and aligned.

    Large blocks ask for huge pages: streaming weights otherwise misses the TLB every 4 KiB.
    """
    alignment = HUGE_PAGE if size >= HUGE_PAGE // 2 else mmap.PAGESIZE
    padded = round_up(max(size, 1), alignment)
    pages = _map(padded + alignment - mmap.PAGESIZE)
    if alignment == HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(pages, np.uint8)
    return array[-address(array) % alignment :][:size]


def allocate_guarded(size: int) -> NDArray[np.uint8]:
    """`size` bytes of NaN that end where an unreadable page begins. Another lies before their first page."""
    page = mmap.PAGESIZE
    array = np.frombuffer(_map(round_up(size, page) + 2 * page), np.uint8)
    array[:] = 0xFF
    for offset in (0, len(array) - page):
        if _libc().mprotect(ctypes.c_void_p(address(array) + offset), ctypes.c_size_t(page), 0):
            raise MemoryError("The system refused another guard page.")
    return array[len(array) - page - size : len(array) - page]


def guarded_copy(array: NDArray[Any]) -> NDArray[Any]:
    """A copy of the array between unreadable pages."""
    copy = allocate_guarded(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def address(array: NDArray[Any]) -> int:
    return array.ctypes.data


def _map(size: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # Private: a forked child must not share it.
    except (OSError, OverflowError) as error:
        raise MemoryError(f"Cannot allocate {size} bytes.") from error
