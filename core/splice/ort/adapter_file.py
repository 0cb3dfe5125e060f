"""onnxruntime's `.onnx_adapter` files: a FlatBuffer with three versions and a list of named tensors."""

from __future__ import annotations

import enum
import math
import os
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from splice.ort.terms.errors import MissingFile, Misuse
from splice.system.files import atomic_write

FORMAT_VERSION = 1
MAX_BYTES = 2**31 - 1  # A FlatBuffer's offsets have 32 bits, and some are signed.

_IDENTIFIER = b"TORT"
_ALIGNMENT = 8
_MAX_AXES = 64  # numpy's limit.
_TYPES = {
    number: onnx.helper.tensor_dtype_to_np_dtype(number)
    for number in range(onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT8E5M2FNUZ + 1)
    if number != onnx.TensorProto.STRING
}
_NUMBERS = {dtype: number for number, dtype in _TYPES.items()}

# The fields of the schema's two tables, in their order.
_Root = enum.IntEnum("_Root", "FORMAT_VERSION ADAPTER_VERSION MODEL_VERSION PARAMETERS", start=0)
_Parameter = enum.IntEnum("_Parameter", "NAME DIMS DATA_TYPE RAW_DATA", start=0)


@dataclass(frozen=True)
class Contents:
    adapter_version: int = 0
    model_version: int = 0
    parameters: Mapping[str, NDArray[Any]] = field(default_factory=dict)


def read(path: str | os.PathLike[str]) -> Contents:
    import flatbuffers

    data = _file_bytes(path)
    if data[4:8].tobytes() != _IDENTIFIER:
        raise Misuse(f"{path} is not an .onnx_adapter file. Write one with AdapterFormat.export_adapter.")
    try:
        root = flatbuffers.table.Table(data.data, flatbuffers.encode.Get(flatbuffers.packer.uoffset, data.data, 0))
        version = _number(root, _Root.FORMAT_VERSION)
        if version != FORMAT_VERSION:
            raise ValueError(f"it has format version {version}, and Splice reads version {FORMAT_VERSION}")
        start, count = _vector(root, _Root.PARAMETERS, 4)
        tables = (flatbuffers.table.Table(data.data, root.Indirect(start + 4 * i)) for i in range(count))
        parameters = dict(map(_read_parameter, tables))
        if len(parameters) != count:
            raise ValueError("two parameters have the same name")
        return Contents(_number(root, _Root.ADAPTER_VERSION), _number(root, _Root.MODEL_VERSION), parameters)
    except (struct.error, TypeError):  # The library has followed an offset out of the file.
        problem = "it is cut short or damaged"
    except ValueError as error:
        problem = str(error)
    raise Misuse(f"The adapter {path} cannot be read: {problem}. Copy or export it again.")


def write(path: str | os.PathLike[str], contents: Contents) -> None:
    import flatbuffers

    _check_path(path)
    arrays = {name: _storable(name, array) for name, array in contents.parameters.items()}
    room = 128 + sum(96 + len(name.encode()) + 8 * array.ndim + array.nbytes for name, array in arrays.items())
    if room > MAX_BYTES:
        raise Misuse(f"An adapter file holds under 2 GiB, and these parameters take {room} bytes. Split them up.")
    builder = flatbuffers.Builder(room)
    tables = [_write_parameter(builder, name, array) for name, array in arrays.items()]
    builder.StartVector(4, len(tables), 4)
    for table in reversed(tables):
        builder.PrependUOffsetTRelative(table)
    parameters = builder.EndVector()
    builder.StartObject(len(_Root))
    builder.PrependInt32Slot(_Root.FORMAT_VERSION, FORMAT_VERSION, 0)
    builder.PrependInt32Slot(_Root.ADAPTER_VERSION, contents.adapter_version, 0)
    builder.PrependInt32Slot(_Root.MODEL_VERSION, contents.model_version, 0)
    builder.PrependUOffsetTRelativeSlot(_Root.PARAMETERS, parameters, 0)
    builder.Finish(builder.EndObject(), _IDENTIFIER)
    with atomic_write(path) as file:
        file.write(builder.Output())


