"""Turn a loaded model into the graph that providers see: sorted, checked, typed, folded and without dead nodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from splice.contract import Provider, Subgraph
from splice.errors import InvalidModel
from splice.model.load import Source, detach_constants, graphs_of
from splice.model.names import node_names
from splice.operators.schemas import find_schema
from splice.prepare.check import check_node
from splice.prepare.context import GraphContext, Settings
from splice.prepare.contradictions import check_settings
from splice.prepare.fold import Folder, measure_earliest
from splice.prepare.functions import function_of, inline, may_have_function
from splice.prepare.infer import Inference
from splice.prepare.order import bodies, needed_nodes, reads, subgraph
from splice.runtime.mapped import check_files
from splice.system.wording import listed, node_text, shape_text

Dims = Sequence[int | str | None]


@dataclass(frozen=True)
class Prepared:
    source: Source
    """With the functions inlined that had to be."""
    graph: Subgraph
    context: GraphContext
    warnings: Sequence[str]
    conflicts: set[str]
    """The names of the nodes at which shape inference found something wrong."""


@dataclass(frozen=True)
class Preparer:
    settings: Settings
    evaluator: Provider
    """Folds constants."""
    wanted_whole: Callable[[ir.Node, GraphContext], bool]
    """Whether some provider claims a node that could otherwise be replaced by its function."""

    def prepare(
        self,
        source: Source,
        shapes: Mapping[str, Dims | None],
        outputs: Sequence[str],
        *,
        resized: bool = False,
        checked: bool = True,
    ) -> Prepared:
        """`shapes` names the values that will be fed, and `checked` says that feeds are checked against it.

        Initializers that are not fed are constants.
        """
        local = {(each.domain, each.name, each.overload): each for each in source.skeleton.functions}
        check_files(source.weights.values())
        while True:
            prepared = _prepare(self.settings, self.evaluator, source, shapes, outputs, resized, checked)
            ctx, functions = prepared.context, {}
            for node in prepared.graph.nodes:
                opset = ctx.opsets[node.domain]
                unwanted = may_have_function(node, opset, local) and not self.wanted_whole(node, ctx)
                if unwanted and (function := function_of(node, opset, local)):
                    functions[str(node.name)] = function
            if not functions:
                return prepared
            source = inline(source, functions)


def _prepare(
    settings: Settings,
    evaluator: Provider,
    source: Source,
    shapes: Mapping[str, Dims | None],
    outputs: Sequence[str],
    resized: bool,
    checked: bool,
) -> Prepared:
    (model, weights), warnings = _deserialize(source), list[str]()
    graph = model.graph
    ctx = GraphContext(**asdict(settings), opsets=_opsets(model, warnings))
    values = {value.name: value for value in (*graph.inputs, *(v for node in graph for v in node.outputs))}
    for name in weights.keys() - shapes.keys():
        _make_constant(values[name], weights[name], ctx)
    for name, dims in shapes.items():
        values[name].shape = None if dims is None else ir.Shape([None if dim == "?" else dim for dim in dims])

    wanted = [values[name] for name in outputs]
    nodes = needed_nodes(graph, wanted)
    if nodes != list(filter(set(nodes).__contains__, graph)):
        warnings.append("The nodes are not in topological order; they were sorted.")
    inference, conflicts = Inference(ctx.opsets), set[str]()
    folder = Folder(ctx, evaluator, checked)
    for node in nodes:
        if node.domain not in ctx.opsets:
            raise InvalidModel(f"The model does not import the domain of {node_text(node)}. Add it to opset_import.")
        declared = [(value.type, None if resized else value.shape) for value in node.outputs]
        for value in node.outputs:
            value.type = value.shape = None
        if settings.optimization_level > 0:
            measure_earliest(node)
        check_node(node, ctx.opsets[node.domain])
        if checked:  # A body may never run.
            check_settings(node, ctx)
        if conflict := inference.infer(node):
            conflicts.add(str(node.name))
            warnings.append(f"Shape inference failed at {node_text(node)}: {conflict}")
        for value, (kind, shape) in zip(node.outputs, declared, strict=True):
            warnings += _reconcile(value, kind, shape, find_schema(node.domain, node.op_type, ctx.opsets[node.domain]))
        foldable = settings.optimization_level > 0 or node.op_type == "Constant"
        if foldable and (results := folder.fold(node)) is not None:
            for value, array in zip(node.outputs, results, strict=True):
                _make_constant(value, array, ctx)

    for node in nodes:
        for value in reads(node) if list(bodies(node)) else ():
            if values.get(value.name) is not value:
                raise InvalidModel(f"A subgraph of {node_text(node)} uses {value.name!r}, which nothing defines.")
    return Prepared(source, _without_folded(graph, nodes, wanted, ctx), ctx, warnings, conflicts)


def _deserialize(source: Source) -> tuple[ir.Model, dict[str, NDArray[Any]]]:
    """With the weights. Constant nodes, which are half of some graphs, become weights too."""
    proto = onnx.ModelProto()
    proto.CopyFrom(source.skeleton)
    graph = proto.graph
    for node, name in zip(graph.node, node_names(graph.node), strict=True):
        node.name = name
    del proto.functions[:]
    for each in graphs_of(graph):  # onnx-ir has no type for maps.
        for info in (*each.input, *each.output, *each.value_info):
            if not info.type.HasField("tensor_type") and "map_type" in str(info.type):
                info.ClearField("type")
    # As graph inputs, initializers become values without their data passing through a proto again.
    defined = {value.name for value in graph.input}
    graph.input.extend(onnx.ValueInfoProto(name=name) for name in source.weights if name not in defined)
    defined |= source.weights.keys()
    for name in (name for node in graph.node for name in node.output if name):
        if name in defined:
            raise InvalidModel(f"The tensor {name!r} is defined twice. Give each tensor a name of its own.")
        defined.add(name)
    used = {*(name for node in graph.node for name in node.input if name), *(value.name for value in graph.output)}
    if missing := sorted(used - defined):
        raise InvalidModel(f"The graph uses {listed(missing)}, which no input, initializer or node defines.")
    constants = detach_constants(graph)
    graph.input.extend(onnx.ValueInfoProto(name=name) for name in constants)
    try:
        return ir.serde.deserialize_model(proto), {**source.weights, **constants}
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InvalidModel(f"The model is malformed: {cause}") from error


def _opsets(model: ir.Model, warnings: list[str]) -> dict[str, int]:
    opsets = {"" if domain == "ai.onnx" else domain: version for domain, version in model.opset_imports.items()}
    if opsets.get("", 0) > onnx.defs.onnx_opset_version():
        raise InvalidModel(
            f"The model uses opset {opsets['']}, and the installed onnx knows opsets up to "
            f"{onnx.defs.onnx_opset_version()}. Upgrade onnx, or export the model for an older opset."
        )
    if "" not in opsets and model.ir_version < 3:
        warnings.append("The model names no opset; opset 1 is assumed.")
        opsets[""] = 1
    return opsets


def _make_constant(value: ir.Value, array: NDArray[Any], ctx: GraphContext) -> None:
    array.flags.writeable = False
    tensor = None if array.dtype.kind in "OSU" else ir.Tensor(array, name=value.name)
    value.type = ir.TensorType(ir.DataType.STRING if tensor is None else tensor.dtype)
    value.shape, value.const_value = ir.Shape(array.shape), tensor
    ctx.constants[value] = array


def _reconcile(
    value: ir.Value, kind: ir.TypeProtocol | None, shape: ir.Shape | None, schema: onnx.defs.OpSchema | None
) -> list[str]:
    """What a model declares is often stale, so it counts only where inference knows nothing.

    Inference errs too: a size on which the two disagree is left open.
    """
    warnings = []
    if value.type is None:
        value.type = kind
    elif kind is not None and kind.dtype != value.dtype:
        warnings.append(f"{value.name!r} is declared as {kind.dtype}, but is {value.dtype}.")
    if value.shape is None:
        value.shape = shape if schema is None else None
    elif shape is not None and (
        len(shape) != len(value.shape)
        or any(
            isinstance(a, int) and isinstance(b, int) and 0 <= a != b for a, b in zip(shape, value.shape, strict=True)
        )
    ):
        warnings.append(
            f"{value.name!r} is declared as {shape_text(shape)}, but inference finds {shape_text(value.shape)}."
        )
        same_rank = len(shape) == len(value.shape)
        value.shape = (
            ir.Shape([a if a == b else None for a, b in zip(shape, value.shape, strict=True)]) if same_rank else None
        )
    return warnings


def _without_folded(graph: ir.Graph, nodes: list[ir.Node], outputs: list[ir.Value], ctx: GraphContext) -> Subgraph:
    """Unlink folded and dead nodes, so that `Value.uses()` shows providers only what will run."""
    live, kept = set(outputs), []
    for node in reversed(nodes):
        if any(value in live and value not in ctx.constants for value in node.outputs):
            kept.append(node)
            live.update(reads(node))
    for node in set(graph) - set(kept):
        for i in range(len(node.inputs)):
            node.replace_input_with(i, None)
    graph.outputs[:] = outputs
    needed = live | {value for node in kept for value in ctx.inputs(node)}
    for value in ctx.constants.keys() - needed:
        del ctx.constants[value]
        value.const_value = None
    return subgraph(kept[::-1], outputs)
