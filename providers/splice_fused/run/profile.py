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
from splice_fused.layout.schedule import Step
from splice_fused.run.program import Setup
from splice_fused.sizes import Shape, hint


def time_steps(steps: Sequence[Step], setup: Setup, call: Callable[[Setup], int]) -> list[Timing]:
    """`call` runs a range of the table on one run's arrays. The cost of the call itself is taken off."""
    start, end, *rest = setup.job

    def timed(first: int, last: int) -> float:
        part = replace(setup, job=(first, last, rest[0], rest[1]))
        before = time.perf_counter()
        call(part)
        return time.perf_counter() - before

    idle = min(timed(start, start) for _ in range(5))
    seconds = [timed(*bounds) for bounds in pairwise([*(start + offset for offset in setup.program.nodes), end])]
    last = {step.primitive: step for step in steps}  # Those before it prepare its operands.
    return [
        _timing(step, last[step.primitive] is step, max(each - idle, 0))
        for step, each in zip(steps, seconds, strict=True)
    ]


def _timing(step: Step, main: bool, seconds: float) -> Timing:
    op, name = step.primitive, f"{type(step.routine).__name__} {getattr(step.routine, 'kind', '')}".strip()
    if op is None:
        return Timing("Copy", [], seconds)
    nodes = list(dict.fromkeys([op.node, *op.merged]))
    if not main:
        return Timing(f"{name} for {type(op).__name__}", nodes, seconds)
    shapes = ", ".join(_text(tensor.shape) for tensor in op.inputs[:2]) or _text(op.output.shape)
    size = sum(_count(x.shape) * _itemsize(x.dtype) for x in {op.output, *op.reads()} if x.constant is None)
    weights = {each.buffer for each in step.arguments if hasattr(each, "buffer") and each.buffer.array is not None}
    size = (
        2 * _count(op.output.shape) * _itemsize(op.output.dtype)
        if isinstance(op, p.Gather)
        else size + sum(hint(each.size) for each in weights)
    )
    return Timing(f"{name} {shapes}", nodes, seconds, 2 * _multiplications(op), size)


def _multiplications(op: p.Primitive) -> int:
    """As the plain algorithm would need them."""
    outputs = _count(op.output.shape)
    if isinstance(op, p.Product | p.BlockProduct):
        return outputs * hint(op.inputs[0].shape[-1])
    if isinstance(op, p.Conv):
        return outputs * _count(op.inputs[1].shape[1:])
    if isinstance(op, p.Attention):
        return (outputs + _count(op.inputs[0].shape)) * hint(op.inputs[1].shape[2])
    return _count(op.inputs[0].shape) * hint(op.output.shape[-1]) if isinstance(op, p.Recurrence) else 0


def _count(shape: Shape) -> int:
    return math.prod(map(hint, shape))


def _itemsize(dtype: str) -> int:
    return np.dtype(dtype).itemsize


def _text(shape: Shape) -> str:
    return "x".join(str(hint(size)) for size in shape)
