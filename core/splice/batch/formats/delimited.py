"""CSV files, as programs and spreadsheets save them."""

from __future__ import annotations

import contextlib
import csv
import io
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from splice.batch.formats.base import Wanted, reading
from splice.batch.formats.cells import INTEGER, WITH_COMMA, WITH_POINT, Cells, shows_decimal_comma
from splice.errors import InvalidArgument
from splice.system.text import encoding_of
from splice.tables.header import Header, find_header
from splice.tables.names import Choice, chosen, plain, present
from splice.tables.totals import labels_totals

_HEAD_BYTES, _BLOCK_BYTES = 1 << 20, 2 << 20
_ADVICE = "Save it as CSV UTF-8, with rows of under 2 MiB."
_EMPTY = "^$"
_NUMBER = re.compile(r"\s*[+-]?[\d.,]+(e[+-]?\d+)?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Delimited:
    """Its batches hold bytes, which `cells` reads. Its schema has the types in which columns are kept."""

    path: Path
    encoding: str
    header: Header
    rows: int
    cells: Cells
    types: Mapping[str, Sequence[pa.DataType]]
    """For each wanted column, the types that hold all its cells, best first."""
    is_checked: bool = False
    """Whether each row of another width than the header's is known to be blank."""

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([(name, self.types.get(name, [pa.string()])[0]) for name in self.header.names])

    def batches(self, start: int, end: int, columns: Sequence[str], step: int) -> Iterator[pa.RecordBatch]:
        at = 0
        for block, _ in self.blocks():
            stop = min(end - at, len(block))
            for first in range(max(start - at, 0), stop, step):
                # A copy, so that a part does not keep a whole block alive.
                yield block.select(columns).take(pa.array(range(first, min(first + step, stop))))
            at += len(block)
            if at >= end:
                return

    def blocks(self) -> Iterator[tuple[pa.RecordBatch, int]]:
        """Each block's rows, and the number of others in it whose cells are all empty."""
        if self.header.is_last:
            return
        names, separator = self.header.names, self.header.separator

        # Arrow can pass it only rows in UTF-8, which blank ones are.
        def skip_blank(row: pyarrow.csv.InvalidRow) -> str:
            return "error" if row.text.replace(separator, "").replace('"', "").strip() else "skip"

        encoding = "utf8" if self.encoding == "utf-8-sig" else self.encoding  # Arrow skips the mark itself.
        options = (
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=_BLOCK_BYTES,
                skip_rows=self.header.lines,
                column_names=names,
                encoding=encoding,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                invalid_row_handler=skip_blank if self.is_checked else None,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.binary())),
        )
        with reading(self.path, "CSV", _ADVICE), pyarrow.csv.open_csv(self.path, *options) as reader:
            for block in reader:
                rows = block if len(names) == 1 else _without_blanks(block)
                yield _without_padding(rows) if self.header.is_padded else rows, len(block) - len(rows)


def open_delimited(path: Path, wanted: Wanted) -> Delimited:
    """Find the header, and read the file through to count its rows and to see how the wanted columns are written."""
    with reading(path, "CSV", _ADVICE), pa.input_stream(path) as stream:
        head = stream.read(_HEAD_BYTES)
    encoding = encoding_of(head)
    text = head.decode(encoding, "replace")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InvalidArgument(
            f"{path} is not Parquet, CSV or JSON Lines: line {line} holds a NUL byte, which is no text. "
            f"Save it as one of those, without NUL bytes."
        )
    header = find_header(text, wanted.all)
    if header is None:
        raise InvalidArgument(f"{path} is empty. It needs a line that names its columns.")
    columns = [name for name in present(wanted.all, header.names) if header.names.count(name) == 1]
    numbers = present(wanted.numbers, header.names)
    _check_header(path, header, columns, wanted.all)
    file = Delimited(path.absolute(), encoding, header, 0, Cells(decimal_comma=False), {})
    if len(header.names) > 1 and not _has_quotes(path):
        with contextlib.suppress(InvalidArgument):  # Arrow alone is quicker, but does not tell the line at fault.
            return _scanned(file, columns, numbers, 0)
    empty_lines = _check_lines(file)
    gaps = empty_lines if len(header.names) == 1 else 0  # Then an empty line may be meant as an empty cell.
    return _scanned(replace(file, is_checked=True), columns, numbers, gaps)


def agreeing(files: Sequence[Delimited]) -> list[Delimited]:
    """The files, with each column in a type that holds its cells in all of them."""
    shared: dict[str, list[pa.DataType]] = {}
    for file in files:
        for name, kinds in file.types.items():
            key = plain(name)
            shared[key] = [kind for kind in shared.get(key, kinds) if kind in kinds]
    return [replace(file, types={name: shared[plain(name)] for name in file.types}) for file in files]


