"""Numbers as text: rows, or nested brackets, under any lines of title. What is ambiguous is refused."""

from __future__ import annotations

import contextlib
import logging
import math
import re
from dataclasses import dataclass
from decimal import Decimal
from itertools import accumulate
from operator import mul
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from splice.errors import InvalidArgument
from splice.runtime.ports import Port
from splice.system.text import encoding_of
from splice.system.wording import shape_text

NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d{1,4})?|nan|inf|infinity)|true|false", re.IGNORECASE | re.ASCII)
_TOKEN = re.compile(r"""[\[\](){}]|[^\s,;|"'\[\](){}]+""")
_COMMA_IN_NUMBER = re.compile(r"[^\s;|\"]*\d,\d[^\s;|\"]*")
_PAIR = re.compile(r"(?<![\d.])[+-]?\d+,\d+(?![\d.])")
_OTHER_SEPARATOR = re.compile(r"""\d"?(\s*[;|]\s*|\s+)"?[+-]?\d|"[+-]?[\d.]+,\d[\d,.]*"\s*,|,\s*"[+-]?[\d.]+,\d""")
_EMPTY_CELL = re.compile(r"(^|[,;|])\s*[,;|]|(^|\t) *\t(?=.*\t)")
_SPOILT_NUMBER = re.compile(r"[\d+.]|-\d|#\S*[!?]$|(#?n/?a|null|none|\?)$", re.IGNORECASE)
_OPENING, _CLOSING = "[({", "])}"


