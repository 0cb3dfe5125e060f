"""Find the columns that the user means among those of a file."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

Choice = str | Sequence[str]
"""A column's name, or several: in a list, or in one string as names and patterns with commas between them."""


def plain(name: str) -> str:
    """The name without what people vary: letter case and surrounding spaces."""
    return name.strip().casefold()


def named(name: str, names: Sequence[str]) -> list[str]:
    """The columns of that name. If there is none, those that differ only in letter case or surrounding spaces."""
    return [each for each in names if each == name] or [each for each in names if plain(each) == plain(name)]


def chosen(choice: Choice, names: Sequence[str]) -> list[str]:
    """The choice as single names, with each pattern's matches in the file's order. What matches nothing stays."""
    if not isinstance(choice, str):
        return list(choice)
    if named(choice, names):
        return [choice]
    found = []
    for part in choice.split(","):
        matches = [] if named(part, names) else [each for each in names if fnmatchcase(plain(each), plain(part))]
        found += matches or [part]
    return found


def present(choices: Sequence[Choice], names: Sequence[str]) -> list[str]:
    """The file's columns that any of the choices means, as the file spells them."""
    meant = (each for choice in choices for name in chosen(choice, names) for each in named(name, names))
    return list(dict.fromkeys(meant))
