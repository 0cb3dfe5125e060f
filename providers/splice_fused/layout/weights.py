"""Constants in the form that kernels read, made once per session however many programs use them."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice_fused import pages
from splice_fused.layout.views import Buffer

_SLAB = 16 << 20


class Weights:
    """Packed weights lie one after another in order of use, so prefetching past one layer's end warms the next."""

    def __init__(self, guarded: bool) -> None:
        self._guarded = guarded
        self._lock = threading.RLock()
        self._made: weakref.WeakValueDictionary[Hashable, Buffer] = weakref.WeakValueDictionary()
        self._sources: weakref.WeakKeyDictionary[Buffer, NDArray[Any]] = weakref.WeakKeyDictionary()
        self._room: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._total = 0

    def plain(self, array: NDArray[Any]) -> Buffer:
        """In C order: in place if it already is."""
        if array.flags.c_contiguous and array.flags.aligned and not self._guarded:
            return Buffer(array.nbytes, array, external=True)
        return self.packed(array, "plain", array.shape, lambda target: np.copyto(target, array))

    def packed(
        self, source: NDArray[Any], form: Hashable, shape: tuple[int, ...], fill: Callable[[NDArray[Any]], None]
    ) -> Buffer:
        """An array of `shape`, zeroed and then set by `fill`, unless `source` was packed in this form before."""
        key = pages.address(source), source.dtype, source.shape, source.strides, form, shape
        with self._lock:
            if (buffer := self._made.get(key)) is None:
                array = self._allocate(math.prod(shape) * source.itemsize).view(source.dtype).reshape(shape)
                with np.errstate(all="ignore"):
                    fill(array)
                self._made[key] = buffer = Buffer(array.nbytes, array, external=True)
                self._sources[buffer] = source  # While the entry lives, no other array can take the address.
            return buffer

    def zeros(self, count: int) -> Buffer:
        return self.packed(_NOTHING, "zeros", (count,), lambda _: None)

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        if self._guarded:
            return pages.guarded_copy(np.zeros(size, np.uint8))
        if size > len(self._room):
            self._room = pages.allocate(max(size, min(_SLAB, 4 * self._total), 64 << 10))
        self._total += size
        block, self._room = self._room[:size], self._room[size + -size % pages.ALIGNMENT :]
        return block


_NOTHING = np.empty(1, np.float32)


def fill_panels(panels: NDArray[Any], matrix: NDArray[Any]) -> None:
    """Copy [..., columns] into [panel, ..., width]."""
    width = panels.shape[-1]
    for i, panel in enumerate(panels):
        part = matrix[..., i * width : (i + 1) * width]
        panel.reshape(*part.shape[:-1], width)[..., : part.shape[-1]] = part
