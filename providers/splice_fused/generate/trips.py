"""The trips of a loop: measure the shapes at hand, run the table, and hand the results on to the next trip."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice
from typing import ClassVar, Literal, NamedTuple

from splice_fused.generate.code import Code
from splice_fused.generate.measure import Feed, Measure
from splice_fused.generate.typed import Pointer, Val
from splice_fused.generate.walk import lead
from splice_fused.sizes import Arithmetic


class TripInput(NamedTuple):
    """An input. Its arguments are its address, the bytes that this moves on by with each trip, and its shape."""

    dtype: str
    rank: int
    source: int | Literal["counter"] | None
    """The output that it is in the next trip. A counter is an int64 that goes up by one."""


class TripOutput(NamedTuple):
    """An output. Its arguments are its addresses in even and odd trips, the room there in bytes, and its shape."""

    itemsize: int
    rank: int
    role: Literal["state", "stacked", "condition"]
    """Only a state may change its shape. A stacked output moves on by its size."""


class TripArguments(NamedTuple):
    """The first arguments. Then come the address and size of each block, the inputs' and the outputs'."""

    table: Val
    table_end: Val
    limit: Val
    """Of the trips."""
    budget: Val
    """Of their work."""
    pinned: Pointer
    values: Pointer
    shapes: Pointer
    """Where it writes the outputs' shapes after each trip."""


@dataclass(frozen=True)
class Trips:
    """(arguments, state): make trips, and return how many were made.

    It stops before one that fails a guard, needs more memory or fails. The results of the one before are then intact.
    """

    arithmetic: Arithmetic
    """Of the sizes that `Program.measure` gives."""
    blocks: int
    inputs: tuple[TripInput, ...]
    outputs: tuple[TripOutput, ...]
    parameters: ClassVar[int] = 2

    def emit(self, k: Code) -> None:
        a, done, spent = k.arguments(TripArguments), k.var(0), k.var(0)
        blocks = [(k.take(), k.take()) for _ in range(self.blocks)]
        inputs = [(k.var(k.take()), k.take(), [k.var(k.take()) for _ in range(each.rank)]) for each in self.inputs]
        outputs = [(k.take(), k.take(), k.take(), [k.take() for _ in range(each.rank)]) for each in self.outputs]

        def stop_if(condition: Val) -> None:
            k.return_if(condition, done.get)

        with k.while_(lambda: (done.get < a.limit) & (spent.get < a.budget)):
            feeds = [
                Feed(address.get.pointer(each.dtype), [size.get for size in shape])
                for each, (address, _, shape) in zip(self.inputs, inputs, strict=True)
            ]
            measure = Measure(k, feeds, a.pinned.view("int64"), stop_if)
            sizes = iter(measure(self.arithmetic))
            work, _, stride = islice(sizes, 3)
            for _, room in blocks:
                stop_if(next(sizes) > room)
            results = []
            for each, (even, odd, room, first_shape) in zip(self.outputs, outputs, strict=True):
                shape = list(islice(sizes, each.rank))
                stop_if(measure.product([k.int(each.itemsize), *shape]) > room)
                if each.role != "state":
                    for size, first in zip(shape, first_shape, strict=True):
                        stop_if(~size.equals(first))
                place = even + done.get * room if each.role == "stacked" else ((done.get & 1) > 0).select(odd, even)
                results.append((place, shape))
            for i, value in enumerate(sizes):
                a.values.view("int64")[i] = value
            places = [feed.data.address() for feed in feeds] + [place for place, _ in (*results, *blocks)]
            addresses = places[-1].pointer("int64")
            for i, place in enumerate(places, 1):
                addresses[i] = place
            state, table = k.parameters[1].pointer("int64"), (a.table, a.table_end)
            stop_if(lead(k, state, table, a.values, stride, addresses, k.int(len(places))) > 0)
            done.add(1)
            spent.add(work.at_most(a.budget))
            for i, size in enumerate(size for _, shape in results for size in shape):
                a.shapes.view("int64")[i] = size
            for port, (address, step, sizes_now) in zip(self.inputs, inputs, strict=True):
                if port.source == "counter":
                    address.get.pointer("int64")[0] += 1
                elif port.source is None:
                    address.add(step)
                else:
                    address.set(results[port.source][0])
                    for size_now, size in zip(sizes_now, results[port.source][1], strict=True):
                        size_now.set(size)
            for each, (place, _) in zip(self.outputs, results, strict=True):
                if each.role == "condition":
                    stop_if(~place.pointer("bool")[0])
        stop_if(done.get > 0)
