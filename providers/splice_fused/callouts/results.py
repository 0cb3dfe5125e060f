"""Make an operator's result of what native code gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True)
class KeptRows:
    """NonMaxSuppression's rows. The first row has their number."""

    def __call__(self, rows: NDArray[Any]) -> NDArray[Any]:
        return rows[1 : 1 + rows[0, 0]].copy()


@dataclass(frozen=True)
class AsDicts:
    """ZipMap's dicts."""

    labels: Sequence[Any]

    def __call__(self, scores: NDArray[Any]) -> list[dict[Any, float]]:
        labels = self.labels
        if len(scores) <= len(labels):
            return [dict(zip(labels, row)) for row in scores.tolist()]  # noqa: B905  A keyword would slow it down.
        rows: list[dict[Any, float]] = [{} for _ in range(len(scores))]
        for label, column in zip(labels, scores.T.tolist(), strict=True):
            for row, score in zip(rows, column, strict=True):  # Over twice as fast as a dict of a zip for each row.
                row[label] = score
        return rows
