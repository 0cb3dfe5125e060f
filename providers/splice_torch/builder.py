"""Wire calls into a program, with each value on the side and in the type that it is needed in."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch
from numpy.typing import NDArray
from onnx_ir import Value
from torch import Tensor

import splice
from splice_torch import faults, symbols
from splice_torch.calls import Call, label_of
from splice_torch.memory import CPU, fetch, from_array
from splice_torch.program import Needs, Program, Step
from splice_torch.staging import staged
from splice_torch.table import Kind, widened
from splice_torch.types import HALVES, NARROW_FLOATS, NIBBLES, declared_type
from splice_torch.weights import Weight, Weights, plain_weight

_NOTHING = 0  # The slot that stands for an input that is left out.


class Side(enum.Enum):
    DEVICE = enum.auto()
    HOST = enum.auto()  # A tensor on the CPU.
    LIST = enum.auto()  # Flat, of Python numbers.


@dataclass
class Builder:
    device: torch.device
    ctx: splice.Context
    weights: Weights
    one_side: bool
    """Whether the host's tensors are the device's too."""
    slots: count[int] = field(default_factory=lambda: count(_NOTHING + 1))
    constants: dict[int, Any] = field(default_factory=lambda: {_NOTHING: None})
    steps: list[Step] = field(default_factory=list)
    places: dict[Value, dict[Side, int]] = field(default_factory=dict)
    measured: set[int] = field(default_factory=lambda: {_NOTHING})
    """The slots that hold constants, or host values made of shapes and constants alone."""
    held: dict[Value, torch.dtype | None] = field(default_factory=dict)
    """The types of the values that may have another than they declare. None where it is not known which."""
    conversions: dict[tuple[int, torch.dtype], int] = field(default_factory=dict)

    def program(
        self, inputs: Sequence[tuple[Value, Side]], calls: Sequence[Call], outputs: Sequence[tuple[Value, Side]]
    ) -> Program:
        given = [self._make(value, side) for value, side in inputs]
        wanted = {*(value for value, _ in outputs), *(value for call in calls for value in call.values)}
        for call in calls:
            self._add(call, wanted)
        results = [self._read_as(value, side, None) for value, side in outputs]
        return Program(self.device, self.constants, given, self.steps, results)

    def _side(self, side: Side) -> Side:
        return Side.DEVICE if side is Side.HOST and self.one_side else side

    def _make(self, value: Value, side: Side, slot: int | None = None) -> int:
        slot = self.places.setdefault(value, {})[self._side(side)] = slot or next(self.slots)
        return slot

    def _hold(self, constant: Any) -> int:
        slot = next(self.slots)
        self.constants[slot] = constant.made(self.weights) if isinstance(constant, Weight) else constant
        self.measured.add(slot)
        return slot

    def _add(self, call: Call, wanted: Container[Value]) -> None:
        traits, side = call.traits, Side.HOST if call.on_host else Side.DEVICE
        inputs = self._arranged(call) if traits.arrange else call.inputs
        reads = [self._argument(call, i, each, side) for i, each in enumerate(inputs)]
        needed = max((i for i, value in enumerate(call.outputs) if value in wanted), default=0) + 1
        writes = [self._make(value, side) for value in call.outputs[:needed]]
        if call.floats in HALVES:
            self.held |= {value: call.floats for value in call.outputs if declared_type(value) in NARROW_FLOATS}
        elif call.floats:
            self.held |= {value: None for value in call.outputs if declared_type(value) in HALVES}
        function = call.function
        if traits.widen and not call.floats and declared_type(call.values[0]) in (*HALVES, None):
            function = widened(function)
        traced = symbols.on_sizes(call.operator, function, declared_type(call.outputs[0])) if call.on_host else function
        if (call.on_host or self.device == CPU) and not call.fused and self._needs_meter(call):
            function = self.ctx.metered(call.node, function)
        needs = {Kind.UNIQUE: Needs.EACH_TIME}.get(traits.kind, Needs.EAGER if traits.eager else Needs.NOTHING)
        self._step(Step(label_of(call.node), function, traced, reads, writes, call.on_host, needs))
        if traits.kind is Kind.MEASURE:
            self.measured.update(writes)

    def _needs_meter(self, call: Call) -> bool:
        """Without a memory limit, a meter only forestalls a result that dwarfs the inputs. It is as slow as a call."""
        if self.ctx.memory_limit is not None or call.traits.kind is Kind.GROW:
            return True
        sizes = [array.size for value in call.values if (array := self.ctx.constant(value)) is not None]
        with_numbers = call.traits.kind is Kind.CHEAP and sizes.count(1) == len(call.values) - 1
        return not with_numbers and not (call.on_host and call.traits.kind is Kind.MEASURE)

    def _argument(self, call: Call, position: int, value: Value | Weight | None, side: Side) -> int:
        traits = call.traits
        if not isinstance(value, Value):
            return _NOTHING if value is None else self._hold(value)
        if position in traits.literals and (array := self.ctx.constant(value)) is not None and array.ndim == 0:
            return self._hold(from_array(array).item())
        if traits.kind is Kind.MEASURE and self.ctx.constant(value) is None:
            return next(iter(self.places[value].values()))
        if position in traits.sizes:
            return self._read(value, Side.LIST)
        return self._read_as(value, side, torch.float32 if call.floats and position in traits.masks else call.floats)

    def _arranged(self, call: Call) -> list[Value | Weight | None]:
        """The call's inputs, with the better forms of its constants."""
        assert call.traits.arrange

        def converted(array: NDArray[Any]) -> Tensor:
            tensor = from_array(array.astype("int8") if array.dtype in [each.numpy() for each in NIBBLES] else array)
            return tensor.to(call.floats) if call.floats and tensor.dtype in NARROW_FLOATS else tensor

        def uploaded(make: Callable[[], Tensor]) -> Tensor:
            return make().to(self.device, copy=True)

        attributes = self.ctx.attributes(call.node)
        arrays = call.constants(self.ctx)
        forms = call.traits.arrange([None if each is None else converted(each) for each in arrays], attributes)
        name = call.operator, repr(attributes), call.floats
        return [
            Weight(arrays, (name, i), partial(uploaded, forms[i])) if i in forms and arrays[i] is not None else each
            for i, each in enumerate(call.inputs)
        ]

    def _step(self, step: Step) -> None:
        if step.on_host and self.measured.issuperset(step.reads):
            step = step._replace(function=_remembering(step.function))
            self.measured.update(step.writes)
        self.steps.append(step)

    def _read_as(self, value: Value, side: Side, floats: torch.dtype | None) -> int:
        """The slot that holds the value in its declared type, or if that is a float of up to 32 bits, in `floats`."""
        declared = declared_type(value)
        dtype = floats or declared
        if dtype is None or declared not in NARROW_FLOATS or dtype == self.held.get(value, declared):
            return self._read(value, side)
        if (array := self.ctx.constant(value)) is not None and self._side(side) is Side.DEVICE:
            return self._hold(plain_weight(array, self.device, dtype))
        source = self._read(value, side)
        if (source, dtype) not in self.conversions:
            slot = self.conversions[source, dtype] = next(self.slots)
            convert, on_host = partial(Tensor.to, dtype=dtype), side is Side.HOST
            traced = symbols.on_sizes("Cast", convert, dtype) if on_host else convert
            self._step(Step(_use_of(value), convert, traced, [source], [slot], on_host))
        return self.conversions[source, dtype]

    def _read(self, value: Value, side: Side) -> int:
        side, places = self._side(side), self.places.get(value, {})
        if side in places:
            return places[side]
        if (array := self.ctx.constant(value)) is not None:
            return self._make(value, side, self._hold(self._constant(array, side)))
        label, source = _use_of(value), self._read(value, Side.DEVICE if side is Side.HOST else Side.HOST)
        wires = [source], [self._make(value, side)]
        if side is Side.HOST:
            self._step(Step(label, _fetched, _fetched, *wires, needs=Needs.EACH_TIME))
        elif side is Side.LIST:
            self._step(Step(label, _listed, symbols.listed, *wires, on_host=True))
        else:
            upload, traced = (partial(each, device=self.device) for each in (staged, symbols.staged))
            self._step(Step(label, upload, traced, *wires))
        return self.places[value][side]

    def _constant(self, array: NDArray[Any], side: Side) -> Any:
        if side is Side.DEVICE:
            return plain_weight(array, self.device, None)
        return from_array(array.copy()) if side is Side.HOST else _listed(from_array(array))


def _use_of(value: Value) -> str:
    return f"the use of {value.name!r}"


def _listed(tensor: Tensor) -> list[Any]:
    return tensor.tolist() if tensor.ndim == 1 else tensor.reshape(-1).tolist()


def _fetched(tensor: Tensor) -> Tensor:
    faults.raise_if_noted(faults.worst(faults.flags()))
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
