"""Which nodes torch takes, and which of them are shape arithmetic that stays on the host."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from onnx_ir import Node, TensorType, Value

import splice
from splice_torch.table import Kind, Operator, operator_of, table
from splice_torch.types import TORCH_TYPES

ON_HOST = "on the host"
MAX_HOST_CONSTANT = 64  # Elements. A larger constant is a weight, and not a list of sizes.
OPEN_SIZE = 64  # Assumed for a dimension that is known only at run time.
_GLUE = (Kind.MOVE, Kind.CHEAP, Kind.GROW)


def claim(
    free: Sequence[Node], ctx: splice.Context, patterns: Sequence[str] | None
) -> Iterator[splice.Claim | splice.Decline]:
    taken: dict[Node, Operator] = {}
    for answer in table.claim(free, ctx):
        if isinstance(answer, splice.Decline):
            yield answer
        elif reason := _objection(node := answer.nodes[0], operator := operator_of(node, ctx), ctx, patterns):
            yield splice.Decline(node, reason)
        else:
            taken[node] = operator
    hosted = _host_values(taken, ctx)
    for node, operator in taken.items():
        inputs = [value for value in ctx.inputs(node) if value]
        if node.outputs[0] in hosted:
            on_host = [*hosted.intersection(inputs), *node.outputs]
            yield splice.Claim([node], ON_HOST, on_host=on_host, worthwhile=False)
        else:
            sizes = [value for value in _sizes(node, operator, ctx) if value.producer() not in taken]
            work = 0 if operator.kind is Kind.MOVE else max(map(_elements, (*inputs, *node.outputs)))
            on_host = [*sizes, *hosted.intersection(inputs)]
            yield splice.Claim([node], on_host=on_host, worthwhile=operator.kind is Kind.HEAVY, work=work)


def _objection(node: Node, operator: Operator, ctx: splice.Context, patterns: Sequence[str] | None) -> str | None:
    if patterns is not None and not any(fnmatchcase(str(node.name), pattern) for pattern in patterns):
        return "its name matches none of the option `nodes`"
    inputs = ctx.inputs(node)
    for value in filter(None, (*inputs, *node.outputs)):
        if value.type is not None and not isinstance(value.type, TensorType):
            return "torch computes with tensors only"
        if value.dtype and value.dtype not in TORCH_TYPES:
            return f"torch does not compute with {value.dtype.name.lower()}"
    if operator.floats and inputs[0] and inputs[0].dtype and not inputs[0].dtype.is_floating_point():
        return f"torch has {node.op_type} for floats only"
    if "result_type" in (operator.keywords or ()) and not node.outputs[0].dtype:
        return "the type of its result is not known"
    return None


def _sizes(node: Node, operator: Operator, ctx: splice.Context) -> list[Value]:
    return [value for i, value in enumerate(ctx.inputs(node)) if value and i in operator.sizes]


def _host_values(taken: dict[Node, Operator], ctx: splice.Context) -> set[Value]:
    """Shapes, integers from outside that end up as sizes, and all that cheap nodes make of those alone."""
    wanted: set[Value | None] = set()
    for node, operator in reversed(taken.items()):
        wanted.update(_sizes(node, operator, ctx))
        if operator.kind in _GLUE and not wanted.isdisjoint(node.outputs):
            wanted.update(ctx.inputs(node))
    hosted = {value for value in wanted if value and value.producer() not in taken and _is_list(value)}

    def at_hand(value: Value) -> bool:
        constant = ctx.constant(value)
        return value in hosted if constant is None else constant.size <= MAX_HOST_CONSTANT

    for node, operator in taken.items():
        small = operator.kind in _GLUE if node.outputs[0] in wanted else operator.kind in (Kind.MOVE, Kind.CHEAP)
        if operator.kind is Kind.MEASURE or (small and all(map(at_hand, filter(None, ctx.inputs(node))))):
            hosted.update(node.outputs)
    return hosted


def _is_list(value: Value) -> bool:
    return value.shape is not None and len(value.shape) <= 1


def _elements(value: Value) -> int:
    return math.prod(dim if isinstance(dim, int) else OPEN_SIZE for dim in value.shape or ())
