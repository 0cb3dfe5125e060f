"""plugins.toml: the built-in file, with the user's laid over it."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from splice.errors import InvalidArgument, NoSuchFile, PluginError
from splice.options.restriction import read_restriction
from splice.system.text import encoding_of
from splice.system.wording import listed, suggestion

VERSION = 1
VARIABLE = "SPLICE_PLUGINS"
BUILT_IN = "built in"

_KEYS = {
    "version": int,
    "partitioner": str,
    "order": list,
    "on_cpu": list,
    "fallback": str,
    "training": str,
    "provider": list,
}
_PROVIDER_KEYS = {"name": str, "module": str, "enabled": bool, "options": dict}
_RESTRICTION_KEYS = {"nodes": list, "exclude_nodes": list, "exclude_ops": list, "min_nodes": int}
_TYPE_NAMES = {int: "a number", str: "a quoted string", list: "a list", bool: "true or false", dict: "a table"}


class Entry(NamedTuple):
    """One [[provider]] table."""

    name: str
    origin: str
    """The file that names its module, or else the one that lists it."""
    module: str = ""
    enabled: bool = True
    options: Mapping[str, Any] = {}
    restriction: Mapping[str, Any] = {}
    """The arguments of `restrict_provider` that it sets."""
    twins: tuple[Entry, ...] = ()
    """The later tables of the same name, which are for other devices."""


class Config(NamedTuple):
    """A plugins file. docs/providers.md says what each key means."""

    path: Path
    partitioner: str
    order: tuple[str, ...]
    on_cpu: tuple[str, ...]
    fallback: str
    training: str
    entries: Mapping[str, Entry]
    listed: tuple[str, ...]
    """The names of the entries, the user's before the built-in ones."""
    own_keys: frozenset[str]
    """The keys that this file sets itself."""


def load_config(path: str | os.PathLike[str] | None = None) -> Config:
    """The built-in file, under the one at `path` or else the one that the environment names.

    A file names code to import, so none is ever picked up from the working directory.
    """
    base = built_in()
    if not (chosen := path or os.environ.get(VARIABLE)):
        return base
    own = _read(Path(chosen), str(chosen))
    entries = dict(base.entries)
    for name, entry in own.entries.items():
        known = base.entries.get(name)
        entries[name] = (
            entry._replace(module=known.module, origin=known.origin) if known and not entry.module else entry
        )
    order = own.order or tuple(dict.fromkeys([*own.entries, *base.order]))
    enabled = tuple(name for name in order if name not in entries or entries[name].enabled)
    return Config(
        path=own.path,
        partitioner=own.partitioner or base.partitioner,
        order=enabled,
        on_cpu=own.on_cpu or base.on_cpu,
        fallback=own.fallback or base.fallback,
        training=own.training or base.training,
        entries=entries,
        listed=tuple(dict.fromkeys([*own.listed, *base.listed])),
        own_keys=own.own_keys,
    )


@cache
def built_in() -> Config:
    package = Path(__file__).parents[1]
    path = package / "plugins.toml"  # In a checkout the file is at the root; building a wheel moves it.
    return _read(path if path.exists() else package.parents[1] / "plugins.toml", BUILT_IN)


def _read(path: Path, origin: str) -> Config:
    try:
        data = path.read_bytes()
        text = data.decode(encoding_of(data)).replace("\r\n", "\n").replace("\r", "\n")
        table = tomllib.loads(text)
    except FileNotFoundError:
        raise NoSuchFile(f"The plugins file {path} does not exist. Check plugins_file or {VARIABLE}.") from None
    except UnicodeError:
        raise PluginError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise PluginError(f"{path} cannot be read as TOML: {error}.{_line_at_fault(text, error)} Correct it.") from None
    except (OSError, ValueError) as error:
        raise PluginError(f"{path} cannot be read as TOML: {error}. Correct it.") from None
    if type(version := table.get("version")) is int and version != VERSION:
        raise PluginError(f"{path} has version {version}, and this Splice reads {VERSION}. Upgrade Splice.")
    _check(table, _KEYS, "version", str(path))
    entries: dict[str, Entry] = {}
    for number, each in enumerate(table.get("provider", ()), 1):
        entry = _entry(each, origin, f"[[provider]] number {number} of {path}")
        entries[entry.name] = _joined(entries[entry.name], entry, path) if entry.name in entries else entry
    return Config(
        path=path,
        partitioner=table.get("partitioner", ""),
        order=_names(table, "order", path),
        on_cpu=_names(table, "on_cpu", path),
        fallback=table.get("fallback", ""),
        training=table.get("training", ""),
        entries=entries,
        listed=tuple(entries),
        own_keys=frozenset(table),
    )


def _entry(table: Any, origin: str, where: str) -> Entry:
    _check(table, _PROVIDER_KEYS | _RESTRICTION_KEYS, "name", where)
    try:
        restriction = read_restriction(table)
    except InvalidArgument as error:
        raise PluginError(f"In {where}, {error}") from None
    return Entry(origin=origin, restriction=restriction, **{key: table[key] for key in _PROVIDER_KEYS if key in table})


def _joined(first: Entry, later: Entry, path: Path) -> Entry:
    """One entry for all the tables of a name. A disabled table only leaves its own device out."""
    twice = f"{path} has two [[provider]] tables named {first.name!r}"
    if any(each.options == later.options for each in (first, *first.twins)):
        raise PluginError(f"{twice}. Keep one, or give each the options of another device.")
    if first.module and later.module and first.module != later.module:
        raise PluginError(f"{twice}, with different modules. Keep one module.")
    kept, *twins = [each for each in (first, *first.twins, later) if each.enabled] or [first]
    return kept._replace(module=first.module or later.module, twins=tuple(twins))


def _line_at_fault(text: str, error: tomllib.TOMLDecodeError) -> str:
    """A sentence that quotes the line, with escapes for what cannot be told by eye, such as a no-break space."""
    found = re.search(r"at line (\d+), column \d+\)$", str(error))
    lines = text.split("\n")
    return f" That line is {lines[int(found[1]) - 1][:100]!a}." if found else ""


def _names(table: Mapping[str, Any], key: str, path: Path) -> tuple[str, ...]:
    names = table.get(key, [])
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise PluginError(f"In {path}, {key!r} must list providers' names, each once, but is {names!r}.")
    return tuple(names)


def _check(table: Any, keys: Mapping[str, type], required: str, where: str) -> None:
    if not isinstance(table, dict):
        raise PluginError(f"{where} must be a table, but is {table!r}.")
    for key, value in table.items():
        if key not in keys:
            raise PluginError(
                f"{where} has an unknown key {key!r}.{suggestion(key, keys)} Its keys are {listed(keys)}."
            )
        if type(value) is not keys[key]:
            wanted = "written [[provider]]" if key == "provider" else _TYPE_NAMES[keys[key]]
            raise PluginError(f"In {where}, {key!r} must be {wanted}, but is {value!r}.")
    if required not in table:
        advice = f" Start it with `version = {VERSION}`." if required == "version" else ""
        raise PluginError(f"{where} lacks {required!r}.{advice}")
