"""Files and folders that appear whole or not at all."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from splice.errors import InvalidArgument


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    partial = path.parent / f".{path.name}.{secrets.token_hex(4)}.part"
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        raise InvalidArgument(f"{path} cannot be written: {error.strerror}. Choose another place.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    with _replacing(path) as partial, partial.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """`path` must be missing or empty."""
    with _replacing(path) as partial:
        partial.mkdir(parents=True)
        yield partial
