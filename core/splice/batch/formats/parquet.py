"""Parquet files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from splice.batch.formats.base import reading

_BUFFER = 1 << 20


@dataclass(frozen=True)
class Parquet:
    path: Path
    rows: int
    schema: pa.Schema

    def batches(self, start: int, end: int, columns: Sequence[str], step: int) -> Iterator[pa.RecordBatch]:
        with _opened(self.path) as opened:
            sizes = [opened.metadata.row_group(i).num_rows for i in range(opened.num_row_groups)]
            for group, at in enumerate(accumulate(sizes[:-1], initial=0)):
                if sizes and at < end and at + sizes[group] > start:
                    # One group at a time: a reader over many keeps what it has read of each.
                    for batch in opened.iter_batches(step, [group], columns, use_threads=False):
                        if at + len(batch) > start:
                            skipped = max(start - at, 0)
                            yield batch.slice(skipped, end - at - skipped)
                        at += len(batch)
                        if at >= end:
                            return


def open_parquet(path: Path) -> Parquet:
    with _opened(path) as file:
        return Parquet(path.absolute(), file.metadata.num_rows, file.schema_arrow)


def starts_as_parquet(path: Path) -> bool:
    with reading(path, "data", "Check the path."), path.open("rb") as file:
        return file.read(4) == b"PAR1"


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    """The file, opened with a buffer: without one, a row group's columns would be read whole."""
    with (
        reading(path, "Parquet", "Write or copy it again."),
        pq.ParquetFile(path, buffer_size=_BUFFER, pre_buffer=False) as file,
    ):
        yield file
