"""The limits that a user puts on one provider."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

from splice.errors import InvalidArgument


class Restriction(NamedTuple):
    """`SessionOptions.restrict_provider` says what each field means."""

    nodes: tuple[str, ...] | None = None
    exclude_nodes: tuple[str, ...] = ()
    exclude_ops: tuple[str, ...] = ()
    min_nodes: int = 1


def read_restriction(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a Restriction that the settings give, checked. One that is None is not given."""
    given = {key: settings[key] for key in Restriction._fields if settings.get(key) is not None}
    return {key: _count(key, each) if key == "min_nodes" else _names(key, each) for key, each in given.items()}


def _count(key: str, given: object) -> int:
    if not isinstance(given, Integral) or isinstance(given, bool) or int(given) < 0:
        raise InvalidArgument(f"{key} must be a whole number from 0, but is {given!r}.")
    return int(given)


def _names(key: str, given: object) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) and name for name in names):
        raise InvalidArgument(f"{key} must be a list of names, but is {given!r:.80}.")
    return tuple(sorted(set(map(str, names))))