def _check_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise Misuse(f"An adapter's file is named by its path, but got {type(path).__name__}.")


def _file_bytes(path: str | os.PathLike[str]) -> NDArray[np.uint8]:
    _check_path(path)
    try:
        return np.fromfile(path, np.uint8)
    except (FileNotFoundError, NotADirectoryError):
        raise MissingFile(f"The adapter {path} does not exist. Check the path.") from None
    except (OSError, ValueError) as error:
        raise Misuse(f"The adapter {path} cannot be read: {error}") from None


def _slot(index: int) -> int:
    """Where a table's list of offsets has that of a field. Two sizes of 16 bits come first."""
    return 4 + 2 * index


def _number(table: Any, index: int) -> int:
    import flatbuffers

    return table.GetSlot(_slot(index), 0, flatbuffers.number_types.Int32Flags)


def _vector(table: Any, index: int, item_bytes: int) -> tuple[int, int]:
    """Where a vector's items start, and their number. The library for Python checks no bounds."""
    offset = table.Offset(_slot(index))
    if not offset:
        raise ValueError("a field is missing")
    start, count = table.Vector(offset), table.VectorLen(offset)
    if start + count * item_bytes > len(table.Bytes):
        raise ValueError("it is cut short or damaged")
    return start, count


def _array(table: Any, index: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    start, count = _vector(table, index, dtype.itemsize)
    return np.frombuffer(table.Bytes, dtype, count, start)


def _read_parameter(table: Any) -> tuple[str, NDArray[Any]]:
    name = _array(table, _Parameter.NAME, np.dtype(np.uint8)).tobytes().decode()
    dims, data = _array(table, _Parameter.DIMS, np.dtype("<i8")), _array(table, _Parameter.RAW_DATA, np.dtype(np.uint8))
    number = _number(table, _Parameter.DATA_TYPE)
    if number not in _TYPES:
        raise ValueError(f"the parameter {name!r} has the unknown type {number}")
    dtype = _TYPES[number]
    if len(dims) > _MAX_AXES or (dims < 0).any() or math.prod(dims.tolist()) * dtype.itemsize != data.size:
        raise ValueError(f"the {data.size} bytes of the parameter {name!r} do not fit its type and shape")
    return name, np.require(data.view(dtype).reshape(dims), requirements="A")  # onnxruntime aligns to 4 bytes only.


def _storable(name: str, array: NDArray[Any]) -> NDArray[Any]:
    dtype = array.dtype.newbyteorder("=")
    if dtype not in _NUMBERS:
        raise Misuse(f"The parameter {name!r} is {dtype.name}, which an adapter file cannot hold. Convert it.")
    if array.ndim == 0:
        raise Misuse(f"The parameter {name!r} is a scalar, which onnxruntime cannot read back. Give it the shape [1].")
    return np.asarray(array, dtype)


def _write_parameter(builder: Any, name: str, array: NDArray[Any]) -> int:
    text, dims = builder.CreateString(name), builder.CreateNumpyVector(np.array(array.shape, np.int64))
    builder.Prep(_ALIGNMENT, array.nbytes)
    data = builder.CreateByteVector(array.tobytes())
    builder.StartObject(len(_Parameter))
    builder.PrependUOffsetTRelativeSlot(_Parameter.NAME, text, 0)
    builder.PrependUOffsetTRelativeSlot(_Parameter.DIMS, dims, 0)
    builder.PrependInt32Slot(_Parameter.DATA_TYPE, _NUMBERS[array.dtype], 0)
    builder.PrependUOffsetTRelativeSlot(_Parameter.RAW_DATA, data, 0)
    return builder.EndObject()
