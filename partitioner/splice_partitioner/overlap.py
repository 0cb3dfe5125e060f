"""Give the host, and other devices, work to do while a device with a queue is busy."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from splice_partitioner.grants import Grants, Vertex

Run = list[Vertex]


def overlap(grants: Grants, runs: Sequence[Run]) -> list[Run]:
    """The runs, with what is independent of a queued run moved between its launch and the wait for its results.

    That is taken from the run before it and the run after it. A run is cut in two only for a worthwhile claim.
    """
    ordered: list[Run] = []
    ahead = list(reversed(runs))
    while ahead:
        run = ahead.pop()
        if not _is_queued(grants, run):
            ordered.append(run)
            continue
        meanwhile: Run = []
        if ordered and _may_overlap(grants, ordered[-1], run) and not _is_queued(grants, ordered[-1]):
            needed, meanwhile = _split(ordered[-1], run, grants.predecessors)
            ordered[-1:] = [needed] if needed else []
        ordered.append(run)
        if ahead and _may_overlap(grants, ahead[-1], run):
            is_same = meanwhile and meanwhile[0].provider == ahead[-1][0].provider
            waiting, free = _split(ahead[-1], run if is_same else run + meanwhile, grants.successors)
            ahead[-1:] = [each for each in (waiting, meanwhile + free if is_same else free) if each]
            meanwhile = [] if is_same else meanwhile
        ahead += [meanwhile] if meanwhile else []
    return ordered


def _is_queued(grants: Grants, run: Run) -> bool:
    return run[0].claim is not None and grants.claimants[run[0].provider].device.wait is not None


def _may_overlap(grants: Grants, run: Run, queued: Run) -> bool:
    devices = [grants.claimants[each[0].provider].device for each in (run, queued) if each[0].claim]
    return len(set(devices)) == 2


def _split(run: Run, other: Run, neighbours: Callable[[Vertex], Iterable[Vertex]]) -> tuple[Run, Run]:
    """The vertices of `run` that `other` leads to, and the rest. All count as the former if the rest is trifling."""
    inside, reached, stack = set(run), set[Vertex](), list(other)
    while stack:
        fresh = inside.intersection(neighbours(stack.pop())) - reached
        reached |= fresh
        stack += fresh
    rest = [vertex for vertex in run if vertex not in reached]
    if not any(vertex.claim and vertex.claim.worthwhile for vertex in rest):
        return run, []
    return [vertex for vertex in run if vertex in reached], rest
