"""Decoding images and selecting boxes."""

from __future__ import annotations

import importlib.util
import io

import numpy as np

from splice_numpy.imports import importing
from splice_numpy.table import Array, op, option_of


def _needs_pillow(*_: object) -> str | None:
    return None if importlib.util.find_spec("PIL") else "it needs Pillow: install Splice with the extra [image]"


@op("ImageDecoder", check=_needs_pillow)
def image_decoder(data: Array, *, pixel_format: str) -> Array:
    with importing:
        from PIL import Image

        Image.init()  # It imports the formats' modules.

    mode = option_of({"RGB": "RGB", "BGR": "RGB", "Grayscale": "L"}, pixel_format, "pixel_format")
    try:
        formats = ["BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP"]  # The standard's.
        image = np.atleast_3d(np.array(Image.open(io.BytesIO(data.tobytes()), formats=formats).convert(mode)))
    except (OSError, Image.DecompressionBombError):  # The standard asks for an empty matrix.
        return np.zeros((0, 0, len(mode)), np.uint8)
    return image[..., ::-1] if pixel_format == "BGR" else image


@op("NonMaxSuppression")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_boxes: Array | None = None,
    max_overlap: Array | None = None,
    min_score: Array | None = None,
    *,
    center_point_box: int,
) -> Array:
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise ValueError("its boxes do not match its scores")
    a, b = boxes[..., :2], boxes[..., 2:]
    lows, highs = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
    chosen = []
    for image, kind in np.ndindex(scores.shape[:2]):
        low, high, score = lows[image], highs[image], scores[image, kind]
        area, left = (high - low).prod(1), np.argsort(-score, kind="stable")
        left = left if min_score is None else left[score[left] > min_score.item()]
        for _ in range(0 if max_boxes is None else max_boxes.item()):
            if not left.size:
                break
            best, left = left[0], left[1:]
            chosen.append((image, kind, best))
            shared = np.maximum(np.minimum(high[best], high[left]) - np.maximum(low[best], low[left]), 0).prod(1)
            overlap = shared / (area[best] + area[left] - shared)
            left = left[~(overlap > (0 if max_overlap is None else max_overlap.item()))]
    return np.array(chosen, np.int64).reshape(-1, 3)
