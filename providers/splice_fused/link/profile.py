"""Time a program step by step."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from splice import Timing
from splice_fused import primitives as p
from splice_fused.generate.branches import When
from splice_fused.generate.decoding import JoinChunks
from splice_fused.layout.schedule import Step
from splice_fused.layout.views import View
from splice_fused.layout.work import multiplications
from splice_fused.run.program import Setup
from splice_fused.sizes import Shape, hint


def time_steps(steps: Sequence[Step], setup: Setup, call: Callable[[Setup], int]) -> list[Timing]:
    """A timing for each step. `call` runs a range of the table on one run's arrays; its own cost is taken off."""
    start, end = setup.job[:2].tolist()

    def timed(first: int, last: int) -> float:
        part = replace(setup, job=np.concatenate([[first, last], setup.job[2:]]))
        before = time.perf_counter()
        call(part)
        return time.perf_counter() - before

    idle = min(timed(start, start) for _ in range(5))
    starts = [start + offset for offset in setup.program.listing.nodes]
    seconds = [timed(first, last) for first, last in pairwise([*starts, end])]
    busy = [(step, each) for step, each in zip(steps, seconds, strict=True) if hint(step.tasks)]
    # The steps before a primitive's last prepare its operands.
    main = {step.primitive: step for step, _ in busy if not isinstance(step.routine, JoinChunks)}
    return [_timing(step, main[step.primitive] is step, max(each - idle, 0)) for step, each in busy]


def _timing(step: Step, main: bool, seconds: float) -> Timing:
    """A step's name, time and work. Only the `main` step of a primitive is credited with its work."""
    op = step.primitive
    routine = step.arguments[0] if isinstance(step.routine, When) else step.routine
    name = f"{type(routine).__name__} {getattr(routine, 'kind', '')}".strip()
    if op is None:
        return Timing("Copy", [], seconds)
    nodes = list(dict.fromkeys([op.node, *op.merged]))
    if not main:
        return Timing(f"{name} for {type(op).__name__}", nodes, seconds)
    shapes = ", ".join(_text(tensor.shape) for tensor in op.inputs[:2]) or _text(op.output.shape)
    return Timing(f"{name} {shapes}", nodes, seconds, 2 * hint(multiplications(op)), _bytes_moved(op, step))


def _bytes_moved(op: p.Primitive, step: Step) -> int:
    """The bytes that the step reads and writes, with weights as they are packed."""
    if isinstance(op, p.Gather):  # It reads only as much of its table as it writes.
        return 2 * _count(op.output.shape) * _itemsize(op.output.dtype)
    tensors = {tensor for tensor in (op.output, *op.reads()) if tensor.constant is None}
    weights = {each.buffer for each in step.arguments if isinstance(each, View) and each.buffer.array is not None}
    return sum(_count(x.shape) * _itemsize(x.dtype) for x in tensors) + sum(hint(each.size) for each in weights)


def _count(shape: Shape) -> int:
    return math.prod(map(hint, shape))


def _itemsize(dtype: str) -> int:
    return np.dtype(dtype).itemsize


def _text(shape: Shape) -> str:
    return "x".join(str(hint(size)) for size in shape)
