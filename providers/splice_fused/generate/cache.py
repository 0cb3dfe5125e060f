"""Object code on disk. The cache is optional: whatever goes wrong with it costs only a compile.

An entry is MAGIC, the SHA-256 of its key and code, and the code. Entries are executed, so the folder is used only
if it belongs to the user and nobody else can write to it.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

import platformdirs

from splice import atomic_write
from splice.errors import InvalidArgument

MAGIC = b"splice-code-1\n"


def read(key: str) -> bytes | None:
    """The code stored under the key, or None if there is no whole entry."""
    with contextlib.suppress(OSError):
        entry = (_folder() / key).read_bytes()
        code = entry[len(MAGIC) + hashlib.sha256().digest_size :]
        if entry == _entry(key, code):
            return code
    return None


def write(key: str, code: bytes) -> None:
    """Store an entry, if that is possible. It need not reach the disk, since `read` notices a torn one."""
    with (
        contextlib.suppress(OSError, InvalidArgument),
        atomic_write(_folder() / key, mode=0o600, durable=False) as file,
    ):
        file.write(_entry(key, code))


def _entry(key: str, code: bytes) -> bytes:
    return MAGIC + hashlib.sha256(key.encode() + code).digest() + code


def _folder() -> Path:
    """The cache's folder, made if need be. Raises OSError if it is turned off or cannot be trusted."""
    root = os.environ.get("SPLICE_CACHE_DIR")
    if root == "":
        raise FileNotFoundError("the cache is turned off")
    folder = Path(root or platformdirs.user_cache_dir("splice")) / "code"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(f"others can write to {folder}")
    return folder
