"""Object code on disk. The cache is optional: whatever goes wrong with it costs only a compile.

An entry is MAGIC, the SHA-256 of its key and code, and the code. Entries are executed, so the folder is used only
if it belongs to the user and nobody else can write to it.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from splice import atomic_write
from splice.errors import InvalidArgument

MAGIC = b"splice-code-1\n"


def read(cache_dir: Path | None, key: str) -> bytes | None:
    """The code stored under the key, or None if there is no whole entry."""
    with contextlib.suppress(OSError):
        entry = (path := _path(cache_dir, key)).read_bytes()
        code = entry[len(MAGIC) + hashlib.sha256().digest_size :]
        if entry == _entry(key, code):
            with contextlib.suppress(OSError):
                os.utime(path)  # The cache evicts what was used longest ago.
            return code
    return None


def write(cache_dir: Path | None, key: str, code: bytes) -> None:
    """Store an entry, if that is possible. It need not reach the disk, since `read` notices a torn one."""
    with (
        contextlib.suppress(OSError, InvalidArgument),
        atomic_write(_path(cache_dir, key), mode=0o600, durable=False) as file,
    ):
        file.write(_entry(key, code))


def _entry(key: str, code: bytes) -> bytes:
    return MAGIC + hashlib.sha256(key.encode() + code).digest() + code


def _path(cache_dir: Path | None, key: str) -> Path:
    """The entry's file. Its folder is made if need be. Raises OSError if that is turned off or cannot be trusted."""
    if cache_dir is None:
        raise FileNotFoundError("the cache is turned off")
    folder = cache_dir / "code"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(f"others can write to {folder}")
    return folder / f"{key}.splice-code"  # The core evicts files with this suffix.
