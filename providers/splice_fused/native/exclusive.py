"""Keep Ctrl-C and forks out of llvmlite, where they could leave its lock held, or have an object freed twice."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from splice import ForkSafeLock

lock = ForkSafeLock(delays_forks=True)


@contextmanager
def in_llvm() -> Iterator[None]:
    """Every call of `llvmlite.binding` belongs in this block."""
    with _uninterrupted(), lock:
        yield


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the block has ended."""
    handler = signal.getsignal(signal.SIGINT)
    arrivals: list[FrameType | None] = []
    if not callable(handler):
        yield
        return
    try:
        signal.signal(signal.SIGINT, lambda _, frame: arrivals.append(frame))
    except ValueError:  # This is not the main thread, which alone runs Python's handlers.
        yield
        return
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrivals:
            handler(signal.SIGINT, arrivals[0])
