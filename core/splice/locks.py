"""Locks that a forked child finds open, although the thread that held them is gone."""

from __future__ import annotations

import os
import threading
import weakref

_all: weakref.WeakSet[Lock] = weakref.WeakSet()


class Lock:
    """Reentrant. What it guards must be whole at every moment, since a child may see it at any."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _all.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        if self._lock._is_owned():  # type: ignore[attr-defined]  # It is not, if this thread forked meanwhile.
            self._lock.release()


def _open_all() -> None:
    for lock in _all:
        lock._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_all)
