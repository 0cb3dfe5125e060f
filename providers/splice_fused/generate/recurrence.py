"""RNN, GRU and LSTM. A task takes some rows of the batch through all the steps of one direction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from splice_fused.generate.code import Code, KernelRoutine, unravel
from splice_fused.generate.formats import PLAIN, Format
from splice_fused.generate.functions import maximum, minimum, quantized, sigmoid, tanh
from splice_fused.generate.tile import RowTiles
from splice_fused.generate.typed import Pointer, Val, iota
from splice_fused.native.abi import TABLE_WIDTH

GATES = {"rnn": 1, "gru": 3, "linear_gru": 3, "lstm": 4}
PLANES = 4
"""Scratch holds so many [row][padded hidden]: h, the next h, c or the update gate, and h reset or quantised."""


class RecurrenceArguments(NamedTuple):
    """A recurrence's arguments. Every tensor is dense."""

    tile: Val
    inputs: Pointer  # As [time][batch][direction][gate][hidden].
    weights: Pointer  # As [direction][gate][panel], each of `panel_size` words.
    bias: Pointer  # As [direction][gate][hidden].
    lengths: Pointer
    first_h: Pointer  # As [direction][batch][hidden].
    first_c: Pointer
    output: Pointer
    steps: Val
    batch: Val
    directions: Val
    first_backward: Val
    hidden: Val
    depth: Val  # Of the weights, in words.
    panel_size: Val
    task_rows: Val
    scales: Pointer  # These two go with integer weights, and lie as the bias does.
    weight_sums: Pointer


