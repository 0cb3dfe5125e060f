"""Tell which code is installed, without importing it."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
import time
from functools import cache
from itertools import accumulate

from splice.system.hashing import digest_of_pieces
from splice.system.imports import IMPORTED_AT, importing


def source_digest(module: str) -> str | None:
    """A hash of the Python files of the outermost package that the module lies in, or of the module if it has none.

    None if they may not be the code that runs: there is no file, or one has changed since Splice was imported.
    """
    names = accumulate(module.split("."), "{}.{}".format)  # A namespace package has no file.
    path, in_package = next((found for found in map(_location, names) if found[0]), ("", False))
    files = tuple(_python_files(os.path.dirname(path)) if in_package else [path])
    with contextlib.suppress(OSError):
        times, now = [os.stat(file).st_mtime for file in files], time.time()
        if files and not any(IMPORTED_AT < each <= now for each in times):
            return _digest(files)
    return None


@cache
def _digest(files: tuple[str, ...]) -> str:
    return digest_of_pieces(map(_terminated, files))


def _terminated(file: str) -> bytes:
    with open(file, "rb", buffering=0) as source:
        return source.readall() + b"\0"


@cache
def release_of(library: str) -> list[str]:
    """What tells a library's release: the names of its installer's records, or else the size and time of its file."""
    path, _ = _location(library)
    prefix = f"{library}-"
    with contextlib.suppress(OSError):
        records = [name for name in _records(os.path.dirname(os.path.dirname(path))) if name.startswith(prefix)]
        return records or [f"{os.path.getsize(path)} {os.path.getmtime(path)}"]
    return []


def _location(module: str) -> tuple[str, bool]:
    """The module's file, or "", and whether it belongs to a package."""
    if loaded := sys.modules.get(module):
        return getattr(loaded, "__file__", None) or "", bool(getattr(loaded, "__package__", None))
    with importing, contextlib.suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(module)) and spec.origin:
            return spec.origin, bool(spec.parent)
    return "", False


def _python_files(folder: str) -> list[str]:
    found = []
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in sorted(entries, key=lambda each: each.name):
            if entry.name.endswith((".py", ".pyc")) and entry.is_file():
                found.append(entry.path)
            elif entry.name != "__pycache__" and entry.name.isidentifier() and entry.is_dir(follow_symlinks=False):
                found += _python_files(entry.path)
    return found


@cache
def _records(folder: str) -> list[str]:
    return sorted(name.lower() for name in os.listdir(folder) if name.endswith((".dist-info", ".egg-info")))
