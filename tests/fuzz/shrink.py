"""Cut a failing case down until no single cut keeps the failure."""

from dataclasses import replace

import onnx
from onnx import helper

from splice.errors import SpliceError
from splice.model.source import graphs_of
from splice.testing.reference import reference_session


def shrink(case, fails):
    while smaller := next((each for each in _cuts(case) if fails(each)), None):
        case = smaller
    return case


def _cuts(case):
    """Fewer outputs, an earlier output, or a node's results given as feeds."""
    model = onnx.ModelProto.FromString(case.model)
    outputs = [info.name for info in model.graph.output]
    made = [name for node in model.graph.node for name in node.output]
    for wanted in [*([name] for name in made), *([n for n in outputs if n != gone] for gone in outputs)]:
        if wanted and wanted != outputs and _size(smaller := _cut(case, model, wanted, ())) < _size(case):
            yield smaller
    for node in reversed(model.graph.node):
        if set(node.output).isdisjoint(outputs):
            try:
                yield _cut(case, model, outputs, list(node.output))
            except SpliceError:
                continue


def _size(case):
    graph = onnx.ModelProto.FromString(case.model).graph
    return len(graph.node), len(graph.output)


def _cut(case, model, outputs, fed):
    graph, needed, nodes = model.graph, set(outputs), []
    for node in reversed(graph.node):
        if needed.intersection(node.output) and set(node.output).isdisjoint(fed):
            nodes.insert(0, node)
            bodies = [each for a in node.attribute if a.HasField("g") for each in graphs_of(a.g)]
            needed.update(node.input, (name for body in bodies for inner in body.node for name in inner.input))
    runs = case.feeds
    if fed:
        session = reference_session(case.model)
        runs = [feeds | dict(zip(fed, session.run(fed, feeds), strict=True)) for feeds in runs]
    given = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
        for name, x in runs[0].items()
        if name in fed
    ]
    smaller = helper.make_graph(
        nodes,
        graph.name,
        [info for info in (*graph.input, *given) if info.name in needed],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [tensor for tensor in graph.initializer if tensor.name in needed],
    )
    data = helper.make_model(smaller, opset_imports=model.opset_import, ir_version=model.ir_version).SerializeToString()
    return replace(case, model=data, feeds=[{n: x for n, x in feeds.items() if n in needed} for feeds in runs])
