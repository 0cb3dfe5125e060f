"""The output folder. A part's name says which rows it holds, so the folder is its own record of progress."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from splice.batch.inputs import File
from splice.errors import InvalidArgument
from splice.model.source import Source
from splice.runtime.mapped import reading
from splice.system.files import atomic_write

FORMAT, VERSION = "splice-batch", 1
MANIFEST, DONE = "_splice.json", "_SUCCESS"
_PART = re.compile(r"part-(\d{12})-(\d{12})\.parquet")
_UNFINISHED = re.compile(r"\.(part-.*|_splice\.json|_SUCCESS)\.[0-9a-f]{8}\.part")
_CHUNK = 4 << 20
_DIFFERENCES = {
    "model": "for another model",
    "input": "for another input, or the input has changed",
    "columns": "with another --column",
    "schema": "with another --keep, or other output types",
}


def identity(
    model: Path | bytes, source: Source, files: Sequence[File], columns: Mapping[str, str], schema: pa.Schema
) -> dict[str, Any]:
    """By content, so that files may be moved. The checksums guard against mistakes, not forgery."""
    weights = 0
    for _, array in sorted(source.weights.items()):
        flat = np.frombuffer(repr(array.tolist()).encode(), np.uint8) if array.dtype.kind == "O" else array.ravel()
        for start in range(0, flat.size, _CHUNK):
            with reading(piece := flat[start : start + _CHUNK]):
                weights = zlib.crc32(piece.view(np.uint8).data, weights)
    return {
        "format": FORMAT,
        "version": VERSION,
        "model": {"file": zlib.crc32(model) if isinstance(model, bytes) else _checksum(model), "weights": weights},
        "input": [{"name": file.name, "rows": file.rows, "crc32": _checksum(file.path)} for file in files],
        "columns": dict(columns),
        "schema": [[field.name, _type_name(field.type)] for field in schema],
    }


def _checksum(path: Path) -> int:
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


class Folder:
    """The output of one job: its manifest, its parts, and at the end a mark of success."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @contextlib.contextmanager
    def claimed(self, manifest: Mapping[str, Any]) -> Iterator[None]:
        """Hold the folder for the job that the manifest describes. It must be new, empty, or that same job's."""
        try:
            self._path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidArgument(
                f"The output {self._path} must be a folder: {error.strerror}. Name another."
            ) from None
        with self._alone():
            names = os.listdir(self._path)
            if MANIFEST in names:
                self._check(manifest)
            elif not all(map(_UNFINISHED.fullmatch, names)):
                raise InvalidArgument(f"{self._path} holds files that `splice batch` did not write. Name a new folder.")
            for name in filter(_UNFINISHED.fullmatch, names):
                (self._path / name).unlink()
            if MANIFEST not in names:
                with atomic_write(self._path / MANIFEST) as file:
                    file.write(json.dumps(manifest, indent=1).encode())
            yield

    def missing(self, rows: int) -> list[tuple[int, int]]:
        """The ranges of rows that no part holds. A damaged part is deleted, to be made again."""
        gaps, at = list[tuple[int, int]](), 0
        for found in filter(None, map(_PART.fullmatch, sorted(os.listdir(self._path)))):
            path, start, end = self._path / found[0], int(found[1]), int(found[2])
            if start < at or end > rows:
                raise InvalidArgument(f"{path} overlaps another part, or lies beyond the input. Delete it.")
            if _rows_in(path) == end - start:
                if at < start:
                    gaps.append((at, start))
                at = end
            else:
                path.unlink()
        if at < rows:
            gaps.append((at, rows))
        if gaps:
            (self._path / DONE).unlink(missing_ok=True)
        return gaps

    def new_part(self, first: int, rows: int) -> contextlib.AbstractContextManager[BinaryIO]:
        """The file to write the results of these rows to. It appears only once it is whole."""
        return atomic_write(self._path / f"part-{first:012}-{first + rows:012}.parquet")

    def finish(self) -> None:
        with atomic_write(self._path / DONE):
            pass

    def _check(self, manifest: Mapping[str, Any]) -> None:
        """Refuse a folder that another job has written."""
        try:
            saved = json.loads((self._path / MANIFEST).read_bytes())
            if (saved["format"], saved["version"]) != (FORMAT, VERSION):
                raise InvalidArgument(f"{self._path} has version {saved['version']} of the format. Upgrade Splice.")
            difference = next((text for key, text in _DIFFERENCES.items() if saved[key] != manifest[key]), None)
        except (OSError, json.JSONDecodeError, UnicodeError, LookupError, TypeError):
            raise InvalidArgument(f"{self._path / MANIFEST} is damaged. Name a new folder.") from None
        if difference:
            raise InvalidArgument(f"{self._path} was written {difference}. Name a new folder, or delete this one.")

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Lock the folder against other commands, which would cut their parts differently and write some rows twice."""
        if sys.platform == "win32":
            yield
            return
        import fcntl

        handle = os.open(self._path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InvalidArgument(f"Another command is writing to {self._path}. Wait for it to end.") from None
            except OSError:  # The file system has no locks.
                pass
            yield
        finally:
            os.close(handle)


def _rows_in(path: Path) -> int | None:
    """The number of rows in a part, or None if it is damaged."""
    try:
        return pq.read_metadata(path).num_rows
    except pa.ArrowInvalid:
        return None
