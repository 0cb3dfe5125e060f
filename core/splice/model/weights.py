"""Take a graph's tensors out of it as read-only arrays, however they are stored."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from splice.errors import InvalidArgument, InvalidModel, OutOfMemory
from splice.model.external import read_external
from splice.model.files import ModelFiles
from splice.model.source import attributes_of
from splice.runtime import budget
from splice.system.wording import size_text

MAX_EMBEDDED_SPARSE_BYTES = 64 << 20  # These are made dense within the graph, which each stage copies.


def detach_weights(
    graph: onnx.GraphProto,
    files: ModelFiles | None,
    large: Mapping[int, NDArray[np.uint8]] | None = None,
    given: Mapping[str, NDArray[Any]] | None = None,
) -> dict[str, NDArray[Any]]:
    """Take the initializers out of the graph.

    `files` has the external data. `large` has the data that was left out of some initializers,
    by their number. `given` replaces initializers.
    """
    weights = {}
    for i, tensor in enumerate(graph.initializer):
        if given and tensor.name in given:
            weights[tensor.name] = _replacement(tensor, given[tensor.name])
            continue
        external = tensor.data_location == onnx.TensorProto.EXTERNAL
        data = read_external(tensor, files) if external else (large or {}).get(i)
        weights[tensor.name] = _array(tensor, files, data)
    weights |= {sparse.values.name: _dense(sparse, files) for sparse in graph.sparse_initializer}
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


def make_self_contained(graph: Any, files: ModelFiles | None) -> None:
    """Bring the external and sparse tensors of attributes and bodies into the proto, as dense ones."""
    tensors = list(getattr(graph, "initializer", ()))
    while getattr(graph, "sparse_initializer", ()):
        sparse = graph.sparse_initializer.pop()
        graph.initializer.append(onnx.numpy_helper.from_array(_dense(sparse, files, True), sparse.values.name))
    for attribute in attributes_of(graph):
        if attribute.name == "sparse_value" and attribute.HasField("sparse_tensor"):
            dense = onnx.numpy_helper.from_array(_dense(attribute.sparse_tensor, files, True))
            attribute.CopyFrom(onnx.helper.make_attribute("value", dense))
        tensors += [attribute.t, *attribute.tensors] if attribute.HasField("t") else attribute.tensors
    for tensor in tensors:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.CopyFrom(onnx.numpy_helper.from_array(_array(tensor, files), tensor.name))


def _array(tensor: onnx.TensorProto, files: ModelFiles | None, data: NDArray[np.uint8] | None = None) -> NDArray[Any]:
    if data is None and tensor.data_location == onnx.TensorProto.EXTERNAL:
        data = read_external(tensor, files)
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


def _dense(sparse: onnx.SparseTensorProto, files: ModelFiles | None, embedded: bool = False) -> NDArray[Any]:
    values, indices = _array(sparse.values, files), _array(sparse.indices, files)
    try:
        size = math.prod(sparse.dims) * values.itemsize
        budget.reserve(size)
        if embedded and size > MAX_EMBEDDED_SPARSE_BYTES:
            raise OutOfMemory(f"In a node or a subgraph, the limit is {size_text(MAX_EMBEDDED_SPARSE_BYTES)}.")
        array = np.zeros(sparse.dims, values.dtype)
        budget.count(array)
        array.flat[np.ravel_multi_index(tuple(indices.T), array.shape) if indices.ndim == 2 else indices] = values
    except MemoryError as error:
        raise OutOfMemory(f"The sparse tensor {sparse.values.name!r} is too large. {error}") from None
    except (ValueError, IndexError, TypeError) as error:
        raise InvalidModel(f"The sparse initializer {sparse.values.name!r} is malformed: {error}.") from None
    array.flags.writeable = False
    return array
