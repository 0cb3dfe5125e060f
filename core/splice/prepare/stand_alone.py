"""A partition as a model of its own, for a compiler outside Splice."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from splice.contract import Partition
from splice.errors import Unsupported
from splice.model.save import fits_one_file, whole_model
from splice.model.source import FunctionKey, Source, all_graphs, function_key, graphs_of
from splice.runtime.ports import Dims
from splice.system.hashing import digest_of_pieces

_MIN_IR_VERSION = 4  # Before it, every initializer had to be an input.
_IR_VERSION_WITH_FUNCTIONS = 10  # It has their overloads too.


def source_of(
    partition: Partition,
    opsets: Mapping[str, int],
    functions: Mapping[FunctionKey, onnx.FunctionProto],
    constants: Mapping[ir.Value, NDArray[Any]],
    shape_of: Callable[[ir.Value], Dims | None],
) -> Source:
    """The model, with its weights apart. Its ports state only the sizes that `shape_of` gives."""
    model = onnx.ModelProto(producer_name="splice")
    graph = model.graph
    graph.name = "partition"
    graph.node.extend(map(ir.serde.serialize_node, partition.nodes))
    graph.input.extend(_port(value, shape_of(value)) for value in partition.inputs if value not in constants)
    graph.output.extend(_port(value, shape_of(value)) for value in partition.outputs)
    model.functions.extend(_called(graph, functions))
    used = {"", *(node.domain for each in all_graphs(model) for node in each.node)}
    model.opset_import.extend(onnx.helper.make_opsetid(each, opsets[each]) for each in sorted(used & opsets.keys()))
    floor = _IR_VERSION_WITH_FUNCTIONS if model.functions else _MIN_IR_VERSION
    model.ir_version = max(floor, onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True))
    return Source(model, {str(value.name): constants[value] for value in partition.inputs if value in constants})


def whole(source: Source) -> onnx.ModelProto:
    if not fits_one_file(source):
        raise Unsupported("its weights take 2 GiB or more, which no ONNX model can hold")
    return whole_model(source)


def fingerprint(source: Source, digest: Callable[[NDArray[Any]], str]) -> str:
    weights = [(name, digest(array)) for name, array in source.weights.items()]
    return digest_of_pieces([ascii(weights).encode(), source.skeleton.SerializeToString(deterministic=True)])


def _port(value: ir.Value, shape: Dims | None) -> onnx.ValueInfoProto:
    if value.type is None:
        raise Unsupported(f"the type of {value.name!r} is not known, and a model has to declare it")
    if shape is None and value.shape is not None and isinstance(value.type, ir.TensorType):
        shape = (None,) * len(value.shape)  # A valid model states a rank, so the guess has to do.
    declared = ir.Value(name=value.name, type=value.type, shape=None if shape is None else ir.Shape(shape))
    return ir.serde.serialize_value(declared)


def _called(graph: onnx.GraphProto, functions: Mapping[FunctionKey, onnx.FunctionProto]) -> list[onnx.FunctionProto]:
    """The model's functions that the graph calls, directly or through others."""
    called: dict[FunctionKey, onnx.FunctionProto] = {}
    callers: list[Any] = [graph]
    while callers:
        for key in (function_key(node) for each in graphs_of(callers.pop()) for node in each.node):
            if key in functions and key not in called:
                called[key] = functions[key]
                callers.append(functions[key])
    return list(called.values())
