"""The table of a provider's operators: one plain function for each."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from onnx_ir import Node

from splice.contract import API_VERSION, HOST, Claim, Context, Decline, Device, Kernel, Partition, ProviderSpec
from splice.errors import InvalidArgument
from splice.operators.declines import REASONS, first_obstacle
from splice.operators.entry import Check, Limits, read_signature
from splice.operators.entry import OpEntry as OpEntry
from splice.operators.inferred import Infer, OutputType
from splice.operators.interpreter import interpreter
from splice.system.wording import listed, operator_name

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
    """

    # Released pickles lack these, and get them from the class.
    _check: Check | None = None
    _reasons: Mapping[str, str] | None = None
    _supplied: Collection[str] = ()
    _widen = False

    def __init__(
        self,
        name: str,
        *,
        device: Device = HOST,
        check: Check | None = None,
        reasons: Mapping[str, str] | None = None,
        supplied: Collection[str] = (),
        widen: bool = False,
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

    def spec(self, *, reentrant: bool = True) -> ProviderSpec:
        """The spec to return from `splice_providers` or to give to `append_provider`."""
        return ProviderSpec(self._name, API_VERSION, self._itself, self.device, reentrant)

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
        obstacle = first_obstacle(entry, node, ctx)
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
        return interpreter(self._name, self.device, partition, entries, ctx, self._widen)

    def infer_outputs(self, node: Node, ctx: Context) -> Sequence[OutputType] | None:
        """What the operator's `infer` says of the node's outputs, or None if it has none."""
        entry = self._entry(node, ctx)
        return entry._infer(node, ctx) if entry and entry._infer else None

    def _itself(self) -> OpTable:
        """A spec's `create`. Unlike a lambda, it can be pickled."""
        return self

    def _entry(self, node: Node, ctx: Context) -> OpEntry | None:
        versions = self._entries.get((node.domain, node.op_type))
        if not versions:
            return None
        version = ctx.since_version(node)
        usable = [since for since in versions if since <= version]
        return versions[max(usable)] if usable else None

    def _reason(self, kind: str, node: Node, details: Mapping[str, Any]) -> str:
        template = (self._reasons or REASONS).get(kind, REASONS[kind])
        return template.format(operator=operator_name(node), op_type=node.op_type, **details)
