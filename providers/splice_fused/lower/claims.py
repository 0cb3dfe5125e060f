"""Which nodes the provider takes."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import onnx_ir as ir

import splice
from splice_fused.lower.builder import type_name
from splice_fused.lower.rules import ANY, Traits, branches, table
from splice_fused.lower.values import MAX_SIZES

_SIZE_TYPES = ("int64", "int32", "bool")


def claim(free: Sequence[ir.Node], ctx: splice.Context) -> Iterator[splice.Claim | splice.Decline]:
    reasons, _ = _objections(free, ctx)
    for node, reason in reasons.items():
        if reason:
            yield splice.Decline(node, reason)
        else:
            moves_text = not node.domain and node.outputs[0].dtype == ir.DataType.STRING
            light = table.find(node, ctx).traits.light or moves_text or all(map(_holds_few_integers, node.outputs))
            yield splice.Claim([node], worthwhile=not light)


def _objections(
    nodes: Sequence[ir.Node], ctx: splice.Context
) -> tuple[dict[ir.Node, str | None], set[ir.Value | None]]:
    """The reason to decline each node, or None; and the values that set a shape in the others."""
    reasons = {node: table.objection(node, ctx) for node in nodes}
    set_in_branches: dict[ir.Node, Sequence[ir.Value]] = {}
    for node in nodes:
        if not reasons[node] and (both := list(branches(node, ctx).values())):
            reasons[node], set_in_branches[node] = _objection_to_branches(node, both)
    taken: dict[ir.Node, Traits] = {node: table.find(node, ctx).traits for node in nodes if not reasons[node]}
    # Every shape is settled before the native call. So whatever feeds a shape is either evaluated symbolically,
    # or left to another provider, whose result then arrives as an input.
    shapes: set[ir.Value | None] = set()
    measured = _made_of_shapes(taken, ctx)
    for node, traits in reversed(taken.items()):
        if node.op_type in ("Shape", "Size"):
            continue
        inputs = ctx.inputs(node)
        if not shapes.isdisjoint(node.outputs):
            read = inputs[1:] if _looks_up(node, taken, ctx) else inputs
            values = (value for value in (*read, *node.outputs) if value and value not in measured)
            if not traits.symbolic or not all(map(_may_hold_sizes, values)):
                reasons[node] = "its result sets the shape of another tensor, which native code must know beforehand"
                continue
            shapes.update(inputs)
        shapes.update(value for i, value in enumerate(inputs) if i in traits.sizes)
        shapes.update(set_in_branches.get(node, ()))
    return reasons, shapes


def _objection_to_branches(node: ir.Node, both: Sequence[splice.Branch]) -> tuple[str | None, list[ir.Value]]:
    """The reason to decline an If, or None; and the values from outside that set a shape in a branch or a result's."""
    outside = [value for branch in both for value in branch.captures.values()]
    known = {None, *(dim.value for value in outside for dim in value.shape or () if not isinstance(dim, int))}
    if any(len(branch.graph.outputs) != len(node.outputs) for branch in both):
        return "a branch has another number of results", []
    if any(
        value not in branch.captures and branch.context.constant(value) is None
        for branch in both
        for value in branch.graph.inputs
    ):
        return "a branch has inputs of its own", []
    setting = []
    for result, yes, no in zip(node.outputs, *(branch.graph.outputs for branch in both), strict=True):
        if not _likely_alike(yes.shape, no.shape, known):
            return "its branches may give different shapes", []
        if not result.type == yes.type == no.type:
            return "its branches are not known to give the same types", []
        if node.inputs[0] and _sized_apart(yes.shape, no.shape):
            setting.append(node.inputs[0])
    for branch in both:
        graph, ctx = branch.graph, branch.context
        values = (*graph.inputs, *(value for inner in graph.nodes for value in inner.outputs if value.uses()))
        if not all(isinstance(v.type, ir.TensorType) and _dtype(v) in ANY for v in (*values, *graph.outputs)):
            return "a branch has a value that is not known to be a tensor of numbers", []
        reasons, shapes = _objections(graph.nodes, ctx)
        for inner, reason in reasons.items():
            if reason or table.find(inner, ctx).traits.finish:
                return f"{inner.op_type} in a branch: {reason or 'it needs Python'}", []
        setting += [value for own, value in branch.captures.items() if own in shapes]
    return None, setting


