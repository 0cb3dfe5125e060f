"""Hold a placement to the devices' capacities and to the smallest partitions that the user allows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from splice.contract import Claim, Partition, Subgraph
from splice.prepare.context import GraphContext
from splice.runtime.members import Member
from splice.runtime.plan import BodyPath, Withheld
from splice.runtime.uploads import Weights
from splice.system.wording import size_text

LIGHT_BYTES = 1024  # A claim with fewer bytes of weights, such as scales, stays with the claim before it.


def first_excess(
    partitions: Sequence[Partition], graph: Subgraph, members: Sequence[Member], ctx: GraphContext, body: BodyPath
) -> Withheld | None:
    """What to keep from the first provider that has got too much. The later ones' shares depend on that."""
    taken: dict[str, dict[str, int]] = {}
    for member in members:
        own, device = [each for each in partitions if each.provider == member.name], member.device
        least = member.restriction.min_nodes
        if small := [node for each in own if len(each.nodes) < least for node in each.nodes]:
            reason = f"restricted: its partition would have fewer than {least} nodes"
            return Withheld(member.name, reason, tuple(str(node.name) for node in small), body)
        if device.capacity is not None:
            held = taken.setdefault(device.name, ctx.uploads.held(device))
            claims = [(claim, _weights(claim, graph, ctx)) for each in own for claim in each.claims]
            if spilled := [node for claim in _spilled(claims, held, device.capacity) for node in claim.nodes]:
                reason = f"{device.name} is full: it holds {size_text(int(device.capacity))} of weights"
                return Withheld(member.name, reason, tuple(str(node.name) for node in spilled), body)
    return None


def weights_on_devices(
    partitions: Iterable[Partition], graph: Subgraph, members: Sequence[Member], ctx: GraphContext
) -> Weights:
    """The weights that the partitions bring to each device with a capacity."""
    devices = {member.name: member.device.name for member in members if member.device.capacity is not None}
    found: dict[str, dict[str, int]] = {}
    for each in partitions:
        for claim in each.claims if each.provider in devices else ():
            found.setdefault(devices[each.provider], {}).update(_weights(claim, graph, ctx))
    return found


def _weights(claim: Claim, graph: Subgraph, ctx: GraphContext) -> dict[str, int]:
    read = {value for node in claim.nodes for value in graph.reads[node]}.difference(claim.on_host)
    arrays = [ctx.constants[value] for value in read if value in ctx.constants]
    return {ctx.uploads.digest(array): array.nbytes for array in arrays}


def _spilled(claims: Sequence[tuple[Claim, dict[str, int]]], held: dict[str, int], capacity: int) -> Iterator[Claim]:
    """The claims that do not get onto the device. Those that do are added to `held`.

    It is filled in running order, and is full with the first claim that does not fit, so that a run does not go back
    and forth. A claim that could never fit does not count as that, and one whose weights are there is always taken.
    """
    free, is_full, follows_spill = capacity - sum(held.values()), False, False
    for claim, weights in claims:
        size, added = sum(weights.values()), sum(size for key, size in weights.items() if key not in held)
        if size < LIGHT_BYTES:
            spills = follows_spill or added > free
        else:
            follows_spill = spills = added > free or (is_full and added >= LIGHT_BYTES)
            is_full = is_full or (spills and size <= capacity)
        if spills:
            yield claim
        else:
            held.update(weights)
            free -= added