@dataclass(frozen=True)
class Recurrence(KernelRoutine):
    """The kernel for one kind of cell, whose weights lie in panels that are `vectors` wide."""

    cell: str
    vectors: int
    format: Format = PLAIN
    left: str = "float32"
    """The type in which h is multiplied. For an integer type, a task has the whole batch, which shares a scale."""

    def emit(self, k: Code) -> None:
        a, gates, width = k.arguments(RecurrenceArguments), GATES[self.cell], self.vectors * k.lanes
        max_rows = self.format.tile_rows(k.target, self.vectors)
        parts, panels = RowTiles.of(a.batch, a.task_rows), a.hidden.ceil_div(width)
        direction, part = unravel(k.task, [parts.count])
        first, padded = parts.start(part), panels * width
        count, own = parts.start(part + 1) - first, (direction * a.batch + first) * a.hidden
        h, next_h, c, reset_h = (k.scratch + padded * a.task_rows * plane for plane in range(PLANES))
        sums, table = k.stack(gates * max_rows * width), k.stack(TABLE_WIDTH, "int64")
        states = [(h, a.first_h), (c, a.first_c)] if self.cell == "lstm" else [(h, a.first_h)]

        def copy(target: Pointer, target_row: Val, source: Pointer, source_row: Val) -> None:
            with k.loop(0, count) as i, k.loop(0, a.hidden, k.lanes) as at:
                value = (source + i * source_row + at).load(k.lanes, k.first_lanes(a.hidden - at))
                k.store_part(target + i * target_row + at, value, a.hidden - at)

        def result(step: Val) -> Pointer:
            return a.output + step * a.directions * a.batch * a.hidden + own

        for plane, initial in states:
            copy(plane, padded, initial + own, a.hidden)
        with k.loop(0, a.steps) as step:
            time = (direction < a.first_backward).select(step, a.steps - 1 - step)

            def sweep(left: Pointer, which: Sequence[int], update: Callable[..., Val | None]) -> None:
                """Multiply `left` by the weights of some gates, and call `update` for each vector of the results.

                It gets the vector's place, whether its sequence is still going, and each gate's shares of the input and
                of `left`. If it returns a value, that is the next h.
                """
                if self.format.is_integer:
                    scale, zero = _quantize(k, left, reset_h, self.left, count, a.hidden, padded)
                    left = reset_h

                def own_share(gate: int, raw: Val, at: Val, mask: Val) -> Val:
                    def of(vectors: Pointer) -> Val:
                        return (vectors + (direction * gates + gate) * a.hidden + at).load(k.lanes, mask)

                    if self.format.is_integer:
                        whole = raw.bits("int32") - of(a.weight_sums.view("int32")) * zero
                        raw = whole.cast("float32") * (of(a.scales) * scale)
                    return raw + of(a.bias)

                with k.loop(0, panels) as panel, k.loop(0, count, max_rows) as top:
                    start, rows = panel * width, (count - top).at_most(max_rows)
                    table.store(iota(k.builder, TABLE_WIDTH) * (padded * 4) + (left + top * padded).address())
                    for gate in which:
                        weights = a.weights + ((direction * gates + gate) * panels + panel) * a.panel_size
                        k.call(a.tile, rows, table, 1, a.depth, weights, sums + gate * max_rows * width, 0, weights, 0)
                    with k.loop(top, top + rows) as i, k.loop(start, (start + width).at_most(a.hidden), k.lanes) as at:
                        mask, place = k.first_lanes(a.hidden - at), i * padded + at
                        inputs = a.inputs + ((time * a.batch + first + i) * a.directions + direction) * gates * a.hidden
                        products = sums + (i - top) * width + (at - start)
                        shares = [
                            (
                                (inputs + a.hidden * gate + at).load(k.lanes, mask),
                                own_share(gate, (products + gate * max_rows * width).load(k.lanes), at, mask),
                            )
                            for gate in which
                        ]
                        live = time < a.lengths.view("int32")[first + i].cast("int64")
                        if (new := update(place, live, *shares)) is not None:
                            (next_h + place).store(live.select(new, (h + place).load(k.lanes)))
                            k.store_part(result(time) + i * a.hidden + at, live.select(new, 0), a.hidden - at)

            def lstm(place: Val, live: Val, *shares: tuple[Val, Val]) -> Val:
                old = (c + place).load(k.lanes)
                i, o, forget, candidate = (x + r for x, r in shares)
                new = sigmoid(forget).fma(old, sigmoid(i) * tanh(candidate))
                (c + place).store(live.select(new, old))
                return sigmoid(o) * tanh(new)

            def blend(place: Val, update: Val, candidate: Val) -> Val:
                return update.fma((h + place).load(k.lanes), (1 - update) * tanh(candidate))

            def linear_gru(place: Val, _: Val, z: tuple[Val, Val], r: tuple[Val, Val], n: tuple[Val, Val]) -> Val:
                return blend(place, sigmoid(z[0] + z[1]), sigmoid(r[0] + r[1]).fma(n[1], n[0]))

            def reset(place: Val, _: Val, z: tuple[Val, Val], r: tuple[Val, Val]) -> None:
                (c + place).store(sigmoid(z[0] + z[1]))
                (reset_h + place).store(sigmoid(r[0] + r[1]) * (h + place).load(k.lanes))

            if self.cell == "gru":
                sweep(h, [0, 1], reset)
                sweep(reset_h, [2], lambda place, _, n: blend(place, (c + place).load(k.lanes), n[0] + n[1]))
            else:
                cells: dict[str, Callable[..., Val]] = {"lstm": lstm, "linear_gru": linear_gru}
                sweep(h, range(gates), cells.get(self.cell, lambda _, __, n: tanh(n[0] + n[1])))
            copy(h, padded, next_h, padded)
        for i, (plane, _) in enumerate(states):
            copy(result(a.steps + i), a.hidden, plane, padded)


def _quantize(
    k: Code, source: Pointer, target: Pointer, dtype: str, rows: Val, length: Val, stride: Val
) -> tuple[Val, Val]:
    """Quantise rows as DynamicQuantizeLinear does. Gives the scale, and the zero point in `dtype` as an int32."""
    low, high = k.var(k.floats(0)), k.var(k.floats(0))
    with k.loop(0, rows) as i, k.loop(0, length, k.lanes) as at:
        x = (source + i * stride + at).load(k.lanes, k.first_lanes(length - at))
        low.set(minimum(low.get, x))
        high.set(maximum(high.get, x))
    least = low.get.across(minimum)
    step = (high.get.across(maximum) - least) / 255
    scale, offset = step.equals(0).select(step.like(1), step), -128 if dtype == "int8" else 0
    zero = quantized(-least / scale, k.floats(0), "uint8")
    with k.loop(0, rows) as i, k.loop(0, length, k.lanes) as at:
        x = (source + i * stride + at).load(k.lanes, k.first_lanes(length - at))
        numbers = quantized(x / scale, zero.cast("float32"), "uint8").cast("int32") + offset
        ((target + i * stride).view(dtype) + at).store(numbers.cast(dtype))
    return scale, zero.cast("int32") + offset
