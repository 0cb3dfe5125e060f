"""A partition as a list of function calls."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from onnx_ir import Node, Value

import splice
from splice.errors import InvalidModel
from splice_torch.claims import ON_HOST
from splice_torch.memory import CPU
from splice_torch.table import Traits, table
from splice_torch.types import TORCH_TYPES
from splice_torch.weights import Weight


@dataclass(frozen=True, eq=False)
class Call:
    node: Node
    """For a fused call, the last of its nodes."""
    function: Callable[..., Any]
    """Takes the inputs alone."""
    traits: Traits
    inputs: Sequence[Value | Weight | None]
    outputs: Sequence[Value]
    operator: str
    """The node's op_type, or the name of what several nodes have become."""
    on_host: bool = False
    fused: bool = False
    floats: torch.dtype | None = None
    """The type in which it gets floats of up to 32 bits, if not as they are declared."""
    takes_gelu: bool = False
    """Whether its function also takes `activation="gelu"`."""

    @property
    def values(self) -> list[Value]:
        """The inputs that are values of the graph."""
        return [each for each in self.inputs if isinstance(each, Value)]

    def constants(self, ctx: splice.Context) -> list[NDArray[Any] | None]:
        """For each input its array, if it is a constant of the graph."""
        return [ctx.constant(each) if isinstance(each, Value) else None for each in self.inputs]


def sole_readers(calls: Sequence[Call], outputs: Sequence[Value]) -> dict[Value, Call]:
    """The values that are read just once, each with the call that does so."""
    uses = Counter([*outputs, *(value for call in calls for value in call.values)])
    return {value: call for call in calls for value in call.values if uses[value] == 1}


def changed(calls: Sequence[Call], changes: Mapping[Call, Call | None]) -> list[Call]:
    """The calls, with some replaced, or dropped for None."""
    return list(filter(None, (changes.get(call, call) for call in calls)))


def label_of(node: Node) -> str:
    return f"node {node.name!r} ({node.op_type})"


def calls_of(partition: splice.Partition, ctx: splice.Context, device: torch.device) -> list[Call]:
    hosted = {node for claim in partition.claims if claim.note == ON_HOST for node in claim.nodes}
    calls = []
    for node in partition.nodes:
        entry, on_host, dtype = table.find(node, ctx), node in hosted, node.outputs[0].dtype
        try:
            function = entry.bind(
                node,
                ctx,
                device=CPU if on_host or device.type == "cpu" else device,
                result_type=dtype and TORCH_TYPES[dtype],
            )
        except ValueError as error:
            raise InvalidModel(f"The model's {label_of(node)} is malformed: {error}") from None
        calls.append(Call(node, function, entry.traits, ctx.inputs(node), node.outputs, node.op_type, on_host))
    return calls
