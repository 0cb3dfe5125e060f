"""Parse a model and its weights."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from splice.errors import InvalidModel, InvalidProtobuf
from splice.model import diagnose, wire
from splice.model.external import take_from_memory
from splice.model.files import Contents, ModelFiles
from splice.model.gradient import expand_gradients
from splice.model.limits import check_size
from splice.model.source import Source, all_graphs
from splice.model.weights import detach_weights, make_self_contained
from splice.runtime.mapped import MappedFile


def load(
    files: ModelFiles, given: Mapping[str, NDArray[Any]] | None = None, in_memory: Mapping[str, bytes] | None = None
) -> Source:
    """Parse a model. `given` replaces initializers.

    `in_memory` has the contents of external data files, which are then not looked for on the disk.
    """
    data, large = _without_large_tensors(files.model())
    proto = _parse(data, files.name)
    del data
    embedded = _embedded(proto.graph).difference(given or ())
    if in_memory:
        large |= take_from_memory(proto, in_memory, given or ())
    weights = detach_weights(proto.graph, files, large, given)
    for graph in all_graphs(proto):
        make_self_contained(graph, files)
    expand_gradients(proto)
    # A parsed message never gives memory back, so only a fresh one is free of the weights' bytes.
    return Source(onnx.ModelProto.FromString(proto.SerializeToString()), weights, embedded)


def _embedded(graph: onnx.GraphProto) -> frozenset[str]:
    return frozenset(tensor.name for tensor in graph.initializer if tensor.data_location != onnx.TensorProto.EXTERNAL)


def _without_large_tensors(model: Contents) -> tuple[bytes, dict[int, NDArray[np.uint8]]]:
    """The model, and the data of those initializers that were left out of it, by their number."""
    if not isinstance(model, MappedFile):
        return model, {}
    with contextlib.suppress(ValueError, IndexError):  # Parsing the whole file will say what is wrong.
        return wire.without_large_tensors(model)
    return model[:], {}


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
    """Whether all names are UTF-8. protobuf hands out a string that is not as bytes."""
    names = [each.domain for each in model.opset_import]
    for function in model.functions:
        names += [each.domain for each in function.opset_import]
        names += [function.name, function.domain, function.overload, *function.input, *function.output]
    for graph in all_graphs(model):
        if isinstance(graph, onnx.GraphProto):
            for info in (*graph.input, *graph.output, *graph.value_info):
                names += [info.name, *(dim.dim_param for dim in info.type.tensor_type.shape.dim)]
            names += [tensor.name for tensor in graph.initializer]
            names += [sparse.values.name for sparse in graph.sparse_initializer]
        for node in graph.node:
            names += [node.name, node.op_type, node.domain, *node.input, *node.output]
            names += [attribute.name for attribute in node.attribute]
    return all(isinstance(name, str) for name in names)
