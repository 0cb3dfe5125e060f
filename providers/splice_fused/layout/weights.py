"""Constants in the form that kernels read, made once per session however many programs use them."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice import ForkSafeLock, reading
from splice_fused import pages
from splice_fused.layout.views import Buffer

_SLAB = 64 << 20
_PIECE = 4 << 20  # Bytes of a mapped weight that are in memory at once while it is copied.
_SMALL = 256  # Bytes. Up to this, equal constants are one.
_SAMPLE = 4096
_OUTLINE = 16  # Elements.
_MIN_NORMAL = float(np.finfo(np.float32).tiny)


class Weights:
    """A session's store of packed constants.

    They lie one after another in order of use, so prefetching past one layer's end warms the next.
    """

    def __init__(self, guarded: bool, flushing: bool) -> None:
        self._guarded, self._flushing = guarded, flushing
        self._lock = ForkSafeLock()
        self._made: weakref.WeakValueDictionary[Hashable, Buffer] = weakref.WeakValueDictionary()
        self._sources: weakref.WeakKeyDictionary[Buffer, object] = weakref.WeakKeyDictionary()
        self._room: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._total = 0
        self._stored: dict[Hashable, list[NDArray[Any]]] = {}

    def adopt(self, stored: Iterable[NDArray[Any]]) -> None:
        """Note the constants of stored programs. A new program shares those, and keeps no copy of its own."""
        with self._lock:
            for array in stored:
                alike = self._stored.setdefault(_outline(array), [])
                if all(each is not array for each in alike):
                    alike.append(array)

    def plain(self, array: NDArray[Any], dtype: str, flushed: bool = False) -> Buffer:
        """The array in C order and as `dtype`, without its subnormals if `flushed`.

        It is used in place if that takes no change and no file backs it.
        """
        usable = array.flags.c_contiguous and array.flags.aligned and array.dtype == dtype and not _is_mapped(array)
        if usable and not self._guarded and not flushed:
            return Buffer(array.nbytes, array, external=True)

        def fill(target: NDArray[Any]) -> None:
            source = np.atleast_1d(array)
            for piece in pieces(len(source), array.nbytes):
                with reading(source[piece]):
                    np.atleast_1d(target)[piece] = source[piece]
            if flushed:
                self.flush(target)

        return self.packed([array], ("plain", flushed), array.shape, fill, dtype)

    def flush(self, weights: NDArray[Any]) -> None:
        """Zero the subnormal ones among packed weights, unless the session asks for no such rewrites."""
        if self._flushing:
            _flush(weights)

    def packed(
        self,
        sources: Sequence[NDArray[Any]],
        form: Hashable,
        shape: tuple[int, ...],
        fill: Callable[[NDArray[Any]], None],
        dtype: str = "float32",
    ) -> Buffer:
        """An array of `shape`, zeroed and then set by `fill`, unless `sources` were packed in this form before."""
        key = *map(identity, sources), form, shape, dtype
        with self._lock:
            if (buffer := self._made.get(key)) is None:
                room, total = self._room, self._total
                array = self._allocate(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)
                with np.errstate(all="ignore"):
                    fill(array)
                if (twin := self._stored_twin(array)) is not None:
                    array.reshape(-1).view(np.uint8).fill(0)
                    array, self._room, self._total = twin, room, total
                self._made[key] = buffer = Buffer(array.nbytes, array, external=True)
                self._sources[buffer] = sources  # While the entry lives, no other array can take their addresses.
            return buffer

    def known(self, sources: Sequence[NDArray[Any]], form: Hashable, shape: tuple[int, ...], dtype: str) -> bool:
        """Whether `packed` would find these sources already packed."""
        return (*map(identity, sources), form, shape, dtype) in self._made

    def filled(self, count: int, value: float = 0, dtype: str = "float32") -> Buffer:
        """A vector of `count` numbers that are all `value`."""
        return self.packed([], value, (count,), lambda target: target.fill(value), dtype)

    def _stored_twin(self, array: NDArray[Any]) -> NDArray[Any] | None:
        """A constant of a stored program with the very same bytes, if there is one."""
        if not self._stored:
            return None
        own = array.reshape(-1).view(np.uint8)
        for candidate in self._stored.get(_outline(array), ()):
            other = candidate.reshape(-1).view(np.uint8)
            if all(np.array_equal(own[piece], other[piece]) for piece in pieces(len(own), len(own))):
                return candidate
        return None

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        if self._guarded:
            return pages.guarded_copy(np.zeros(size, np.uint8))
        if size > len(self._room):  # What is never touched takes no memory.
            self._room = pages.allocate(max(size + min(_SLAB, 4 * self._total), 64 << 10))
        self._total += size
        block, self._room = self._room[:size], self._room[size + -size % pages.ALIGNMENT :]
        return block


def identity(array: NDArray[Any]) -> Hashable:
    """A key for the array: by its contents if it is small, and else by where it lies."""
    contents = array.tobytes() if array.nbytes <= _SMALL else (pages.address(array), array.strides)
    return contents, array.dtype, array.shape


def _outline(array: NDArray[Any]) -> Hashable:
    """What equal arrays share, and few others do."""
    return array.dtype, array.shape, array.flat[:_OUTLINE].tobytes()


def _is_mapped(array: Any) -> bool:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return not isinstance(array.base, bytes | None)


def pieces(count: int, size: int) -> Iterator[slice]:
    """Slices that cut `count` items, which take `size` bytes together, into pieces of a few megabytes."""
    step = max(count * _PIECE // max(size, 1), 1)
    return (slice(start, start + step) for start in range(0, count, step))


def sample(array: NDArray[Any]) -> NDArray[np.float32]:
    """A few thousand of the array's elements. The step is odd, so that it does not keep to one column."""
    return array.flat[:: array.size // _SAMPLE | 1].astype(np.float32)


def _flush(weights: NDArray[Any]) -> None:
    """Zero the subnormal ones among ordinary weights, if they are common: each costs a multiplication 150 cycles.

    Pruning by weight decay leaves them. They are then below 2**-100 of the largest.
    """
    sizes = np.abs(sample(weights))
    if ((sizes < _MIN_NORMAL) & (sizes > 0)).any() and sizes.max() > 2.0**-26:
        weights[np.abs(weights) < _MIN_NORMAL] = 0
