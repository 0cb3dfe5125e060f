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

from splice.errors import InvalidArgument, InvalidModel, InvalidProtobuf, NoSuchFile, OutOfMemory, SpliceError
from splice.model import diagnose
from splice.model.external import read_external
from splice.model.gradient import expand_gradients
from splice.model.limits import check_size, graphs_in
from splice.runtime import budget, mapped
from splice.system.wording import listed, size_text

ModelArgument = str | os.PathLike[str] | bytes | bytearray | memoryview
MAX_EMBEDDED_SPARSE = 64 << 20  # Bytes. These are made dense within the graph, which each stage copies.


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
        _checked_head((data := bytes(model))[: diagnose.HEAD], "The data")
        proto, path = _parse(data, "The data"), Path(folder, "model.onnx") if folder else None
    elif isinstance(model, str | os.PathLike):
        data, large = _read(path := Path(os.fsdecode(model)))
        proto = _parse(data, str(path))
    else:
        raise _NotAModel(
            f"The model must be a path or bytes, but got {type(model).__name__}. "
            f"For an onnx.ModelProto, pass model.SerializeToString()."
        )
    del data
    weights = detach_weights(proto.graph, path, large, given)
    for graph in _all_graphs(proto):
        _make_self_contained(graph, path)
    expand_gradients(proto)
    # A parsed message never gives memory back, so only a fresh one is free of the weights' bytes.
    return Source(onnx.ModelProto.FromString(proto.SerializeToString()), weights)


def _read(path: Path) -> tuple[bytes, dict[int, NDArray[np.uint8]]]:
    """The model, and the data of those initializers that were left out of it, by their number."""
    try:
        with path.open("rb") as file:
            head = _checked_head(file.read(diagnose.HEAD), str(path))
            if mapping := mapped.Mapping.of(path):
                with contextlib.suppress(ValueError, IndexError):  # Parsing the whole file will say what is wrong.
                    return mapped.without_large_tensors(mapping)
            return head + file.read(), {}
    except SpliceError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise NoSuchFile(f"The model {path} does not exist. Check the path.") from None
    except IsADirectoryError:
        found = listed(sorted(each.name for each in path.glob("*.onnx")), 4)
        raise InvalidProtobuf(f"{path} is a folder. Name the .onnx file in it; it has {found}.") from None
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"The model {str(path)[:200]!r} cannot be read: {error}") from None


def _checked_head(head: bytes, name: str) -> bytes:
    if found := diagnose.other_format(head):
        raise InvalidProtobuf(f"{name} {found}")
    return head


def _parse(data: bytes, name: str) -> onnx.ModelProto:
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError:
        proto = onnx.ModelProto()
    if not proto.HasField("graph") or not _has_readable_names(proto):
        raise InvalidProtobuf(f"{name} {diagnose.damage(data)}")
    if proto.ir_version >= 3 and not proto.opset_import and proto.graph.node:
        raise InvalidModel(f"{name} names no opset, so it may be cut short. Export or download the model again.")
    check_size(proto)
    return proto


def _has_readable_names(model: onnx.ModelProto) -> bool:
    """protobuf hands out a string that is not UTF-8 as bytes."""
    names = [each.domain for each in model.opset_import]
    for function in model.functions:
        names += [each.domain for each in function.opset_import]
        names += [function.name, function.domain, function.overload, *function.input, *function.output]
    for graph in _all_graphs(model):
        if isinstance(graph, onnx.GraphProto):
            for info in (*graph.input, *graph.output, *graph.value_info):
                names += [info.name, *(dim.dim_param for dim in info.type.tensor_type.shape.dim)]
            names += [tensor.name for tensor in graph.initializer]
            names += [sparse.values.name for sparse in graph.sparse_initializer]
        for node in graph.node:
            names += [node.name, node.op_type, node.domain, *node.input, *node.output]
            names += [attribute.name for attribute in node.attribute]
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
        for attribute in _attributes(graph):
            graphs += graphs_in(attribute)


def _all_graphs(model: onnx.ModelProto) -> Iterator[Any]:
    return (graph for root in (model.graph, *model.functions) for graph in graphs_of(root))


def _attributes(graph: Any) -> Iterator[onnx.AttributeProto]:
    """With a function's defaults."""
    yield from getattr(graph, "attribute_proto", ())
    for node in graph.node:
        yield from node.attribute


def _make_self_contained(graph: Any, model: Path | None) -> None:
    """Bring the external and sparse tensors of attributes and bodies into the proto, as dense ones."""
    tensors = list(getattr(graph, "initializer", ()))
    while getattr(graph, "sparse_initializer", ()):
        sparse = graph.sparse_initializer.pop()
        graph.initializer.append(onnx.numpy_helper.from_array(_dense(sparse, model, True), sparse.values.name))
    for attribute in _attributes(graph):
        if attribute.name == "sparse_value" and attribute.HasField("sparse_tensor"):
            dense = onnx.numpy_helper.from_array(_dense(attribute.sparse_tensor, model, True))
            attribute.CopyFrom(onnx.helper.make_attribute("value", dense))
        tensors += [attribute.t, *attribute.tensors] if attribute.HasField("t") else attribute.tensors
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


def _dense(sparse: onnx.SparseTensorProto, model: Path | None, embedded: bool = False) -> NDArray[Any]:
    values, indices = _array(sparse.values, model), _array(sparse.indices, model)
    try:
        budget.reserve(size := math.prod(sparse.dims) * values.itemsize)
        if embedded and size > MAX_EMBEDDED_SPARSE:
            raise OutOfMemory(f"In a node or a subgraph, the limit is {size_text(MAX_EMBEDDED_SPARSE)}.")
        budget.count(array := np.zeros(sparse.dims, values.dtype))
        array.flat[np.ravel_multi_index(tuple(indices.T), array.shape) if indices.ndim == 2 else indices] = values
    except MemoryError as error:
        raise OutOfMemory(f"The sparse tensor {sparse.values.name!r} is too large. {error}") from None
    except (ValueError, IndexError, TypeError) as error:
        raise InvalidModel(f"The sparse initializer {sparse.values.name!r} is malformed: {error}.") from None
    array.flags.writeable = False
    return array
