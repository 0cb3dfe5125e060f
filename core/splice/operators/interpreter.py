"""The kernel of an `OpTable`: it runs a partition by calling one function for each node."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from onnx_ir import AttributeType, Node, Value

from splice.contract import HOST, Body, Context, Device, Kernel, Partition, Repetition
from splice.errors import InvalidArgument, InvalidModel, OutOfMemory, ProviderError, SpliceError, Unsupported
from splice.operators.entry import OpEntry
from splice.operators.halves import HALVES, widened_nodes
from splice.runtime.mapped import reading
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
    provider: str, device: Device, partition: Partition, entries: Sequence[OpEntry], ctx: Context, widen: bool
) -> Kernel:
    """The kernel for a partition, given the entry of each of its nodes. `OpTable` says what `widen` means."""
    on_host = device == HOST
    widened = widened_nodes(partition.nodes, ctx) if widen else set()
    tape = _Tape(partition.inputs, widened, device, ctx)
    for node, entry in zip(partition.nodes, entries, strict=True):
        reads = [tape.read(value, node in widened) for value in ctx.inputs(node)]
        writes = [tape.write(value) for value in node.outputs]
        computed = node.outputs[: entry._limits.max_outputs]
        needed = max((i + 1 for i, value in enumerate(computed) if value.name), default=0)
        function = _bound(entry, node, ctx)
        bodies = {name: ctx.body(node, name) for name, a in node.attributes.items() if a.type == AttributeType.GRAPH}
        if bodies:
            function = partial(_with_bodies, function, len(reads), bodies, device)
            reads += [tape.read(value) for body in bodies.values() for value in body.captures]
        if on_host:
            function = ctx.metered(node, function)
        tape.calls.append(_Call(node_text(node), function, reads, writes[:needed], []))
    outputs = [tape.read(value) for value in partition.outputs]
    last_use = {slot: call for call in tape.calls for slot in (*call.reads, *call.writes)}
    for slot in last_use.keys() - {_ABSENT, *outputs}:
        last_use[slot].frees.append(slot)
    for slot, value in enumerate(partition.inputs, 1):
        if slot not in last_use and slot not in outputs and value.dtype in HALVES and ctx.constant(value) is not None:
            ctx.bake(value, copy=False)  # Only its widened copy is read.
    return partial(_run, provider, on_host, tape.calls, tape.contents[len(partition.inputs) + 1 :], outputs)


class _Tape:
    """The calls so far, and the slots that they read and write."""

    def __init__(self, inputs: Sequence[Value], widened: Container[Node], device: Device, ctx: Context) -> None:
        self.calls: list[_Call] = []
        self.contents: list[Any] = [None]
        """What each slot holds before a run."""
        self._widened, self._device, self._ctx = widened, device, ctx
        self._slots: dict[Value, int] = {}
        self._converted: dict[tuple[Value, bool], int] = {}
        for value in inputs:
            self.write(value)

    def write(self, value: Value, content: Any = None) -> int:
        self._slots[value] = self._new_slot(content)
        return self._slots[value]

    def read(self, value: Value | None, wide: bool = False) -> int:
        """The slot that holds the value in its declared type, or if it is `wide` and has 16 bits, in float32."""
        if value is None:
            return _ABSENT
        if value not in self._slots:  # An older opset's attribute.
            self.write(value, self._device.upload(self._ctx.bake(value)))
        if value.dtype not in HALVES or not (wide or value.producer() in self._widened):
            return self._slots[value]
        if (value, wide) not in self._converted:
            self._converted[value, wide] = self._convert(value, np.dtype(np.float32) if wide else value.dtype.numpy())
        return self._converted[value, wide]

    def _convert(self, value: Value, dtype: np.dtype[Any]) -> int:
        if (constant := self._ctx.constant(value)) is not None:
            with reading(constant):
                converted = constant.astype(dtype)
            converted.flags.writeable = False
            return self._new_slot(converted)
        slot, function = self._new_slot(None), partial(np.asarray, dtype=dtype)
        self.calls.append(_Call(f"the use of {value.name!r}", function, [self._slots[value]], [slot], []))
        return slot

    def _new_slot(self, content: Any) -> int:
        self.contents.append(content)
        return len(self.contents) - 1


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

    def repeat(self, inputs: Sequence[Any], how: Repetition, limit: int) -> tuple[int, Sequence[Any]]:
        return self.body.repeat([*inputs, *self.captured], how, limit)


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
        if type(result) is np.ndarray and len(call.writes) == 1:  # The usual case, which a small model feels.
            slots[call.writes[0]] = result
        else:
            _store(call, result if isinstance(result, tuple) else (result,), slots, on_host)
        for slot in call.frees:
            slots[slot] = None
    return [slots[slot] for slot in outputs]


def _store(call: _Call, results: Sequence[Any], slots: list[Any], on_host: bool) -> None:
    if len(results) < len(call.writes):
        raise Unsupported(f"{call.node} has {len(call.writes)} outputs, and only {len(results)} are implemented")
    for slot, value in zip(call.writes, results, strict=False):
        slots[slot] = np.asarray(value) if on_host and isinstance(value, np.generic) else value
