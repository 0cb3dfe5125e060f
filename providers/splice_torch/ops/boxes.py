"""NonMaxSuppression. All images and classes advance together, by a block of their best remaining boxes at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from splice_torch.table import Kind, op

_PAIRS_ON_CPU = 1 << 15  # Of boxes, compared at once. Their few temporaries fit an L2 cache.
_PAIRS_ON_GPU = 1 << 23  # Enough work to outweigh the launches and waits of a block.
_MIN_BLOCK = 16
_PASSES_PER_WAIT = 4


def _measured(boxes: Tensor, centred: int) -> Tensor:
    """Five rows: the low corner, the high corner and the area of each box."""
    a, b = boxes.T.chunk(2)
    low, high = (a - b / 2, a + b / 2) if centred else (torch.minimum(a, b), torch.maximum(a, b))
    height, width = (high - low).chunk(2)
    return torch.cat([low, high, height * width])


def _overlapping(first: Tensor, second: Tensor, max_overlap: float) -> Tensor:
    """For measured boxes of [5, group, box], which pairs of a group overlap too much. A box of NaN overlaps none."""
    a, b = first[..., None], second[:, :, None]
    height, width = (torch.minimum(a[i + 2], b[i + 2]).sub_(torch.maximum(a[i], b[i])).clamp_(min=0) for i in (0, 1))
    shared = height.mul_(width)
    return shared.div_((a[4] + b[4]).sub_(shared)) > max_overlap


def _survivors(block: Tensor, eligible: Tensor, max_overlap: float) -> Tensor:
    """Which eligible boxes no earlier survivor overlaps.

    Each pass settles at least one more box, and in practice a few passes settle all.
    """
    suppresses = _overlapping(block, block, max_overlap).triu_(1).float()
    alive = eligible
    while True:
        for _ in range(_PASSES_PER_WAIT):
            before, alive = alive, eligible & (alive[:, None].float().bmm(suppresses)[:, 0] == 0)
        if torch.equal(before, alive):
            return alive


def _selected(boxes: Tensor, counts: Tensor, max_boxes: int, max_overlap: float) -> Tensor:
    """Which measured boxes are selected. They lie in groups of `counts`, each in the order of its scores."""
    device, total = boxes.device, boxes.shape[1]
    pairs = _PAIRS_ON_CPU if boxes.is_cpu else _PAIRS_ON_GPU
    selected = torch.zeros(total + 1, dtype=torch.bool, device=device)  # The last is for places past a group's end.
    # These describe the groups that are not finished. `kept` is filled up with boxes of NaN.
    ends = counts.cumsum(0)
    starts, found, kept = ends - counts, torch.zeros_like(counts), boxes.new_empty(5, len(counts), 0)
    while True:
        unfinished = ((starts < ends) & (found < max_boxes)).nonzero()[:, 0]
        if not len(unfinished):
            return selected[:-1]
        starts, ends, found = starts[unfinished], ends[unfinished], found[unfinished]
        longest, most_found = torch.stack([ends - starts, found]).amax(1).tolist()
        kept = kept[:, unfinished, :most_found]
        size = min(max(math.isqrt(pairs // len(starts)), _MIN_BLOCK), longest)
        places = starts[:, None] + torch.arange(size, device=device)
        inside = places < ends[:, None]
        block, alive = boxes[:, places.clamp(max=total - 1)], inside
        step = max(pairs // places.numel(), _MIN_BLOCK)
        for first in range(0, most_found, step):
            alive = alive & ~_overlapping(block, kept[..., first : first + step], max_overlap).any(2)
        alive = _survivors(block, alive, max_overlap)
        ranks = found[:, None] + alive.cumsum(1)
        alive = alive & (ranks <= max_boxes)
        selected[torch.where(inside, places, total)] = alive
        kept = torch.cat([kept, kept.new_full((5, len(starts), size + 1), math.nan)], 2)
        kept.scatter_(2, torch.where(alive, ranks - 1, most_found + size).expand(block.shape), block)
        starts, found = starts + size, found + alive.sum(1)


@op("NonMaxSuppression", Kind.UNIQUE, sizes=[2, 3, 4])
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_boxes: Sequence[int] | None = None,
    max_overlap: Sequence[float] | None = None,
    min_score: Sequence[float] | None = None,
    *,
    center_point_box: int,
) -> Tensor:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError("its boxes do not match its scores")
    if any(limit is not None and len(limit) != 1 for limit in (max_boxes, max_overlap, min_score)):
        raise ValueError("each of its limits must be one number")
    boxes, scores = boxes.detach().float(), scores.detach().float()
    candidates = (torch.ones_like(scores, dtype=torch.bool) if min_score is None else scores > min_score[0]).nonzero()
    # Unlike negation, the difference makes both zeros equal for a sort by bits. NaN comes last.
    candidates = candidates[(0 - scores[candidates.unbind(1)]).argsort(stable=True)]
    groups, order = (candidates[:, 0] * scores.shape[1] + candidates[:, 1]).sort(stable=True)
    candidates = candidates[order]
    measured = _measured(boxes[candidates[:, 0], candidates[:, 2]], center_point_box)
    counts = groups.unique_consecutive(return_counts=True)[1]  # type: ignore[no-untyped-call]
    return candidates[_selected(measured, counts, max_boxes[0] if max_boxes else 0, (max_overlap or [0])[0])]