@dataclass(frozen=True)
class Table:
    """The numbers of a text file, as they are written and in the shape that its rows or brackets spell."""

    path: Path
    title: str
    numbers: list[str]
    shape: tuple[int, ...]
    pair: str = ""
    """The first row, if each is two whole numbers around a bare comma, as a column with decimal commas is too."""

    def for_input(self, port: Port) -> NDArray[Any]:
        """The numbers as an array of the input's type and shape."""
        if port.dtype is None or port.dtype.kind in "Oc":
            raise InvalidArgument(
                f"Input {port.name!r} is a {port.type}, which text cannot hold. Use a .npy or .pb file."
            )
        shape = self._shape_for(port)
        if self.pair and "float" in port.dtype.name and shape[1:][-1:] != (2,) and self._fits_as_decimals(port):
            raise InvalidArgument(
                f"{self.path}: the comma in {self.pair[:40]!r} may be a decimal mark. "
                f"Write decimals with a point, or put a space after each comma."
            )
        return self._values(port.name, port.dtype).reshape(shape)

    def _fits_as_decimals(self, port: Port) -> bool:
        """Whether the input would also take the table if each pair were one number with a decimal comma."""
        with contextlib.suppress(InvalidArgument):
            Table(self.path, "", self.numbers[::2], self.shape[:-1] or (1,))._shape_for(port)
            return True
        return False

    def _values(self, name: str, dtype: np.dtype[Any]) -> NDArray[Any]:
        numbers = [{"true": "1", "false": "0"}.get(number.lower(), number) for number in self.numbers]
        if "float" in dtype.name:
            wide = np.array(numbers, np.float64)
            with np.errstate(over="ignore"):
                values = wide.astype(dtype)
            misfits = np.flatnonzero(np.isfinite(wide) & ~np.isfinite(values)).tolist()
            if huge := [numbers[i] for i in np.flatnonzero(np.isinf(wide)) if not numbers[i][-1].isalpha()]:
                logging.getLogger("splice").warning(
                    f"{self.path}: {huge[0][:40]} is too large, and is read as infinity."
                )
        else:  # Integers never pass through floats.
            low, high = (0, 1) if dtype.kind == "b" else (ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max)
            exact = list(map(Decimal, numbers))
            misfits = [i for i, x in enumerate(exact) if not (x.is_finite() and low <= x <= high and x == int(x))]
            values = np.array([] if misfits else list(map(int, exact)), dtype)
        if misfits:
            raise InvalidArgument(
                f"{self.path} holds {numbers[misfits[0]]}, which does not fit the {dtype} input {name!r}."
            )
        return values

    def _shape_for(self, port: Port) -> tuple[int, ...]:
        """The shape in which the input takes the numbers.

        Axes may be split or joined, but never so that a row of the text is cut apart.
        """
        if port.shape is None:
            return self.shape
        wanted, count = port.shape, len(self.numbers)
        open_axes = [axis for axis, dim in enumerate(wanted) if not isinstance(dim, int)]
        given = (1,) * (len(wanted) - len(self.shape)) + self.shape
        if len(given) == len(wanted) and all(i in open_axes or dim == given[i] for i, dim in enumerate(wanted)):
            return given
        fixed = math.prod(dim for dim in wanted if isinstance(dim, int))
        if len(open_axes) < 2 and fixed:
            shape = tuple(dim if isinstance(dim, int) else count // fixed for dim in wanted)
            keeps_rows = set(accumulate(self.shape[::-1], mul)) <= {1, *accumulate(shape[::-1], mul)}
            if math.prod(shape) == count and keeps_rows:
                return shape
        names = re.split(r"[,;|\t]", self.title.rstrip(",;|"))
        if len(names) > self.shape[-1] > 1 and wanted[-1:] == (len(names),):
            raise InvalidArgument(
                f"{self.path} has no numbers under {names[self.shape[-1]][:40]!r}, and input {port.name!r} takes "
                f"{shape_text(wanted)}. Write a number or nan in each cell."
            )
        raise InvalidArgument(
            f"{self.path} holds {count} numbers as {shape_text(self.shape)}, and input {port.name!r} takes "
            f"{shape_text(wanted)}. Write that shape in brackets, with points for decimals, or use a .npy file."
        )


def read_table(path: Path, data: bytes) -> Table:
    """Parse a file's bytes. `path` is only for messages."""
    titles: list[str] = []
    pairs: list[str] = []
    rows: list[tuple[str, list[str]]] = []
    for number, line in enumerate(decode(path, data).replace("\N{MINUS SIGN}", "-").splitlines(), 1):
        line = line.strip(" ") if line.strip(" \t,;|\"'\x1a") else ""
        if not line or line.startswith(("# ", "```")):
            continue
        tokens = _TOKEN.findall(line)
        words = [token for token in tokens if token not in _OPENING + _CLOSING and not NUMBER.fullmatch(token)]
        if not rows and _is_title(line, tokens, words):
            titles.append(line.strip())
            continue
        where = f"{path}, line {number}"
        if words:
            raise InvalidArgument(
                f"{where}: {words[0][:40]!r} is not a number. Only lines before the numbers may hold text."
            )
        if (found := _COMMA_IN_NUMBER.search(line)) and _OTHER_SEPARATOR.search(line):
            raise InvalidArgument(
                f"{where}: the comma in {found[0][:40]!r} may be a decimal or a thousands mark. "
                f"Write decimals with a point, and thousands without a mark."
            )
        if _EMPTY_CELL.search(line.rstrip(" \t,;|")):
            raise InvalidArgument(f"{where} has an empty cell. Write a number there, or nan.")
        rows.append((where, tokens))
        pairs += _PAIR.findall(line)
    numbers = [token for _, tokens in rows for token in tokens if token not in _OPENING + _CLOSING]
    if not numbers:
        raise InvalidArgument(f"{path} holds no numbers. Give a .npy, .npz or .pb file, or numbers as text.")
    first = rows[0][1]
    if not titles and len(first) > 1 and first == list(map(str, range(len(first)))) and "." in "".join(numbers):
        logging.getLogger("splice").warning(f"{rows[0][0]} is read as numbers. Delete it if it is pandas' header.")
    bracketed = len(numbers) < sum(len(tokens) for _, tokens in rows)
    shape = _nesting(rows if bracketed else [(where, ["[", *tokens, "]"]) for where, tokens in rows])
    pair = pairs[0] if 2 * len(pairs) == len(numbers) and shape[-1] == 2 else ""
    return Table(path, titles[-1] if titles else "", numbers, shape, pair)


def _is_title(line: str, tokens: list[str], words: list[str]) -> bool:
    """Whether a line before the numbers is a title.

    A title may hold a year or a count among its words. A row of numbers with one spoilt cell is no title.
    """
    if not words or words[0] != tokens[0] or _SPOILT_NUMBER.match(words[0]):
        return False
    numbers = sum(NUMBER.fullmatch(token) is not None for token in tokens)
    return not numbers or (numbers < len(words) and not re.search(r"[,;|\t]\s*[+-]?\d*\.\d", line))


def decode(path: Path, data: bytes) -> str:
    """A file's text. `path` is only for messages."""
    text = data.decode(encoding_of(data), "replace")
    if "\0" in text:
        raise InvalidArgument(f"{path} is not text. Give a .npy, .npz or .pb file, or numbers as UTF-8 text.")
    return text


def _nesting(rows: list[tuple[str, list[str]]]) -> tuple[int, ...]:
    """The shape that the brackets spell. Several outermost lists count as one more axis."""
    counts = [0]  # The items so far in each open list.
    sizes: dict[int, int] = {}  # The length of the lists at each level.
    depth = None  # The level at which the numbers stand.
    for where, tokens in rows:
        for token in tokens:
            if token in _CLOSING:
                if len(counts) == 1:
                    raise InvalidArgument(f"{where} closes a bracket that was not opened.")
                count = counts.pop()
                if count != sizes.setdefault(len(counts), count):
                    raise InvalidArgument(
                        f"{where} ends a row of {count}, and those before it have {sizes[len(counts)]}. "
                        f"Make all rows equally long."
                    )
                continue
            counts[-1] += 1
            if token in _OPENING:
                counts.append(0)
            elif depth is None:
                depth = len(counts)
            elif depth != len(counts):
                raise InvalidArgument(
                    f"{where}: {token} is nested differently from the numbers before it. "
                    f"Use brackets only around rows, and a minus for a negative number."
                )
    if len(counts) > 1 or len(sizes) + 1 != depth:
        raise InvalidArgument(f"{rows[-1][0]}: the brackets do not match. The file may be cut short.")
    shape = tuple(sizes[level] for level in sorted(sizes))
    return (counts[0], *shape) if counts[0] > 1 else shape
