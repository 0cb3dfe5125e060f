"""BLAS has one pool of threads for the whole process. This holds it to a budget, and keeps it whole across a fork."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


class _Threads:
    """The count is lowered while kernels run, and restored after the last."""

    def __init__(self) -> None:
        self._libraries = ThreadpoolController().select(user_api="blas").lib_controllers
        self._users = 0
        self._before: list[int] = []

    @contextmanager
    def limited(self, threads: int) -> Iterator[None]:
        with _gate:
            if not self._users:
                self._before = [library.num_threads or 1 for library in self._libraries]
            self._users += 1
            self._set([min(threads, before) for before in self._before])
        try:
            yield
        finally:
            with _gate:
                self._users -= 1
                if not self._users:
                    self._set(self._before)

    def _set(self, counts: list[int]) -> None:
        for library, count in zip(self._libraries, counts, strict=True):
            library.set_num_threads(count)


threads = cache(_Threads)
_gate = threading.Lock()
_inside: set[int] = set()


def awaited_by_forks(function: Callable[..., Any]) -> Callable[..., Any]:
    """OpenBLAS ends its threads at a fork, and a product that is under way would wait for them for ever."""

    def multiply(*inputs: Any, **attributes: Any) -> Any:
        try:
            with _gate:
                _inside.add(threading.get_ident())
            return function(*inputs, **attributes)
        finally:
            _inside.discard(threading.get_ident())

    return multiply


def _before_fork() -> None:
    _gate.acquire()
    while _inside - {threading.get_ident()}:
        time.sleep(0.001)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_gate.release, after_in_child=_gate.release)