def _check_header(path: Path, header: Header, columns: Sequence[str], wanted: Sequence[Choice]) -> None:
    """Raise if a pattern has taken a row for the header, and warn of what looks like a row above it."""
    counting = list(map(str, range(len(header.names))))  # What pandas calls columns without names.
    is_numbers = columns and all(map(_NUMBER.fullmatch, columns)) and columns != counting[: len(columns)]
    if is_numbers and not present(columns, [name for choice in wanted for name in chosen(choice, [])]):
        raise InvalidArgument(
            f"{path} starts with numbers. Add a first line that names its columns or, if the numbers are their names, "
            f"list them in --column."
        )
    for cells in header.rows_above:
        logging.getLogger("splice").warning(f"{path}: {cells} stands above the header, and is not scored.")


def _scanned(file: Delimited, columns: Sequence[str], numbers: Sequence[str], blank: int) -> Delimited:
    """The file with its count of rows and its types. The columns in `numbers` alone decide on the decimal mark."""
    rows, decimal_comma, last_label = 0, False, b""
    forms = {name: [_EMPTY, INTEGER, WITH_POINT, WITH_COMMA] for name in columns}
    for block, skipped in file.blocks():
        rows, blank = rows + len(block), blank + skipped
        last_label = block.column(0)[-1].as_py() if len(block) else last_label
        for name in columns:
            cells = block[name]
            decimal_comma = decimal_comma or (name in numbers and shows_decimal_comma(cells))
            forms[name] = [each for each in forms[name] if _all_match(cells, each)]
    if blank:
        logging.getLogger("splice").warning(f"{file.path}: rows whose cells are all empty are not scored: {blank:,}.")
    if numbers and labels_totals(last_label.decode(errors="replace")):
        logging.getLogger("splice").warning(f"{file.path}: the last row is scored too. Delete it if it holds totals.")
    kinds = {_EMPTY: pa.null(), INTEGER: pa.int64(), WITH_COMMA if decimal_comma else WITH_POINT: pa.float64()}
    types = {name: [*(kinds[each] for each in found if each in kinds), pa.string()] for name, found in forms.items()}
    return replace(file, rows=rows, cells=Cells(decimal_comma), types=types)


def _all_match(cells: pa.Array, pattern: str) -> bool:
    return pc.all(pc.match_substring_regex(cells, pattern), min_count=0).as_py()


def _without_blanks(block: pa.RecordBatch) -> pa.RecordBatch:
    if _all_match(block.column(0), r"\S"):
        return block
    return block.filter(reduce(pc.or_, (pc.match_substring_regex(cells, r"\S") for cells in block.columns)))


def _without_padding(block: pa.RecordBatch) -> pa.RecordBatch:
    """The rows without the space after each separator, and without the quotes that it has hidden from Arrow."""
    first, *others = block.columns
    others = [pc.replace_substring_regex(cells, '^ (?:"([^"]*)"$)?', r"\1") for cells in others]
    return pa.record_batch([first, *others], schema=block.schema)


def _check_lines(file: Delimited) -> int:
    """Raise if a row is ragged, or if a quote is not closed where its cell ends: Arrow would join rows, or drop it.

    The result is the number of empty lines between the rows.
    """
    blank, pending, limit = 0, 0, csv.field_size_limit(_BLOCK_BYTES)
    with reading(file.path, "CSV", _ADVICE), pa.input_stream(file.path) as stream:
        lines = islice(io.TextIOWrapper(stream, file.encoding, "replace", newline=""), file.header.lines, None)
        reader, done = csv.reader(lines, delimiter=file.header.separator, strict=True), 0
        try:
            for cells in reader:
                if len(cells) != len(file.header.names) and any(map(str.strip, cells)):
                    raise InvalidArgument(
                        f"{file.path}, line {file.header.lines + done + 1}: "
                        f"{file.header.separator.join(cells)[:60]!r} has {len(cells)} cells, and the header has "
                        f"{len(file.header.names)}. Give each row as many, and put a cell that holds the separator "
                        f"in quotes, with no space before them."
                    )
                blank, pending = (blank + pending, 0) if cells else (blank, pending + 1)
                done = reader.line_num
        except csv.Error:
            raise InvalidArgument(
                f"{file.path}, line {file.header.lines + done + 1}: a quote is not closed where its cell ends. "
                f'Put the whole cell in quotes, and write a quote within it as "".'
            ) from None
        finally:
            csv.field_size_limit(limit)
    return blank


def _has_quotes(path: Path) -> bool:
    with reading(path, "CSV", _ADVICE), pa.input_stream(path) as stream:
        return any(b'"' in block for block in iter(partial(stream.read, _BLOCK_BYTES), b""))
