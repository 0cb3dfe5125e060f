"""Write a partition down as the tape that an `OpTable`'s kernel runs."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
from onnx_ir import AttributeType, Node, Value

from splice.contract import Context, Partition
from splice.operators.entry import OpEntry
from splice.operators.growth import meter_of
from splice.operators.halves import HALVES, widened_nodes
from splice.operators.tape import Call, Tape
from splice.runtime.mapped import reading
from splice.system.wording import node_text

_ABSENT = 0  # The slot that holds None, for inputs that are left out.
_PLAIN_ATTRIBUTES = {AttributeType[kind + s] for kind in ("FLOAT", "INT", "STRING", "TENSOR") for s in ("", "S")}


def record(partition: Partition, entries: Sequence[OpEntry], ctx: Context, on_host: bool, widen: bool) -> Tape:
    """The tape of a partition, given the entry of each of its nodes. `OpTable` says what `widen` means."""
    widened = widened_nodes(partition.nodes, ctx) if widen else set()
    tape, is_plain = _Recorder(partition.inputs, widened, ctx), True
    for node, entry in zip(partition.nodes, entries, strict=True):
        reads = [tape.read(value, node in widened) for value in ctx.inputs(node)]
        writes = [tape.write(value) for value in node.outputs]
        computed = node.outputs[: entry._limits.max_outputs]
        needed = max((i + 1 for i, value in enumerate(computed) if value.name), default=0)
        bodies = [name for name, each in node.attributes.items() if each.type == AttributeType.GRAPH]
        keywords = entry.attributes(node, ctx)
        if not entry.factory:  # Each call gets them as `Body`.
            keywords = {name: value for name, value in keywords.items() if name not in bodies}
        is_plain &= all(each.type in _PLAIN_ATTRIBUTES for name, each in node.attributes.items() if name in keywords)
        reads += [tape.read(value) for name in bodies for value in ctx.body(node, name).captures]
        operator, meter = (node.domain, node.op_type, ctx.since_version(node)), meter_of(node, ctx) if on_host else None
        tape.calls.append(
            Call(node_text(node), str(node.name), operator, keywords, bodies, meter, reads, writes[:needed], [])
        )
    outputs = [tape.read(value) for value in partition.outputs]
    last_use = {slot: call for call in tape.calls for slot in (*call.reads, *call.writes)}
    for slot in last_use.keys() - {_ABSENT, *outputs}:
        last_use[slot].frees.append(slot)
    for slot, value in enumerate(partition.inputs, 1):
        if slot not in last_use and slot not in outputs and value.dtype in HALVES and ctx.constant(value) is not None:
            ctx.bake(value, copy=False)  # Only its widened copy is read.
    return Tape(tape.calls, tape.contents[len(partition.inputs) + 1 :], outputs, is_plain)


class _Recorder:
    """The calls so far, and the slots that they read and write."""

    def __init__(self, inputs: Sequence[Value], widened: Container[Node], ctx: Context) -> None:
        self.calls: list[Call] = []
        self.contents: list[Any] = [None]
        """What each slot holds before a run."""
        self._widened, self._ctx = widened, ctx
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
            self.write(value, self._ctx.bake(value))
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
        slot, text = self._new_slot(None), f"the use of {value.name!r}"
        self.calls.append(Call(text, "", None, {"dtype": dtype}, (), None, [self._slots[value]], [slot], []))
        return slot

    def _new_slot(self, content: Any) -> int:
        self.contents.append(content)
        return len(self.contents) - 1
