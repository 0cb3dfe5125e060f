"""The files that hold the arrays of stored plans. Each is named after the hash of its contents, and never changed."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from splice.cache.plain import Block
from splice.runtime.mapped import file_behind
from splice.system.files import atomic_write
from splice.system.hashing import digest_of_pieces

SUFFIX = ".weights"
_ALIGNMENT = 64  # A cache line, and the widest vector.
_MIN_MAPPED_BYTES = 4 << 20  # A mapping holds a file descriptor, which a smaller pack is not worth.
_PIECE = 8 << 20  # Writes of whole huge pages let the page cache use such pages.


class Place(NamedTuple):
    """Where a block lies."""

    digest: str
    pack: str
    offset: int
    size: int


class Damaged(Exception):
    """A file of the cache is not what was written."""


def opened(path: Path) -> Block:
    """The pack, checked and read-only. A large one is mapped, so all processes share its pages."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size >= _MIN_MAPPED_BYTES:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            with contextlib.suppress(OSError, AttributeError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
            data = np.frombuffer(mapping, np.uint8)
        else:
            room = np.zeros(size + _ALIGNMENT, np.uint8)
            data = room[-room.ctypes.data % _ALIGNMENT :][:size]
            file.readinto(data.data)
            room.flags.writeable = data.flags.writeable = False
    if xxhash.xxh3_128_hexdigest(data.data) + SUFFIX != path.name:
        raise Damaged(f"{path} is damaged")
    return data


def digest_of(block: Block) -> str:
    return digest_of_pieces(_pieces_of(block))


def _pieces_of(block: Block) -> Iterator[bytes | memoryview]:
    """The block's bytes. If they lie in the model's file, the user may be saving another model over it just now."""
    if file := file_behind(block):
        return file.pieces(block.ctypes.data - file.start, len(block))
    return (block[start : start + _PIECE].data for start in range(0, len(block), _PIECE))


class NewPack:
    """Blocks that are to lie one after another, in the order given. `blocks` has them by their digests."""

    def __init__(self, blocks: dict[str, Block]) -> None:
        self._blocks: Sequence[Block] = list(blocks.values())
        self.name, self.size = digest_of_pieces(self._pieces()) + SUFFIX, 0
        self.places = {}
        for digest, block in blocks.items():
            self.places[digest] = Place(digest, self.name, self.size, len(block))
            self.size += len(block) + -len(block) % _ALIGNMENT

    def is_in(self, folder: Path) -> bool:
        """Whether the folder has it whole already, as from another process."""
        with contextlib.suppress(OSError), (folder / self.name).open("rb") as file:
            return digest_of_pieces(iter(partial(file.read, _PIECE), b"")) + SUFFIX == self.name
        return False

    def write(self, folder: Path, mode: int, durable: bool) -> None:
        with atomic_write(folder / self.name, mode=mode, durable=durable) as file:
            waiting = bytearray()
            for piece in self._pieces():
                waiting += piece
                if len(waiting) >= _PIECE:
                    file.write(memoryview(waiting)[:_PIECE])
                    waiting = waiting[_PIECE:]
            file.write(waiting)

    def _pieces(self) -> Iterator[bytes | memoryview]:
        for block in self._blocks:
            yield from _pieces_of(block)
            yield bytes(-len(block) % _ALIGNMENT)
