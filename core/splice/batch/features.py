"""One input's tensors, from one column or from a column for each feature."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from splice.batch.tensors import Reader, Tensors
from splice.errors import InvalidArgument
from splice.runtime.ports import Port
from splice.system.wording import listed, shape_text


def text_type(port: Port) -> pa.DataType:
    """The type in which cells of text are read for the input."""
    if port.dtype is None or port.dtype.kind == "O":
        return pa.string()
    if "float" in port.dtype.name:
        return pa.float64()
    return pa.uint64() if port.dtype == np.uint64 else pa.int64()


class InputReader:
    """Reads an input's columns. Making it checks them against the input."""

    def __init__(self, fields: Sequence[pa.Field], port: Port, warn: Callable[[str], None]) -> None:
        has_open_width = port.shape is not None and len(port.shape) == 2 and not isinstance(port.shape[1], int)
        is_scalar = pa.types.is_primitive(fields[0].type) or pa.types.is_string(fields[0].type)
        if len(fields) == 1 and not (has_open_width and is_scalar):
            self._readers, self._shape = [Reader(fields[0], port, warn)], []
            return
        if nested := [field.name for field in fields if field.type.num_fields]:
            raise InvalidArgument(
                f"Column {nested[0]!r} holds more than one value in a row, so it cannot be one feature of input "
                f"{port.name!r}. Leave it out of --column."
            )
        self._readers = [Reader(field, replace(port, shape=(None,)), warn) for field in fields]
        self._shape = _row_shape(port, [field.name for field in fields])

    def read(self, columns: Sequence[pa.ChunkedArray]) -> Tensors:
        features = [reader.read(column) for reader, column in zip(self._readers, columns, strict=True)]
        if not self._shape:
            return features[0]
        values = np.stack([each.values for each in features], axis=1)
        count, width = values.shape
        return Tensors(values.ravel(), np.tile(np.array(self._shape), (count, 1)), np.arange(count + 1) * width)


def _row_shape(port: Port, names: Sequence[str]) -> list[int]:
    """The shape in which the input takes a row of these features."""
    wanted = (None,) if port.shape is None else port.shape[1:]
    sizes = [dim for dim in wanted if isinstance(dim, int)]
    shape = [dim if isinstance(dim, int) else len(names) // max(math.prod(sizes), 1) for dim in wanted]
    if len(wanted) - len(sizes) > 1 or math.prod(shape) != len(names):
        raise InvalidArgument(
            f"Input {port.name!r} has shape {shape_text(port.shape or ())}, and --column gives it {len(names)} "
            f"columns: {listed(names, 20)}. Name one column for each value of a row."
        )
    return shape
