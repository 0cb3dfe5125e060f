"""Find a CSV file's header and separator, by the columns that it must name."""

from __future__ import annotations

import contextlib
import csv
import io
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from splice.tables.names import Choice, chosen, named

_SEPARATORS = ",;\t|"
_RECORDS = 200


@dataclass(frozen=True)
class Header:
    separator: str
    names: Sequence[str]
    lines: int
    """The lines before the first row: its own, and any title."""
    is_last: bool
    """Whether nothing follows it."""
    fits: bool
    """Whether most lines have as many cells as it has."""
    above: Sequence[Sequence[str]]
    """The records before it that are not blank."""

    @property
    def rows_above(self) -> list[Sequence[str]]:
        """The records before it that look like rows: they are as wide, and have no empty cell."""
        return [cells for cells in self.above if len(cells) == len(self.names) and all(map(str.strip, cells))]

    @property
    def is_padded(self) -> bool:
        """Whether a space follows each separator, and so is no part of a cell."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])


def find_header(text: str, wanted: Sequence[Choice]) -> Header | None:
    """The first line that names the most of the wanted columns, under the separator that makes it widest.

    `text` is the start of the file. The result is None if that is blank.
    """
    candidates = [header for separator in _SEPARATORS if (header := _best(text, separator, wanted))]

    def merit(header: Header) -> tuple[int, float, int, bool]:
        # A pattern may match a title. A name that is spelled out makes its first line the header.
        is_spelled_out = any(named(name, header.names) for choice in wanted for name in chosen(choice, []))
        earliness = -header.lines if is_spelled_out else -math.inf
        return _found(wanted, header.names), earliness, len(header.names), header.fits

    return max(candidates, key=merit, default=None)


def _best(text: str, separator: str, wanted: Sequence[Choice]) -> Header | None:
    reader, records = csv.reader(io.StringIO(text, newline=""), delimiter=separator), []
    with contextlib.suppress(csv.Error):  # A cell is longer than the module takes.
        for cells in islice(reader, _RECORDS):
            if any(map(str.strip, cells)):
                records.append((cells, reader.line_num))
    if not records:
        return None
    ((usual_width, _),) = Counter(len(cells) for cells, _ in reversed(records)).most_common(1)

    def merit(index: int) -> tuple[int, bool]:
        cells, _ = records[index]
        is_title = usual_width > 1 and sum(bool(cell.strip()) for cell in cells) == 1
        return _found(wanted, cells), not is_title

    index = max(range(len(records)), key=merit)
    names, lines = records[index]
    is_last = not "".join(io.StringIO(text, newline="").readlines()[lines:]).strip()
    return Header(separator, names, lines, is_last, len(names) == usual_width, [cells for cells, _ in records[:index]])


def _found(wanted: Sequence[Choice], names: Sequence[str]) -> int:
    """How many of the choices the names satisfy."""
    return sum(all(named(name, names) for name in chosen(choice, names)) for choice in wanted)
