"""Read a model and its weights."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from splice.errors import InvalidArgument, InvalidModel, InvalidProtobuf, NoSuchFile, SpliceError
from splice.model import diagnose, wire
from splice.model.external import take_from_memory
from splice.model.gradient import expand_gradients
from splice.model.limits import check_size
from splice.model.source import Source, all_graphs
from splice.model.weights import detach_weights, make_self_contained
from splice.runtime.mapped import MappedFile
from splice.system.wording import listed

ModelArgument = str | os.PathLike[str] | bytes | bytearray | memoryview


class _NotAModel(InvalidArgument, TypeError):
    """The model is neither a path nor bytes. It is a TypeError too, as in onnxruntime."""


def load(
    model: ModelArgument,
    given: Mapping[str, NDArray[Any]] | None = None,
    folder: str = "",
    files: Mapping[str, bytes] | None = None,
) -> Source:
    """Read a model. `given` replaces initializers, and `folder` has the external data of one that comes as bytes.

    `files` has the contents of external data files, which are then not looked for on the disk.
    """
    large: dict[int, NDArray[np.uint8]] = {}
    if isinstance(model, bytes | bytearray | memoryview):
        data = bytes(model)
        _checked_head(data[: diagnose.HEAD], "The data")
        path = Path(folder, "model.onnx") if folder else None
        proto = _parse(data, "The data")
    elif isinstance(model, str | os.PathLike):
        path = Path(os.fsdecode(model))
        data, large = _read(path)
        proto = _parse(data, str(path))
    else:
        raise _NotAModel(
            f"The model must be a path or bytes, but got {type(model).__name__}. "
            f"For an onnx.ModelProto, pass model.SerializeToString()."
        )
    del data
    embedded = _embedded(proto.graph).difference(given or ())
    if files:
        large |= take_from_memory(proto, files, given or ())
    weights = detach_weights(proto.graph, path, large, given)
    for graph in all_graphs(proto):
        make_self_contained(graph, path)
    expand_gradients(proto)
    # A parsed message never gives memory back, so only a fresh one is free of the weights' bytes.
    return Source(onnx.ModelProto.FromString(proto.SerializeToString()), weights, embedded)


def _embedded(graph: onnx.GraphProto) -> frozenset[str]:
    return frozenset(tensor.name for tensor in graph.initializer if tensor.data_location != onnx.TensorProto.EXTERNAL)


def _read(path: Path) -> tuple[bytes, dict[int, NDArray[np.uint8]]]:
    """The model, and the data of those initializers that were left out of it, by their number."""
    try:
        with path.open("rb") as file:
            head = _checked_head(file.read(diagnose.HEAD), str(path))
            if mapping := MappedFile.of(path):
                with contextlib.suppress(ValueError, IndexError):  # Parsing the whole file will say what is wrong.
                    return wire.without_large_tensors(mapping)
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
