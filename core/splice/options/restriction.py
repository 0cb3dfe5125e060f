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


def read_restriction(settings: Mapping[str, Any]) -> Restriction:
    """The restriction whose fields are among the settings. One that is None has its default."""
    given = {key: settings[key] for key in Restriction._fields if settings.get(key) is not None}
    min_nodes = given.pop("min_nodes", 1)
    if not isinstance(min_nodes, Integral) or isinstance(min_nodes, bool) or int(min_nodes) < 0:
        raise InvalidArgument(f"min_nodes must be a whole number from 0, but is {min_nodes!r}.")
    return Restriction(**{key: _names(key, names) for key, names in given.items()}, min_nodes=int(min_nodes))


def _names(key: str, given: object) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) and name for name in names):
        raise InvalidArgument(f"{key} must be a list of names, but is {given!r:.80}.")
    return tuple(sorted(set(map(str, names))))
