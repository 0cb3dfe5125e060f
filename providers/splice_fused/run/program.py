"""A program: a fixed table of steps, and a small function that gives its values for any shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from splice import Unsupported
from splice_fused import pages
from splice_fused.native import loader
from splice_fused.sizes import Formula


@dataclass(frozen=True)
class Setup:
    """All that a program needs for one set of shapes."""

    program: Program
    job: NDArray[np.int64]
    """The table's bounds, the scratch's stride, and the values."""
    outputs: Sequence[tuple[tuple[int, ...], np.dtype[Any]]]
    blocks: Sequence[int]
    """The size of each block of working memory, in bytes. The last starts with the header and the scratch."""
    tables: Sequence[Callable[[], NDArray[Any]]]
    bytes: int
    """The size of the outputs and the blocks together."""
    result_bytes: int
    work: int
    parallel: bool
    """Whether a step has more than one task."""
    overwrites: Sequence[tuple[int, int]]


class Listing(NamedTuple):
    """A program apart from this process: it has no address in it, and does not say how many threads there are."""

    ranks: list[int]
    measure: Formula
    """Gives the work, the most tasks, the scratch, the blocks, the shapes, and the rest; or None if a guard fails."""
    reads_values: bool
    blocks: int
    outputs: Sequence[tuple[int, np.dtype[Any]]]
    """The rank and type of each output that needs memory of its own."""
    tables: Sequence[tuple[Callable[..., NDArray[Any]], int, bool]]
    """For each Table primitive: its function, how many sizes that takes, and whether it is volatile."""
    words: NDArray[np.int64]
    """The steps, in the form that `generate.walk` describes, but for the addresses."""
    bases: NDArray[np.int64]
    """For each word, the number of the part whose address is to be added, counted from 1; or 0."""
    parts: Sequence[str | NDArray[Any]]
    """The routines, by their names, and the constants."""
    nodes: dict[int, str]
    """The node of each step, by the step's offset in the table."""
    overwrites: Sequence[tuple[int, int]]
    """Each feed that is written over, with the output that it then is. They are in the outputs' order."""


class Program:
    """A partition as a table of steps, for all the shapes that pass its guards.

    A run's arrays are the feeds, the tables, the outputs and the blocks, in that order.
    """

    def __init__(self, listing: Listing, threads: int, origin: object = None) -> None:
        self.listing = listing
        self.origin = origin
        """What its maker knows of it besides. None if it was stored."""
        self._measure = listing.measure.compiled(threads)
        addresses = [loader.address(part) if isinstance(part, str) else pages.address(part) for part in listing.parts]
        self._table = listing.words + np.array([0, *addresses], np.int64)[listing.bases]
        self.bounds = pages.address(self._table), pages.address(self._table) + self._table.nbytes
        """The addresses of the table's start and end."""

    def setup(self, feeds: Sequence[NDArray[Any]]) -> Setup | None:
        """The setup for these feeds, or None if the program does not serve them."""
        listing = self.listing
        if listing.ranks != [feed.ndim for feed in feeds] or (measured := self._measure(feeds)) is None:
            return None
        sizes = iter(measured)
        work, tasks, scratch, *blocks = islice(sizes, 3 + listing.blocks)
        outputs = [(tuple(islice(sizes, rank)), dtype) for rank, dtype in listing.outputs]
        factories = [(partial(make, *islice(sizes, count)), volatile) for make, count, volatile in listing.tables]
        try:
            job = np.array([*self.bounds, scratch, *sizes], np.int64)
        except OverflowError:
            raise Unsupported("a size does not fit in 64 bits") from None
        size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in outputs)
        tables = [make if volatile else cache(make) for make, volatile in factories]
        return Setup(self, job, outputs, blocks, tables, size + sum(blocks), size, work, tasks > 1, listing.overwrites)
