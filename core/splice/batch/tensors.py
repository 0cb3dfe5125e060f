"""Arrow columns as tensors, and back. Each row has a shape of its own."""

from __future__ import annotations

import contextlib
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from splice.batch.formats.base import BadRow
from splice.errors import InvalidArgument
from splice.runtime.ports import Port
from splice.system.wording import shape_text

Rows = NDArray[np.int64]
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


@dataclass(frozen=True)
class Tensors:
    """One tensor for each row. Their elements lie one after another in `values`, between the rows' `bounds`."""

    values: NDArray[Any]
    shapes: NDArray[np.int64]
    bounds: Rows
    order: Sequence[int] = ()
    """The axes of a stack, if a tensor column stores them permuted."""

    def stack(self, rows: Rows) -> NDArray[Any]:
        """The tensors of some rows, stacked along a new first axis. The rows must have one shape, and ascend."""
        first, last = int(rows[0]), int(rows[-1])
        if last - first + 1 == len(rows):
            flat = self.values[self.bounds[first] : self.bounds[last + 1]]
        else:
            flat = np.concatenate([self.values[self.bounds[row] : self.bounds[row + 1]] for row in rows])
        stacked = flat.reshape(len(rows), *self.shapes[first].tolist())
        return stacked.transpose(self.order) if self.order else stacked


class Reader:
    """Reads one column for one input. Making it checks their types against each other."""

    def __init__(self, field: pa.Field, port: Port, warn: Callable[[str], None]) -> None:
        self._name, self._port, self._warn = field.name, port, warn
        if port.dtype is None:
            raise InvalidArgument(f"Input {port.name!r} is a {port.type}. Only tensors can come from a column.")
        self._dtype = port.dtype
        kind, self._depth = _storage(field.type), 0
        self._shape, permutation = _tensor_layout(field)
        self._order = [0, *(axis + 1 for axis in permutation)] if permutation else []
        self._shaped = pa.types.is_struct(kind) and {each.name for each in kind} == {"data", "shape"}
        kind = kind.field("data").type if self._shaped else kind
        while isinstance(kind, _LISTS):
            kind, self._depth = _storage(kind.value_type), self._depth + 1
        wrong = f"Column {field.name!r} is {field.type}, and input {port.name!r} is a {port.type}"
        if not _converts(kind.value_type if pa.types.is_dictionary(kind) else kind, port.dtype):
            raise InvalidArgument(f"{wrong}. Convert the column, or name another with --column {port.name}=COLUMN.")
        rank = self._depth if self._shape is None else len(self._shape)
        if port.shape is not None and not self._shaped and rank != len(port.shape[1:]):
            wanted = port.shape[1:]
            sizes = [dim for dim in wanted if isinstance(dim, int)]
            if rank > 1 or len(sizes) < len(wanted) or (not rank and math.prod(sizes) != 1):
                raise InvalidArgument(
                    f"{wrong} of shape {shape_text(port.shape)}. Its first axis counts rows, so a row needs "
                    f"{len(wanted)} axes, and has {rank}. Reshape the column, or name one for each feature "
                    f"with --column {port.name}=A,B,C."
                )
            self._shape = sizes

    def read(self, column: pa.ChunkedArray) -> Tensors:
        """The column's tensors, in the input's type."""
        # Chunks are decoded first: together, their dictionaries may not fit their indices.
        array, count = pa.concat_arrays([_unwrapped(chunk) for chunk in column.chunks]), len(column)
        declared = None
        if self._shaped:
            self._refuse_nulls(array, np.ones(count, np.int64))
            sizes, ranks = self._flatten(array.field("shape"), 1, exact=True)
            if (row := _first(ranks[:, 0] != ranks[0, 0])) is not None:
                raise BadRow(row, f"{self._name!r} has another number of axes than the rows before it")
            array, declared = array.field("data"), sizes.to_numpy().astype(np.int64).reshape(count, ranks[0, 0])
        elif self._shape is not None:
            declared = np.tile(np.array(self._shape, np.int64), (count, 1))
        leaves, shapes = self._flatten(array, self._depth)
        lengths = shapes.prod(1)
        bounds = np.concatenate([[0], np.cumsum(lengths)])
        if declared is not None:
            if (row := _first(declared.prod(1) != lengths)) is not None:
                raise BadRow(row, f"{self._name!r} has {lengths[row]} values, not {shape_text(declared[row])}")
            shapes = declared
        return Tensors(self._converted(leaves.to_numpy(zero_copy_only=False), bounds), shapes, bounds, self._order)

    def _flatten(self, array: pa.Array, depth: int, exact: bool = False) -> tuple[pa.Array, NDArray[np.int64]]:
        """The elements under `depth` levels of lists, and each row's shape. A null float is NaN unless `exact`."""
        counts, shapes = np.ones(len(array), np.int64), np.zeros((len(array), depth), np.int64)
        for axis in range(depth):
            self._refuse_nulls(array, counts)
            lengths, owners = pc.list_value_length(array).to_numpy(), np.repeat(np.arange(len(counts)), counts)
            shapes[owners, axis] = lengths
            if (at := _first(lengths != shapes[owners, axis])) is not None:
                raise BadRow(int(owners[at]), f"{self._name!r} holds lists of different lengths, which make no tensor")
            array, counts = _unwrapped(array.flatten()), counts * shapes[:, axis]
        if array.null_count and "float" in self._dtype.name and not exact:
            return array.cast(pa.float64(), safe=False).fill_null(np.nan), shapes
        self._refuse_nulls(array, counts)
        return array, shapes

    def _refuse_nulls(self, array: pa.Array, counts: Rows) -> None:
        """Raise for the first row that holds a null. `counts` says how many of the array's items each row has."""
        if array.null_count:
            first = pc.index(array.is_null(), True).as_py()
            row = np.searchsorted(np.cumsum(counts), first, "right")
            raise BadRow(row, f"{self._name!r} holds a null, which its input cannot take. Fill it, or drop the row")

    def _converted(self, values: NDArray[Any], bounds: Rows) -> NDArray[Any]:
        """The values in the input's type. Floats may be rounded, and no other value may change."""
        if values.dtype == self._dtype:
            return values
        with np.errstate(all="ignore"):
            made = values.astype(self._dtype)
            lost = made != values
            if "float" in self._dtype.name:
                changed = values[lost]
                if ((changed % 1 == 0) & (np.abs(changed) < 2**53)).any() or (
                    changed.size and values.dtype.kind in "iu"
                ):
                    self._warn(f"Whole numbers in {self._name!r} are rounded to fit the {self._dtype} input.")
                lost = (np.isfinite(values) & ~np.isfinite(made)) | (np.isnan(values) & ~np.isnan(made))
        if (at := _first(lost)) is not None:
            row = int(np.searchsorted(bounds, at, "right")) - 1
            raise BadRow(row, f"{self._name!r} holds {values[at]}, which does not fit {self._dtype}")
        return made


