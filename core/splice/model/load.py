"""Read a model and its weights."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from splice.entries import NO_ORT_FORMAT
from splice.errors import InvalidArgument, InvalidModel, InvalidProtobuf, NoSuchFile
from splice.model import mapped
from splice.model.external import read_external
from splice.model.gradient import expand_gradients

ModelArgument = str | os.PathLike[str] | bytes | bytearray | memoryview

_SIGNATURES = {
    b"version https://git-lfs": "is a Git LFS pointer, not a model. Run `git lfs pull`.",
    b"<": "is an HTML or XML page, not a model. Download the raw file.",
    b"PK\x03\x04": "is a zip archive or a torch checkpoint, not an ONNX model. Unpack it, or export it to ONNX.",
}


class _NotAModel(InvalidArgument, TypeError):
    """onnxruntime raises a TypeError."""


@dataclass(frozen=True)
class Source:
    """A model as it was loaded. Every plan of a session starts from it and shares its weights."""

    skeleton: onnx.ModelProto
    """The model without its main graph's initializers."""
    weights: Mapping[str, NDArray[Any]]


def load(model: ModelArgument, given: Mapping[str, NDArray[Any]] | None = None, folder: str = "") -> Source:
    """`given` replaces initializers. `folder` has the external data of a model that comes as bytes."""
    large: dict[int, NDArray[np.uint8]] = {}
    if isinstance(model, bytes | bytearray | memoryview):
        proto, path = _parse(bytes(model), "The data"), Path(folder, "model.onnx") if folder else None
    elif isinstance(model, str | os.PathLike):
        path = Path(model)
        data = None
        if file := mapped.Mapping.of(path):
            with contextlib.suppress(ValueError, IndexError):  # Parsing the whole file will say what it is.
                data, large = mapped.without_large_tensors(file)
        proto = _parse(data or _read(path), str(path))
    else:
        raise _NotAModel(
            f"The model must be a path or bytes, but got {type(model).__name__}. "
            f"For an onnx.ModelProto, pass model.SerializeToString()."
        )
    weights = detach_weights(proto.graph, path, large, given)
    for root in (proto.graph, *proto.functions):
        for graph in graphs_of(root):
            _make_self_contained(graph, path)
    expand_gradients(proto)
    # A parsed message never gives memory back, so only a fresh one is free of the weights' bytes.
    return Source(onnx.ModelProto.FromString(proto.SerializeToString()), weights)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise NoSuchFile(f"The model {path} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise InvalidProtobuf(f"{path} is a folder. Name the .onnx file in it.") from None
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"The model {str(path)[:200]!r} cannot be read: {error}") from None


def _parse(data: bytes, name: str) -> onnx.ModelProto:
    if not data:
        raise InvalidProtobuf(f"{name} is empty. Export or download the model again.")
    try:
        proto = onnx.ModelProto.FromString(data)
        if proto.HasField("graph") and all(map(_has_readable_names, graphs_of(proto.graph))):
            return proto
    except DecodeError:
        pass
    if data[4:8] == b"ORTM":
        raise InvalidProtobuf(f"{name} is in onnxruntime's own format. {NO_ORT_FORMAT}")
    for signature, diagnosis in _SIGNATURES.items():
        if data[:64].lstrip().startswith(signature):
            raise InvalidProtobuf(f"{name} {diagnosis}")
    raise InvalidProtobuf(
        f"{name} is not an ONNX model, or is damaged or cut short. Export or download the model again."
    )


def _has_readable_names(graph: onnx.GraphProto) -> bool:
    """protobuf hands out a string that is not UTF-8 as bytes."""
    names = [info.name for info in (*graph.input, *graph.output)] + [tensor.name for tensor in graph.initializer]
    for node in graph.node:
        names += [node.name, node.op_type, node.domain, *node.input, *node.output, *(a.name for a in node.attribute)]
    return all(isinstance(name, str) for name in names)


