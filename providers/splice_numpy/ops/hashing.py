"""MurmurHash3, in its 32-bit form for x86, which scikit-learn's feature hashing uses."""

from __future__ import annotations

import numpy as np

from splice_numpy.table import MICROSOFT, Array, op


def _rotated(x: Array, bits: int) -> Array:
    return (x << bits) | (x >> (32 - bits))


def _scrambled(word: Array) -> Array:
    return _rotated(word * 0xCC9E2D51, 15) * 0x1B873593


def _hashes(keys: Array, seed: int) -> Array:
    """The hash of each row of bytes."""
    length = keys.shape[1]
    words = np.zeros((len(keys), length // 4 + 1), "<u4")  # The last word is the tail, and may be empty.
    words.view(np.uint8)[:, :length] = keys
    state: Array = np.full(len(keys), seed % 2**32, np.uint32)
    for word in words.T[:-1]:
        state = _rotated(state ^ _scrambled(word), 13) * 5 + 0xE6546B64
    state ^= _scrambled(words[:, -1]) ^ length
    state = (state ^ (state >> 16)) * 0x85EBCA6B
    state = (state ^ (state >> 13)) * 0xC2B2AE35
    return state ^ (state >> 16)


@op("MurmurHash3", domain=MICROSOFT)
def murmur_hash(x: Array, *, seed: int, positive: int) -> Array:
    if x.dtype.kind == "O":
        keys = list(map(str.encode, x.ravel().tolist()))
        lengths, joined = np.fromiter(map(len, keys), np.intp, len(keys)), np.frombuffer(b"".join(keys), np.uint8)
        starts = lengths.cumsum() - lengths
        y = np.empty(x.size, np.uint32)
        for length in np.flatnonzero(np.bincount(lengths)).tolist():
            places = np.flatnonzero(lengths == length)
            y[places] = _hashes(joined[starts[places, None] + np.arange(length)], seed)
    else:
        y = _hashes(np.frombuffer(x.tobytes(), np.uint8).reshape(x.size, x.itemsize), seed)
    return y.reshape(x.shape).view(np.uint32 if positive else np.int32)
