"""What the runtime asks of the compiler, and what it gets.

Apart from its kernels, a plan is strings, numbers and arrays. Providers and devices appear in it by name.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from splice.contract import HOST, Device, Kernel
from splice.runtime.ports import Dims, Port

Warn = Callable[[str], None]


@dataclass(frozen=True)
class Handover:
    """A partition whose kernel raised Unsupported, and that the providers after its own are to run."""

    provider: str
    reason: str
    nodes: tuple[str, ...]
    outputs: tuple[str, ...]
    to_reference: bool = False
    """Whether the provider that folds constants is to run it instead, to check a result."""


BodyPath = tuple[tuple[str, str], ...]
"""The way from the model's graph to a body within it: a node's name and an attribute's, for each level."""


class Withheld(NamedTuple):
    """Nodes that a provider is not offered."""

    provider: str
    reason: str
    nodes: tuple[str, ...] | None = None
    """Their names. None stands for all nodes of all graphs."""
    body: BodyPath = ()
    """The graph that they are in."""


@dataclass(frozen=True)
class PlanRequest:
    """Says which of a model's plans is meant."""

    inputs: tuple[tuple[str, Dims | None], ...]
    """The values that will be fed, with their shapes. An initializer that is not among them is a constant."""
    outputs: tuple[str, ...]
    resized: bool = False
    """Whether the shapes are other than the model's, so that the shapes it declares within no longer hold."""
    body: BodyPath = ()
    handover: Handover | None = None
    """The one partition of that graph or body to plan, if not all of it."""
    outline: bool = False
    """Whether only the ports and the warnings are wanted, and no partitions."""
    withheld: tuple[Withheld, ...] = ()
    """What measured placement keeps from providers."""
    settled: tuple[Withheld, ...] = ()
    """What the compiler has kept from them, for a device's capacity or a partition's size. A plan's request has it."""


class PlannedNode(NamedTuple):
    """A node, as much of it as reports and messages need."""

    name: str
    op_type: str
    reads: Sequence[str]
    writes: Sequence[str]
    note: str
    domain: str = ""


@dataclass(frozen=True)
class PlannedPartition:
    """The nodes of one kernel, and the tensors that it takes and gives, in the kernel's order."""

    provider: str
    device: str
    nodes: Sequence[PlannedNode]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    on_host: frozenset[str]
    """The inputs and outputs that are numpy arrays whatever the device."""
    baked: frozenset[str]
    """The constants that the kernel keeps, and is not passed."""
    output_types: tuple[np.dtype[Any] | None, ...]
    """The element type of each output that is known to be a tensor."""
    shapes: Mapping[str, Dims] = field(default_factory=dict)
    """Those of its outputs, and of its inputs that are no constants, as far as inference has proved them."""
    precision: str | None = None

    def device_of(self, tensor: str) -> str:
        return HOST.name if tensor in self.on_host else self.device

    def holder_of(self, tensor: str, own: Device) -> Device:
        """As `device_of`, but the device itself. `own` is that of the partition's provider."""
        return HOST if tensor in self.on_host else own

    def node_names(self) -> tuple[str, ...]:
        return tuple(node.name for node in self.nodes)


class BodyPorts(NamedTuple):
    """What `splice.Body` tells of a plan."""

    inputs: tuple[str, ...]
    """The names of its own inputs, and then of the captures."""
    captures: tuple[bytes, ...]
    """These and the outputs are serialised ValueInfoProtos."""
    outputs: tuple[bytes, ...]


@dataclass(frozen=True)
class Plan:
    """A compiled graph. It is never changed, so threads share it."""

    request: PlanRequest
    inputs: Sequence[str]
    """The feeds that it reads."""
    constants: Mapping[str, NDArray[Any]]
    """The constants that are passed to a kernel, or are outputs."""
    partitions: Sequence[PlannedPartition]
    """The partitions, in running order."""
    kernels: Sequence[Kernel]
    """Each partition's kernel."""
    outputs: Sequence[str]
    bodies: Mapping[tuple[str, str], Plan]
    """The plans of its nodes' graphs, by node and attribute. One that is part of its node's kernel has no kernels."""
    types: Mapping[str, str]
    """Each tensor's type and shape, in words."""
    declines: Mapping[tuple[str, str], str]
    """Why a provider did not get a node, by node and provider."""
    ports: Sequence[Port] = ()
    """The outputs as inference found them, if they are the model's own."""
    warnings: Sequence[str] = ()
    conflicts: frozenset[str] = frozenset()
    """The nodes at which shape inference found something wrong."""
    as_body: BodyPorts | None = None
    """Its ports, if it is a body that a kernel calls."""
    weights: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """For each device with a capacity, the bytes of each weight that the plan has there, by the weight's hash."""


class Choice(NamedTuple):
    """The outcome of measured placement."""

    withheld: tuple[Withheld, ...]
    candidates: tuple[tuple[str, float | None], ...]
    """Each candidate in words, with the seconds of a run or None if it failed. The one that was kept comes first."""
    steps: tuple[tuple[float, int], ...]
    """The seconds and the bytes moved of each step of the plan that was kept."""


class Compiler(Protocol):
    """The runtime's only way back to the graph."""

    def compile(self, request: PlanRequest, warn: Warn) -> Plan:
        """Make the plan. `warn` is for what its bodies have to report when they run."""

    def stored_choice(self, request: PlanRequest) -> Choice | None:
        """What measured placement has chosen for this request in an earlier session."""

    def store_choice(self, request: PlanRequest, choice: Choice) -> None:
        """Keep the choice for later sessions."""

    def discard(self, plan: Plan) -> None:
        """Do not store a plan that was only tried."""
