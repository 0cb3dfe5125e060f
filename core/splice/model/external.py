"""Read tensor data that is stored beside a model, and nowhere else."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from splice.errors import InvalidModel
from splice.model.files import ModelFiles, wrong_record
from splice.model.source import all_graphs, attributes_of, graphs_in
from splice.ort.terms.options import file_key
from splice.runtime.mapped import MIN_TENSOR_BYTES, MappedFile, private

_ALIGNMENT = 16  # That of the widest element type.


def read_external(tensor: onnx.TensorProto, files: ModelFiles | None) -> NDArray[np.uint8]:
    """The tensor's bytes. A large one stays mapped, if its file is."""
    location = _fields(tensor).get("location", "")
    if files is None:
        raise wrong_record(tensor.name, ValueError("there can be no external data here"))
    contents = files.external(location, tensor.name)
    offset, size = _extent(tensor)
    if len(contents) < offset + size:
        assert files.path
        raise InvalidModel(
            f"{files.path.parent / location} is cut short: it lacks tensor {tensor.name!r}. Copy it again."
        )
    data = np.frombuffer(contents, np.uint8, size, offset)
    if isinstance(contents, MappedFile):
        return data if size >= MIN_TENSOR_BYTES else private(data)
    return data.copy() if data.ctypes.data % _ALIGNMENT else data


def take_from_memory(
    model: onnx.ModelProto, files: Mapping[str, bytes], replaced: Container[str]
) -> dict[int, NDArray[np.uint8]]:
    """Make the tensors whose files are in memory internal ones.

    The data of the main graph's initializers is returned, by their number, and that of others goes into the model.
    Initializers that are `replaced` are left alone.
    """
    weights = {}
    for i, tensor in enumerate(model.graph.initializer):
        if tensor.name not in replaced and (data := _taken(tensor, files)) is not None:
            weights[i] = data.copy() if data.ctypes.data % _ALIGNMENT else data
    for tensor in _other_tensors(model):
        if (data := _taken(tensor, files)) is not None:
            tensor.raw_data = data.tobytes()
    return weights


def _other_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """All tensors but the main graph's initializers."""
    sparse: list[onnx.SparseTensorProto] = []
    for graph in all_graphs(model):
        sparse += getattr(graph, "sparse_initializer", ())
        for attribute in attributes_of(graph):
            yield from (attribute.t, *attribute.tensors)
            yield from (tensor for body in graphs_in(attribute) for tensor in body.initializer)
            sparse.append(attribute.sparse_tensor)
    for each in sparse:
        yield from (each.values, each.indices)


def _taken(tensor: onnx.TensorProto, files: Mapping[str, bytes]) -> NDArray[np.uint8] | None:
    """The tensor's bytes, if it is stored in one of the files. It is then no longer marked as external."""
    location = _fields(tensor).get("location", "")
    if tensor.data_location != onnx.TensorProto.EXTERNAL or (contents := files.get(file_key(location))) is None:
        return None
    offset, size = _extent(tensor)
    if len(contents) < offset + size:
        raise InvalidModel(
            f"The {len(contents)} bytes that were given for {location!r} lack tensor {tensor.name!r}, which ends at "
            f"byte {offset + size}. Give the whole file, and its length in bytes."
        )
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")
    return np.frombuffer(contents, np.uint8, size, offset)


def _fields(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _extent(tensor: onnx.TensorProto) -> tuple[int, int]:
    """The offset of the tensor in its file, and its size in bytes."""
    fields = _fields(tensor)
    try:
        offset = int(fields.get("offset", 0))
        size = (math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth + 7) // 8
        if offset < 0 or size < 0 or int(fields.get("length", 0)) not in (0, size):  # 0 means "not given".
            raise ValueError(f"its shape takes {size} bytes, and the record says {fields}")
    except (ValueError, TypeError) as error:
        raise wrong_record(tensor.name, error) from None
    return offset, size
