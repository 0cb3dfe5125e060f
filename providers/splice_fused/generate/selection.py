"""Kernels that pick the best of many: TopK and NonMaxSuppression. Vectors filter the candidates, and a heap ranks them.

A heap's entry is an int64 with a key in the upper half and a position in the lower. The least is on top.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from splice_fused.generate.code import Code, KernelRoutine, share
from splice_fused.generate.functions import maximum, minimum
from splice_fused.generate.typed import Pointer, Val
from splice_fused.native.abi import Status

_HIGHEST = 2**31 - 1
_LOWER_HALF = 2**32 - 1
BOX_FIELDS = 5
"""The floats that describe a box that was kept: two corners and the area."""


def _key(x: Val, of_nan: int) -> Val:
    """An int32 that is ordered as x is, and equal for both zeros."""
    if x.dtype != "float32":
        return x.cast("int32")
    size = x.bits("int32") & _HIGHEST
    return x.equals(x).select((x < 0).select(-size, size), of_nan)


def _entry(key: Val, position: Val) -> Val:
    """Greater for a greater key, and among equal keys for an earlier position."""
    return (key.cast("int64") << 32) | (position ^ _LOWER_HALF)


def _position(entry: Val) -> Val:
    return ~entry & _LOWER_HALF


def _sink(k: Code, heap: Pointer, size: Val, start: Val, entry: Val) -> None:
    """Put the entry at `start`, or as far below it as it belongs."""
    at, child = k.var(start), k.var(0)

    def lesser_child() -> Val:
        left = at.get * 2 + 1
        first, second = left.at_most(size - 1).at_least(0), (left + 1).at_most(size - 1).at_least(0)
        child.set((heap[second] < heap[first]).select(second, first))
        return (left < size) & (heap[child.get] < entry)

    with k.while_(lesser_child):
        heap[at.get] = heap[child.get]
        at.set(child.get)
    heap[at.get] = entry


def _heapify(k: Code, heap: Pointer, size: Val) -> None:
    with k.loop(0, size >> 1) as i:
        at = (size >> 1) - 1 - i
        _sink(k, heap, size, at, heap[at])


def _each_passing(
    k: Code, row: Pointer, start: Val, stop: Val, passes: Callable[[Val], Val], visit: Callable[[Val], None]
) -> None:
    """Visit each position of the range whose element passes the test. Few should: it skips whole vectors."""
    with k.loop(start, stop, k.lanes) as first:
        end = (first + k.lanes).at_most(stop)
        worth = k.var(end < first + k.lanes)
        with k.when(~worth.get):
            worth.set(passes((row + first).load(k.lanes)).any())
        with k.when(worth.get), k.loop(first, end) as at, k.when(passes(row[at])):
            visit(at)


class BestArguments(NamedTuple):
    """A matrix with dense rows, and a dense one for the `wanted` positions that each row gives."""

    data: Pointer
    row_stride: Val
    rows: Val
    length: Val
    wanted: Val
    blocks: Val
    output: Pointer


@dataclass(frozen=True)
class Best(KernelRoutine):
    """TopK's positions. The worst of the best so far is the threshold that the rest must pass. A NaN is largest."""

    dtype: str
    largest: bool

    def emit(self, k: Code) -> None:
        a = k.arguments(BestArguments)

        def key(x: Val) -> Val:
            return _key(x, _HIGHEST) if self.largest else ~_key(x, _HIGHEST)

        with k.loop(*share(a.rows, a.blocks, k.task)) as number:
            row, heap = a.data.view(self.dtype) + number * a.row_stride, a.output.view("int64") + number * a.wanted
            with k.loop(0, a.wanted) as at:
                heap[at] = _entry(key(row[at]), at)
            _heapify(k, heap, a.wanted)
            _each_passing(
                k,
                row,
                a.wanted,
                a.length,
                passes=lambda x: key(x) > (heap[0] >> 32).cast("int32"),
                visit=lambda at: _sink(k, heap, a.wanted, k.int(0), _entry(key(row[at]), at)),
            )
            with k.loop(0, a.wanted) as done:
                last, worst = a.wanted - 1 - done, heap[0]
                _sink(k, heap, last, k.int(0), heap[last])
                heap[last] = _position(worst)


class SuppressionArguments(NamedTuple):
    """Dense boxes as [image][box][4], and scores as [image][class][box]."""

    boxes: Pointer
    scores: Pointer
    max_overlap: Pointer
    min_score: Pointer
    images: Val
    classes: Val
    length: Val
    limit: Val
    output: Pointer
    room: Val


@dataclass(frozen=True)
class Suppression(KernelRoutine):
    """NonMaxSuppression, as one task. Scratch holds the heap of candidates, and then the fields of the kept boxes."""

    centred: bool
    filtered: bool
    """Whether there is a least score."""

    def emit(self, k: Code) -> None:
        a = k.arguments(SuppressionArguments)
        heap, output, total = k.scratch.view("int64"), a.output.view("int64"), k.var(0)
        fields = [k.scratch + a.length * 2 + a.limit * i for i in range(BOX_FIELDS)]
        with k.loop(0, a.images) as image, k.loop(0, a.classes) as kind:
            scores, left, kept = a.scores + (image * a.classes + kind) * a.length, k.var(0), k.var(0)

            def add(at: Val) -> None:
                heap[left.get] = ~_entry(_key(scores[at], -_HIGHEST), at)
                left.add(1)

            if self.filtered:
                least = a.min_score[0]
                _each_passing(k, scores, k.int(0), a.length, lambda x: x > least, add)
            else:
                with k.loop(0, a.length) as at:
                    add(at)
            _heapify(k, heap, left.get)
            with k.while_(lambda: (left.get > 0) & (kept.get < a.limit)):
                best = _position(~heap[0])
                left.add(-1)
                _sink(k, heap, left.get, k.int(0), heap[left.get])
                box = self._fields(a.boxes + (image * a.length + best) * 4)
                with k.when(~_overlaps(k, box, fields, kept.get, a.max_overlap[0])):
                    for field, value in zip(fields, box, strict=True):
                        field[kept.get] = value
                    kept.add(1)
                    total.add(1)
                    k.return_if(total.get >= a.room, Status.DECLINED)
                    for i, value in enumerate((image, kind, best)):
                        output[total.get * 3 + i] = value
        output[0] = total.get

    def _fields(self, box: Pointer) -> list[Val]:
        pairs = [(box[i], box[i + 2]) for i in (0, 1)]
        if self.centred:
            lows, highs = ([centre + size * half for centre, size in pairs] for half in (-0.5, 0.5))
        else:
            lows, highs = [minimum(*pair) for pair in pairs], [maximum(*pair) for pair in pairs]
        return [*lows, *highs, (highs[0] - lows[0]) * (highs[1] - lows[1])]


def _overlaps(k: Code, box: list[Val], fields: list[Pointer], count: Val, limit: Val) -> Val:
    """Whether the box shares more than `limit` of their union with one of the `count` in `fields`."""
    found, first = k.var(count < 0), k.var(0)
    with k.while_(lambda: (first.get < count) & ~found.get):
        mask = k.first_lanes(count - first.get)
        other = [(field + first.get).load(k.lanes, mask) for field in fields]
        across, down = ((other[i + 2].at_most(box[i + 2]) - other[i].at_least(box[i])).at_least(0) for i in (0, 1))
        shared = across * down
        found.set(((shared / (other[4] + box[4] - shared) > limit) & mask).any())
        first.add(k.lanes)
    return found.get
