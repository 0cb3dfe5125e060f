"""A graph on its way through the passes, and what comes out at the end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from splice.contract import Subgraph
from splice.model.source import Source
from splice.prepare.context import GraphContext
from splice.runtime.members import Member


@dataclass
class Draft:
    """What the passes read and change."""

    graph: ir.Graph
    values: dict[str | None, ir.Value]
    """The graph's own values, by name."""
    outputs: list[ir.Value]
    """The values that are asked for."""
    nodes: list[ir.Node]
    """The nodes that are still in play. `sort_nodes` puts them in an order in which they can run."""
    ctx: GraphContext
    members: Sequence[Member]
    """The providers, which may know the types and shapes of their own operators."""
    folder: Member | None
    """The provider that folds constants."""
    resized: bool
    """Whether the inputs' shapes are other than the model's."""
    is_body: bool
    """A body may never run, and nothing checks its inputs against their shapes."""
    keep: frozenset[str] | None = frozenset()
    """The names of the DequantizeLinear nodes to keep for providers. None stands for all."""
    kept: dict[ir.Node, ir.Node] = field(default_factory=dict)
    """Those that were kept, each with its consumer."""
    warnings: list[str] = field(default_factory=list)
    conflicts: set[str] = field(default_factory=set)

    def make_constant(self, value: ir.Value, array: NDArray[Any]) -> None:
        array.flags.writeable = False
        tensor = None if array.dtype.kind in "OSU" else ir.Tensor(array, name=value.name)
        value.type = ir.TensorType(ir.DataType.STRING if tensor is None else tensor.dtype)
        value.shape = ir.Shape(array.shape)
        value.const_value = tensor
        self.ctx.constants[value] = array


@dataclass(frozen=True)
class Prepared:
    """The graph that providers see."""

    source: Source
    """The model, with those functions inlined that had to be."""
    graph: Subgraph
    context: GraphContext
    warnings: Sequence[str]
    conflicts: frozenset[str]
    """The names of the nodes at which shape inference found something wrong."""
    bodies: dict[tuple[ir.Node, str], PreparedBody] = field(default_factory=dict)
    """Those that have been asked for, by node and attribute."""


@dataclass(frozen=True)
class PreparedBody:
    """A node's graph attribute, prepared as a model of its own."""

    prepared: Prepared
    inputs: Sequence[str]
    """The names of its own inputs, and then of the captures."""
    captures: Sequence[ir.Value]
    """The values of the graph around it that it reads, constants apart."""
