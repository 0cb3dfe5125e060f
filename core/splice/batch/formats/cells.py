"""The cells of a CSV file as values. They are read as bytes, and get a type only from what they are wanted for."""

from __future__ import annotations

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from splice.batch.formats.base import BadRow, converted

_GAPS = pa.array(["", "na", "n/a", "#n/a", "<na>", "null", "none"])

# What a kept column must look like to become numbers. "007" and whole numbers that would be rounded stay text.
INTEGER = r"^(0|-?[1-9]\d{0,17})?$"
_DECIMAL = r"^(-?(0|[1-9]\d{0,14})(MARK\d{1,20})?([eE][+-]\d\d?)?)?$"
WITH_POINT, WITH_COMMA = _DECIMAL.replace("MARK", r"\."), _DECIMAL.replace("MARK", ",")

_THOUSANDS = r"^\s*[+-]?[1-9]\d{0,2}(MARK\d{3})+\s*$"


def shows_decimal_comma(cells: pa.Array) -> bool:
    """Whether a cell is a number whose comma cannot mark thousands."""
    numbers = cells.filter(pc.match_substring_regex(cells, r"^\s*[+-]?\d*,\d+([eE][+-]?\d+)?\s*$"))
    return pc.any(pc.invert(pc.match_substring_regex(numbers, _THOUSANDS.replace("MARK", ","))), min_count=0).as_py()


@dataclass(frozen=True)
class Cells:
    """How one file writes its values."""

    decimal_comma: bool

    def read(self, name: str, column: pa.ChunkedArray, kind: pa.DataType) -> pa.Array:
        """The column as strings or as numbers of that type. Among numbers, an empty cell is a null."""
        cells = column.combine_chunks()
        if pa.types.is_null(kind):
            return pa.nulls(len(cells))
        texts = converted(name, cells, lambda some: some.cast(pa.string()), "is not UTF-8. Save the file as CSV UTF-8")
        if pa.types.is_string(kind):
            return texts
        mark = r"\." if self.decimal_comma else ","
        row = pc.index(pc.match_substring_regex(texts, _THOUSANDS.replace("MARK", mark)), True).as_py()
        if row >= 0:
            raise BadRow(
                row,
                f"{name!r} holds {texts[row].as_py()!r}, whose mark may be for decimals or for thousands. "
                f"Write decimals with a point, and thousands without a mark",
            )
        wanted = "a number" if pa.types.is_floating(kind) else "a whole number of up to 64 bits"
        advice = "Correct it, with no unit and no mark for thousands"
        return converted(name, texts, lambda some: self._numbers(some, kind), f"is not {wanted}. {advice}")

    def _numbers(self, texts: pa.Array, kind: pa.DataType) -> pa.Array:
        try:
            return _parsed(texts, kind)
        except pa.ArrowInvalid:
            texts = pc.utf8_lower(pc.utf8_trim_whitespace(texts))
        spellings = {"^\N{MINUS SIGN}": "-", r"^\+": "", "^true$": "1", "^false$": "0"}
        if self.decimal_comma:
            spellings[","] = "."
        if pa.types.is_integer(kind):
            spellings[r"(\d)\.0*$"] = r"\1"
        for pattern, replacement in spellings.items():
            texts = pc.replace_substring_regex(texts, pattern, replacement)
        return _parsed(pc.if_else(pc.is_in(texts, _GAPS), None, texts), kind)


def _parsed(texts: pa.Array, kind: pa.DataType) -> pa.Array:
    numbers = texts.cast(kind)
    if pa.types.is_integer(kind) and pc.any(pc.match_substring_regex(texts, "[xX]"), min_count=0).as_py():
        raise pa.ArrowInvalid("Hexadecimal numbers would wrap around.")
    if pa.types.is_floating(kind):
        infinite = texts.filter(pc.is_inf(numbers))
        if not pc.all(pc.match_substring(infinite, "inf", ignore_case=True), min_count=0).as_py():
            raise pa.ArrowInvalid("A number is too large.")
    return numbers
