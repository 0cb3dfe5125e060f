"""What a provider is, what it is told, and what it gives."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from numpy.typing import NDArray

from splice.contract.devices import HOST, Device
from splice.contract.partitions import Claim, Decline, Partition, Subgraph

if TYPE_CHECKING:
    from onnx import ModelProto
    from onnx_ir import Node, Value

API_VERSION = 1
"""The version of the contract. A provider that was written for it works with every later release that has it."""

PRECISIONS = ("float16", "bfloat16", "int8")
"""The lower precisions that a provider may declare, from the finest to the coarsest."""

Kernel = Callable[[Sequence[Any]], Sequence[Any]]
"""Maps a partition's inputs to its outputs, both in the partition's order.

It must not change its inputs, nor keep or reuse what it returns. Baked inputs arrive as None.
It may have a method `profile`, which does the same and returns a list of `Timing` beside the outputs; a method
`repeat`, as `Body` has it; a method `overwriting`, for outputs that are bound to an input's memory;
and `self_contained = True`, if it takes writable arrays with any strides and its results
share no memory with anything.
"""


@dataclass(frozen=True)
class Timing:
    """A part of a kernel, for `splice profile`. Parts of one name share a line."""

    name: str
    nodes: Sequence[str]
    seconds: float
    flops: int = 0
    bytes: int = 0


class Repetition(NamedTuple):
    """How the trips of a loop follow one another, by the positions of its body's inputs and outputs."""

    carried: tuple[tuple[int, int], ...] = ()
    """Each input that a trip gets from the one before, with the output that it comes from."""
    counter: int | None = None
    """The input that goes up by one."""
    condition: int | None = None
    """The output that ends the loop by being false."""
    scanned: tuple[int, ...] = ()
    """The inputs that have one more axis in front, with an index for each trip."""
    stacked: tuple[int, ...] = ()
    """The outputs that get such an axis."""


class Quantized(NamedTuple):
    """The inputs and the axis of the DequantizeLinear that a constant was folded from. Read them within `reading`."""

    numbers: NDArray[Any]
    scale: NDArray[Any]
    zero_point: NDArray[Any] | None
    axis: int


class Body(Protocol):
    """A graph attribute, partitioned and compiled like any graph. It takes and gives numpy values."""

    @property
    def captures(self) -> Sequence[Value]:
        """What it reads from outside, constants apart. They are among the inputs of the node's partition."""

    @property
    def outputs(self) -> Sequence[Value]:
        """Its outputs, with their types and shapes as far as known."""

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Run it on its own inputs, followed by the captures."""

    def repeat(self, inputs: Sequence[Any], how: Repetition, limit: int) -> tuple[int, Sequence[Any]]:
        """Make up to `limit` trips at once, and give their number and the outputs of the last, or of all if stacked.

        It makes none unless one kernel runs the body and offers this. The caller then makes the next trip itself.
        """


@dataclass(frozen=True)
class Branch:
    """A graph attribute that is checked, typed and folded but not placed, for a provider to compile by itself."""

    graph: Subgraph
    context: Context
    """What to ask about its nodes and values."""
    captures: Mapping[Value, Value]
    """For each of its values that comes from outside, the value there. Constants from outside are its own."""


class _Session(Protocol):
    """What the core knows about the session."""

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

    @property
    def memory_limit(self) -> int | None:
        """The option of that name. `splice.reserve` applies it."""

    @property
    def cache_dir(self) -> Path | None:
        """The cache's folder, which may not exist, or None if the cache is off."""

    @property
    def portable(self) -> bool:
        """Whether `splice compile` is at work.

        What is saved is then loaded whatever a session's `threads`, `bind_threads`, `arena` and `memory_limit`.
        """

    def changed(self) -> None:
        """Tell that the kernel has compiled more since it was made, and is to be saved again. Any thread may."""


class LoadContext(_Session, Protocol):
    """What a provider is told when it loads a kernel."""

    def body(self, node: str, attribute: str) -> Body:
        """One of the named node's graphs that `compile` had asked for. Call it only inside `load`."""

    def partition(self) -> tuple[Partition, Context]:
        """What `compile` was given. This loads the model and the compiler, so call it only for what was not saved."""


class Context(_Session, Protocol):
    """What the core knows about the model and the session."""

    def since_version(self, node: Node) -> int:
        """The opset that introduced the node's form of its operator; the domain's opset if it has no schema."""

    def inputs(self, node: Node) -> Sequence[Value | None]:
        """The node's inputs in the newest opset's form: attributes that later became inputs appear as constants."""

    def attributes(self, node: Node) -> Mapping[str, Any]:
        """The remaining attributes as Python values and arrays, with the schema's defaults filled in.

        Outside the standard it lists only those that the node sets, and indexing it by another gives the default.
        """

    def constant(self, value: Value) -> NDArray[Any] | None:
        """The value's read-only array, if it is the same in every run."""

    def quantized(self, value: Value) -> Quantized | None:
        """The integers behind a constant, if it is the result of a DequantizeLinear without blocks."""

    def body(self, node: Node, attribute: str) -> Body:
        """One of the node's graphs, ready to run on the session's providers. Call it only inside `compile`."""

    def branch(self, node: Node, attribute: str) -> Branch:
        """One of the node's graphs, to look into. Call it inside `claim` or `compile`."""

    def to_onnx(self, partition: Partition) -> ModelProto:
        """The partition as a model of its own. Constants are initializers, and the other inputs keep their order."""

    def fingerprint(self, partition: Partition) -> str:
        """A hash of all that `to_onnx` gives, weights included. It is the same in every process."""

    def metered(self, node: Node, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, which computes the node from its inputs on the host, held to the session's memory limit."""

    def bake(self, value: Value, *, copy: bool = True) -> NDArray[Any]:
        """A constant's array for the kernel to keep, so that it is neither uploaded nor passed. Only in `compile`.

        A large weight is mapped from its file, and this copies it. A provider that makes its own copy saves that with
        `copy=False`, and then reads the array only within `splice.reading`.
        """


class Provider(Protocol):
    """An execution provider. One instance serves one session.

    It may also have `close()`, called when the session closes; a `device` attribute holding a `Device`, which
    overrides the spec's when the device depends on options; `infer_outputs(node, ctx)`, as `OpTable` has it;
    `fingerprints`, `save` and `load`, for stored plans; and `for_training`. docs/providers.md describes them.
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
    """Makes the provider. It is called once per session, with the options given to `append_provider` as keywords."""
    device: Device = HOST
    reentrant: bool = False
    """True if its kernels may run in several threads at once. Otherwise the core runs them one at a time."""
    device_kinds: tuple[str, ...] = field(default=(), kw_only=True)
    """The kinds of device, such as "cuda", that `create` opens when it is given the option `device="KIND:N"`."""
    static_shapes: bool = field(default=False, kw_only=True)
    """True if it compiles for fixed shapes only. The core then plans anew for each set of shapes that arrives."""
    precision: str | None = field(default=None, kw_only=True)
    """What it computes floats in, if "float16", "bfloat16" or "int8". An option named `precision` goes before it."""
    preview: bool = field(default=True, kw_only=True)
    """Whether it is offered the graph before DequantizeLinear is folded and functions are inlined, to claim them."""
