"""How a graph is shared out: claims, and the partitions that are made of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from splice.contract.devices import Device

if TYPE_CHECKING:
    from onnx_ir import Node, Value


@dataclass(frozen=True)
class Claim:
    """Nodes that a provider takes together or not at all."""

    nodes: Sequence[Node]
    note: str = ""
    """A remark that `explain()` shows beside the nodes."""
    on_host: Sequence[Value] = field(default=(), kw_only=True)
    """Inputs and outputs that the kernel takes and gives as numpy arrays although its provider has a device."""
    worthwhile: bool = field(default=True, kw_only=True)
    """False if the nodes are too cheap to justify a partition, and its transfers, on their own."""
    work: float = field(default=0, kw_only=True)
    """About how many elements the nodes compute, if not worthwhile. Enough of it outweighs the transfers."""
    data: Any = field(default=None, compare=False, kw_only=True)
    """Anything that `compile` is to find again in `Partition.claims`, such as a match."""


@dataclass(frozen=True)
class Decline:
    """Why a provider leaves a node to the next one."""

    node: Node
    reason: str


@dataclass(frozen=True)
class Subgraph:
    """Nodes in an order in which they can run, with the values that enter and leave them."""

    nodes: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    reads: Mapping[Node, Sequence[Value]]
    """What each node depends on: its inputs, and the values that its bodies capture."""


@dataclass(frozen=True)
class Partition:
    """Nodes that one provider runs as one kernel. A partitioner gives the first two fields, the core the rest."""

    provider: str
    nodes: Sequence[Node]
    inputs: Sequence[Value] = ()
    """Every value read and not made here, constants included."""
    outputs: Sequence[Value] = ()
    claims: Sequence[Claim] = ()


class Claimant(Protocol):
    """A provider as the partitioner sees it."""

    @property
    def name(self) -> str:
        """What `Partition.provider` calls it."""

    @property
    def device(self) -> Device:
        """The device on which its kernels take and give tensors."""

    def claim(self, free: Sequence[Node]) -> Sequence[Claim]:
        """Offer nodes to the provider. The claims are disjoint and hold only nodes of `free`."""

    def refuse(self, claim: Claim, reason: str) -> None:
        """Record, for `explain()`, why a claim was not granted."""
