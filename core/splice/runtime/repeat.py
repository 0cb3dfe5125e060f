"""Have a body's kernel make many trips of a loop at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from splice.contract import HOST, Repetition
from splice.runtime import budget
from splice.runtime.members import blaming
from splice.runtime.runner import Runner
from splice.runtime.supervision import supervision

_NO_TRIPS: tuple[int, Sequence[Any]] = 0, ()


def repeat(
    runner: Runner, names: Sequence[str], inputs: Sequence[Any], how: Repetition, limit: int
) -> tuple[int, Sequence[Any]]:
    """`splice.Body.repeat`, for a plan whose inputs have these names."""
    watch = supervision.get()
    if len(runner.computes) != 1 or (watch and watch.run_step):  # A profile wants to see each step.
        return _NO_TRIPS
    (compute,), outputs = runner.computes, runner.plan.outputs
    partition, member = compute.partition, compute.member
    if member.device != HOST or not hasattr(compute.kernel, "repeat"):
        return _NO_TRIPS
    given = {**runner.plan.constants, **dict(zip(names, inputs, strict=True))}
    reads, writes = ({name: i for i, name in enumerate(each)} for each in (partition.inputs, partition.outputs))
    if not _rest_is_steady(names, outputs, writes, given, how):
        return _NO_TRIPS
    own = Repetition(
        carried=tuple(
            (reads[names[i]], writes[outputs[o]]) for i, o in how.carried if names[i] in reads and outputs[o] in writes
        ),
        counter=None if how.counter is None else reads.get(names[how.counter]),
        condition=None if how.condition is None else writes.get(outputs[how.condition]),
        scanned=tuple(reads[names[i]] for i in how.scanned if names[i] in reads),
        stacked=tuple(writes[outputs[o]] for o in how.stacked if outputs[o] in writes),
    )
    if own.condition in own.stacked:
        return _NO_TRIPS
    if watch:
        watch.check()
    arguments = [None if name in partition.baked else given[name] for name in partition.inputs]
    with blaming(member.name, "running", partition.node_names()), member.turn or nullcontext():
        trips, made = compute.kernel.repeat(arguments, own, limit)
    if not trips:
        return _NO_TRIPS
    budget.count(compute.checked(made))

    def result(position: int, name: str) -> Any:
        if name not in writes:
            return np.broadcast_to(given[name], (trips, *given[name].shape)) if position in how.stacked else given[name]
        last_only = writes[name] in own.stacked and position not in how.stacked
        return made[writes[name]][-1, ...] if last_only else made[writes[name]]

    return trips, [result(position, name) for position, name in enumerate(outputs)]


def _rest_is_steady(
    names: Sequence[str], outputs: Sequence[str], made: Mapping[str, int], given: Mapping[str, Any], how: Repetition
) -> bool:
    """Whether each output that the kernel does not make, an input or a constant, is the same in all trips."""
    varying = {names[i] for i in (*how.scanned, how.counter) if i is not None}
    for i, o in how.carried:
        if outputs[o] in made:
            varying.add(names[i])
        elif not _is_same(given[names[i]], given[outputs[o]]):
            return False
    passed = [name for name in outputs if name not in made]
    if not varying.isdisjoint(passed) or not all(isinstance(given[name], np.ndarray) for name in passed):
        return False
    return how.condition is None or outputs[how.condition] in made or bool(given[outputs[how.condition]].all())


def _is_same(a: Any, b: Any) -> bool:
    if not isinstance(a, np.ndarray) or not isinstance(b, np.ndarray):
        return False
    return a is b or (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())
