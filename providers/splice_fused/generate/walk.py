"""The native side of the thread pool: every thread walks the same table of steps.

A step is [kernel, n, slots, addend, ...] with n pairs. `slots` is two 32-bit numbers, and each pair stands for
values[first] + addresses[second] + addend: the number of tasks, and then the kernel's arguments. So the table never
changes, the values change with the shapes, and a run supplies only its arrays.

Tasks are numbered through the whole run. Each thread has a share of each step's tasks and a cursor into it, takes
its own share first, which keeps its data in its own cache, and then helps with the others'. A step is over when
DONE has reached its last task. No step waits for a particular thread, so one that wakes late just catches up.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from splice_fused.generate.code import Code, Var
from splice_fused.generate.typed import Pointer, Val
from splice_fused.native.abi import (
    ADDRESSES,
    CURSORS,
    DONE,
    FAILURE,
    INSIDE,
    LINE,
    MAX_ARGUMENTS,
    OBJECT_OFFSETS,
    OPEN,
    RUNS,
    SCRATCH,
    SCRATCH_STRIDE,
    TABLE,
    TABLE_END,
    THREADS,
    VALUES,
    YIELD,
    header_bytes,
)

_SPINS_PER_YIELD = 64
_IDLE_SPINS = 256 * _SPINS_PER_YIELD  # About a millisecond: longer than Python takes between two runs.


def _relax(k: Code, state: Pointer, spins: Var) -> None:
    """One turn of a spin loop. It yields now and then, since the awaited thread may need this core."""
    k.pause()
    spins.add(1)
    with k.when((spins.get & (_SPINS_PER_YIELD - 1)).equals(0) & ~state[YIELD].equals(0)):
        k.call(state[YIELD])


def _walk(k: Code, state: Pointer, me: Val) -> None:
    """Take thread `me` through every step of the table."""
    threads, values, end = state[THREADS], state[VALUES].pointer("int64"), state[TABLE_END]
    addresses, scratch = state[ADDRESSES].pointer("int64"), state[SCRATCH] + me * state[SCRATCH_STRIDE]
    resolved, position, first = k.stack(MAX_ARGUMENTS + 1, "int64"), k.var(state[TABLE]), k.var(0)
    with k.while_(lambda: position.get < end):
        step = position.get.pointer("int64")
        with k.loop(0, step[1]) as i:
            slots = step[i * 2 + 2]
            resolved[i] = values[slots & 0xFFFFFFFF] + addresses[slots >> 32] + step[i * 2 + 3]
        tasks, finished = resolved[0], k.var(0)
        # A lone task stays with the caller, so that a chain of small steps stays in one cache.
        with k.loop(0, ((tasks > 1) | me.equals(0)).select(threads, 0)) as turn:
            owner = (me + turn) % threads
            low, high = (first.get + (tasks * bound).ceil_div(threads) for bound in (owner, owner + 1))
            cursor, seen = state + CURSORS + owner * LINE, k.var(0)

            def more() -> Val:
                seen.set(cursor.atomic_load())
                return seen.get.at_least(low) < high

            with k.while_(more):
                task = seen.get.at_least(low)
                with k.when(cursor.compare_and_swap(seen.get, task + 1)):
                    with k.when((state + FAILURE).atomic_load().equals(0)):
                        status = k.call(step[0], resolved + 1, task - first.get, scratch)
                        with k.when(status > 0):
                            (state + FAILURE).compare_and_swap(k.int(0), (position.get - state[TABLE]) | status)
                    finished.add(1)
        with k.when(finished.get > 0):
            (state + DONE).atomic("add", finished.get)
        first.add(tasks)
        spins = k.var(0)
        with k.while_(lambda: (state + DONE).atomic_load() < first.get):
            _relax(k, state, spins)
        position.add(step[1] * 16 + 16)


def lead(
    k: Code, state: Pointer, table: tuple[Val, Val], values: Pointer, stride: Val, addresses: Pointer, count: Val
) -> Val:
    """Run the table on the `count` arrays whose addresses are in the header. Gives 0, or a failure.

    A failure is the step's offset in the table, in bytes, plus its Status.
    """
    scratch = addresses.address() + header_bytes(count)
    for index, value in enumerate((*table, values.address(), stride, addresses.address(), scratch), TABLE):
        state[index] = value
    state[DONE], state[FAILURE], state[RUNS], addresses[0] = 0, 0, state[RUNS] + 1, 0
    with k.loop(0, state[THREADS]) as thread:
        state[thread * LINE + CURSORS] = 0
    (state + OPEN).atomic("xchg", state[RUNS])
    _walk(k, state, k.int(0))
    (state + OPEN).atomic("xchg", k.int(0))
    spins = k.var(0)
    with k.while_(lambda: (state + INSIDE).atomic_load() > 0):  # The table and values are the caller's to free.
        _relax(k, state, spins)
    return state[FAILURE]


@dataclass(frozen=True)
class Lead:
    """(arrays, state): one run, by the calling thread. It returns what `lead` gives.

    `arrays` is the `id` of a tuple of numpy arrays: the job, and then the run's. The job holds the table's bounds, the
    scratch's stride and the values. Python would take a microsecond to tell each array's address.
    """

    first_field: int = OBJECT_OFFSETS[0]
    first_item: int = OBJECT_OFFSETS[1]
    parameters: ClassVar[int] = 2

    def emit(self, k: Code) -> None:
        def field(python_object: Val) -> Val:
            return (python_object + self.first_field).pointer("int64").load()

        items, count = (k.parameters[0] + self.first_item).pointer("int64"), field(k.parameters[0]) - 1
        job, addresses = field(items[0]).pointer("int64"), field(items[count]).pointer("int64")
        with k.loop(1, count + 1) as i:
            addresses[i] = field(items[i])
        failure = lead(k, k.parameters[1].pointer("int64"), (job[0], job[1]), job + 3, job[2], addresses, count)
        k.return_if(failure > 0, failure)


@dataclass(frozen=True)
class Serve:
    """(state, thread): join runs until none has come for a while."""

    parameters: ClassVar[int] = 2

    def emit(self, k: Code) -> None:
        state, joined, spins = k.parameters[0].pointer("int64"), k.var(0), k.var(0)
        with k.while_(lambda: spins.get < _IDLE_SPINS):
            run = (state + OPEN).atomic_load()
            k.return_if(run < 0, 0)
            with k.when(run > joined.get):
                (state + INSIDE).atomic("add", k.int(1))
                with k.when((state + OPEN).atomic_load().equals(run)):  # Else the run closed in between.
                    _walk(k, state, k.parameters[1])
                (state + INSIDE).atomic("sub", k.int(1))
                joined.set(run)
                spins.set(0)
            _relax(k, state, spins)
