"""TopK and NonMaxSuppression."""

from __future__ import annotations

from splice import Unsupported
from splice_fused import primitives as p
from splice_fused.callouts.results import KeptRows
from splice_fused.lower.builder import Builder, axis_of, number, require
from splice_fused.lower.index import gather_elements
from splice_fused.lower.rules import BYTES, rule
from splice_fused.primitives import Tensor
from splice_fused.sizes import Size, larger, product, smaller

_MAX_LENGTH = 2**31  # A heap's entry has 32 bits for a position.
_AMPLE = 1 << 17  # Boxes. A run that keeps more, and more than it was given, goes to the next provider.


def _single(b: Builder, tensor: Tensor, name: str) -> Size:
    require(product(tensor.shape) == 1, f"{name} must be a single number")
    return b.sizes(tensor)[0]


@rule("TopK", ("float32", "int32", *BYTES), sizes=[1], outputs=2)
def top_k(b: Builder, x: Tensor, k: Tensor, *, axis: int, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    """The values and their indices, which are sorted whether that is asked for or not."""
    rank, axis, count = len(x.shape), axis_of(axis, len(x.shape)), _single(b, k, "k")
    length, others = x.shape[axis], [each for each in range(rank) if each != axis]
    require(0 <= count <= length, f"k is {count}, for an axis of size {length}")
    if length > _MAX_LENGTH:
        raise Unsupported("no kernel for so long an axis")
    lead = [x.shape[each] for each in others]
    rows = b.reshape(b.transpose(x, [*others, axis]), (product(lead), length))
    best = b.add(p.Best([rows], Tensor((rows.shape[0], count), "int64"), bool(largest)))
    indices = b.transpose(b.reshape(best, (*lead, count)), [*range(axis), rank - 1, *range(axis, rank - 1)])
    return [gather_elements(b, x, indices, axis=axis), indices]


@rule("NonMaxSuppression", sizes=[2], finish=lambda attributes: KeptRows())
def non_max_suppression(
    b: Builder,
    boxes: Tensor,
    scores: Tensor,
    max_boxes: Tensor | None = None,
    max_overlap: Tensor | None = None,
    min_score: Tensor | None = None,
    *,
    center_point_box: int,
) -> Tensor:
    require(len(scores.shape) == 3, "its scores must have three axes")
    images, classes, count = scores.shape
    require(boxes.shape == (images, count, 4), f"boxes {list(boxes.shape)} do not match scores {list(scores.shape)}")
    if count > _MAX_LENGTH:
        raise Unsupported("no kernel for so many boxes")
    limit = smaller(larger(_single(b, max_boxes, "the number of boxes"), 0), count) if max_boxes else 0
    thresholds = [b.scalar(max_overlap) if max_overlap else number(0), *([b.scalar(min_score)] if min_score else [])]
    room = smaller(images * classes * limit, larger(images * count, _AMPLE))
    output = Tensor((1 + room, 3), "int64")
    return b.add(
        p.Suppression([boxes, scores, *(each.payload for each in thresholds)], output, bool(center_point_box), limit)
    )
