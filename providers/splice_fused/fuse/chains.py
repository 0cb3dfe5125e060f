"""Merge chains of maps into one, and that one into the epilogue of what feeds it."""

from __future__ import annotations

from dataclasses import replace

from splice_fused.fuse.match import Matcher, keeps_shape
from splice_fused.primitives import Computation, Flow, Map

MAX_OPERATIONS = 64  # Keeps a kernel's compile time and its register pressure low.


def fuse_chains(flow: Flow) -> None:
    """Merge each computation into its sole user, where one of the two is a map.

    It goes backwards, so both arms of a diamond are merged before their common source is looked at.
    """
    matcher = Matcher(flow)
    position = {primitive: i for i, primitive in enumerate(flow.primitives)}
    for producer in flow.primitives[::-1]:
        user = matcher.sole_user(producer.output)
        if not isinstance(producer, Computation) or not isinstance(user, Computation):
            continue
        # Under a broadcast, merging would repeat the producer's work for every copy.
        only_in_epilogue = producer.output in user.epilogue.loads() and user.reads().count(producer.output) == 1
        if not only_in_epilogue or not keeps_shape(user, producer.output):
            continue
        merged = user.epilogue.substitute({producer.output: producer.epilogue})
        if sum(each.op != "load" for each in merged.walk()) + len(merged.loads()) > MAX_OPERATIONS:
            continue
        if isinstance(producer, Map):
            matcher.absorb(producer, user)
            user.epilogue = merged
        elif isinstance(user, Map):
            # It takes the map's place in the order, where all the map's operands are ready.
            fused = replace(producer, output=user.output, epilogue=merged)
            matcher.absorb(producer, fused)
            matcher.absorb(user, fused)
            position[fused] = position[user]
            flow.primitives[position[user]] = fused
    flow.drop_dead()
