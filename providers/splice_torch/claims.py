"""Which nodes torch takes, and which of them are shape arithmetic that stays on the host."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from onnx_ir import Node, Value

import splice
from splice_torch.table import Kind, Traits, table

ON_HOST = "on the host"
MAX_HOST_CONSTANT = 64  # Elements. A larger constant is a weight, and not a list of sizes.
OPEN_SIZE = 64  # Assumed for a dimension that is known only at run time.
_GLUE = (Kind.MOVE, Kind.CHEAP, Kind.GROW)


def claim(
    free: Sequence[Node], ctx: splice.Context, patterns: Sequence[str] | None
) -> Iterator[splice.Claim | splice.Decline]:
    taken: dict[Node, Traits] = {}
    for node in free:
        if reason := table.objection(node, ctx) or _objection(node, ctx, patterns):
            yield splice.Decline(node, reason)
        else:
            taken[node] = table.find(node, ctx).traits
    hosted = _host_values(taken, ctx)
    for node, traits in taken.items():
        inputs = [value for value in ctx.inputs(node) if value]
        if node.outputs[0] in hosted:
            on_host = [*hosted.intersection(inputs), *node.outputs]
            yield splice.Claim([node], ON_HOST, on_host=on_host, worthwhile=False)
        else:
            sizes = [value for value in _sizes(node, traits, ctx) if value.producer() not in taken]
            work = 0 if traits.kind is Kind.MOVE else max(map(_elements, (*inputs, *node.outputs)))
            on_host = [*sizes, *hosted.intersection(inputs)]
            yield splice.Claim([node], on_host=on_host, worthwhile=traits.kind is Kind.HEAVY, work=work)


def _objection(node: Node, ctx: splice.Context, patterns: Sequence[str] | None) -> str | None:
    """The reason to decline a node that the table takes."""
    if patterns is not None and not any(fnmatchcase(str(node.name), pattern) for pattern in patterns):
        return "its name matches none of the option `nodes`"
    if not node.outputs[0].dtype and "result_type" in table.find(node, ctx).keywords:
        return "the type of its result is not known"
    return None


def _sizes(node: Node, traits: Traits, ctx: splice.Context) -> list[Value]:
    return [value for i, value in enumerate(ctx.inputs(node)) if value and i in traits.sizes]


def _host_values(taken: dict[Node, Traits], ctx: splice.Context) -> set[Value]:
    """The values that stay on the host: shapes, sizes from outside, and all that cheap nodes make of those alone."""
    wanted: set[Value | None] = set()
    for node, traits in reversed(taken.items()):
        wanted.update(_sizes(node, traits, ctx))
        if traits.kind in _GLUE and not wanted.isdisjoint(node.outputs):
            wanted.update(ctx.inputs(node))
    hosted = {value for value in wanted if value and value.producer() not in taken and _is_list(value)}

    def at_hand(value: Value) -> bool:
        constant = ctx.constant(value)
        return value in hosted if constant is None else constant.size <= MAX_HOST_CONSTANT

    for node, traits in taken.items():
        small = traits.kind in _GLUE if node.outputs[0] in wanted else traits.kind in (Kind.MOVE, Kind.CHEAP)
        if traits.kind is Kind.MEASURE or (small and all(map(at_hand, filter(None, ctx.inputs(node))))):
            hosted.update(node.outputs)
    return hosted


def _is_list(value: Value) -> bool:
    return value.shape is not None and len(value.shape) <= 1


def _elements(value: Value) -> int:
    return math.prod(dim if isinstance(dim, int) else OPEN_SIZE for dim in value.shape or ())
