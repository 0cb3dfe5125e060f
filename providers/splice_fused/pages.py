"""Memory straight from the operating system, which gets it back when the last array over it is gone."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import sys
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice_fused.sizes import round_up

HUGE_PAGE = 2 << 20
ALIGNMENT = 64
_PROT_NONE, _PAGE_NOACCESS = 0, 1  # The same protection, on POSIX and on Windows.
_system = cache(lambda: ctypes.CDLL("kernel32" if sys.platform == "win32" else None))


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
        if not _make_unreadable(address(array) + offset):
            raise MemoryError("The system refused another guard page.")
    return array[len(array) - page - size : len(array) - page]


def guarded_copy(array: NDArray[Any]) -> NDArray[Any]:
    """A copy of the array between unreadable pages."""
    copy = allocate_guarded(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def address(array: NDArray[Any]) -> int:
    return array.ctypes.data


def _make_unreadable(start: int) -> bool:
    """Forbid all access to the page at that address. False if the system refuses."""
    page = ctypes.c_void_p(start), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        former = ctypes.c_uint32()
        return _system().VirtualProtect(*page, _PAGE_NOACCESS, ctypes.byref(former)) != 0
    return _system().mprotect(*page, _PROT_NONE) == 0


def _map(size: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # Private: a forked child must not share it.
    except (OSError, OverflowError) as error:
        raise MemoryError(f"Cannot allocate {size} bytes.") from error
