"""The default partitioner: grant claims by priority, order them into few partitions, hand back cheap islands."""

from collections.abc import Sequence

import splice
from splice_partitioner.grants import Grants
from splice_partitioner.islands import hand_back_islands
from splice_partitioner.overlap import overlap
from splice_partitioner.schedule import schedule


@splice.hookimpl
def splice_partition(graph: splice.Subgraph, claims: Sequence[splice.Claimant]) -> Sequence[splice.Partition]:
    """The graph's partitions, in running order. Nodes that no provider takes are in none."""
    grants = Grants(graph, claims)
    grants.offer(graph.nodes)
    runs = schedule(grants)
    if hand_back_islands(grants, runs):
        runs = schedule(grants)
    return [
        splice.Partition(claims[run[0].provider].name, [node for vertex in run for node in vertex.nodes])
        for run in overlap(grants, runs)
        if run[0].claim
    ]
