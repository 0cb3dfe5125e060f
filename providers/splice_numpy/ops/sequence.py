"""Sequences are lists, and an optional is its value or None. No operator changes a list that it is given."""

from __future__ import annotations

from typing import Any

import numpy as np

from splice_numpy.ops.shape import split
from splice_numpy.table import Array, axis_of, op


def _position(items: list[Array], position: Array | None, default: int) -> int:
    index = default if position is None else position.item()
    if not -len(items) <= index <= default:
        raise IndexError(f"position {index} is outside a sequence of {len(items)}")
    return index + len(items) if index < 0 else index


@op("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Array]:
    return []


@op("SequenceConstruct")
def sequence_construct(*inputs: Array) -> list[Array]:
    return list(inputs)


@op("SequenceLength")
def sequence_length(items: list[Array]) -> Array:
    return np.array(len(items), np.int64)


@op("SequenceAt")
def sequence_at(items: list[Array], position: Array) -> Array:
    return items[_position(items, position, len(items) - 1)]


@op("SequenceInsert")
def sequence_insert(items: list[Array], x: Array, position: Array | None = None) -> list[Array]:
    index = _position(items, position, len(items))
    return [*items[:index], x, *items[index:]]


@op("SequenceErase")
def sequence_erase(items: list[Array], position: Array | None = None) -> list[Array]:
    index = _position(items, position, len(items) - 1)
    return items[:index] + items[index + 1 :]


@op("ConcatFromSequence")
def concat_from_sequence(items: list[Array], *, axis: int, new_axis: int) -> Array:
    return np.stack(items, axis) if new_axis else np.concatenate(items, axis)


@op("SplitToSequence")
def split_to_sequence(x: Array, sizes: Array | None = None, *, axis: int, keepdims: int) -> list[Array]:
    if sizes is not None and sizes.ndim:
        return list(split(x, sizes, axis=axis, num_outputs=len(sizes)))
    step = 1 if sizes is None else sizes.item()
    if step < 1:
        raise ValueError(f"the size of a part must be positive, but is {step}")
    before = (slice(None),) * axis_of(axis, x.ndim)
    parts = [x[(*before, slice(start, start + step))].copy() for start in range(0, x.shape[axis], step)]
    return parts if keepdims or sizes is not None else [part.squeeze(axis) for part in parts]


@op("Optional")
def optional(x: Any = None, *, type: Any = None) -> Any:
    return x


@op("OptionalHasElement")
def optional_has_element(x: Any = None) -> Array:
    return np.array(x is not None)


@op("OptionalGetElement")
def optional_get_element(x: Any) -> Any:
    if x is None:
        raise ValueError("the optional is empty")
    return x
