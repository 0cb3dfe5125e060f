"""What a provider or a partitioner sees and gives. Graphs are read-only to both."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, SupportsIndex

from numpy.typing import NDArray
from onnx_ir import Node, Value

API_VERSION = 1

Kernel = Callable[[Sequence[Any]], Sequence[Any]]
"""Maps a partition's inputs to its outputs, both in the partition's order.

It must not change its inputs, nor keep or reuse what it returns. Baked inputs arrive as None.
It may have a method `profile`, which does the same and returns a list of `Timing` beside the outputs.
"""


@dataclass(frozen=True)
class Timing:
    """A part of a kernel, for `splice profile`. Parts of one name share a line."""

    name: str
    nodes: Sequence[str]
    seconds: float
    flops: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class Device:
    """A memory that tensors live in. Devices of one name are one device; every transfer passes through numpy."""

    name: str
    upload: Callable[[NDArray[Any]], Any] = field(compare=False)
    download: Callable[[Any], NDArray[Any]] = field(compare=False)
    adopt: Callable[[Any], Any] | None = field(default=None, compare=False, kw_only=True)
    """Shares, as a tensor of its own, memory offered by `__dlpack__` or `__cuda_array_interface__`."""
    wait: Callable[[Any], None] | None = field(default=None, compare=False, kw_only=True)
    """For a device that works in the background: returns once a tensor is computed, or raises what went wrong."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return "HOST" if self is HOST else super().__reduce_ex__(protocol)


HOST = Device("cpu", lambda array: array, lambda array: array)


@dataclass(frozen=True)
class Claim:
    """Nodes that a provider takes together or not at all."""

    nodes: Sequence[Node]
    note: str = ""
    """Shown beside the nodes by `explain()`."""
    on_host: Sequence[Value] = field(default=(), kw_only=True)
    """Inputs and outputs that the kernel takes and gives as numpy arrays although its provider has a device."""
    worthwhile: bool = field(default=True, kw_only=True)
    """False if the nodes are too cheap to justify a partition, and its transfers, on their own."""
    work: float = field(default=0, kw_only=True)
    """If not worthwhile: about how many elements the nodes compute. Enough of it together outweighs the transfers."""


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


class Body(Protocol):
    """A graph attribute, partitioned and compiled like any graph. It takes and gives numpy values."""

    @property
    def captures(self) -> Sequence[Value]:
        """What it reads from outside, constants apart. They are among the inputs of the node's partition."""

    @property
    def outputs(self) -> Sequence[Value]:
        """With their types and shapes, as far as known."""

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """From its own inputs, followed by the captures, to its outputs."""


class Context(Protocol):
    """What the core knows about the model and the session."""

    @property
    def threads(self) -> int:
        """The session's thread budget, the calling thread included."""

    @property
    def bind_threads(self) -> bool:
        """Whether worker threads should each be pinned to a core."""

    @property
    def optimization_level(self) -> int:
        """A `GraphOptimizationLevel`."""

    @property
    def arena(self) -> bool:
        """Whether working memory may be kept between runs."""

    def since_version(self, node: Node) -> int:
        """The opset that introduced the node's form of its operator; the domain's opset if it has no schema."""

    def inputs(self, node: Node) -> Sequence[Value | None]:
        """The node's inputs in the newest opset's form: attributes that later became inputs appear as constants."""

    def attributes(self, node: Node) -> Mapping[str, Any]:
        """The remaining attributes as Python values and arrays, with the schema's defaults filled in."""

    def constant(self, value: Value) -> NDArray[Any] | None:
        """The value's read-only array, if it is the same in every run."""

    def body(self, node: Node, attribute: str) -> Body:
        """Inside `compile`: one of the node's graphs, ready to run on the session's providers."""

    def metered(self, node: Node, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, which computes the node from its inputs on the host, held to the session's memory limit."""

    def bake(self, value: Value, *, copy: bool = True) -> NDArray[Any]:
        """Like `constant`, inside `compile`: the kernel keeps the value, so it is neither uploaded nor passed.

        A large weight is mapped from its file, and this copies it. A provider that makes its own copy saves that with
        `copy=False`, and then reads the array only within `splice.reading`.
        """


class Provider(Protocol):
    """An execution provider. One instance serves one session.

    It may also have `close()`, called when the session closes, and a `device` attribute holding a `Device`,
    which overrides the spec's when the device depends on options.
    """

    def claim(self, free: Sequence[Node], ctx: Context) -> Iterable[Claim | Decline]:
        """Choose among the nodes that no earlier provider took. May be called more than once."""

    def compile(self, partition: Partition, ctx: Context) -> Kernel:
        """Make the kernel for a partition of whole claims."""


@dataclass(frozen=True)
class ProviderSpec:
    """How to get a provider. Making a spec creates nothing and imports nothing heavy."""

    name: str
    api: int
    """The `API_VERSION` that the provider was written against."""
    create: Callable[..., Provider]
    """Called once per session, with the options given to `append_provider` as keywords."""
    device: Device = HOST
    reentrant: bool = False
    """True if its kernels may run in several threads at once. Otherwise the core runs them one at a time."""


class Claimant(Protocol):
    """A provider as the partitioner sees it."""

    @property
    def name(self) -> str: ...

    @property
    def device(self) -> Device: ...

    def claim(self, free: Sequence[Node]) -> Sequence[Claim]:
        """Offer nodes to the provider. The claims are disjoint and hold only nodes of `free`."""

    def refuse(self, claim: Claim, reason: str) -> None:
        """Record, for `explain()`, why a claim was not granted."""
