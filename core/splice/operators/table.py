"""The table of a provider's operators: one plain function for each."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from splice.contract import (
    API_VERSION,
    HOST,
    Body,
    Claim,
    Context,
    Decline,
    Device,
    Kernel,
    LoadContext,
    Partition,
    ProviderSpec,
)
from splice.errors import InvalidArgument
from splice.operators.entry import Check, Limits, read_signature
from splice.operators.entry import OpEntry as OpEntry
from splice.operators.reasons import REASONS
from splice.operators.tape import Operator, Tape, TapeKernel
from splice.system.imports import imported
from splice.system.wording import listed, operator_name

if TYPE_CHECKING:
    from onnx_ir import Node

    from splice.operators.inferred import Infer, OutputType

Function = TypeVar("Function", bound=Callable[..., Any])


class OpTable:
    """A provider made of functions. Each takes a node's inputs by position and its attributes by keyword.

    Inputs come in the newest opset's form, with None for one left out. A function returns a tensor, or a
    tuple of them for several outputs. It gets the attributes that it names, with the schema's defaults filled
    in; a node that sets another attribute to anything but its default is declined. A function that names the
    keyword `num_outputs` is told how many outputs the node has. A graph attribute arrives as a `Body` that
    needs no captures. Outside the standard, a parameter's own default goes before any schema's, and a node that does
    not fit the function's signature is declined.

    A provider that compiles whole partitions can keep its operators in a table too. It uses `claim` or `objection`
    to choose nodes, and `find` to get their functions.

    check: may return a reason to decline a node of any of the table's operators, before their own limits are tried.
    reasons: the provider's own words for some kinds of reason, as in `{"operator": "no kernel for {operator}"}`.
    supplied: the parameters that such a provider fills itself when it calls a function.
    widen: on the host, compute 16-bit floats in float32 across a partition, as `widened_nodes` describes.
    fingerprint: lets its kernels be stored. Give another whenever an operator, a limit or a check changes.
    """

    # Released pickles lack these, and get them from the class.
    _check: Check | None = None
    _reasons: Mapping[str, str] | None = None
    _supplied: Collection[str] = ()
    _widen = False
    _fingerprint: str | None = None

    def __init__(
        self,
        name: str,
        *,
        device: Device = HOST,
        check: Check | None = None,
        reasons: Mapping[str, str] | None = None,
        supplied: Collection[str] = (),
        widen: bool = False,
        fingerprint: str | None = None,
    ) -> None:
        if widen and device != HOST:
            raise InvalidArgument("widen converts numpy arrays, so it is for the host. Use splice.widened_nodes.")
        if reasons and not reasons.keys() <= REASONS.keys():
            unknown = sorted(reasons.keys() - REASONS.keys())
            raise InvalidArgument(f"There is no kind of reason {listed(unknown)}. The kinds are {list(REASONS)}.")
        self._name = name
        self.device = device
        self._check = check
        self._reasons = reasons
        self._supplied = supplied
        self._widen = widen
        self._fingerprint = fingerprint
        self._entries: dict[tuple[str, str], dict[int, OpEntry]] = {}

    def op(
        self,
        op_type: str,
        *,
        domain: str = "",
        since: int = 1,
        check: Check | None = None,
        factory: bool = False,
        types: Iterable[DTypeLike] | None = None,
        constants: Collection[int] = (),
        max_inputs: int | None = None,
        max_outputs: int | None = None,
        neutral: Mapping[str, Any] | None = None,
        infer: Infer | None = None,
        traits: Any = None,
    ) -> Callable[[Function], Function]:
        """Register a function for the operator's forms from opset `since` until the next one registered.

        factory: it is called once per node, with the attributes alone, and returns the function of the inputs.
        infer: for an operator without a schema, gives from `(node, ctx)` an element type and a shape for each output.
        traits: anything that the provider wants to find beside the function.

        A node outside these limits is declined:

        types: the element types of the first input. One that is not known passes.
        constants: the positions of the inputs that must be constants.
        max_inputs: how many inputs the function implements.
        max_outputs: how many outputs it computes. A node may have more, if nothing consumes them.
        neutral: attributes that are implemented only for one value, or a set of values. It need not name them.
        check: is asked last, and may return a reason.
        """
        dtypes = None if types is None else frozenset(np.dtype(each) for each in types)
        limits = Limits(dtypes, constants, max_inputs, max_outputs, neutral)

        def register(function: Function) -> Function:
            keywords, parameters = read_signature(function, self._supplied)
            versions = self._entries.setdefault(("" if domain == "ai.onnx" else domain, op_type), {})
            versions[since] = OpEntry(function, keywords, check, factory, traits, limits, parameters, infer)
            return function

        return register

    def operators(self) -> dict[tuple[str, str], int]:
        """The first opset that is implemented, by domain and operator."""
        return {key: min(versions) for key, versions in self._entries.items()}

    def spec(
        self, *, reentrant: bool = True, static_shapes: bool = False, precision: str | None = None
    ) -> ProviderSpec:
        """The spec to return from `splice_providers` or to give to `append_provider`."""
        return ProviderSpec(
            self._name,
            API_VERSION,
            self._itself,
            self.device,
            reentrant,
            static_shapes=static_shapes,
            precision=precision,
        )

    def find(self, node: Node, ctx: Context) -> OpEntry:
        """The entry for the node's form of its operator. Every node that the table claims has one; else KeyError."""
        entry = self._entry(node, ctx)
        if entry is None:
            raise KeyError(f"The table {self._name!r} has no entry for this form of {operator_name(node)}.")
        return entry

    def objection(self, node: Node, ctx: Context) -> str | None:
        """The reason to decline the node, or None if the table takes it."""
        entry = self._entry(node, ctx)
        if entry is None:
            versions = self._entries.get((node.domain, node.op_type))
            if not versions:
                return self._reason("operator", node, {})
            return self._reason("version", node, {"version": ctx.since_version(node), "since": min(versions)})
        if self._check and (reason := self._check(node, ctx)):
            return reason
        obstacle = imported("splice.operators.declines").first_obstacle(entry, node, ctx)
        if obstacle:
            kind, details = obstacle
            return self._reason(kind, node, details)
        return entry.check(node, ctx) if entry.check else None

    def claim(self, free: Sequence[Node], ctx: Context) -> Iterable[Claim | Decline]:
        """Claim each node by itself, or decline it with the table's objection."""
        for node in free:
            reason = self.objection(node, ctx)
            yield Decline(node, reason) if reason else Claim([node])

    def compile(self, partition: Partition, ctx: Context) -> Kernel:
        """A kernel that calls the nodes' functions one after another."""
        entries = [self.find(node, ctx) for node in partition.nodes]
        tape = imported("splice.operators.recording").record(partition, entries, ctx, self.device == HOST, self._widen)
        nodes = {str(node.name): node for node in partition.nodes}
        return self._kernel(tape, lambda node, attribute: ctx.body(nodes[node], attribute), ctx)

    def fingerprints(self) -> list[str]:
        """The table's `fingerprint`, if it has one."""
        return [] if self._fingerprint is None else [self._fingerprint]

    def save(self, kernel: Kernel) -> Any:
        """A kernel of `compile`'s as a plain value. None if a factory or a function was given a graph or a type."""
        return kernel.tape.saved() if isinstance(kernel, TapeKernel) else None

    def load(self, saved: Any, ctx: LoadContext) -> Kernel:
        """The kernel that was saved. Factories are called anew."""
        return self._kernel(Tape.restored(saved), ctx.body, ctx)

    def infer_outputs(self, node: Node, ctx: Context) -> Sequence[OutputType] | None:
        """What the operator's `infer` says of the node's outputs, or None if it has none."""
        entry = self._entry(node, ctx)
        return entry._infer(node, ctx) if entry and entry._infer else None

    def _itself(self) -> OpTable:
        """A spec's `create`. Unlike a lambda, it can be pickled."""
        return self

    def _kernel(self, tape: Tape, body: Callable[[str, str], Body], ctx: Context | LoadContext) -> Kernel:
        def entry(operator: Operator) -> OpEntry:
            found = self._entry_of(*operator)
            assert found
            return found

        return TapeKernel(tape, self._name, self.device, entry, body, counting=ctx.memory_limit is not None)

    def _entry(self, node: Node, ctx: Context) -> OpEntry | None:
        known = (node.domain, node.op_type) in self._entries
        return self._entry_of(node.domain, node.op_type, ctx.since_version(node)) if known else None

    def _entry_of(self, domain: str, op_type: str, version: int) -> OpEntry | None:
        versions = self._entries[domain, op_type]
        usable = [since for since in versions if since <= version]
        return versions[max(usable)] if usable else None

    def _reason(self, kind: str, node: Node, details: Mapping[str, Any]) -> str:
        template = (self._reasons or REASONS).get(kind, REASONS[kind])
        return template.format(operator=operator_name(node), op_type=node.op_type, **details)
