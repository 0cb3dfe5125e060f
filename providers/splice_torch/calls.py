"""A partition as a list of function calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from onnx_ir import Node, Value

import splice
from splice.errors import InvalidArgument, InvalidModel
from splice_torch.claims import ON_HOST
from splice_torch.table import Operator, operator_of
from splice_torch.types import TORCH_TYPES


@dataclass(frozen=True, eq=False)
class Call:
    node: Node
    """For a fused call, the last of its nodes."""
    operator: Operator
    inputs: Sequence[Value | None]
    attributes: Mapping[str, Any]
    on_host: bool = False
    fused: bool = False

    @property
    def label(self) -> str:
        return f"node {self.node.name!r} ({self.node.op_type})"

    def bind(self, device: torch.device) -> Callable[..., Any]:
        attributes, keywords = dict(self.attributes), self.operator.keywords
        if keywords is not None:
            dtype = self.node.outputs[0].dtype
            extra = {
                "num_outputs": len(self.node.outputs),
                "device": device,
                "result_type": dtype and TORCH_TYPES[dtype],
            }
            attributes = {name: value for name, value in (extra | attributes).items() if name in keywords}
        if not self.operator.factory:
            return partial(self.operator.function, **attributes) if attributes else self.operator.function
        try:
            return self.operator.function(**attributes)
        except (InvalidArgument, ValueError) as error:
            raise InvalidModel(f"The model's {self.label} is malformed: {error}") from None


def calls_of(partition: splice.Partition, ctx: splice.Context) -> list[Call]:
    hosted = {node for claim in partition.claims if claim.note == ON_HOST for node in claim.nodes}
    return [
        Call(node, operator_of(node, ctx), ctx.inputs(node), ctx.attributes(node), node in hosted)
        for node in partition.nodes
    ]
