"""Collect garbage at the right times, and hand freed memory back to the operating system."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_RARELY = 200_000  # New objects between collections.


@contextmanager
def few_collections() -> Iterator[None]:
    """While a graph is built nearly every new object stays, so collecting is wasted time, the more the older."""
    young, _, oldest = before = gc.get_threshold()
    if changed := 0 < young < _RARELY:
        gc.set_threshold(_RARELY, _RARELY, oldest)
    try:
        yield
    finally:
        if changed:
            gc.set_threshold(*before)


def release_memory() -> None:
    gc.collect()  # Graphs are cyclic, and their values hold the weights.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # glibc keeps freed blocks that lie below a live one.
