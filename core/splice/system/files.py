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
def atomic_write(path: str | os.PathLike[str], *, mode: int = 0o666, durable: bool = True) -> Iterator[BinaryIO]:
    """A binary file to write, which takes the place of `path` only once the block has ended without an error.

    `mode` gives its permissions, before the umask. A cache that checks its entries can spare the wait for the disk
    with `durable=False`. Raises InvalidArgument if the file cannot be written.
    """

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags, mode)

    with _replacing(Path(path)) as partial, open(partial, "xb", opener=opener) as file:
        yield file
        if durable:
            file.flush()
            os.fsync(file.fileno())


@contextlib.contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which then takes the place of `path`. That must be missing or empty."""
    with _replacing(path) as partial:
        partial.mkdir(parents=True)
        yield partial
