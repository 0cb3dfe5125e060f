"""Steps wired together by slots, as one straight Python function."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from traceback import walk_tb
from typing import Any, NamedTuple

import torch
from torch import Tensor

from splice.errors import InvalidArgument, OutOfMemory, SpliceError, Unsupported
from splice_torch.memory import exhausted

_FIRST_STEP_LINE = 3


class Needs(enum.IntEnum):
    """What a step asks of the way in which it is run. Each level rules out more."""

    NOTHING = enum.auto()
    EAGER = enum.auto()  # torch.compile cannot take it.
    EACH_TIME = enum.auto()  # It waits for the device, or is random, so neither can a CUDA graph.


class Step(NamedTuple):
    label: str
    function: Callable[..., Any]
    """It gives one result, or a tuple of at least as many as the step writes."""
    traced: Callable[..., Any]
    """The same for torch.compile, where tensors have no values and sizes are symbols."""
    reads: Sequence[int]
    writes: Sequence[int]
    on_host: bool = False
    needs: Needs = Needs.NOTHING


class Program:
    """A pure function of tensors."""

    def __init__(
        self,
        device: torch.device,
        constants: Mapping[int, Any],
        inputs: Sequence[int],
        steps: Sequence[Step],
        outputs: Sequence[int],
    ) -> None:
        self.device, self.inputs, self.steps, self.outputs = device, inputs, steps, outputs
        read = {*outputs, *(slot for step in steps for slot in step.reads)}
        self.constants = {slot: constant for slot, constant in constants.items() if slot in read}
        """By slot. The others hold inputs, or what steps write."""
        self._function: Callable[[Sequence[Any]], list[Any]] | None = None

    @property
    def repeatable(self) -> bool:
        """Whether the inputs' shapes and the host's values fix all that the device is asked to do."""
        return all(step.needs < Needs.EACH_TIME for step in self.steps)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        function = self._function = self._function or self._written_out()
        try:
            return function(inputs)
        except (RuntimeError, ValueError, IndexError, ZeroDivisionError, OverflowError, Unsupported) as error:
            lines = [line for frame, line in walk_tb(error.__traceback__) if frame.f_code is function.__code__]
            step = lines[0] - _FIRST_STEP_LINE if lines else -1
            if step < 0 or (translated := self._translated(error, self.steps[step].label)) is None:
                raise
            error.__traceback__ = None  # Its frames hold the run's tensors.
            raise translated from None

    def _written_out(self) -> Callable[[Sequence[Any]], list[Any]]:
        """The function, with a line for each step. Its source is made of numbers alone, and holds no model's text."""

        def listed(slots: Sequence[int]) -> str:
            return "".join(f"v{slot}, " for slot in slots)

        last_use = {slot: i for i, step in enumerate(self.steps) for slot in (*step.reads, *step.writes)}
        freed: list[list[int]] = [[] for _ in self.steps]
        for slot in last_use.keys() - self.constants.keys() - set(self.outputs):
            freed[last_use[slot]].append(slot)
        lines = ["def program(inputs):", f"    [{listed(self.inputs)}] = inputs"]
        for i, step in enumerate(self.steps):
            call, first = f"f{i}({listed(step.reads)})", f"v{step.writes[0]}"
            line = f"{listed(step.writes)}*_ = {call}; del _"
            if len(step.writes) == 1:
                line = f"{first} = {first}[0] if type({first} := {call}) is tuple else {first}"
            lines.append(f"    {line}; del {listed(freed[i])}" if freed[i] else f"    {line}")
        lines.append(f"    return [{listed(self.outputs)}]")
        names = {f"v{slot}": constant for slot, constant in self.constants.items()}
        names |= {f"f{i}": step.function for i, step in enumerate(self.steps)}
        exec(compile("\n".join(lines), "<partition>", "exec"), names)
        return names.pop("program")  # Left there, it would make a cycle that keeps the weights.

    def _translated(self, error: Exception, label: str) -> SpliceError | None:
        text = str(error).strip().split("\n")[0].rstrip(".")
        if isinstance(error, OutOfMemory):
            return OutOfMemory(f"Cannot run {label}: {error}")
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in text:
            return exhausted(self.device, error)
        if isinstance(error, NotImplementedError | Unsupported) or "not implemented for" in text:
            return Unsupported(f"{label}: {text}")
        if isinstance(error, torch.AcceleratorError) or any(word in text for word in ("CUDA", "cuDNN", "device")):
            return error if isinstance(error, SpliceError) else None
        return InvalidArgument(f"Cannot run {label}: {text}. Check the feeds' shapes and values.")
