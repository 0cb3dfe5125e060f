"""Calls wired together by slots, with each value on the side where it is needed."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from onnx_ir import Value
from torch import Tensor

import splice
from splice.errors import InvalidArgument, OutOfMemory, SpliceError, Unsupported
from splice_torch import faults
from splice_torch.calls import Call, label_of
from splice_torch.memory import CPU, exhausted, fetch, from_array
from splice_torch.staging import staged
from splice_torch.table import Kind
from splice_torch.types import HALVES, NIBBLES, TORCH_TYPES

Upload = Callable[[NDArray[Any], Hashable, Callable[[], Tensor]], Tensor]
"""From a constant, the name of one of its forms and a way to make that on the host, to the device's copy."""


class Side(enum.Enum):
    DEVICE = enum.auto()
    HOST = enum.auto()  # A tensor on the CPU.
    LIST = enum.auto()  # Flat, of Python numbers.


class Step(NamedTuple):
    label: str
    function: Callable[..., Any]
    reads: Sequence[int]
    writes: Sequence[int]
    frees: list[int]


@dataclass(frozen=True)
class Program:
    """A pure function of tensors."""

    device: torch.device
    slots: Sequence[Any]
    inputs: Sequence[int]
    steps: Sequence[Step]
    outputs: Sequence[int]
    repeatable: bool
    """Whether the inputs' shapes and the host's values fix all that the device is asked to do."""

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        slots, label = list(self.slots), ""
        for slot, tensor in zip(self.inputs, inputs, strict=True):
            slots[slot] = tensor
        try:
            for label, function, reads, writes, frees in self.steps:  # noqa: B007  The handler names the step.
                result = function(*[slots[slot] for slot in reads])
                if type(result) is tuple:
                    for slot, tensor in zip(writes, result[: len(writes)], strict=True):
                        slots[slot] = tensor
                else:
                    slots[writes[0]] = result
                for slot in frees:
                    slots[slot] = None
        except (RuntimeError, ValueError, IndexError, ZeroDivisionError, OverflowError, Unsupported) as error:
            slots = []
            if (translated := self._translated(error, label)) is None:
                raise
            raise translated from None
        return [slots[slot] for slot in self.outputs]

    def _translated(self, error: Exception, label: str) -> SpliceError | None:
        text = str(error).strip().split("\n")[0].rstrip(".")
        if isinstance(error, OutOfMemory):
            return OutOfMemory(f"Cannot run {label}: {error}")
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in text:
            return exhausted(self.device, error)
        if isinstance(error, torch.AcceleratorError) or any(word in text for word in ("CUDA", "cuDNN", "device")):
            return error if isinstance(error, SpliceError) else None
        if isinstance(error, NotImplementedError | Unsupported) or "not implemented for" in text:
            return Unsupported(f"{label}: {text}")
        return InvalidArgument(f"Cannot run {label}: {text}. Check the feeds' shapes and values.")


