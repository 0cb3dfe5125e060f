"""The cache's folder: where it is, whether it can be trusted, and what to evict from it."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from splice.errors import InvalidArgument
from splice.system.imports import imported

DIR_VARIABLE, LIMIT_VARIABLE = "SPLICE_CACHE_DIR", "SPLICE_CACHE_LIMIT"
PLANS = "plans"
"""The folder of what sessions store."""
COMPILED = "compiled"
"""The folder of what `splice compile` stores. Nothing is evicted from it."""
CODE = "code"
"""The folder in which providers keep pieces that all models share, in files named `*.splice-code`."""

DEFAULT_LIMIT = 10 << 30
MAX_FILES = 10_000  # Each start lists the folder, and each write looks at all of its files.
_ABANDONED_SECONDS = 3600  # After this long, a half-written file has no writer any more.
_UNITS = {"": 0, "k": 10, "m": 20, "g": 30, "t": 40}

# The user may name a folder that holds other things. Only files with these names are ever removed.
_STORED = r"[0-9a-f]{32}(-[0-9a-f]{32}\.plan|\.weights)"
_NAMES = {PLANS: _STORED, COMPILED: _STORED, CODE: r"\w+\.splice-code"}


class CacheFile(NamedTuple):
    used: float
    """When it was last used, in seconds since the epoch."""
    size: int
    path: Path


def cache_dir(chosen: str | os.PathLike[str] | None = None) -> Path | None:
    """The folder that is chosen, or else that the environment names, or else the user's own. None if it is off."""
    chosen = os.environ.get(DIR_VARIABLE) if chosen is None else chosen
    if chosen == "":
        return None
    with contextlib.suppress(OSError, RuntimeError, KeyError):  # There may be no working directory, or no home.
        return Path(chosen or imported("platformdirs").user_cache_dir("splice")).expanduser().absolute()
    return None


def size_limit() -> int:
    """The most bytes that are kept."""
    text = os.environ.get(LIMIT_VARIABLE, "").strip()
    if not text:
        return DEFAULT_LIMIT
    if not (found := re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?)\s*(?:([kmgt])i?)?b?", text.lower())):
        raise InvalidArgument(f"{LIMIT_VARIABLE} is {text!r}. Give a size, such as 500M or 20G.")
    return int(float(found[1]) * 2 ** _UNITS[found[2] or ""])


def distrust(folder: Path) -> str:
    """Why code must not be loaded from one of the cache's folders, or "". Raises OSError if there is no such folder.

    An image is often built by one user and run by another, so what `splice compile` has filled may belong to whoever
    owns the cache.
    """
    status = folder.stat()
    if not hasattr(os, "getuid"):
        return ""
    owners = {os.getuid(), 0, folder.parent.stat().st_uid} if folder.name == COMPILED else {os.getuid()}
    if status.st_uid not in owners:
        return f"{folder} belongs to another user"
    others = 0o002 if folder.name == COMPILED else 0o022  # Container platforms give the owner's rights to its group.
    return f"other users can write to {folder}" if status.st_mode & others else ""


def files(root: Path, *folders: str) -> Iterator[CacheFile]:
    """The cache's own files in these folders, half-written ones included."""
    for name in folders:
        own = re.compile(rf"{_NAMES[name]}|\.{_NAMES[name]}\.[0-9a-f]+\.part")
        with contextlib.suppress(OSError), os.scandir(root / name) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):  # Another process has just evicted it.
                    if own.fullmatch(entry.name):
                        status = entry.stat(follow_symlinks=False)
                        yield CacheFile(status.st_mtime, status.st_size, Path(entry.path))


def touch(path: Path) -> None:
    """Note that the file was used now."""
    with contextlib.suppress(OSError):
        os.utime(path)


def evict(root: Path, limit: int) -> None:
    """Remove what was used longest ago until the rest is within the limits, and what killed writers have left."""
    found = sorted(files(root, PLANS, CODE))
    size, count = sum(each.size for each in found), len(found)
    for each in found:
        abandoned = each.path.suffix == ".part" and each.used < time.time() - _ABANDONED_SECONDS
        if abandoned or size > limit or count > MAX_FILES:
            with contextlib.suppress(OSError):  # Windows keeps a file that a session has mapped.
                each.path.unlink(missing_ok=True)
                size, count = size - each.size, count - 1
