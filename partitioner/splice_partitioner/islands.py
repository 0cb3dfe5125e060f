"""Hand back partitions that cost more in switches and transfers than they gain."""

from __future__ import annotations

from collections.abc import Sequence

import splice
from splice_partitioner.grants import Grants, Vertex

REASON = "too little work to be worth a partition of its own"


def hand_back_islands(grants: Grants, runs: Sequence[Sequence[Vertex]]) -> bool:
    """An island holds no worthwhile claim. It is handed back only if later providers take all of it."""
    if len(runs) < 2:
        return False
    replacements: list[tuple[int, splice.Claim]] = []
    for run in runs:
        if all(vertex.claim and not vertex.claim.worthwhile for vertex in run) and (claims := _takers(grants, run)):
            for vertex in run:
                assert vertex.claim
                grants.claimants[vertex.provider].refuse(vertex.claim, REASON)
            replacements += claims
    if replacements:
        grants.reassign(replacements)
    return bool(replacements)


def _takers(grants: Grants, run: Sequence[Vertex]) -> list[tuple[int, splice.Claim]]:
    """Each node is offered alone: claims of single nodes cannot make a cycle."""
    claims = []
    for node in (node for vertex in run for node in vertex.nodes):
        later = range(run[0].provider + 1, len(grants.claimants))
        offers = ((provider, claim) for provider in later for claim in grants.claimants[provider].claim([node]))
        taken = next((offer for offer in offers if offer[1].worthwhile), None)
        if taken is None:
            return []
        claims.append(taken)
    return claims