@dataclass
class Builder:
    device: torch.device
    ctx: splice.Context
    upload: Upload
    slots: list[Any] = field(default_factory=lambda: [None])
    steps: list[Step] = field(default_factory=list)
    places: dict[Value, dict[Side, int]] = field(default_factory=dict)
    measured: set[int] = field(default_factory=lambda: {0})
    """The slots that hold constants, or host values made of shapes and constants alone."""
    repeatable: bool = True
    unrounded: set[Value] = field(default_factory=set)
    """The results of widened calls. Those of a 16-bit type may be held in float32."""

    def program(
        self, inputs: Sequence[tuple[Value, Side]], calls: Sequence[Call], outputs: Sequence[tuple[Value, Side]]
    ) -> Program:
        given = [self._make(value, side) for value, side in inputs]
        wanted = {value for value, _ in outputs}
        for call in calls:
            self._add(call, wanted)
        results = [self._read_as(value, side, wide=False) for value, side in outputs]
        last_use = {slot: step for step in self.steps for slot in (*step.reads, *step.writes)}
        for slot in last_use.keys() - self.measured - set(results):
            last_use[slot].frees.append(slot)
        return Program(self.device, self.slots, given, self.steps, results, self.repeatable)

    def _side(self, side: Side) -> Side:
        return Side.DEVICE if side is Side.HOST and self.device == CPU else side

    def _make(self, value: Value, side: Side, content: Any = None) -> int:
        self.places.setdefault(value, {})[self._side(side)] = len(self.slots)
        return self._hold(content)

    def _hold(self, content: Any) -> int:
        self.slots.append(content)
        if content is not None:
            self.measured.add(len(self.slots) - 1)
        return len(self.slots) - 1

    def _add(self, call: Call, wanted: Container[Value]) -> None:
        traits = call.traits
        side = Side.HOST if call.on_host else Side.DEVICE
        arrays = [self.ctx.constant(value) if value else None for value in call.inputs]
        arranged = self._arranged(call, arrays) if traits.arrange else {}
        reads = []
        for i, (value, array) in enumerate(zip(call.inputs, arrays, strict=True)):
            if value is None or i in arranged:
                reads.append(self._hold(arranged.get(i)) if value else 0)
            elif array is not None and array.ndim == 0 and i in traits.literals:
                reads.append(self._hold(from_array(array).item()))
            elif traits.kind is Kind.MEASURE and value in self.places:
                reads.append(next(iter(self.places[value].values())))
            elif i in traits.sizes:
                reads.append(self._read(value, Side.LIST))
            else:
                reads.append(self._read_as(value, side, call.widened))
        read = [i for i, value in enumerate(call.node.outputs) if value.uses() or value in wanted]
        needed = max(read, default=0) + 1
        writes = [self._make(value, side) for value in call.node.outputs[:needed]]
        if call.widened:
            self.unrounded.update(call.node.outputs)
        function = call.function
        if (call.on_host or self.device == CPU) and not call.fused:
            function = self.ctx.metered(call.node, function)
        self._step(label_of(call.node), function, reads, writes, call.on_host)
        if traits.kind is Kind.MEASURE:
            self.measured.update(writes)
        if traits.kind is Kind.UNIQUE:
            self.repeatable = False

    def _arranged(self, call: Call, arrays: Sequence[NDArray[Any] | None]) -> dict[int, Tensor]:
        assert call.traits.arrange
        attributes = self.ctx.attributes(call.node)
        as_tensor = _as_wide_tensor if call.widened else from_array
        nibbles = [each.numpy() for each in NIBBLES]
        held = [each.astype("int8") if each is not None and each.dtype in nibbles else each for each in arrays]
        forms = call.traits.arrange([None if each is None else as_tensor(each) for each in held], attributes)
        name = (call.node.op_type, *map(id, arrays), repr(attributes), call.widened)
        return {
            i: self.upload(array, name, forms[i]) for i, array in enumerate(arrays) if i in forms and array is not None
        }

    def _step(
        self, label: str, function: Callable[..., Any], reads: list[int], writes: list[int], hosted: bool
    ) -> None:
        if hosted and self.measured.issuperset(reads):
            function = _remembering(function)
            self.measured.update(writes)
        self.steps.append(Step(label, function, reads, writes, []))

    def _read_as(self, value: Value, side: Side, wide: bool) -> int:
        """The slot that holds the value in its declared type, or if it is `wide` and has 16 bits, in float32."""
        declared = TORCH_TYPES.get(value.dtype) if value.dtype else None
        if declared not in HALVES or not (wide or value in self.unrounded):
            return self._read(value, side)
        if (array := self.ctx.constant(value)) is not None and self._side(side) is Side.DEVICE:
            return self._hold(self.upload(array, "float32", partial(_as_wide_tensor, array)))
        source, slot = self._read(value, side), self._hold(None)
        convert = partial(Tensor.to, dtype=torch.float32 if wide else declared)
        self._step(f"the use of {value.name!r}", convert, [source], [slot], side is Side.HOST)
        return slot

    def _read(self, value: Value, side: Side) -> int:
        side, places = self._side(side), self.places.get(value, {})
        if side in places:
            return places[side]
        if (array := self.ctx.constant(value)) is not None:
            if side is Side.DEVICE:
                return self._make(value, side, self.upload(array, None, partial(from_array, array)))
            return self._make(
                value, side, from_array(array.copy()) if side is Side.HOST else _listed(from_array(array))
            )
        function: Callable[..., Any]
        if side is Side.HOST:
            function, source = _fetched, places[Side.DEVICE]
            self.repeatable = False
        else:
            function = _listed if side is Side.LIST else partial(staged, device=self.device)
            source = self._read(value, Side.HOST)
        self._step(f"the use of {value.name!r}", function, [source], [self._make(value, side)], side is Side.LIST)
        return len(self.slots) - 1


def _as_wide_tensor(array: NDArray[Any]) -> Tensor:
    tensor = from_array(array)
    return tensor.float() if tensor.dtype in HALVES else tensor


def _listed(tensor: Tensor) -> list[Any]:
    return tensor.reshape(-1).tolist()


def _fetched(tensor: Tensor) -> Tensor:
    faults.raise_if_noted(faults.worst(faults.noted.get()[1]))
    return fetch(tensor)


def _remembering(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, called again only for other objects than last time. Equal shapes are one object."""
    last: tuple[tuple[Any, ...], Any] | None = None

    def remembered(*inputs: Any) -> Any:
        nonlocal last
        seen = last
        if seen is None or not all(map(operator.is_, inputs, seen[0])):
            last = seen = inputs, function(*inputs)
        return seen[1]

    return remembered
