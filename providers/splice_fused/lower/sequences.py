"""Operators on a batch of sequences of different lengths."""

from __future__ import annotations

from splice_fused.lower.builder import Builder, require, require_shape
from splice_fused.lower.rules import ANY, rule
from splice_fused.primitives import Tensor


@rule("ReverseSequence", ANY)
def reverse_sequence(b: Builder, x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    """A gather of rows. A length beyond the time axis makes one of their numbers too large, which is an error."""
    require(len(x.shape) > 1 and {batch_axis, time_axis} == {0, 1}, "its batch and time must be the first two axes")
    require_shape(lengths, x.shape[batch_axis])
    steps, first, second = x.shape[time_axis], x.shape[0], x.shape[1]
    time, sequence = b.count(steps, 1 - time_axis), b.count(x.shape[batch_axis], 1 - batch_axis)
    length = b.reshape(lengths, (first, 1) if time_axis else (second,)).load()
    source = (time < length).where(length - 1 - time, time)
    outer, inner = (sequence, source) if time_axis else (source, sequence)
    numbers = (source < b.size(steps)).where(outer * b.size(second) + inner, b.size(first * second))
    return b.gather(b.reshape(x, (first * second, *x.shape[2:])), b.map(numbers, (first, second)))
