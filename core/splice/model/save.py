"""Write a model as standard ONNX, whole or not at all."""

from __future__ import annotations

import secrets
from pathlib import Path

import onnx
import onnx_ir as ir

from splice.errors import InvalidArgument
from splice.model.source import Source
from splice.runtime.mapped import reading
from splice.system.files import atomic_write

MAX_EMBEDDED_BYTES = 2**31 - (1 << 20)  # protobuf reads no message of 2 GiB.
_ALIGNMENT = 64


def whole_model(source: Source) -> onnx.ModelProto:
    """The model with its weights in it."""
    model = onnx.ModelProto()
    model.CopyFrom(source.skeleton)
    for name, array in source.weights.items():
        with reading(array):
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def fits_one_file(source: Source) -> bool:
    size: int = source.skeleton.ByteSize() + sum(array.nbytes + 64 for array in source.weights.values())
    return size <= MAX_EMBEDDED_BYTES


def save(source: Source, path: Path, data_name: str = "", min_external_bytes: int = 1024) -> None:
    """Write the model. Large weights go to a second file if that is named, or if they must.

    A file that is not named gets a new name each time, so that the model it replaces stays whole until the end.
    """
    if not data_name and not fits_one_file(source):
        data_name = f"{path.name}.{secrets.token_hex(4)}.data"
    if data_name and (Path(data_name).name != data_name or data_name in ("..", path.name)):
        raise InvalidArgument(f"External data goes beside the model, so {data_name!r} must be another file's name.")
    outside = {
        name: array
        for name, array in source.weights.items()
        if data_name and array.nbytes >= min_external_bytes and array.dtype.kind not in "OSU"
    }
    model = whole_model(Source(source.skeleton, {n: a for n, a in source.weights.items() if n not in outside}))
    if outside:
        with atomic_write(path.parent / data_name) as file:
            for name, array in outside.items():
                file.write(bytes(-file.tell() % _ALIGNMENT))
                with reading(array):
                    tensor, offset = ir.Tensor(array), file.tell()
                    length = file.write(tensor.tobytes())
                record = model.graph.initializer.add(name=name, data_type=int(tensor.dtype), dims=array.shape)
                record.data_location = onnx.TensorProto.EXTERNAL
                for key, value in (("location", data_name), ("offset", offset), ("length", length)):
                    record.external_data.add(key=key, value=str(value))
    with atomic_write(path) as file:
        file.write(model.SerializeToString())
