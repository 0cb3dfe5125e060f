"""Keep Ctrl-C out of llvmlite, where it could leave a lock held, or have an object freed twice."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def uninterrupted() -> Iterator[None]:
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
