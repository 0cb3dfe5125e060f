"""The hash by which the cache tells contents apart."""

from __future__ import annotations

from collections.abc import Iterable

import xxhash


def digest_of_pieces(pieces: Iterable[bytes | memoryview]) -> str:
    """The XXH3-128 of the pieces, one after another, in hex digits."""
    hashed = xxhash.xxh3_128()
    for piece in pieces:
        hashed.update(piece)
    return hashed.hexdigest()
