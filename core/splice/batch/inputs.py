"""The input: Parquet files whose rows are numbered through, read in pieces of bounded size."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from splice.errors import InvalidArgument, NoSuchFile

_BUFFER = 1 << 20


@dataclass(frozen=True)
class File:
    """One Parquet file of the input."""

    path: Path
    name: str
    """Its path within the input folder."""
    first: int
    """The number of its first row among all."""
    rows: int
    schema: pa.Schema
    folder_columns: Mapping[str, str]
    """The constant columns that it gets from folders named KEY=VALUE."""


@dataclass(frozen=True)
class Part:
    """Consecutive rows of one file. Its results make one file of the output."""

    path: Path
    position: int
    """The number of its first row in the file."""
    first: int
    """The number of its first row among all."""
    table: pa.Table


@dataclass(frozen=True)
class Cut:
    """How a file is cut into parts: rows are read `step` at a time, until a part has this many `rows` or `bytes`."""

    step: int
    rows: int
    bytes: float


def find_files(root: Path) -> list[File]:
    """The input's files, in the order in which their rows are numbered."""
    if not root.exists():
        raise NoSuchFile(f"The input {root} does not exist. Name a Parquet file, or a folder of them.")
    files, first = [], 0
    for path in _paths_under(root) if root.is_dir() else [root]:
        inner = path.relative_to(root) if root.is_dir() else Path()
        with _opened(path) as file:
            rows, schema = file.metadata.num_rows, file.schema_arrow
        pairs = [folder.split("=", 1) for folder in inner.parent.parts if "=" in folder]
        extra = {unquote(key): unquote(value) for key, value in pairs if unquote(key) not in schema.names}
        schema = pa.schema([*schema, *(pa.field(key, pa.string()) for key in extra)])
        files.append(File(path.absolute(), inner.as_posix(), first, rows, schema, extra))
        first += rows
    if not files:
        raise InvalidArgument(f"The folder {root} holds no Parquet file. Check the path.")
    return files


def _paths_under(root: Path) -> list[Path]:
    """The Parquet files in a folder, at any depth. As in other readers, names that start with _ or . are not data."""
    found = []
    for path in sorted(each for each in root.iterdir() if not each.name.startswith(("_", "."))):
        if path.is_dir():
            found += _paths_under(path)
        elif path.suffix.lower() in (".parquet", ".parq", ".pq") or _starts_as_parquet(path):
            found.append(path)
    return found


def _starts_as_parquet(path: Path) -> bool:
    with _reading(path), path.open("rb") as file:
        return file.read(4) == b"PAR1"


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn a failure to read the file into an error that names it."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise InvalidArgument(
            f"{path} cannot be read as Parquet: {str(error).strip().rstrip('.')}. Write or copy it again."
        ) from None


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    """The file, opened with a buffer: without one, a row group's columns would be read whole."""
    with _reading(path), pq.ParquetFile(path, buffer_size=_BUFFER, pre_buffer=False) as file:
        yield file


def read_parts(file: File, start: int, end: int, columns: Sequence[str], cut: Cut) -> Iterator[Part]:
    """The file's rows from `start` to before `end`. The same arguments give the same parts."""
    held, rows, size = [], 0, 0
    for batch in _batches(file, start, end, [name for name in columns if name not in file.folder_columns], cut.step):
        held.append(batch)
        rows, size = rows + len(batch), size + batch.nbytes
        if rows >= cut.rows or size >= cut.bytes or start + rows == end:
            table = pa.Table.from_batches(held)
            for name in columns:
                if name in file.folder_columns:
                    table = table.append_column(name, pa.repeat(file.folder_columns[name], rows))
            held = []
            yield Part(file.path, start, file.first + start, table)
            start, rows, size = start + rows, 0, 0
    if start != end:
        raise InvalidArgument(f"{file.path} changed while it was read. Score it into a new folder.")


def _batches(file: File, start: int, end: int, columns: list[str], step: int) -> Iterator[pa.RecordBatch]:
    """The file's rows from `start` to before `end`, at most `step` at a time."""
    with _opened(file.path) as opened:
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
