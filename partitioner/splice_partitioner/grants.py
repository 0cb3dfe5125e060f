"""Offer nodes to the providers in turn, and contract each granted claim to one vertex of an acyclic graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from onnx_ir import Node

import splice


@dataclass(eq=False)
class Vertex:
    """A granted claim, or a node that is still free."""

    nodes: list[Node]
    provider: int
    """An index into the claimants; one past them while free."""
    rank: int
    """Every edge leads to a higher rank."""
    claim: splice.Claim | None = None


class Grants:
    """Which provider has each node, as a graph of vertices that stays acyclic and in topological order."""

    def __init__(self, graph: splice.Subgraph, claimants: Sequence[splice.Claimant]) -> None:
        self.claimants = claimants
        self._position = {node: i for i, node in enumerate(graph.nodes)}
        self._vertex = {node: Vertex([node], len(claimants), i) for node, i in self._position.items()}
        self._before: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
        self._after: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
        for node in graph.nodes:
            for value in graph.reads[node]:
                if (producer := value.producer()) is not None and producer in self._position:
                    self._before[node].append(producer)
                    self._after[producer].append(node)

    def vertices(self) -> list[Vertex]:
        """All the vertices, in topological order."""
        return _by_rank(set(self._vertex.values()))

    def successors(self, vertex: Vertex) -> Iterator[Vertex]:
        return self._neighbours(vertex, self._after)

    def predecessors(self, vertex: Vertex) -> Iterator[Vertex]:
        return self._neighbours(vertex, self._before)

    def offer(self, free: Sequence[Node]) -> None:
        """Offer the nodes to each provider in order of priority. What one does not get goes on to the next."""
        for provider, claimant in enumerate(self.claimants):
            if not free:
                break
            for claim in claimant.claim(free):
                if not self._grant(claim, provider):
                    claimant.refuse(claim, "running these nodes as one would make a cycle through other nodes")
            free = [node for node in free if not self._vertex[node].claim]

    def reassign(self, claims: Sequence[tuple[int, splice.Claim]]) -> None:
        """Grant claims of single nodes, each to the provider beside it, in place of the claims that held them."""
        for provider, claim in claims:
            (node,) = claim.nodes
            self._vertex[node] = Vertex([node], provider, self._vertex[node].rank, claim)
        order = sorted(set(self._vertex.values()), key=lambda vertex: (vertex.rank, self._position[vertex.nodes[0]]))
        for rank, vertex in enumerate(order):
            vertex.rank = rank

    def _neighbours(self, vertex: Vertex, edges: dict[Node, list[Node]]) -> Iterator[Vertex]:
        return (other for node in vertex.nodes for end in edges[node] if (other := self._vertex[end]) is not vertex)

    def _grant(self, claim: splice.Claim, provider: int) -> bool:
        """Contract the claim's nodes to one vertex. Returns False, and changes nothing, if that would make a cycle."""
        members = {self._vertex[node] for node in claim.nodes}
        low, high = min(member.rank for member in members), max(member.rank for member in members)
        merged = Vertex(sorted(claim.nodes, key=self._position.__getitem__), provider, low, claim)
        if len(members) > 1:
            # A path that leaves the claim and comes back stays between its lowest and highest rank.
            ancestors = _reachable(members, self.predecessors, low, high)
            descendants = _reachable(members, self.successors, low, high)
            if ancestors & descendants:
                return False
            # Share out the ranks of these vertices again, with the claim between the two sides (Pearce and Kelly).
            ranks = sorted(vertex.rank for vertex in ancestors | descendants | members)
            for vertex, rank in zip([*_by_rank(ancestors), merged], ranks, strict=False):
                vertex.rank = rank
            for vertex, rank in zip(reversed(_by_rank(descendants)), reversed(ranks), strict=False):
                vertex.rank = rank
        self._vertex.update(dict.fromkeys(claim.nodes, merged))
        return True


def _by_rank(vertices: Iterable[Vertex]) -> list[Vertex]:
    return sorted(vertices, key=lambda vertex: vertex.rank)


def _reachable(
    start: set[Vertex], neighbours: Callable[[Vertex], Iterator[Vertex]], low: int, high: int
) -> set[Vertex]:
    """The other vertices that `start` leads to, on paths whose ranks lie strictly between `low` and `high`."""
    seen, stack = set(start), list(start)
    while stack:
        fresh = {other for other in neighbours(stack.pop()) if low < other.rank < high} - seen
        seen |= fresh
        stack += fresh
    return seen - start
