"""The input: files whose rows are numbered through, read in pieces of bounded size."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from splice.batch.formats.base import Contents, Wanted
from splice.batch.formats.cells import Cells
from splice.batch.formats.delimited import Delimited, agreeing, open_delimited
from splice.batch.formats.json_lines import open_json_lines
from splice.batch.formats.parquet import open_parquet, starts_as_parquet
from splice.errors import InvalidArgument, NoSuchFile
from splice.system.wording import listed
from splice.tables.names import named, present

_PARQUET, _CSV, _JSON = (".parquet", ".parq", ".pq"), (".csv", ".tsv"), (".jsonl", ".ndjson", ".json")
_COMPRESSED = (".gz", ".bz2", ".zst", ".lz4")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class File:
    """One file of the input."""

    path: Path
    name: str
    """Its path within the input folder."""
    first: int
    """The number of its first row among all."""
    contents: Contents
    schema: pa.Schema
    folder_columns: Mapping[str, str | None]
    """The constant columns that it gets from folders named KEY=VALUE."""

    @property
    def rows(self) -> int:
        return self.contents.rows

    def cells_of(self, column: str) -> Cells | None:
        """What reads the column, if it comes as text that has no type yet."""
        if isinstance(self.contents, Delimited) and column not in self.folder_columns:
            return self.contents.cells
        return None


@dataclass(frozen=True)
class Part:
    """Consecutive rows of one file. Its results make one file of the output."""

    path: Path
    position: int
    """The number of its first row in the file."""
    first: int
    """The number of its first row among all."""
    table: pa.Table
    cells: Mapping[str, Cells]
    """What reads each column that has no type yet."""

    def column(self, name: str, kind: pa.DataType) -> tuple[pa.Field, pa.ChunkedArray]:
        """A column, in its own type or else in that one."""
        if name not in self.cells:
            return self.table.field(name), self.table[name]
        return pa.field(name, kind), pa.chunked_array([self.cells[name].read(name, self.table[name], kind)])


@dataclass(frozen=True)
class Cut:
    """How a file is cut into parts: rows are read `step` at a time, until a part has this many `rows` or `bytes`."""

    step: int
    rows: int
    bytes: float


def find_paths(root: Path) -> list[Path]:
    """The input's files, in the order in which their rows are numbered.

    Text beside Parquet is mostly a copy of it or notes on it, so a folder's files are those of the first format it has.
    """
    if not root.exists():
        raise NoSuchFile(f"The input {root} does not exist. Name a Parquet, CSV or JSON Lines file, or a folder.")
    if not root.is_dir():
        return [root]
    paths = _paths_under(root)
    data = (
        [path for path in paths if _is_parquet(path)]
        or [path for path in paths if _suffix(path) in _CSV]
        or [path for path in paths if _suffix(path) in _JSON]
    )
    if not data:
        raise InvalidArgument(f"The folder {root} holds no Parquet, CSV or JSON Lines file. Check the path.")
    if others := [path.relative_to(root).as_posix() for path in sorted(set(paths) - set(data))]:
        logging.getLogger("splice").warning(
            f"Files in {root} of another format than {data[0].name} are not scored: {listed(others)}. "
            f"Score them by themselves if they hold rows."
        )
    return data


def open_files(root: Path, paths: Sequence[Path], wanted: Wanted) -> list[File]:
    """The files under `root`, for a job that wants these columns."""
    opened: Sequence[Contents] = [_open(path, wanted) for path in paths]
    opened = agreeing([each for each in opened if isinstance(each, Delimited)]) or opened
    files, first = [], 0
    for path, contents in zip(paths, opened, strict=True):
        inner, schema = path.relative_to(root) if root.is_dir() else Path(), contents.schema
        pairs = [map(unquote, folder.split("=", 1)) for folder in inner.parent.parts if "=" in folder]
        extra = {key: None if value == _HIVE_NULL else value for key, value in pairs if key not in schema.names}
        schema = pa.schema([*schema, *(pa.field(key, pa.string()) for key in extra)])
        files.append(File(path.absolute(), inner.as_posix(), first, contents, schema, extra))
        first += contents.rows
    return [
        file for file in files if file.rows or file.contents.schema.names
    ] or files  # An empty shard has no columns.


def without_null_partitions(files: Sequence[File], wanted: Wanted) -> list[File]:
    """The files with Hive's null partition as the string that names it, as version 1 of the output holds it."""
    nulls = {key for file in files for key, value in file.folder_columns.items() if value is None}
    if used := present(wanted.all, sorted(nulls)):
        logging.getLogger("splice").warning(
            f"The output was begun in version 1 of its format, so a null in {listed(used)} stays the string "
            f"{_HIVE_NULL!r}. Score into a new folder to get nulls."
        )

    def spelled(columns: Mapping[str, str | None]) -> dict[str, str]:
        return {key: _HIVE_NULL if value is None else value for key, value in columns.items()}

    return [replace(file, folder_columns=spelled(file.folder_columns)) for file in files]


def _open(path: Path, wanted: Wanted) -> Contents:
    if _is_parquet(path):
        return open_parquet(path)
    return open_json_lines(path, wanted) if _suffix(path) in _JSON else open_delimited(path, wanted)


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix in _COMPRESSED else path).suffix.lower()


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() in _PARQUET or starts_as_parquet(path)


def _paths_under(root: Path) -> list[Path]:
    """The files in a folder, at any depth. As in other readers, names that start with _ or . are not data."""
    found = []
    for path in sorted(each for each in root.iterdir() if not each.name.startswith(("_", "."))):
        found += _paths_under(path) if path.is_dir() else [path]
    return found


def read_parts(file: File, start: int, end: int, columns: Sequence[str], cut: Cut) -> Iterator[Part]:
    """The file's rows from `start` to before `end`, under the job's names. The same arguments give the same parts."""
    stored = {name: named(name, file.schema.names)[0] for name in columns}
    within = [name for name in dict.fromkeys(stored.values()) if name not in file.folder_columns]
    cells = {name: found for name, column in stored.items() if (found := file.cells_of(column))}
    held, rows, size = [], 0, 0
    for batch in file.contents.batches(start, end, within, cut.step):
        held.append(batch)
        rows, size = rows + len(batch), size + batch.nbytes
        if rows >= cut.rows or size >= cut.bytes or start + rows == end:
            table = pa.Table.from_batches(held)
            for key, value in file.folder_columns.items():
                table = table.append_column(key, pa.repeat(pa.scalar(value, pa.string()), rows))
            held = []
            table = table.select(list(stored.values())).rename_columns(list(stored))
            yield Part(file.path, start, file.first + start, table, cells)
            start, rows, size = start + rows, 0, 0
    if start != end:
        raise InvalidArgument(f"{file.path} changed while it was read. Score it into a new folder.")
