"""Checks of what a training session is given."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from splice.errors import InvalidArgument
from splice.options import SessionOptions, check_options

PathArgument = str | os.PathLike[str]


def as_options(given: SessionOptions | None) -> SessionOptions:
    options = SessionOptions() if given is None else given
    check_options(options)
    return options


def as_path(path: PathArgument) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgument(f"A path is needed, but got {type(path).__name__}.")
    return Path(path)


def as_names(argument: str, given: Any) -> list[str] | None:
    """One name or several, as a list. None stays None."""
    if given is None:
        return None
    if isinstance(given, str):
        return [given]
    if not isinstance(given, list | tuple | set) or not given or not all(isinstance(each, str) for each in given):
        raise InvalidArgument(f"{argument} must be a list of one or more names, or None, but is {given!r:.80}.")
    return list(given)
