"""Hand back partitions that cost more in switches and transfers than they gain."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx_ir import Value

import splice
from splice_partitioner.grants import Grants, Vertex

REASON = "too little work to be worth a partition of its own"
# The cost of a transfer, in the elements that the host computes in that time: a wait of some 20 microseconds,
# and then a bus that is about half as fast as the host's memory.
TRANSFER_LATENCY = 50_000
TRANSFER_PER_ELEMENT = 2
OPEN_SIZE = 64  # Assumed for a dimension that is known only at run time.


def hand_back_islands(grants: Grants, runs: Sequence[Sequence[Vertex]]) -> bool:
    """Give each island to later providers, if they take all of it. Returns whether any changed hands."""
    if len(runs) < 2:
        return False
    replacements: list[tuple[int, splice.Claim]] = []
    for run in runs:
        if _is_island(grants, run) and (claims := _takers(grants, run)):
            for vertex in run:
                assert vertex.claim
                grants.claimants[vertex.provider].refuse(vertex.claim, REASON)
            replacements += claims
    if replacements:
        grants.reassign(replacements)
    return bool(replacements)


def _is_island(grants: Grants, run: Sequence[Vertex]) -> bool:
    """Whether the run holds no worthwhile claim, and no more work than the transfers at its border cost."""
    claims = [vertex.claim for vertex in run if vertex.claim]
    if not claims or any(claim.worthwhile for claim in claims):
        return False
    if grants.claimants[run[0].provider].device == splice.HOST:
        return not any(claim.work for claim in claims)
    nodes = {node for claim in claims for node in claim.nodes}
    border = {v for node in nodes for v in node.inputs if v and v.const_value is None and v.producer() not in nodes}
    border.update(v for node in nodes for v in node.outputs if v.is_graph_output() or set(v.consumers()) - nodes)
    border.difference_update(value for claim in claims for value in claim.on_host)
    cost = sum(TRANSFER_LATENCY + TRANSFER_PER_ELEMENT * _elements(value) for value in border)
    return sum(claim.work for claim in claims) <= cost


def _elements(value: Value) -> int:
    return math.prod(dim if isinstance(dim, int) else OPEN_SIZE for dim in value.shape or ())


def _takers(grants: Grants, run: Sequence[Vertex]) -> list[tuple[int, splice.Claim]]:
    """A later provider and its claim for every node of the run, or nothing if one node finds no taker.

    Each node is offered alone, since claims of single nodes cannot make a cycle.
    """
    claims = []
    later = range(run[0].provider + 1, len(grants.claimants))
    for node in (node for vertex in run for node in vertex.nodes):
        offers = ((provider, claim) for provider in later for claim in grants.claimants[provider].claim([node]))
        taken = next((offer for offer in offers if offer[1].worthwhile), None)
        if taken is None:
            return []
        claims.append(taken)
    return claims
