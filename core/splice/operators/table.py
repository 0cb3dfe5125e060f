"""The short way to write a provider: one plain function per operator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from onnx_ir import Node, Value

from splice.contract import API_VERSION, HOST, Body, Claim, Context, Decline, Device, Kernel, Partition, ProviderSpec
from splice.errors import InvalidArgument, InvalidModel, OutOfMemory, ProviderError, SpliceError, Unsupported
from splice.operators.schemas import schema_defaults
from splice.system.wording import memory_text, node_text, operator_name

Function = TypeVar("Function", bound=Callable[..., Any])
Check = Callable[[Node, Context], str | None]
_ANY = "**"  # Among a function's keywords if it takes any.


@dataclass(frozen=True)
class _Entry:
    function: Callable[..., Any]
    keywords: frozenset[str]
    check: Check | None
    factory: bool


class OpTable:
    """A provider made of functions. Each takes a node's inputs by position and its attributes by keyword.

    Inputs come in the newest opset's form, with None for one left out. A function returns a tensor, or a
    tuple of them for several outputs. It gets the attributes that it names, with the schema's defaults filled
    in; a node that sets another attribute to anything but its default is declined. A function that names the
    keyword `num_outputs` is told how many outputs the node has. A graph attribute arrives as a `Body` that
    needs no captures.
    """

    def __init__(self, name: str, *, device: Device = HOST) -> None:
        self._name = name
        self.device = device
        self._entries: dict[tuple[str, str], dict[int, _Entry]] = {}

    def op(
        self, op_type: str, *, domain: str = "", since: int = 1, check: Check | None = None, factory: bool = False
    ) -> Callable[[Function], Function]:
        """Register a function for the operator's forms from opset `since` until the next one registered.

        `check` may return a reason to decline a node. A `factory` is called once per node, with the attributes
        alone, and returns the function of the inputs.
        """

        def register(function: Function) -> Function:
            versions = self._entries.setdefault(("" if domain == "ai.onnx" else domain, op_type), {})
            versions[since] = _Entry(function, _keywords(function), check, factory)
            return function

        return register

    def operators(self) -> dict[tuple[str, str], int]:
        """The first opset that is implemented, by domain and operator."""
        return {key: min(versions) for key, versions in self._entries.items()}

    def spec(self, *, reentrant: bool = True) -> ProviderSpec:
        """The spec to return from `splice_providers` or to give to `append_provider`."""
        return ProviderSpec(self._name, API_VERSION, self._itself, self.device, reentrant)

    def claim(self, free: Sequence[Node], ctx: Context) -> Iterable[Claim | Decline]:
        for node in free:
            reason = self._objection(node, ctx)
            yield Decline(node, reason) if reason else Claim([node])

    def compile(self, partition: Partition, ctx: Context) -> Kernel:
        slots: dict[Value | None, int] = {None: 0}
        slots.update((value, i + 1) for i, value in enumerate(partition.inputs))
        preset: dict[int, Any] = {}
        calls = []
        for node in partition.nodes:
            for value in ctx.inputs(node):
                if value is not None and value not in slots:  # An older opset's attribute.
                    slots[value] = len(slots)
                    preset[slots[value]] = self.device.upload(ctx.bake(value))
            reads = [slots[value] for value in ctx.inputs(node)]
            writes = [slots.setdefault(value, len(slots)) for value in node.outputs]
            needed = max((i + 1 for i, value in enumerate(node.outputs) if value.name), default=0)
            function = self._bind(node, ctx)
            if bodies := {name: ctx.body(node, name) for name, a in node.attributes.items() if a.type == a.type.GRAPH}:
                function = partial(_with_bodies, function, len(reads), bodies, self.device)
                reads += [slots[value] for body in bodies.values() for value in body.captures]
            if self.device == HOST:
                function = ctx.metered(node, function)
            calls.append(_Call(node_text(node), function, reads, writes[:needed], []))
        outputs = [slots[value] for value in partition.outputs]
        last_use = {slot: call for call in calls for slot in (*call.reads, *call.writes)}
        for slot in last_use.keys() - {0, *outputs}:
            last_use[slot].frees.append(slot)
        blank = [preset.get(slot) for slot in range(len(partition.inputs) + 1, len(slots))]
        return partial(_run, self._name, self.device == HOST, calls, blank, outputs)

    def _itself(self) -> OpTable:
        """Unlike a lambda, it can be pickled."""
        return self

    def _entry(self, node: Node, ctx: Context) -> _Entry | None:
        versions = self._entries.get((node.domain, node.op_type), {})
        usable = [since for since in versions if since <= ctx.since_version(node)]
        return versions[max(usable)] if usable else None

    def _objection(self, node: Node, ctx: Context) -> str | None:
        entry = self._entry(node, ctx)
        if entry is None:
            known = (node.domain, node.op_type) in self._entries
            return f"{operator_name(node)} is not implemented" + known * f" in its opset-{ctx.since_version(node)} form"
        if _ANY not in entry.keywords:
            attributes = ctx.attributes(node)
            for name in node.attributes.keys() & attributes.keys() - entry.keywords:
                if not np.array_equal(attributes[name], _default(node, name, ctx)):
                    return f"its attribute {name!r} is not implemented"
        return entry.check(node, ctx) if entry.check else None

    def _bind(self, node: Node, ctx: Context) -> Callable[..., Any]:
        entry = self._entry(node, ctx)
        assert entry is not None
        attributes = dict(ctx.attributes(node))
        if "num_outputs" in entry.keywords:
            attributes.setdefault("num_outputs", len(node.outputs))
        if _ANY not in entry.keywords:
            attributes = {name: value for name, value in attributes.items() if name in entry.keywords}
        if not entry.factory:
            return partial(entry.function, **attributes)
        try:
            return entry.function(**attributes)
        except InvalidArgument as error:
            raise InvalidModel(f"The model's {node_text(node)} is malformed: {error}") from None


def _keywords(function: Callable[..., Any]) -> frozenset[str]:
    if isinstance(function, np.ufunc):
        return frozenset()
    parameters = inspect.signature(function).parameters.values()
    return frozenset(_ANY if each.kind is each.VAR_KEYWORD else each.name for each in parameters)


def _default(node: Node, name: str, ctx: Context) -> Any:
    return schema_defaults(node.domain, node.op_type, ctx.since_version(node)).get(name)


@dataclass(frozen=True)
class _Closure:
    """A Body whose captures are already given."""

    body: Body
    captured: Sequence[Any]
    captures: Sequence[Value] = ()

    @property
    def outputs(self) -> Sequence[Value]:
        return self.body.outputs

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return self.body([*inputs, *self.captured])


def _with_bodies(
    function: Callable[..., Any], count: int, bodies: dict[str, Body], device: Device, *inputs: Any
) -> Any:
    captured = map(device.download, inputs[count:])
    closures = {name: _Closure(body, [next(captured) for _ in body.captures]) for name, body in bodies.items()}
    return function(*inputs[:count], **closures)


@dataclass(frozen=True)
class _Call:
    node: str
    function: Callable[..., Any]
    reads: list[int]
    writes: list[int]
    frees: list[int]


def _run(
    provider: str, on_host: bool, calls: list[_Call], blank: list[Any], outputs: list[int], inputs: Sequence[Any]
) -> list[Any]:
    slots = [None, *inputs, *blank]
    for call in calls:
        try:
            result = call.function(*[slots[slot] for slot in call.reads])
        except Unsupported as error:
            raise Unsupported(f"{call.node}: {error}") from error
        except MemoryError as error:
            slots = []  # The traceback would keep the tensors.
            raise OutOfMemory(f"Cannot run {call.node}: {memory_text(error)}") from None
        except InvalidArgument as error:
            raise InvalidArgument(f"Cannot run {call.node}: {error}") from None
        except SpliceError:
            raise
        except Exception as error:
            raise ProviderError(
                f"Provider {provider!r} failed at {call.node}: {type(error).__name__}: {error}"
            ) from error
        results = result if isinstance(result, tuple) else (result,)
        if len(results) < len(call.writes):
            raise Unsupported(f"{call.node} has {len(call.writes)} outputs, and only {len(results)} are implemented")
        for slot, value in zip(call.writes, results, strict=False):
            slots[slot] = np.asarray(value) if on_host and isinstance(value, np.generic) else value
        for slot in call.frees:
            slots[slot] = None
    return [slots[slot] for slot in outputs]
