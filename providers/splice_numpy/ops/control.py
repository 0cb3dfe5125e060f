"""Control flow. The bodies are compiled by the core, so their nodes may run on any provider."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from splice import Body, Repetition, reserve
from splice_numpy.table import Array, op

if TYPE_CHECKING:
    from onnx_ir import Value

_OVERHEAD = 200  # Bytes that an array takes besides its elements.
_FEW = 4  # Trips. So few are not worth making at once.
_FIRST_STRETCH = 256  # Trips, of a loop whose condition may end it at any time.


@op("If")
def if_(condition: Array, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    return tuple((then_branch if condition.item() else else_branch)([]))


def _stacked(stretches: Sequence[Sequence[Array]], outputs: Sequence[Value]) -> list[Array]:
    """The scan outputs, each joined over all stretches. Without any, the body's declarations give types and shapes."""
    if stretches or not len(outputs):
        return [np.concatenate(column) for column in zip(*stretches, strict=True)]
    shapes = [[dim if isinstance(dim, int) else 0 for dim in value.shape or ()] for value in outputs]
    dtypes = [value.dtype.numpy() if value.dtype else np.dtype(np.float32) for value in outputs]
    return [np.empty((0, *shape), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]


class _Trips:
    """Makes a loop's trips: a stretch of them at once where the body can, and else one by one."""

    def __init__(self, body: Body, how: Repetition, total: float) -> None:
        self.done = 0
        self.stretches: list[Sequence[Array]] = []
        """The stacked outputs so far."""
        self._body, self._how, self._total = body, how, total
        self._next_try, self._patience, self._gathered = 1, 1, 0

    def advance(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Make one trip or more, and give the outputs that are not stacked."""
        how, count, left = self._how, 0, self._total - self.done
        if self.done >= self._next_try and left >= _FEW:
            limit = left if how.condition is None else min(left, max(_FIRST_STRETCH, 4 * self.done))
            count, results = self._body.repeat(inputs, how, int(limit))
            # A try that makes few trips costs more than it saves, so each such one doubles the wait for the next.
            self._patience = 1 if count >= _FEW else 2 * self._patience
            self._next_try = self.done + count + self._patience - 1
        if not count:
            count, results = 1, self._body([x[0, ...] if i in how.scanned else x for i, x in enumerate(inputs)])
            results = [y[None] if i in how.stacked else y for i, y in enumerate(results)]
        self.done += count
        if how.stacked:
            self.stretches.append(results[how.stacked[0] :])
            self._gathered += sum(y.nbytes + _OVERHEAD for y in self.stretches[-1])
            reserve(self._gathered)  # Joining them will take as much again.
        return results[: len(results) - len(how.stacked)]


@op("Loop")
def loop(trips: Array | None = None, condition: Array | None = None, *initial: Any, body: Body) -> tuple[Any, ...]:
    # As on onnxruntime, the body's condition counts even if the node has none: exporters write `break` so.
    state: Sequence[Any] = [np.array(True) if condition is None else condition, *initial]
    carried, stacked = tuple((i + 1, i) for i in range(len(state))), tuple(range(len(state), len(body.outputs)))
    total = math.inf if trips is None else trips.item()
    made = _Trips(body, Repetition(carried, counter=0, condition=0, stacked=stacked), total)
    while made.done < total and state[0].item():
        state = made.advance([np.array(made.done, np.int64), *state])
    return *state[1:], *_stacked(made.stretches, body.outputs[1 + len(initial) :])


def _ordered(x: Array, backwards: int) -> Array:
    return x[::-1] if backwards else x


@op("Scan", since=9)
def scan(
    *inputs: Array,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Array, ...]:
    carried, zeros = len(inputs) - num_scan_inputs, [0] * (len(inputs) + len(body.outputs))
    settings = zip(inputs[carried:], scan_input_axes or zeros, scan_input_directions or zeros, strict=False)
    scanned = [_ordered(np.moveaxis(x, axis, 0), backwards) for x, axis, backwards in settings]
    if len(set(map(len, scanned))) != 1:
        raise ValueError("the scanned inputs differ in length")
    scanned = [np.ascontiguousarray(x) for x in scanned]
    state: Sequence[Array] = inputs[:carried]
    how = Repetition(
        carried=tuple((i, i) for i in range(carried)),
        scanned=tuple(range(carried, len(inputs))),
        stacked=tuple(range(carried, len(body.outputs))),
    )
    made = _Trips(body, how, len(scanned[0]))
    while made.done < len(scanned[0]):
        state = made.advance([*state, *(x[made.done :] for x in scanned)])
    stacks = _stacked(made.stretches, body.outputs[carried:])
    placed = zip(stacks, scan_output_axes or zeros, scan_output_directions or zeros, strict=False)
    return *state, *(np.moveaxis(_ordered(y, backwards), 0, axis) for y, axis, backwards in placed)


@op("Scan", since=8)
def batched_scan(
    lengths: Array | None, *inputs: Array, body: Body, num_scan_inputs: int, directions: Sequence[int] = ()
) -> tuple[Array, ...]:
    carried = len(inputs) - num_scan_inputs
    longest = inputs[-1].shape[1]
    rows = []
    for i in range(len(inputs[0])):
        length = longest if lengths is None else lengths[i]
        own = [x[i, ...] if j < carried else x[i, :length] for j, x in enumerate(inputs)]
        results = scan(*own, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        filled = [np.pad(y, [(0, longest - length), *[(0, 0)] * (y.ndim - 1)]) for y in results[carried:]]
        rows.append([y[None] for y in (*results[:carried], *filled)])
    return tuple(_stacked(rows, body.outputs))


@op("SequenceMap")
def sequence_map(*inputs: Any, body: Body) -> tuple[list[Array], ...]:
    lists = [x if isinstance(x, list) else [x] * len(inputs[0]) for x in inputs]
    rows = [body(items) for items in zip(*lists, strict=True)]
    return tuple([row[i] for row in rows] for i in range(len(body.outputs)))
