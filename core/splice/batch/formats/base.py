"""What every format offers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from splice.errors import InvalidArgument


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


@contextmanager
def reading(path: Path, kind: str, advice: str) -> Iterator[None]:
    """Turn a failure to read the file into an error that names it."""
    try:
        yield
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise InvalidArgument(f"{path} cannot be read as {kind}: {str(error).strip().rstrip('.')}. {advice}") from None
