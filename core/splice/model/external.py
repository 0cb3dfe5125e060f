"""Read tensor data that is stored beside a model, and nowhere else."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from splice.errors import InvalidArgument, InvalidModel, NoSuchFile
from splice.model.source import all_graphs, attributes_of, graphs_in
from splice.ort.terms.options import file_key
from splice.runtime.mapped import MIN_TENSOR_BYTES, MappedFile

_ALIGNMENT = 16  # That of the widest element type.


def read_external(
    tensor: onnx.TensorProto, model: Path | None, mappings: dict[Path, MappedFile | None] | None = None
) -> NDArray[np.uint8]:
    """The tensor's bytes. With `mappings`, which gathers the files that are open, a large one is mapped."""
    location = _fields(tensor).get("location", "")
    if model is None:
        raise InvalidArgument(
            f"Tensor {tensor.name!r} is stored in {location!r}, which cannot be found from a model given as bytes. "
            f"Pass the model's path, or give that file to add_external_initializers_from_files_in_memory."
        )
    offset, size = _extent(tensor)
    try:
        path = (model.parent / location).resolve()
        found = path.is_file()
    except (ValueError, TypeError, OSError, RuntimeError) as error:  # The last is for links that form a loop.
        raise _wrong_record(tensor, error) from None
    folders = _own_folders(model)
    if Path(location).is_absolute() or ".." in Path(location).parts or not any(map(path.is_relative_to, folders)):
        raise InvalidModel(
            f"Tensor {tensor.name!r} is stored in {location!r}, outside the model's folder. "
            f"Splice reads external data only from that folder: save the model with its data beside it."
        )
    if not found:
        raise NoSuchFile(
            f"The model's external data {model.parent / location} does not exist. Put it beside the model."
        )
    if path.stat().st_size < offset + size:
        raise InvalidModel(f"{model.parent / location} is cut short: it lacks tensor {tensor.name!r}. Copy it again.")
    if mappings is not None and size >= MIN_TENSOR_BYTES:
        if path not in mappings:
            mappings[path] = MappedFile.of(path)
        if file := mappings[path]:
            return file.bytes(offset, size)
    try:
        return np.fromfile(path, np.uint8, size, offset=offset)
    except OSError as error:
        raise InvalidArgument(f"The model's external data cannot be read: {error}") from None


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
        raise _wrong_record(tensor, error) from None
    return offset, size


def _wrong_record(tensor: onnx.TensorProto, error: Exception) -> InvalidModel:
    return InvalidModel(f"The external data record of tensor {tensor.name!r} is wrong: {error}.")


def _own_folders(model: Path) -> list[Path]:
    """The folders into which a link beside the model may lead.

    They are the model's own, and the one that the model's link leads to. In a Hugging Face cache, whose snapshots are
    links, they are also the blobs of the repository and those that the repositories share.
    """
    folder = model.parent.resolve()
    folders = [folder, model.resolve().parent]
    for above in folder.parents:
        if above.name == "snapshots" and above.parent.name.startswith(("models--", "datasets--", "spaces--")):
            folders += [(above.parent / "blobs").resolve(), (above.parent.parent / "blobs").resolve()]
    return folders
