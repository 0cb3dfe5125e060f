"""BLAS has one pool of threads for the whole process. This holds it to a budget, and keeps it whole across a fork."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

import splice

_multiplying: set[int] = set()  # The threads that are inside BLAS.
_gate = splice.ForkSafeLock(delays_forks=lambda: bool(_multiplying - {threading.get_ident()}))


class _Threads:
    """BLAS's thread count. It is lowered while kernels run, and restored after the last."""

    def __init__(self) -> None:
        self._libraries = ThreadpoolController().select(user_api="blas").lib_controllers
        self._users = 0
        self._before: list[int] = []

    def limit(self, threads: int) -> None:
        with _gate:
            if not self._users:
                self._before = [library.num_threads or 1 for library in self._libraries]
            self._users += 1
            self._set([min(threads, before) for before in self._before])

    def restore(self) -> None:
        """End one `limit`."""
        with _gate:
            self._users -= 1
            if not self._users:
                self._set(self._before)

    def _set(self, counts: list[int]) -> None:
        for library, count in zip(self._libraries, counts, strict=True):
            library.set_num_threads(count)


threads = cache(_Threads)


def awaited_by_forks(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with forks held back while it runs.

    OpenBLAS ends its threads at a fork, and a product that is under way would wait for them for ever.
    """

    def multiply(*inputs: Any, **attributes: Any) -> Any:
        try:
            with _gate:
                _multiplying.add(threading.get_ident())
            return function(*inputs, **attributes)
        finally:
            _multiplying.discard(threading.get_ident())

    return multiply
