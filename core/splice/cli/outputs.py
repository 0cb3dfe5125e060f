"""Print and save a run's results."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from splice.errors import InvalidArgument
from splice.system.files import atomic_write
from splice.system.wording import shape_text

MAX_ROWS = 64


def describe(name: str, value: Any, top: int | None) -> Iterator[str]:
    """The lines that show one output: its values, or with `top` the highest of each row."""
    if not isinstance(value, np.ndarray):
        yield f"{name}: {value}"
        return
    yield f"{name}: {value.dtype} {shape_text(value.shape)}"
    while value.ndim > 2 and value.shape[-1] == 1:  # A classifier may end in [batch, classes, 1, 1].
        value = value[..., 0]
    if top is None or not value.size or not value.ndim or "float" not in value.dtype.name:
        yield "  " + np.array2string(value, max_line_width=110, threshold=64, edgeitems=4, prefix="  ")
        return
    rows = value.reshape(-1, value.shape[-1])
    for number, row in enumerate(rows[:MAX_ROWS].astype(np.float64)):
        if len(rows) > 1:
            yield f" row {number}"
        for index in np.argsort(-row, kind="stable")[:top]:
            yield f"  {index:>6}  {row[index]:.6g}"
    if len(rows) > MAX_ROWS:
        yield f" and {len(rows) - MAX_ROWS} more rows; save them with --output"


def save(results: Mapping[str, Any], path: Path) -> None:
    """Write an .npz file as np.savez would, but atomically and with any names."""
    for name, value in results.items():
        if not isinstance(value, np.ndarray) or value.dtype.kind == "V":
            raise InvalidArgument(f"Output {name!r} is of a type that .npz cannot hold. Run the model from Python.")
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, value in results.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, value.astype(str) if value.dtype.kind == "O" else value, allow_pickle=False)
