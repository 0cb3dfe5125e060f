"""Walk protobuf's wire format without parsing it, which would copy the weights."""

from __future__ import annotations

import mmap
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from splice.runtime.mapped import MIN_TENSOR_BYTES, MappedFile, reading

# Field numbers.
GRAPH = 7  # In ModelProto.
NODE, INITIALIZER = 1, 5  # In GraphProto.
RAW_DATA = 9  # In TensorProto.
ATTRIBUTE = 5  # In NodeProto.
BODY = 6  # In AttributeProto.

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # By wire type.


class CutShort(ValueError):
    """The message ends within a field."""


def fields(data: bytes | mmap.mmap, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """The fields that have a length: each one's number, where it starts, and the bounds of its content."""
    while at < end:
        head = at
        tag, at = _varint(data, at)
        number, kind = tag >> 3, tag & 7
        if kind == _VARINT:
            _, at = _varint(data, at)
        elif kind == _DELIMITED:
            length, first = _varint(data, at)
            at = first + length
            if at <= end:
                yield number, head, first, at
        elif kind in _FIXED_BYTES:
            at += _FIXED_BYTES[kind]
        else:
            raise ValueError("unknown wire type")
    if at > end:
        raise CutShort


def without_large_tensors(file: MappedFile) -> tuple[bytes, dict[int, NDArray[np.uint8]]]:
    """A serialised model without the data of its large initializers, and that data by the initializer's number.

    Raises ValueError or IndexError if the file is no protobuf message.
    """
    data: dict[int, NDArray[np.uint8]] = {}
    initializer = -1

    def rewritten(start: int, end: int, path: tuple[int, ...]) -> bytes:
        """The message between the bounds, without the large fields that `path` leads to."""
        nonlocal initializer
        pieces, kept = [], start
        for number, head, first, last in fields(file, start, end):
            if number != path[0]:
                continue
            if number == INITIALIZER:
                initializer += 1
            if number == RAW_DATA:
                data.pop(initializer, None)  # Of a field that is given twice, the last counts.
            if number != GRAPH and last - first < MIN_TENSOR_BYTES:
                continue
            pieces.append(file[kept:head])
            kept = last
            if number == RAW_DATA:
                data[initializer] = file.bytes(first, last - first)
            else:
                inner = rewritten(first, last, path[1:])
                pieces += [bytes([number << 3 | _DELIMITED]), _encoded(len(inner)), inner]
        return b"".join([*pieces, file[kept:end]])

    with reading(file.bytes()):
        return rewritten(0, len(file), (GRAPH, INITIALIZER, RAW_DATA)), data


def _varint(data: bytes | mmap.mmap, at: int) -> tuple[int, int]:
    """The number that starts at `at`, and where it ends."""
    value = 0
    for i in range(10):
        byte = data[at + i]
        value |= (byte & 127) << 7 * i
        if byte < 128:
            return value, at + i + 1
    raise ValueError("a number is too long")


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encoded(value >> 7)
