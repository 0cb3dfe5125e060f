"""Files and folders that appear whole or not at all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from splice.errors import InvalidArgument
from splice.system.imports import imported


@contextlib.contextmanager
def _draft(path: Path, folder: Path) -> Iterator[Path]:
    """A hidden name in `folder`, under which to prepare `path`. Whatever is left under it is removed."""
    partial = folder / f".{path.name}.{os.urandom(4).hex()}.part"
    try:
        yield partial
    except OSError as error:
        raise InvalidArgument(f"{path} cannot be written: {error.strerror}. Choose another place.") from None
    finally:
        if os.path.isdir(partial):
            imported("shutil").rmtree(partial, ignore_errors=True)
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

    with _draft(Path(path), Path(path).parent) as partial:
        with open(partial, "xb", opener=opener) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)


@contextlib.contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, whose contents then appear at `path`. That must be missing or empty.

    An empty folder stays, and gets the entries one by one: Windows cannot replace it, and it may be a mount point or
    a shell's working directory.
    """
    exists = os.path.isdir(path)
    with _draft(path, path if exists else path.parent) as partial:
        if exists and os.listdir(path):
            raise InvalidArgument(f"{path} is not empty. Choose another place.")
        partial.mkdir(parents=True)
        yield partial
        if exists:
            for entry in list(partial.iterdir()):
                entry.rename(path / entry.name)
        else:
            partial.replace(path)
