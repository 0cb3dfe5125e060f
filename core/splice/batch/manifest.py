"""The manifest, which says which job an output folder belongs to.

It knows the model and the input by checksums, so that their files may be moved. Those guard against mistakes, not
forgery.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from splice.batch.inputs import File
from splice.model.source import Source
from splice.runtime.mapped import reading
from splice.tables.names import Choice

FORMAT, VERSION = "splice-batch", 2
READABLE_VERSIONS = (1, 2)
_CHUNK = 4 << 20


@dataclass(frozen=True)
class Job:
    """All that decides what an output folder holds."""

    model: Path | bytes
    source: Source
    files: Sequence[File]
    columns: Mapping[str, Choice]
    schema: pa.Schema

    def manifest(self, version: int = VERSION) -> dict[str, Any]:
        """The manifest in that version. Version 1 counts the weights within the model's file a second time."""
        names = self.source.weights.keys() if version == 1 else self.source.weights.keys() - self.source.embedded
        model = {
            "file": zlib.crc32(self.model) if isinstance(self.model, bytes) else _file_checksum(self.model),
            "weights": _weights_checksum(self.source.weights[name] for name in sorted(names)),
        }
        return {
            "format": FORMAT,
            "version": version,
            "model": model,
            "input": [
                {"name": file.name, "rows": file.rows, "crc32": _file_checksum(file.path)} for file in self.files
            ],
            "columns": dict(self.columns),
            "schema": [[field.name, _type_name(field.type)] for field in self.schema],
        }


def _weights_checksum(arrays: Iterable[NDArray[Any]]) -> int:
    total = 0
    for array in arrays:
        flat = np.frombuffer(repr(array.tolist()).encode(), np.uint8) if array.dtype.kind == "O" else array.ravel()
        for start in range(0, flat.size, _CHUNK):
            piece = flat[start : start + _CHUNK]
            with reading(piece):
                total = zlib.crc32(piece.view(np.uint8).data, total)
    return total


def _file_checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            total = zlib.crc32(chunk, total)
    return total


def _type_name(kind: pa.DataType) -> str:
    """The type as the manifest spells it: without the names of inner fields, which vary with pyarrow's release."""
    kind = getattr(kind, "storage_type", kind)
    if not kind.num_fields:
        return str(kind)
    inner = ", ".join(_type_name(kind.field(i).type) for i in range(kind.num_fields))
    return f"[{inner}]"
