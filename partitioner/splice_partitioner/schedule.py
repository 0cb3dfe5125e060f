"""Order the vertices so that the provider changes seldom: Kahn's algorithm with a ready queue per provider."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict

from splice_partitioner.grants import Grants, Vertex


def schedule(grants: Grants) -> list[list[Vertex]]:
    """Runs of vertices that share a provider, in running order."""
    vertices = grants.vertices()
    successors = {vertex: list(grants.successors(vertex)) for vertex in vertices}
    waiting = Counter(after for afters in successors.values() for after in afters)
    switches: dict[Vertex, int] = {}  # Changes of provider on the vertex's longest way to the end.
    for vertex in reversed(vertices):
        switches[vertex] = max(
            (switches[after] + int(after.provider != vertex.provider) for after in successors[vertex]), default=0
        )

    queues: dict[int, list[tuple[int, Vertex]]] = defaultdict(list)
    urgency: dict[int, int] = {}  # For each provider with a ready vertex, the most switches that lie ahead of one.

    def enqueue(vertex: Vertex) -> None:
        heapq.heappush(queues[vertex.provider], (vertex.rank, vertex))
        urgency[vertex.provider] = max(urgency.get(vertex.provider, 0), switches[vertex])

    for vertex in vertices:
        if not waiting[vertex]:
            enqueue(vertex)
    runs = []
    while urgency:
        provider = max(urgency, key=lambda each: (urgency[each], -each))
        run = []
        while queues[provider]:
            _, vertex = heapq.heappop(queues[provider])
            run.append(vertex)
            for after in successors[vertex]:
                waiting[after] -= 1
                if not waiting[after]:
                    enqueue(after)
        del urgency[provider]
        runs.append(run)
    return runs