def _first(mask: NDArray[np.bool_]) -> int | None:
    """The index of the first true element, if there is one."""
    return int(mask.argmax()) if mask.any() else None


def _storage(kind: pa.DataType) -> pa.DataType:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def _unwrapped(array: pa.Array) -> pa.Array:
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    return array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array


def _tensor_layout(field: pa.Field) -> tuple[Sequence[int] | None, Sequence[int]]:
    """A tensor column's shape and permutation. Ray's type is plain metadata unless Ray Data was imported."""
    if isinstance(field.type, pa.BaseExtensionType):
        kind = field.type.storage_type
        flat = isinstance(kind, _LISTS) and not isinstance(kind.value_type, _LISTS)
        shape = getattr(field.type, "shape", None) if flat else None
        # Only its text tells the permutation of a type for which pyarrow has no class.
        spelled = re.search(r"permutation=(\[[\d,]*\])", str(field.type))
        return shape, json.loads(spelled[1]) if spelled else ()
    with contextlib.suppress(LookupError, TypeError, ValueError):
        if field.metadata[b"ARROW:extension:name"] == b"arrow.variable_shape_tensor":
            return None, json.loads(field.metadata[b"ARROW:extension:metadata"])["permutation"]
        if field.metadata[b"ARROW:extension:name"].startswith(b"ray.data.arrow_tensor"):
            return list(map(int, json.loads(field.metadata[b"ARROW:extension:metadata"]))), ()
    return None, ()


def _converts(kind: pa.DataType, dtype: np.dtype[Any]) -> bool:
    """Whether a column with elements of this kind may feed an input of that type."""
    if pa.types.is_null(kind):
        return "float" in dtype.name
    if dtype.kind == "O":
        return kind in (pa.string(), pa.large_string(), pa.string_view())
    whole = pa.types.is_integer(kind) or pa.types.is_boolean(kind)
    return whole or (pa.types.is_floating(kind) and "float" in dtype.name)


def storable(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which Parquet stores an output: a wider one, which holds it exactly, where need be.

    Parquet has no bfloat16, float8 or int4, and few readers know its float16.
    """
    if "float" in dtype.name:
        return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)
    return np.dtype(np.int8) if dtype.kind == "V" else dtype


def column_type(dtype: np.dtype[Any], rank: int) -> pa.DataType:
    """The type of a column whose rows are tensors: `rank` levels of lists."""
    kind = pa.string() if dtype.kind == "O" else pa.from_numpy_dtype(storable(dtype))
    for _ in range(rank):
        kind = pa.list_(kind)
    return kind


def to_column(batches: Sequence[tuple[Rows, NDArray[Any]]], count: int) -> pa.Array:
    """From stacks of the given rows, which together are all `count`, to nested lists in the rows' order."""
    first = batches[0][1]
    shapes = np.empty((count, first.ndim - 1), np.int64)
    for rows, stack in batches:
        shapes[rows] = stack.shape[1:]
    if (shapes == shapes[0]).all():
        values = np.empty((count, *first.shape[1:]), storable(first.dtype))
        for rows, stack in batches:
            values[rows] = stack
    else:
        bounds = np.concatenate([[0], np.cumsum(shapes.prod(1))])
        values = np.empty(bounds[-1], storable(first.dtype))
        for rows, stack in batches:
            for row, tensor in zip(rows, stack, strict=True):
                values[bounds[row] : bounds[row + 1]] = tensor.ravel()
    column = pa.array(values.ravel(), column_type(first.dtype, 0))
    for axis in reversed(range(shapes.shape[1])):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(1))
        column = pa.ListArray.from_arrays(pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32()), column)
    return column
