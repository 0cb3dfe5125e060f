"""Tree ensembles, without a branch: several trees descend together, as many steps as the deepest needs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from splice_fused.generate.code import Code, KernelRoutine, share
from splice_fused.generate.typed import Pointer, Val

TOGETHER = 8  # Trees. Each step waits for two loads, which the others' steps hide.
ROWS_AT_ONCE = 64  # They pass through one group of trees while it is in the cache.
VOTE_LANES = 4


class TreeArguments(NamedTuple):
    """The rows of features, the forest's tables, and the output."""

    features: Pointer
    width: Val
    rows: Val
    blocks: Val
    roots: Pointer  # int32, TOGETHER for each group.
    depths: Pointer  # int32, for each group.
    groups: Val
    nodes: Pointer  # Four words each: feature, threshold, and the next node's first word if above it and if not.
    votes: Pointer  # float64, as [node][padded targets].
    padded: Val
    targets: Val
    output: Pointer


@dataclass(frozen=True)
class Trees(KernelRoutine):
    """The kernel that sums a forest's votes. A task is a block of rows."""

    def emit(self, k: Code) -> None:
        a = k.arguments(TreeArguments)
        nodes, votes, sums = a.nodes.view("int32"), a.votes.view("float64"), k.scratch.view("float64")
        first, end = share(a.rows, a.blocks, k.task)
        with k.loop(first, end, ROWS_AT_ONCE) as start:
            count = (end - start).at_most(ROWS_AT_ONCE)
            with k.loop(0, count * a.padded) as i:
                sums[i] = 0
            with k.loop(0, a.groups) as group, k.loop(0, count) as row:
                x, roots = a.features + (start + row) * a.width, a.roots.view("int32") + group * TOGETHER
                places = [k.var(roots[tree].cast("int64")) for tree in range(TOGETHER)]
                with k.loop(0, a.depths.view("int32")[group].cast("int64")):
                    for place in places:
                        node = nodes + place.get
                        within = x[node[0].cast("int64")] <= node.view("float32")[1]
                        place.set((node + 2)[within.cast("int64")].cast("int64"))
                with k.loop(0, a.padded, VOTE_LANES) as at:
                    total = (sums + row * a.padded + at).load(VOTE_LANES)
                    for place in places:
                        total += (votes + (place.get >> 2) * a.padded + at).load(VOTE_LANES)
                    (sums + row * a.padded + at).store(total)
            with k.loop(0, count) as row, k.loop(0, a.targets) as target:
                a.output[(start + row) * a.targets + target] = sums[row * a.padded + target].cast("float32")
