"""Control flow. The bodies are compiled by the core, so their nodes may run on any provider."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import Value

from splice import Body, reserve
from splice_numpy.table import Array, op

_OVERHEAD = 200  # Bytes that an array takes besides its elements.


@op("If")
def if_(condition: Array, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    return tuple((then_branch if condition.item() else else_branch)([]))


def _stacked(steps: Sequence[Sequence[Array]], outputs: Sequence[Value]) -> list[Array]:
    """The scan outputs, each stacked over all steps. Without steps, the body's declarations give types and shapes."""
    if steps:
        return [np.stack(column) for column in zip(*steps, strict=True)]
    shapes = [[dim if isinstance(dim, int) else 0 for dim in value.shape or ()] for value in outputs]
    dtypes = [value.dtype.numpy() if value.dtype else np.dtype(np.float32) for value in outputs]
    return [np.empty((0, *shape), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]


@op("Loop")
def loop(trips: Array | None = None, condition: Array | None = None, *initial: Any, body: Body) -> tuple[Any, ...]:
    going = np.array(True) if condition is None else condition
    state = list(initial)
    steps: list[Sequence[Array]] = []
    gathered = 0
    for trip in itertools.count() if trips is None else range(trips.item()):
        if not going.item():
            break
        # As on onnxruntime, the body's condition counts even if the node has none: exporters write `break` so.
        going, *results = body([np.array(trip, np.int64), going, *state])
        state = results[: len(initial)]
        if scanned := results[len(initial) :]:
            steps.append(scanned)
            gathered += sum(np.size(y) * y.itemsize + _OVERHEAD for y in scanned)
            reserve(gathered)  # Stacking them will take as much again.
    return *state, *_stacked(steps, body.outputs[1 + len(initial) :])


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
    state, steps = list(inputs[:carried]), []
    for i in range(len(scanned[0])):
        results = body([*state, *(x[i, ...] for x in scanned)])
        state = list(results[:carried])
        steps.append(results[carried:])
    stacks = _stacked(steps, body.outputs[carried:])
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
        rows.append([*results[:carried], *filled])
    return tuple(_stacked(rows, body.outputs))


@op("SequenceMap")
def sequence_map(*inputs: Any, body: Body) -> tuple[list[Array], ...]:
    lists = [x if isinstance(x, list) else [x] * len(inputs[0]) for x in inputs]
    rows = [body(items) for items in zip(*lists, strict=True)]
    return tuple([row[i] for row in rows] for i in range(len(body.outputs)))
