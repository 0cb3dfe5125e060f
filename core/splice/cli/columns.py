"""Text with a column for each input, which its header names."""

from __future__ import annotations

import csv
import io
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice.cli.text import NUMBER, Table, decode
from splice.errors import InvalidArgument
from splice.runtime.ports import Port
from splice.system.wording import listed, shape_text
from splice.tables.header import Header, find_header
from splice.tables.names import named
from splice.tables.totals import labels_totals

_HEAD = 1 << 20  # The characters in which the header is sought.

_Row = tuple[int, Sequence[str]]
"""A line's number, and its cells."""


@dataclass(frozen=True)
class Columns:
    """A file whose header names these inputs."""

    path: Path
    text: str
    header: Header
    ports: Sequence[Port]

    def read(self) -> dict[str, NDArray[Any]]:
        """The feeds of those inputs. A warning names whatever else the file holds."""
        places, rows = self._places(), list(self._rows())
        if not rows:
            raise InvalidArgument(f"{self.path} has a header and no rows. Add a row.")
        feeds = {port.name: self._feed(port, places[port.name], rows) for port in self.ports}
        log, names = logging.getLogger("splice"), self.header.names
        if unused := [name for i, name in enumerate(names) if i not in places.values() and name.strip()]:
            log.warning(f"{self.path}: these columns feed no input: {listed(unused)}.")
        for cells in self.header.rows_above:
            log.warning(f"{self.path}: {cells} stands above the header, and is not read.")
        number, (label, *others) = rows[-1]
        if others and labels_totals(label):
            log.warning(f"{self.path}, line {number} is read as a row too. Delete it if it holds totals.")
        return feeds

    def _places(self) -> dict[str, int]:
        """The number of each input's column."""
        places: dict[str, int] = {}
        for port in self.ports:
            first, *others = named(port.name, self.header.names)
            place = self.header.names.index(first)
            if others:
                raise InvalidArgument(
                    f"{self.path}: the columns {listed([first, *others])} all fit input {port.name!r}. "
                    f"Give only one of them that name."
                )
            if rivals := [name for name in places if places[name] == place]:
                raise InvalidArgument(
                    f"{self.path}: the column {first!r} fits both inputs {rivals[0]!r} and {port.name!r}. "
                    f"Give each a column of exactly its name."
                )
            places[port.name] = place
        return places

    def _rows(self) -> Iterator[_Row]:
        header = self.header
        lines = islice(io.StringIO(self.text, newline=""), header.lines, None)
        reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=header.is_padded, strict=True)
        number, blanks = header.lines + 1, list[int]()
        try:
            for cells in reader:
                if not any(cell.strip(" \t\x1a") for cell in cells):
                    blanks.append(number)
                elif len(cells) == len(header.names):
                    if blanks and len(cells) == 1:
                        raise InvalidArgument(f"{self.path}, line {blanks[0]} is empty. Fill it, or delete it.")
                    yield number, cells
                elif not cells[0].startswith(("# ", "```")):
                    raise InvalidArgument(
                        f"{self.path}, line {number} has {len(cells)} cells, and the header has {len(header.names)}. "
                        f"Give each row as many, and quote a cell that holds the separator."
                    )
                number = header.lines + reader.line_num + 1
        except csv.Error as error:
            raise InvalidArgument(
                f"{self.path}, line {number}: a quote is not closed where its cell ends, or the cell is too long "
                f'({error}). Put the whole cell in quotes, and write a quote within it as "".'
            ) from None

    def _feed(self, port: Port, place: int, rows: Sequence[_Row]) -> NDArray[Any]:
        assert port.dtype is not None
        shape, is_string = self._shape(port, len(rows)), port.dtype.kind == "O"
        cells = [row[place] if is_string else row[place].strip().replace("\N{MINUS SIGN}", "-") for _, row in rows]
        for (number, _), cell in zip(rows, cells, strict=True):
            if problem := _string_problem(cell) if is_string else _number_problem(cell):
                raise InvalidArgument(f"{self.path}, line {number}: {self.header.names[place]!r} {problem}.")
        if is_string:
            return np.array(cells, object).reshape(shape)
        return Table(self.path, "", cells, shape).for_input(port)

    def _shape(self, port: Port, count: int) -> tuple[int, ...]:
        """The shape in which the input takes a column: the rows run along its first axis that is not fixed to 1."""
        wanted = (None,) if port.shape is None else port.shape
        axis = _row_axis(wanted)
        size = 1 if axis is None else wanted[axis]
        if isinstance(size, int) and size != count:
            raise InvalidArgument(
                f"{self.path} has {count} rows, and input {port.name!r} takes {shape_text(wanted)}. "
                f"Give it {size}, or use `splice batch`."
            )
        return tuple(count if i == axis else 1 for i in range(len(wanted)))


def find_columns(path: Path, data: bytes, ports: Mapping[str, Port]) -> Columns | None:
    """The file as columns, if a line of it names inputs that can take one."""
    candidates = [port for port in ports.values() if _takes_a_column(port)]
    if not candidates:
        return None
    text = decode(path, data)
    return _columns(path, text, candidates) or _columns(path, _spaces_as_tabs(text), candidates)


def _columns(path: Path, text: str, candidates: Sequence[Port]) -> Columns | None:
    header = find_header(text[:_HEAD], [[port.name] for port in candidates])
    if header is None:
        return None
    ports = [port for port in candidates if named(port.name, header.names)]
    # One name may be chance: a word of a title, or the x of `x,y,z` for an input that is wide enough for all three.
    if len(ports) == 1 and len(header.names) > 1 and (not header.fits or _has_open_width(ports[0])):
        return None
    return Columns(path, text, header, ports) if ports else None


def _spaces_as_tabs(text: str) -> str:
    return "\n".join(line if line.startswith("# ") else "\t".join(line.split()) for line in text.splitlines())


def _takes_a_column(port: Port) -> bool:
    """Whether the input can take one value from each row. A number cannot name it: any row might hold that."""
    if port.dtype is None or port.dtype.kind == "c" or NUMBER.fullmatch(port.name):
        return False
    return all(dim == 1 or not isinstance(dim, int) for dim in _after_rows(port))


def _has_open_width(port: Port) -> bool:
    is_numeric = port.dtype is not None and port.dtype.kind != "O"
    return is_numeric and (port.shape is None or any(dim != 1 for dim in _after_rows(port)))


def _row_axis(shape: Sequence[object]) -> int | None:
    return next((axis for axis, dim in enumerate(shape) if dim != 1), None)


def _after_rows(port: Port) -> Sequence[object]:
    """The input's dimensions after the one along which a column runs."""
    return [dim for dim in port.shape or () if dim != 1][1:]


def _string_problem(cell: str) -> str:
    return "is not UTF-8. Save the file as CSV UTF-8" if "\N{REPLACEMENT CHARACTER}" in cell else ""


def _number_problem(cell: str) -> str:
    if NUMBER.fullmatch(cell):
        return ""
    if not cell:
        return "is empty. Write a number there, or nan"
    if re.search(r"\d,\d", cell):
        return (
            f"holds {cell[:40]!r}, whose comma may be a decimal or a thousands mark. "
            f"Write decimals with a point, and thousands without a mark"
        )
    return f"holds {cell[:40]!r}, which is not a number. Write a plain number there, or nan"