def detach_weights(
    graph: onnx.GraphProto,
    model: Path | None,
    large: Mapping[int, NDArray[np.uint8]] | None = None,
    given: Mapping[str, NDArray[Any]] | None = None,
) -> dict[str, NDArray[Any]]:
    """`large` has the data that was left out of some initializers, by their number."""
    weights, mappings = {}, dict[Path, mapped.Mapping | None]()
    for i, tensor in enumerate(graph.initializer):
        if given and tensor.name in given:
            weights[tensor.name] = _replacement(tensor, given[tensor.name])
            continue
        external = tensor.data_location == onnx.TensorProto.EXTERNAL
        data = read_external(tensor, model, mappings) if external else (large or {}).get(i)
        weights[tensor.name] = _array(tensor, model, data)
    weights |= {sparse.values.name: _dense(sparse, model) for sparse in graph.sparse_initializer}
    del graph.initializer[:], graph.sparse_initializer[:]
    return weights


def _replacement(tensor: onnx.TensorProto, array: NDArray[Any]) -> NDArray[Any]:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if (array.dtype, array.shape) != (dtype, tuple(tensor.dims)):
        raise InvalidArgument(
            f"The initializer {tensor.name!r} is {dtype}{list(tensor.dims)}, and the options replace it with "
            f"{array.dtype}{list(array.shape)}. Match its type and shape."
        )
    return array


def detach_constants(graph: onnx.GraphProto) -> dict[str, NDArray[Any]]:
    """Take out the Constant nodes of the usual form."""
    constants = {}
    for i in reversed(range(len(graph.node))):
        node = graph.node[i]
        plain = (
            node.op_type == "Constant"
            and not (node.domain or node.input)
            and len(node.output) == len(node.attribute) == 1
        )
        if plain and node.output[0] and node.attribute[0].name == "value" and node.attribute[0].HasField("t"):
            constants[node.output[0]] = _array(node.attribute[0].t, None)
            del graph.node[i]
    return constants


def graphs_of(root: Any) -> Iterator[Any]:
    """A graph or a function, and all the bodies within it."""
    graphs = [root]
    while graphs:
        yield (graph := graphs.pop())
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            graphs += [attribute.g] if attribute.HasField("g") else attribute.graphs


def _make_self_contained(graph: Any, model: Path | None) -> None:
    """Bring the external and sparse tensors of attributes and bodies into the proto, as dense ones."""
    tensors = list(getattr(graph, "initializer", ()))
    while getattr(graph, "sparse_initializer", ()):
        sparse = graph.sparse_initializer.pop()
        graph.initializer.append(onnx.numpy_helper.from_array(_dense(sparse, model), sparse.values.name))
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.name == "sparse_value" and attribute.HasField("sparse_tensor"):
            dense = onnx.numpy_helper.from_array(_dense(attribute.sparse_tensor, model))
            attribute.CopyFrom(onnx.helper.make_attribute("value", dense))
        tensors += [attribute.t] if attribute.HasField("t") else attribute.tensors
    for tensor in tensors:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.CopyFrom(onnx.numpy_helper.from_array(_array(tensor, model), tensor.name))


def _array(tensor: onnx.TensorProto, model: Path | None, data: NDArray[np.uint8] | None = None) -> NDArray[Any]:
    if data is None and tensor.data_location == onnx.TensorProto.EXTERNAL:
        data = read_external(tensor, model)
    if data is not None:
        tensor = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a dimension is negative")
        dtype = ir.DataType(tensor.data_type)
        if data is not None and dtype.bitwidth >= 8:
            array = data.view(dtype.numpy()).reshape(tensor.dims)
        else:
            if data is not None:
                tensor.raw_data = data.tobytes()
            array = onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise InvalidModel(
            f"The data of tensor {tensor.name!r} does not match its type and its shape {list(tensor.dims)} "
            f"({error}). Export the model again."
        ) from None
    array.flags.writeable = False
    return array


def _dense(sparse: onnx.SparseTensorProto, model: Path | None) -> NDArray[Any]:
    values, indices = _array(sparse.values, model), _array(sparse.indices, model)
    try:
        array = np.zeros(math.prod(sparse.dims), values.dtype).reshape(sparse.dims)
        array.flat[np.ravel_multi_index(tuple(indices.T), array.shape) if indices.ndim == 2 else indices] = values
    except (ValueError, IndexError) as error:
        raise InvalidModel(f"The sparse initializer {sparse.values.name!r} is malformed: {error}.") from None
    array.flags.writeable = False
    return array
