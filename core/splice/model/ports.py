"""Read what a model declares of its inputs and outputs."""

from __future__ import annotations

from dataclasses import replace

import onnx

from splice.errors import InvalidModel
from splice.model.names import node_names
from splice.model.source import Source
from splice.runtime.ports import ModelMetadata, Port, Signature

_NO_VERSION = 2**63 - 1  # As onnxruntime says it.


def signature_of(source: Source) -> Signature:
    model, graph = source.skeleton, source.skeleton.graph
    ports = {info.name: declared_port(info) for info in graph.input}
    made = [[name for name in node.output if name] for node in graph.node]
    tensors = dict(zip(node_names(graph.node), made, strict=True))
    for names in (ports, source.weights, *made):  # A tensor's name wins over a node's.
        tensors.update((name, [name]) for name in names)
    return Signature(
        inputs={name: port for name, port in ports.items() if name not in source.weights},
        overridable={name: port for name, port in ports.items() if name in source.weights},
        overrides_intended=model.ir_version > 3,
        outputs=tuple(info.name for info in graph.output),
        tensors=tensors,
        metadata=ModelMetadata(
            producer_name=model.producer_name,
            graph_name=graph.name,
            domain=model.domain,
            description=model.doc_string,
            graph_description=graph.doc_string,
            version=model.model_version if model.HasField("model_version") else _NO_VERSION,
            custom_metadata_map={entry.key: entry.value for entry in model.metadata_props},
        ),
    )


def declared_port(info: onnx.ValueInfoProto) -> Port:
    if info.type.HasField("sparse_tensor_type"):
        return _sparse_port(info)
    tensor = info.type.tensor_type
    try:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
        text = _type_text(info.type)
    except (KeyError, ValueError):
        raise InvalidModel(f"{info.name!r} has a type that the installed onnx does not know. Upgrade onnx.") from None
    dims = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    element = None
    if (kind := info.type.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = declared_port(onnx.ValueInfoProto(name=info.name, type=getattr(info.type, kind).elem_type))
        element = replace(inner, shape=None)  # A sequence's tensors often differ from the one declared shape.
    return Port(info.name, text, dtype, dims if tensor.HasField("shape") else None, element)


def _sparse_port(info: onnx.ValueInfoProto) -> Port:
    """Its `element` is the dense tensor that it stands for. The messages of the two types have the same fields."""
    as_dense = onnx.ValueInfoProto(name=info.name)
    as_dense.type.tensor_type.ParseFromString(info.type.sparse_tensor_type.SerializeToString())
    dense = declared_port(as_dense)
    return Port(info.name, f"sparse_{dense.type}", None, dense.shape, dense)


def _type_text(kind: onnx.TypeProto) -> str:
    def element(number: int) -> str:
        return onnx.TensorProto.DataType.Name(number).lower()

    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_text(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_text(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(kind.map_type.key_type)},{_type_text(kind.map_type.value_type)})"
    return f"tensor({element(kind.tensor_type.elem_type)})"
