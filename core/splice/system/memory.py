"""Collect garbage at the right times, and hand freed memory back to the operating system."""

import ctypes
import gc
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_RARELY = 200_000  # New objects between collections.
_LOADING_BYTES = 16 << 20  # A few times what onnx's schemas take.


@contextmanager
def few_collections() -> Iterator[None]:
    """Collect garbage seldom. While a graph is built nearly every new object stays, so collecting is wasted time."""
    before = gc.get_threshold()
    young, _, oldest = before
    changed = 0 < young < _RARELY
    if changed:
        gc.set_threshold(_RARELY, _RARELY, oldest)
    try:
        yield
    finally:
        if changed:
            gc.set_threshold(*before)


def check_room_to_load() -> None:
    """Raise MemoryError if the address space is nearly used up. onnx's C++ would end the process there."""
    try:
        mmap.mmap(-1, _LOADING_BYTES).close()
    except OSError:
        raise MemoryError from None


def release_memory() -> None:
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # glibc keeps freed blocks that lie below a live one.
