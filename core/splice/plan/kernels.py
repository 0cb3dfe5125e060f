"""Have each provider compile its partitions, and describe them without the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx_ir import TensorType, Value

from splice.contract import Kernel, Partition, Subgraph
from splice.errors import Unsupported
from splice.plan.place import Declines, Partitioner, place
from splice.prepare.context import GraphContext
from splice.prepare.order import subgraph
from splice.runtime.members import Member, blaming
from splice.runtime.plan import PlannedNode, PlannedPartition
from splice.system.wording import shape_text

Recall = Callable[[PlannedPartition, Partition, GraphContext], tuple[PlannedPartition, Kernel] | None]
"""Gives a stored kernel for a partition, if there is one."""


def compile_partitions(
    graph: Subgraph,
    members: Sequence[Member],
    partitioner: Partitioner,
    ctx: GraphContext,
    declines: Declines,
    recall: Recall | None,
) -> Iterator[tuple[PlannedPartition, Kernel]]:
    """Each partition with its kernel, in running order. One that a provider refuses goes to those after it."""
    by_name = {member.name: member for member in members}
    for partition in place(graph, members, partitioner, ctx, declines):
        member, own_ctx = by_name[partition.provider], ctx.for_partition()
        if recall and (stored := recall(_described(partition, graph, member, ()), partition, own_ctx)):
            yield stored
            continue
        try:
            with blaming(member.name, "compiling", (node.name for node in partition.nodes)):
                kernel = member.provider.compile(partition, own_ctx)
        except Unsupported as refusal:
            declines.update(((node, member.name), str(refusal)) for node in partition.nodes)
            part = subgraph(partition.nodes, partition.outputs)
            yield from compile_partitions(part, successors(members, member.name), partitioner, ctx, declines, recall)
        else:
            yield _described(partition, graph, member, own_ctx.baked), kernel


def successors(members: Sequence[Member], name: str) -> Sequence[Member]:
    """The providers that come after the named one."""
    position = [member.name for member in members].index(name)
    return members[position + 1 :]


def names(values: Iterable[Value]) -> tuple[str, ...]:
    return tuple(str(value.name) for value in values)


def type_texts(graph: Subgraph) -> dict[str, str]:
    """The type and shape of each tensor that the nodes read or write, in words."""
    values = (*graph.inputs, *(value for node in graph.nodes for value in node.outputs))
    return {value.name: _type_text(value) for value in values if value.name}


def described_whole(graph: Subgraph, member: Member, constants: Iterable[Value]) -> PlannedPartition:
    """All of a graph as one provider's partition."""
    return _described(Partition(member.name, graph.nodes, graph.inputs, graph.outputs), graph, member, constants)


def _described(partition: Partition, graph: Subgraph, member: Member, baked: Iterable[Value]) -> PlannedPartition:
    notes = {node: claim.note for claim in partition.claims for node in claim.nodes}
    nodes = [
        PlannedNode(
            name=str(node.name),
            op_type=node.op_type,
            reads=names(graph.reads[node]),
            writes=tuple(value.name for value in node.outputs if value.name),
            note=notes.get(node, ""),
            domain=node.domain,
        )
        for node in partition.nodes
    ]
    border = {*partition.inputs, *partition.outputs}
    on_host = [value for claim in partition.claims for value in claim.on_host]
    return PlannedPartition(
        provider=member.name,
        device=member.device.name,
        nodes=nodes,
        inputs=names(partition.inputs),
        outputs=names(partition.outputs),
        on_host=frozenset(names(border.intersection(on_host))),
        baked=frozenset(names(border.intersection(baked))),
        output_types=tuple(map(_element_type, partition.outputs)),
    )


def _element_type(value: Value) -> np.dtype[Any] | None:
    return value.dtype.numpy() if isinstance(value.type, TensorType) and value.dtype else None


def _type_text(value: Value) -> str:
    text = "" if value.const_value is None else "constant "
    if value.dtype:
        text += value.dtype.name.lower()
    if value.shape is not None:
        dims = (dim if isinstance(dim, int) else dim.value for dim in value.shape)
        text += shape_text(None if str(dim).startswith("_d") else dim for dim in dims)  # Made-up names say nothing.
    return text
