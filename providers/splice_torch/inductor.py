"""Run a program through torch.compile, as one graph with the sizes that the model leaves open as symbols."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from splice_torch import faults, staging, symbols
from splice_torch.program import Needs, Program
from splice_torch.settings import exclusive
from splice_torch.stages import Stages, Work, split
from splice_torch.weights import Group

MAX_VERSIONS = 32  # Of one graph. torch compiles apart for sizes of 0 and of 1, and for each side of a condition.
MAX_SHAPES = 4096  # Remembered as compiled for.

_numbers = count()


def compiled(program: Program, on_host: Sequence[bool], open_axes: Sequence[Sequence[int] | None], name: str) -> Work:
    """The program, with as much of it compiled as can be. `open_axes` has None for an input of unknown rank."""
    stages = split(program, Needs.EAGER)
    return _Compiled(program, stages, on_host, open_axes, name) if stages else program


class _Compiled:
    def __init__(
        self,
        program: Program,
        stages: Stages,
        on_host: Sequence[bool],
        open_axes: Sequence[Sequence[int] | None],
        name: str,
    ) -> None:
        self._program, self._stages, self._name = program, stages, name
        self._on_host, self._open_axes = on_host, open_axes
        head = stages.head
        read = {*head.outputs, *(slot for step in head.steps if not step.on_host for slot in step.reads)}
        read -= {slot for step in head.steps if step.on_host for slot in step.reads}
        self._weights = {
            slot: each for slot, each in head.constants.items() if slot in read and isinstance(each, Tensor | Group)
        }
        self._weight_list = [list(each) if isinstance(each, Group) else each for each in self._weights.values()]
        self._function: Callable[..., Any] | None = None
        self._served: set[Hashable] = set()
        self._failed = False

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        key = staging.signature(inputs, self._on_host)
        if key in self._served:
            try:
                return self._finish(inputs, self._run(inputs))
            except _NotCompiled:  # torch refuses compiled code while another thread is tracing.
                pass
        if self._failed:
            return self._program(inputs)
        try:
            with exclusive, torch._dynamo.config.patch(recompile_limit=MAX_VERSIONS):
                results = self._run(inputs)
        except _NotCompiled as failure:
            reason = str(failure)
        else:
            if len(self._served) >= MAX_SHAPES:
                self._served.clear()
            self._served.add(key)
            return self._finish(inputs, results)
        outputs = self._program(inputs)  # If this raises too, the feeds are at fault, and others may yet compile.
        self._failed = True
        message = f"torch.compile failed for the partition of {self._name}, so it runs eagerly. {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return outputs

    def _run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        try:
            if self._function is None:
                self._function = _graph_function(self._stages.head, list(self._weights), self._on_host)
            given = list(map(_argument, inputs, self._on_host, self._open_axes))
            return list(self._function(given, self._weight_list))
        except Exception as error:
            first_lines = " ".join(str(error).strip().split("\n")[:2])
            raise _NotCompiled(f"{type(error).__name__}: {first_lines:.600}") from None

    def _finish(self, inputs: Sequence[Tensor], results: list[Tensor]) -> list[Tensor]:
        count = len(self._stages.head.outputs)
        for flag in results[count:]:
            faults.note(flag)
        return self._stages.finish(inputs, results[:count])


class _NotCompiled(Exception):
    """torch.compile has failed, or its code has."""


def _argument(x: Tensor, on_host: bool, open_axes: Sequence[int] | None) -> Any:
    if on_host:
        return x.reshape(-1).tolist(), tuple(x.shape), x.dtype
    x = x.detach().contiguous()  # A new object, so that the caller's gets no marks.
    for axis in range(x.ndim) if open_axes is None else open_axes:
        torch._dynamo.maybe_mark_dynamic(x, axis)
    return x


def _graph_function(program: Program, weight_slots: Sequence[int], on_host: Sequence[bool]) -> Callable[..., Any]:
    """From the inputs and the weights, to the outputs and then a flag if a fault is possible.

    Dynamo is told not to look into it. It is traced by running it on stand-ins, so operators are ordinary Python.
    """
    steps = [step._replace(function=step.traced) for step in program.steps]
    constants = {slot: each for slot, each in program.constants.items() if slot not in weight_slots}
    traced = Program(program.device, constants, [*program.inputs, *weight_slots], steps, program.outputs)

    def partition(inputs: Sequence[Any], weights: Sequence[Any]) -> tuple[Tensor, ...]:
        given = [symbols.received(*x) if hosted else x for x, hosted in zip(inputs, on_host, strict=True)]
        token = symbols.tracing.set(True)
        try:
            outputs, flag = faults.noting(symbols.is_stand_in, traced, [*given, *weights])
        finally:
            symbols.tracing.reset(token)
        return tuple(outputs) if flag is None else (*outputs, flag)

    opaque = torch.compiler.allow_in_graph(partition)  # type: ignore[no-untyped-call]

    def graph(inputs: Sequence[Any], weights: Sequence[Any]) -> Any:
        return opaque(inputs, weights)

    # Dynamo keeps versions, and what it has learnt of sizes, by code and its name. Each partition needs its own.
    graph.__code__ = graph.__code__.replace(co_name=f"partition_{next(_numbers)}")
    return torch.compile(graph, fullgraph=True, options=_OPTIONS)


_OPTIONS: dict[str, Any] = {
    "eager_numerics.division_rounding": True,  # Or a quotient may be two steps off, and then be quantised otherwise.
    "size_asserts": False,
}
