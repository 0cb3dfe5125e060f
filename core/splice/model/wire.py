"""Walk protobuf's wire format without parsing it."""

from __future__ import annotations

import mmap
from collections.abc import Iterator

# Field numbers: in ModelProto; GraphProto, twice; TensorProto; NodeProto; AttributeProto.
GRAPH, NODE, INITIALIZER, RAW_DATA, ATTRIBUTE, BODY = 7, 1, 5, 9, 5, 6


class CutShort(ValueError):
    pass


def fields(data: bytes | mmap.mmap, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Those with a length: the number, where the field starts, and the bounds of its content."""
    while at < end:
        head, (tag, at) = at, _varint(data, at)
        if tag & 7 in (0, 2):
            value, at = _varint(data, at)
            if tag & 7 == 2 and (at := at + value) <= end:
                yield tag >> 3, head, at - value, at
        elif tag & 7 in (1, 5):
            at += 8 if tag & 7 == 1 else 4
        else:
            raise ValueError("unknown wire type")
    if at > end:
        raise CutShort


def _varint(data: bytes | mmap.mmap, at: int) -> tuple[int, int]:
    value = 0
    for i in range(10):
        value |= ((byte := data[at + i]) & 127) << 7 * i
        if byte < 128:
            return value, at + i + 1
    raise ValueError("a number is too long")


def encoded(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + encoded(value >> 7)
