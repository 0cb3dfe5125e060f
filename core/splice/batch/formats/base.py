"""What every format offers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from splice.errors import InvalidArgument
from splice.tables.names import Choice


@dataclass(frozen=True)
class Wanted:
    """The columns that a job uses."""

    inputs: Sequence[Choice]
    numbers: Sequence[Choice]
    """Those of the inputs that are numeric."""
    kept: Sequence[Choice]

    @property
    def all(self) -> list[Choice]:
        return [*self.inputs, *self.kept]


class Contents(Protocol):
    """A file's rows. It holds no open file, so that it can travel to a worker."""

    @property
    def rows(self) -> int: ...

    @property
    def schema(self) -> pa.Schema:
        """All its columns. In text, only the types of those that the job wants have been found out."""

    def batches(self, start: int, end: int, columns: Sequence[str], step: int) -> Iterator[pa.RecordBatch]:
        """The rows from `start` to before `end`, at most `step` at a time."""


class BadRow(Exception):
    """A row that cannot be scored, by its number within the part."""

    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = int(row), problem


def converted(name: str, values: pa.Array, convert: Callable[[pa.Array], pa.Array], problem: str) -> pa.Array:
    """A column's converted values. If that fails, the first that cannot be converted is found by halving."""
    try:
        return convert(values)
    except pa.ArrowException:
        start, end = 0, len(values)
    while end - start > 1:
        middle = (start + end) // 2
        try:
            convert(values[start:middle])
            start = middle
        except pa.ArrowException:
            end = middle
    raise BadRow(start, f"{name!r} holds {values[start].as_py()!r:.40}, which {problem}")


@contextmanager
def reading(path: Path, kind: str, advice: str) -> Iterator[None]:
    """Turn a failure to read the file into an error that names it."""
    try:
        yield
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise InvalidArgument(f"{path} cannot be read as {kind}: {str(error).strip().rstrip('.')}. {advice}") from None
