"""Memory for large results, which comes back when the caller has dropped them."""

from __future__ import annotations

import math
import weakref
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from splice.system.machine import usable_memory

_MIN_BYTES = 1 << 19  # The C library reuses smaller blocks by itself.
_MAX_IDLE = 256  # Blocks.
_idle_limit = cache(lambda: min(usable_memory() // 16, 1 << 30))
_lent: weakref.WeakValueDictionary[int, NDArray[Any]] = weakref.WeakValueDictionary()


class ResultPool:
    """Gives a kernel arrays for its results. The first write to fresh memory costs a page fault every 4 KiB.

    An array from it is the caller's, like any result, but a view that cannot be resized in place. Its memory is used
    again once it and all its views are gone.
    """

    def __init__(self) -> None:
        self._idle: dict[int, NDArray[np.uint8]] = {}  # Threads and finalizers change it without a lock.
        self._closed = False

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """As `numpy.empty`."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _MIN_BYTES or np.dtype(dtype).hasobject:
            return np.empty(shape, dtype)
        block = self._take(size)
        lease = np.frombuffer(block.data[:size], np.uint8)  # Every view of the result has this as its base.
        weakref.finalize(lease, _give_back, weakref.ref(self), block).atexit = False
        result = lease.view(dtype).reshape(shape)
        _lent[id(result)] = result
        return result

    def close(self) -> None:
        """Free the idle memory, and keep none from now on."""
        self._closed = True
        self._idle.clear()

    def _take(self, size: int) -> NDArray[np.uint8]:
        idle = self._idle.copy()
        for key, block in reversed(idle.items()):
            if size <= len(block) <= 2 * size and self._idle.pop(key, None) is not None:
                return block
        for key, block in idle.items():
            if size // 2 < len(block) < size:  # A result has outgrown it, as a decoder's cache does.
                self._idle.pop(key, None)
        return np.empty(size + size // 4, np.uint8)


def _give_back(owner: weakref.ref[ResultPool], block: NDArray[np.uint8]) -> None:
    if (pool := owner()) and not pool._closed:
        pool._idle[id(block)] = block
        idle = pool._idle.copy()
        excess = sum(map(len, idle.values())) - _idle_limit()
        for key, oldest in idle.items():
            if excess <= 0 and len(pool._idle) <= _MAX_IDLE:
                break
            pool._idle.pop(key, None)
            excess -= len(oldest)


def is_lent(array: object) -> bool:
    """Whether this very array came from a pool."""
    return _lent.get(id(array)) is array
