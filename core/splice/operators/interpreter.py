"""The kernel of an `OpTable`: it runs a partition by calling one function for each node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from onnx_ir import AttributeType, Node, Value

from splice.contract import HOST, Body, Context, Device, Kernel, Partition
from splice.errors import InvalidArgument, InvalidModel, OutOfMemory, ProviderError, SpliceError, Unsupported
from splice.operators.entry import OpEntry
from splice.system.wording import memory_text, node_text

_ABSENT = 0  # The slot that holds None, for inputs that are left out.


@dataclass(frozen=True)
class _Call:
    node: str
    function: Callable[..., Any]
    reads: list[int]
    writes: list[int]
    frees: list[int]


def interpreter(
    provider: str, device: Device, partition: Partition, entries: Sequence[OpEntry], ctx: Context
) -> Kernel:
    """The kernel for a partition, given the entry of each of its nodes."""
    on_host = device == HOST
    slots: dict[Value | None, int] = {None: _ABSENT}
    slots.update((value, i + 1) for i, value in enumerate(partition.inputs))
    preset: dict[int, Any] = {}
    calls = []
    for node, entry in zip(partition.nodes, entries, strict=True):
        inputs = ctx.inputs(node)
        for value in inputs:
            if value is not None and value not in slots:  # An older opset's attribute.
                slots[value] = len(slots)
                preset[slots[value]] = device.upload(ctx.bake(value))
        reads = [slots[value] for value in inputs]
        writes = [slots.setdefault(value, len(slots)) for value in node.outputs]
        computed = node.outputs[: entry._limits.max_outputs]
        needed = max((i + 1 for i, value in enumerate(computed) if value.name), default=0)
        function = _bound(entry, node, ctx)
        bodies = {name: ctx.body(node, name) for name, a in node.attributes.items() if a.type == AttributeType.GRAPH}
        if bodies:
            function = partial(_with_bodies, function, len(reads), bodies, device)
            reads += [slots[value] for body in bodies.values() for value in body.captures]
        if on_host:
            function = ctx.metered(node, function)
        calls.append(_Call(node_text(node), function, reads, writes[:needed], []))
    outputs = [slots[value] for value in partition.outputs]
    last_use = {slot: call for call in calls for slot in (*call.reads, *call.writes)}
    for slot in last_use.keys() - {_ABSENT, *outputs}:
        last_use[slot].frees.append(slot)
    blank = [preset.get(slot) for slot in range(len(partition.inputs) + 1, len(slots))]
    return partial(_run, provider, on_host, calls, blank, outputs)


def _bound(entry: OpEntry, node: Node, ctx: Context) -> Callable[..., Any]:
    try:
        return entry.bind(node, ctx)
    except InvalidArgument as error:
        raise InvalidModel(f"The model's {node_text(node)} is malformed: {error}") from None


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
