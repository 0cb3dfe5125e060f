"""Have each provider compile its partitions, and describe them without the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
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
from splice.runtime.ports import Dims
from splice.system.wording import shape_text

Recall = Callable[[PlannedPartition, Partition, GraphContext], tuple[PlannedPartition, Kernel] | None]
"""Gives a stored kernel for a partition, if there is one."""


@dataclass(frozen=True)
class KernelMaker:
    """Compiles the partitions of one graph. Reasons for declined nodes are added to `declines`."""

    partitioner: Partitioner
    ctx: GraphContext
    declines: Declines
    recall: Recall | None
    checks_shapes: Callable[[Member], bool]
    """Whether a provider's results are held to the inferred shapes."""

    def kernels(
        self, partitions: Sequence[Partition], graph: Subgraph, members: Sequence[Member]
    ) -> Iterator[tuple[PlannedPartition, Kernel]]:
        """Each partition with its kernel, in running order. One that a provider refuses goes to those after it."""
        by_name = {member.name: member for member in members}
        for partition in partitions:
            member, ctx = by_name[partition.provider], self.ctx.for_partition()
            planned = _described(partition, graph, member)
            if self.checks_shapes(member):
                planned = replace(planned, shapes=_proved_shapes(partition, ctx))
            if self.recall and (stored := self.recall(planned, partition, ctx)):
                yield stored
                continue
            try:
                with blaming(member.name, "compiling", (node.name for node in partition.nodes)):
                    kernel = member.provider.compile(partition, ctx)
            except Unsupported as refusal:
                self.declines.update(((node, member.name), str(refusal)) for node in partition.nodes)
                part, later = subgraph(partition.nodes, partition.outputs), successors(members, member.name)
                yield from self.kernels(place(part, later, self.partitioner, self.ctx, self.declines), part, later)
            else:
                yield replace(planned, baked=_on_border(partition, ctx.baked)), kernel


def successors(members: Sequence[Member], name: str) -> Sequence[Member]:
    """The providers to which the named one hands over. No room was set aside on a device with a capacity."""
    position = [member.name for member in members].index(name)
    return [member for member in members[position + 1 :] if member.device.capacity is None]


def names(values: Iterable[Value]) -> tuple[str, ...]:
    return tuple(str(value.name) for value in values)


def type_texts(graph: Subgraph) -> dict[str, str]:
    """The type and shape of each tensor that the nodes read or write, in words."""
    values = (*graph.inputs, *(value for node in graph.nodes for value in node.outputs))
    return {value.name: _type_text(value) for value in values if value.name}


def described_whole(graph: Subgraph, member: Member, constants: Iterable[Value]) -> PlannedPartition:
    """All of a graph as one provider's partition."""
    partition = Partition(member.name, graph.nodes, graph.inputs, graph.outputs)
    return replace(_described(partition, graph, member), baked=_on_border(partition, constants))


def _described(partition: Partition, graph: Subgraph, member: Member) -> PlannedPartition:
    """The partition before it is compiled, so with no constant baked."""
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
    on_host = [value for claim in partition.claims for value in claim.on_host]
    return PlannedPartition(
        provider=member.name,
        device=member.device.name,
        nodes=nodes,
        inputs=names(partition.inputs),
        outputs=names(partition.outputs),
        on_host=_on_border(partition, on_host),
        baked=frozenset(),
        output_types=tuple(map(_element_type, partition.outputs)),
        precision=member.precision,
    )


def _on_border(partition: Partition, values: Iterable[Value]) -> frozenset[str]:
    return frozenset(names({*partition.inputs, *partition.outputs}.intersection(values)))


def _proved_shapes(partition: Partition, ctx: GraphContext) -> dict[str, Dims]:
    border = (value for value in (*partition.inputs, *partition.outputs) if value not in ctx.constants)
    return {str(value.name): shape for value in border if (shape := ctx.proved_shape(value)) is not None}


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
