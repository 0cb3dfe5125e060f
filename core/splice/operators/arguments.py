"""Checks of an operator's arguments that every provider needs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from splice.errors import InvalidArgument

Choice = TypeVar("Choice")


class _OutOfRange(InvalidArgument, LookupError):
    """An axis or a choice that does not exist. Like numpy's AxisError, it is also the error of a failed look-up."""


def axis_of(axis: int, rank: int) -> int:
    """An axis that may count from the end, counted from 0. Raises InvalidArgument if there is no such axis."""
    if not -rank <= axis < rank:
        raise _OutOfRange(f"axis {axis} is out of range for {rank} dimensions")
    return int(axis) % rank


def option_of(options: Mapping[Any, Choice], key: Any, name: str) -> Choice:
    """`options[key]`, where `key` is the value of the attribute `name`. Raises InvalidArgument if it is no option."""
    if key not in options:
        raise _OutOfRange(f"{name} must be one of {list(options)}, but is {key!r}")
    return options[key]
