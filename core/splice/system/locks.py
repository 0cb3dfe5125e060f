"""The lock that survives a fork. All of Splice's fork handlers are here."""

from __future__ import annotations

import contextlib

# Of two fork handlers the later runs first. logging's takes a lock that the holder of one of ours may need.
import logging  # noqa: F401
import os
import threading
import time
import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING

_POLL_SECONDS = 0.001

_all: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()
_delaying: list[weakref.ref[ForkSafeLock]] = []


class _Forwarded(property):
    """A method that is another object's own.

    `with` then calls straight into C. In a method written in Python, Ctrl-C could land while it holds the lock.
    """

    def __call__(self, instance: object, *arguments: object) -> object:
        return self.__get__(instance)(*arguments)  # This is how `ExitStack` calls it.


class ForkSafeLock:
    """A reentrant lock that a forked child finds open, although the thread that held it is gone.

    What it guards must be whole at every moment, since a child may see it at any. Where it cannot be:

    delays_forks: a fork waits for the lock, and holds it meanwhile. If this is a function, the fork then goes on
        waiting for as long as that returns True. Its holder may take such locks that are older, and no newer one.
    in_child: is called in a forked child, to reset what the parent's other threads have left behind.
    """

    if TYPE_CHECKING:

        def __enter__(self) -> object: ...
        def __exit__(self, *exception: object) -> None: ...

    else:
        __enter__ = _Forwarded(attrgetter("_lock.__enter__"))
        __exit__ = _Forwarded(attrgetter("_lock.__exit__"))

    def __init__(
        self, *, delays_forks: bool | Callable[[], bool] = False, in_child: Callable[[], None] | None = None
    ) -> None:
        self._delays_forks, self._in_child = delays_forks, in_child
        self._open()
        _all.add(self)
        if delays_forks:
            _delaying.append(weakref.ref(self, _delaying.remove))

    def wait_for(self, condition: Callable[[], bool]) -> None:
        """While the lock is held: let other threads have it until `condition` holds."""
        while not condition():
            threading.Condition(self._lock).wait(_POLL_SECONDS)

    def _open(self) -> None:
        self._lock = threading.RLock()


def _delaying_locks() -> list[ForkSafeLock]:
    """The locks in the order in which a fork takes them: the newest first, since its holder may need older ones."""
    return [lock for reference in _delaying[::-1] if (lock := reference())]


def _before_fork() -> None:
    taken: list[ForkSafeLock] = []
    while (locks := _delaying_locks()) != taken:  # An import that was waited for may have made another.
        for lock in taken:
            lock.__exit__(None, None, None)
        for lock in locks:
            lock.__enter__()
            while callable(lock._delays_forks) and lock._delays_forks():
                time.sleep(_POLL_SECONDS)
        taken = locks


def _in_parent() -> None:
    for lock in _delaying_locks():
        with contextlib.suppress(RuntimeError):  # It was made after the others were taken.
            lock.__exit__(None, None, None)


def _in_child() -> None:
    locks = list(_all)
    for lock in locks:
        lock._open()
    for lock in locks:
        if lock._in_child:
            lock._in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
