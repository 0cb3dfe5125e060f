"""Plain values as JSON, with the arrays' bytes beside it. Reading it makes nothing but such values.

A plain value is None, a bool, a number, a string, bytes, a numpy array, scalar or dtype, or a list, tuple, frozenset or
dict of plain values. What JSON lacks is an object with one key, which says its kind.
"""

from __future__ import annotations

import binascii
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splice.system.imports import imported

Block = NDArray[np.uint8]

_IN_JSON = (str, int, float, bool, type(None))


class NotPlain(TypeError):
    """A value cannot be stored."""


def encoded(value: Any) -> tuple[str, list[Block]]:
    """The text, and the blocks to which it refers by number. They are views of the arrays where that is possible."""
    blocks: list[Block] = []
    return json.dumps(_tagged(value, blocks), separators=(",", ":")), blocks


def decoded(text: str, blocks: Sequence[Block] = ()) -> Any:
    """The value. Its arrays are read-only views of the blocks."""

    def untagged(tagged: dict[str, Any]) -> Any:
        kind, content = tagged.popitem()
        match kind:
            case "tuple":
                return tuple(content)
            case "dict":
                return dict(zip(*content, strict=True))
            case "frozenset":
                return frozenset(content)
            case "bytes":
                return binascii.a2b_base64(content)
            case "dtype":
                return _dtype(content)
            case "scalar":
                return np.frombuffer(content[1], content[0])[0]
            case "objects":
                array = np.fromiter(content[1], object, math.prod(content[0])).reshape(content[0])
                array.flags.writeable = False
                return array
            case "array":
                number, *layout = content
                return _array(blocks[number], *layout)
        raise ValueError(f"there is no kind of value {kind!r}")

    return json.loads(text, object_hook=untagged)


def _tagged(value: Any, blocks: list[Block]) -> Any:
    def each(items: Any) -> list[Any]:
        return [item if type(item) in _IN_JSON else _tagged(item, blocks) for item in items]

    match value:
        case np.generic() if value.dtype.kind not in "OSU":
            return {"scalar": each([value.dtype, value.tobytes()])}
        case None | str() | int() | float():
            return value
        case list():
            return each(value)
        case tuple():
            return {"tuple": each(value)}
        case dict():
            return {"dict": [each(value), each(value.values())]}
        case frozenset():
            return {"frozenset": each(sorted(value, key=repr))}
        case bytes():
            return {"bytes": binascii.b2a_base64(value, newline=False).decode()}
        case np.dtype() if value.fields is None:
            return {"dtype": value.name if value.isbuiltin else value.str}
        case np.ndarray() if value.dtype.kind == "O":
            return {"objects": [list(value.shape), each(value.flat)]}
        case np.ndarray():
            block, layout = _block(value)
            blocks.append(block)
            return {"array": each([len(blocks) - 1, value.dtype, list(value.shape), *layout])}
    raise NotPlain(f"a {type(value).__name__} is not a plain value")


def _block(array: NDArray[Any]) -> tuple[Block, tuple[list[int], list[int]]]:
    """The array's bytes; and the order of its axes in memory, with their sizes there.

    A transposed or broadcast array stays so, since numpy's rounding can depend on it.
    """
    if array.flags.c_contiguous:
        order, dense = list(range(array.ndim)), array
    else:
        order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        once = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
        dense = np.ascontiguousarray(once.transpose(order))
    return dense.reshape(-1).view(np.uint8), (order, list(dense.shape))


def _array(block: Block, dtype: np.dtype[Any], shape: list[int], order: list[int], sizes: list[int]) -> NDArray[Any]:
    array = block.view(dtype).reshape(sizes)
    if order != sorted(order):
        array = array.transpose(np.argsort(order))
    return array if list(array.shape) == shape else np.broadcast_to(array, shape)


def _dtype(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        return np.dtype(getattr(imported("ml_dtypes"), name))
