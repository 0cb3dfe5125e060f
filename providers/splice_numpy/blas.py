"""BLAS serves the whole process. This holds its threads to a budget, and keeps it from hanging or exiting."""

from __future__ import annotations

import mmap
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import threadpoolctl

import splice

_BUFFER_BYTES = 40 << 20  # OpenBLAS maps 32 MiB for each thread that is inside it, and keeps them.
_WARM_UP_SIDE = 256  # A smaller product needs no buffer.

_multiplying: set[int] = set()  # The threads that are inside BLAS.
_gate = splice.ForkSafeLock(delays_forks=lambda: bool(_multiplying - {threading.get_ident()}))


class _Blas:
    """BLAS's thread count, which is lowered while kernels run and restored after the last, and its buffers."""

    def __init__(self) -> None:
        self._libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
        self._users: set[object] = set()
        self._before: list[int] = []
        self._buffers = 0

    def limit(self, user: object, threads: int) -> None:
        with _gate:
            if not self._before:
                self._before = [library.num_threads or 1 for library in self._libraries]
            self._users.add(user)
            self._set([min(threads, before) for before in self._before])

    def restore(self, user: object) -> None:
        """End that user's `limit`. It may be called again."""
        with _gate:
            self._users.discard(user)
            if self._before and not self._users:
                self._set(self._before)
                self._before = []

    def provide(self, buffers: int) -> None:
        """Raise MemoryError unless BLAS can have that many buffers. OpenBLAS ends the process if it is refused one."""
        if buffers > self._buffers:
            square = np.ones((_WARM_UP_SIDE, _WARM_UP_SIDE))
            try:
                mmap.mmap(-1, _BUFFER_BYTES).close()
            except OSError:
                raise MemoryError("There is no room for the buffer of a matrix product") from None
            np.matmul(square, square)  # It takes the buffer now, before an operator's arrays take the room.
            self._buffers = buffers

    def _set(self, counts: list[int]) -> None:
        for library, count in zip(self._libraries, counts, strict=True):
            library.set_num_threads(count)


_blas = cache(_Blas)


def with_threads(threads: int, kernel: splice.Kernel) -> splice.Kernel:
    """The kernel, with BLAS held to that many threads."""

    def run(inputs: Any) -> Any:
        blas, user = _blas(), object()
        try:
            blas.limit(user, threads)
            outputs = kernel(inputs)
            blas.restore(user)
        except BaseException:  # Unlike `finally`, this also finishes a `restore` that Ctrl-C has cut short.
            blas.restore(user)
            raise
        return outputs

    return run


def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which multiplies matrices, with a buffer ready for it and with forks held back while it runs.

    OpenBLAS ends its threads at a fork, and a product that is under way would wait for them for ever.
    """

    def multiply(*inputs: Any, **attributes: Any) -> Any:
        thread = threading.get_ident()
        try:
            with _gate:
                _multiplying.add(thread)
                _blas().provide(len(_multiplying))
            return function(*inputs, **attributes)
        finally:
            _multiplying.discard(thread)

    return multiply
