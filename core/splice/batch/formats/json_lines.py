"""JSON Lines: one object for each row.

Python parses the lines. Arrow's reader would make timestamps of strings that look like dates, and round long integers.
"""

from __future__ import annotations

import io
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import pyarrow as pa

from splice.batch.formats.base import Wanted, reading
from splice.errors import InvalidArgument
from splice.system.text import encoding_of
from splice.tables.names import named, present

_SCAN_STEP = 256
_MISFITS = (pa.ArrowException, OverflowError, UnicodeError)
_UNDECODED = re.compile("[\udc80-\udcff]")

_Row = tuple[int, dict[str, Any]]
"""A line's number, and its object."""


@dataclass(frozen=True)
class _Fault:
    """Stands for a value that cannot be read truly. No type holds it, so it stops a job only if its column is used."""

    problem: str


@dataclass(frozen=True)
class JsonLines:
    path: Path
    rows: int
    schema: pa.Schema

    def batches(self, start: int, end: int, columns: Sequence[str], step: int) -> Iterator[pa.RecordBatch]:
        rows = islice(_rows(self.path, json.loads), start, end)
        while some := list(islice(rows, step)):
            arrays = {name: _column(self.path, some, name, self.schema.field(name).type) for name in columns}
            yield pa.record_batch(arrays or {"": pa.nulls(len(some))})


def open_json_lines(path: Path, wanted: Wanted) -> JsonLines:
    """Read the file through, to count its rows and to find types that hold all values of the wanted columns."""
    decoder = json.JSONDecoder(parse_float=_float, object_pairs_hook=_object)
    kinds, count, rows = dict[str, pa.DataType](), 0, _rows(path, decoder.decode)
    while some := list(islice(rows, _SCAN_STEP)):
        count += len(some)
        for name in dict.fromkeys(name for _, row in some for name in row):
            kinds.setdefault(name.encode(errors="replace").decode(), pa.null())  # JSON can spell half a character.
        for name in present(wanted.all, list(kinds)):
            for number, row in some:
                if name not in row and (others := named(name, list(row))):
                    raise InvalidArgument(f"{path}, line {number} has {others[0]!r} for {name!r}. Spell it one way.")
            try:
                kinds[name] = _common(kinds[name], pa.array([row.get(name) for _, row in some]).type)
            except _MISFITS:
                kinds[name] = _type_row_by_row(path, some, name, kinds[name])
        for name in present(wanted.kept, list(kinds)):
            for number, row in some:
                if _makes_truth_a_number(kinds[name], row.get(name)):
                    raise _misfit(path, number, name, row)
    return JsonLines(path.absolute(), count, pa.schema(kinds))


def _rows(path: Path, parse: Callable[[str], Any]) -> Iterator[_Row]:
    with reading(path, "JSON Lines", "Save it as UTF-8."), pa.input_stream(path) as stream:
        buffered = io.BufferedReader(stream)
        lines = io.TextIOWrapper(buffered, encoding_of(buffered.peek(4)[:4]), "surrogateescape")
        for number, line in enumerate(lines, 1):
            if not line.isascii() and _UNDECODED.search(line):
                raise InvalidArgument(f"{path}, line {number} is not UTF-8. Save the file as UTF-8.")
            if not line.strip():
                continue
            try:
                row, cause = parse(line), ""
            except json.JSONDecodeError as error:
                row, cause = None, f" ({error.msg.removesuffix(' at')} at character {error.pos + 1})"
            except (ValueError, RecursionError):
                row, cause = None, " (a number is too long, or lists are nested too deeply)"
            if not isinstance(row, dict):
                raise InvalidArgument(
                    f"{path}, line {number}: {line.strip()[:40]!r} is not a whole JSON object{cause}. "
                    f"Write one object on each line."
                )
            yield number, row


def _float(text: str) -> float | _Fault:
    value = float(text)
    if math.isinf(value):
        return _Fault(f"holds {text:.40}, which is too large for a float. Correct it, or write Infinity")
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        repeated = (key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        found |= {key: _Fault(f"has more than one value for the key {key!r}. Keep one") for key in repeated}
    return found


def _makes_truth_a_number(kind: pa.DataType, value: Any) -> bool:
    """Whether the type would change a true or a false within the value. Arrow takes them for floats."""
    if isinstance(value, list):
        return any(_makes_truth_a_number(kind.value_type, each) for each in value)
    if isinstance(value, dict):
        return any(_makes_truth_a_number(kind.field(key).type, each) for key, each in value.items())
    return isinstance(value, bool) and not pa.types.is_boolean(kind)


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
    where, pending = f"{path}, line {number}: {name!r}", [row.get(name)]
    while pending:
        match pending.pop():
            case _Fault(problem):
                return InvalidArgument(f"{where} {problem}.")
            case list(values):
                pending += values
            case dict(values):
                pending += values.values()
    # The column's first value has set its type, and may itself be the odd one, such as "n/a" among numbers.
    earlier = takewhile(lambda each: each[0] < number, _rows(path, json.loads))
    examples = (f", such as {each[name]!r:.40} in line {at}" for at, each in earlier if each.get(name) is not None)
    return InvalidArgument(
        f"{where} holds {row.get(name)!r:.40}, and no type holds that and its other values{next(examples, '')}. "
        f"Give them all one type, with null for a gap, and write very long numbers as strings."
    )