def _likely_alike(a: ir.Shape | None, b: ir.Shape | None, known: Collection[str | None]) -> bool:
    """Whether nothing speaks against two shapes being equal: no two numbers differ, and no branch makes a new size."""
    if a is None or b is None or len(a) != len(b):
        return False
    if any(isinstance(x, int) and isinstance(y, int) and x != y for x, y in zip(a, b, strict=True)):
        return False
    return all(isinstance(dim, int) or dim.value in known for dim in (*a, *b))


def _sized_apart(a: ir.Shape | None, b: ir.Shape | None) -> bool:
    """Whether on some axis the shapes name two different free sizes."""
    names = ([None if isinstance(dim, int) else dim.value for dim in shape or ()] for shape in (a, b))
    return any(x and y and x != y for x, y in zip(*names, strict=True))


def _reads(node: ir.Node, ctx: splice.Context) -> list[ir.Value | None]:
    return [*node.inputs, *(value for branch in branches(node, ctx).values() for value in branch.captures.values())]


def _looks_up(node: ir.Node, taken: Mapping[ir.Node, Traits], ctx: splice.Context) -> bool:
    """Whether it is a Gather from a list of integers that comes from outside. That list may have any length."""
    data, indices, *_ = (*node.inputs, None)
    if node.op_type != "Gather" or not data or not indices or ctx.constant(indices) is not None:
        return False
    return data.producer() not in taken and len(data.shape or ()) == 1 and _dtype(data) in ("int64", "int32")


def stages(partition: splice.Partition, ctx: splice.Context) -> list[splice.Partition]:
    """The partition, cut wherever a node reads a result that Python must finish. Each piece is one native call."""
    reads = {node: _reads(node, ctx) for node in partition.nodes}
    ready: dict[ir.Value | None, int] = {}
    pieces: dict[int, list[ir.Node]] = {}
    last_read: dict[ir.Value | None, float] = dict.fromkeys(partition.outputs, math.inf)
    for node in partition.nodes:
        stage = max(ready.get(value, 0) for value in reads[node])
        pieces.setdefault(stage, []).append(node)
        ready.update(dict.fromkeys(node.outputs, stage + 1 if table.find(node, ctx).traits.finish else stage))
        last_read.update((value, max(stage, last_read.get(value, 0))) for value in reads[node])
    if len(pieces) == 1:
        return [partition]
    cut = []
    for stage, nodes in sorted(pieces.items()):
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        inputs = dict.fromkeys(value for node in nodes for value in reads[node] if value and value not in made)
        outputs = [value for value in made if last_read.get(value, 0) > stage]
        cut.append(splice.Partition(partition.provider, nodes, list(inputs), outputs))
    return cut


def _made_of_shapes(taken: Mapping[ir.Node, Traits], ctx: splice.Context) -> set[ir.Value]:
    """The values that are computed from shapes and small constants alone.

    They are lists of sizes even where inference has lost track, or a Cast has made floats of them.
    """
    measured: set[ir.Value] = set()
    for node, traits in taken.items():
        inputs = [value for value in ctx.inputs(node) if value]
        listed = all(
            value in measured or (ctx.constant(value) is not None and _may_hold_sizes(value)) for value in inputs
        )
        whole = all(
            _dtype(value) in _SIZE_TYPES for value in (inputs if node.op_type == "Cast" else (*inputs, node.outputs[0]))
        )
        small = len(node.outputs[0].shape or ()) < 2 or node.op_type not in ("Expand", "ConstantOfShape")
        if node.op_type in ("Shape", "Size") or (traits.symbolic and listed and whole and small):
            measured.update(node.outputs)
    return measured


def _dtype(value: ir.Value) -> str:
    return type_name(value.dtype) if value.dtype else ""


def _static_size(value: ir.Value) -> int | None:
    return math.prod(value.shape.numpy()) if value.shape is not None and value.shape.is_static() else None


def _may_hold_sizes(value: ir.Value) -> bool:
    size = _static_size(value)
    is_list = value.shape is None or len(value.shape) < 2
    small = is_list if size is None else size <= MAX_SIZES
    return small and _dtype(value) in _SIZE_TYPES


def _holds_few_integers(value: ir.Value) -> bool:
    return bool(value.dtype) and _static_size(value) is not None and _may_hold_sizes(value)
