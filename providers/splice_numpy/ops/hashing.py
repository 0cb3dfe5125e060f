"""MurmurHash3, in its 32-bit form for x86, which scikit-learn's feature hashing uses."""

from __future__ import annotations

import numpy as np

from splice_numpy.table import MICROSOFT, Array, op

_TAIL_MASKS = np.array([0, 0xFF, 0xFFFF, 0xFFFFFF], np.uint32)


def _rotated(x: Array, bits: int) -> Array:
    return (x << bits) | (x >> (32 - bits))


def _scrambled(word: Array) -> Array:
    return _rotated(word * 0xCC9E2D51, 15) * 0x1B873593


def _hashes(keys: bytes, lengths: Array, seed: int) -> Array:
    """The hash of each of the keys, which follow one another."""
    word_at = np.ndarray(len(keys) + 1, "<u4", keys + bytes(4), strides=1)  # A word begins at every byte.
    ends, tails = lengths.cumsum(), lengths & 3
    state: Array = np.full(len(lengths), seed % 2**32, np.uint32)
    rows = np.flatnonzero(lengths > 3)
    at, remaining = (ends - lengths)[rows], lengths[rows] >> 2
    while len(rows):
        state[rows] = _rotated(state[rows] ^ _scrambled(word_at[at]), 13) * 5 + 0xE6546B64
        longer = remaining > 1
        rows, at, remaining = rows[longer], at[longer] + 4, remaining[longer] - 1
    state ^= _scrambled(word_at[ends - tails] & _TAIL_MASKS[tails]) ^ lengths.astype(np.uint32)
    state = (state ^ (state >> 16)) * 0x85EBCA6B
    state = (state ^ (state >> 13)) * 0xC2B2AE35
    return state ^ (state >> 16)


@op("MurmurHash3", domain=MICROSOFT)
def murmur_hash(x: Array, *, seed: int, positive: int) -> Array:
    if x.dtype.kind == "O":
        texts = x.ravel().tolist()
        text = "".join(texts)
        lengths = np.fromiter(map(len, texts if text.isascii() else map(str.encode, texts)), np.intp, x.size)
        y = _hashes(text.encode(), lengths, seed)
    else:
        y = _hashes(x.tobytes(), np.full(x.size, x.itemsize), seed)
    return y.reshape(x.shape).view(np.uint32 if positive else np.int32)
