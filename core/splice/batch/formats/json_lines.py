"""JSON Lines: one object for each row.

Python parses the lines. Arrow's reader would make timestamps of strings that look like dates, and round long integers.
"""

from __future__ import annotations

import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from splice.batch.formats.base import reading
from splice.batch.names import Choice, named, present
from splice.errors import InvalidArgument
from splice.system.text import encoding_of

_SCAN_STEP = 256
_MISFITS = (pa.ArrowException, OverflowError, UnicodeError)

_Row = tuple[int, dict[str, Any]]
"""A line's number, and its object."""


@dataclass(frozen=True)
class JsonLines:
    path: Path
    rows: int
    schema: pa.Schema

    def batches(self, start: int, end: int, columns: Sequence[str], step: int) -> Iterator[pa.RecordBatch]:
        rows = islice(_rows(self.path), start, end)
        while some := list(islice(rows, step)):
            arrays = {name: _column(self.path, some, name, self.schema.field(name).type) for name in columns}
            yield pa.record_batch(arrays or {"": pa.nulls(len(some))})


def open_json_lines(path: Path, wanted: Sequence[Choice]) -> JsonLines:
    """Read the file through, to count its rows and to find types that hold all values of the wanted columns."""
    kinds, count, rows = dict[str, pa.DataType](), 0, _rows(path)
    while some := list(islice(rows, _SCAN_STEP)):
        count += len(some)
        for name in dict.fromkeys(name for _, row in some for name in row):
            kinds.setdefault(name.encode(errors="replace").decode(), pa.null())  # JSON can spell half a character.
        for name in present(wanted, list(kinds)):
            for number, row in some:
                if name not in row and (others := named(name, list(row))):
                    raise InvalidArgument(f"{path}, line {number} has {others[0]!r} for {name!r}. Spell it one way.")
            try:
                kinds[name] = _common(kinds[name], pa.array([row.get(name) for _, row in some]).type)
            except _MISFITS:
                kinds[name] = _type_row_by_row(path, some, name, kinds[name])
    return JsonLines(path.absolute(), count, pa.schema(kinds))


def _rows(path: Path) -> Iterator[_Row]:
    with reading(path, "JSON Lines", "Save it as UTF-8."), pa.input_stream(path) as stream:
        buffered = io.BufferedReader(stream)
        for number, line in enumerate(io.TextIOWrapper(buffered, encoding_of(buffered.peek(4)[:4])), 1):
            if line.strip():
                try:
                    row = json.loads(line)
                except (ValueError, RecursionError):
                    row = None
                if not isinstance(row, dict):
                    raise InvalidArgument(
                        f"{path}, line {number}: {line.strip()[:40]!r} is not a whole JSON object. "
                        f"Write one object on each line."
                    )
                yield number, row


def _common(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    schemas = [pa.schema({"": kind}) for kind in (first, second)]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type


def _type_row_by_row(path: Path, rows: Sequence[_Row], name: str, kind: pa.DataType) -> pa.DataType:
    for number, row in rows:
        try:
            kind = _common(kind, pa.array([row.get(name)]).type)
        except _MISFITS:
            raise _misfit(path, number, name, row) from None
    return kind


def _column(path: Path, rows: Sequence[_Row], name: str, kind: pa.DataType) -> pa.Array:
    try:
        return pa.array([row.get(name) for _, row in rows], kind)
    except _MISFITS:
        if len(rows) == 1:
            raise _misfit(path, rows[0][0], name, rows[0][1]) from None
        return pa.concat_arrays([_column(path, [row], name, kind) for row in rows])


def _misfit(path: Path, number: int, name: str, row: dict[str, Any]) -> InvalidArgument:
    return InvalidArgument(
        f"{path}, line {number}: {name!r} holds {row.get(name)!r:.40}, and no type holds that and its other values. "
        f"Give them all one type, and write very long numbers as strings."
    )
