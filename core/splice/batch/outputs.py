"""The output folder. A part's name says which rows it holds, so the folder is its own record of progress."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from splice.batch.manifest import FORMAT, READABLE_VERSIONS, VERSION, Job
from splice.errors import InvalidArgument
from splice.system.files import atomic_write

MANIFEST, DONE = "_splice.json", "_SUCCESS"
_PART = re.compile(r"part-(\d{12})-(\d{12})\.parquet")
_UNFINISHED = re.compile(r"\.(part-.*|_splice\.json|_SUCCESS)\.[0-9a-f]{8}\.part")
_NARROW_INDICES = re.compile(r'("dictionary<values=[^"]*, indices=)u?int(?:8|16)')
_DIFFERENCES = {
    "model": "for another model",
    "input": "for another input, or the input has changed",
    "columns": "with another --column",
    "schema": "with another --keep, or other output types",
}


class Folder:
    """The output of one job: its manifest, its parts, and at the end a mark of success."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @contextlib.contextmanager
    def claimed(self, job: Job) -> Iterator[None]:
        """Hold the folder for a job. It must be new, empty, or that same job's."""
        try:
            self._path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidArgument(
                f"The output {self._path} must be a folder: {error.strerror}. Name another."
            ) from None
        with self._alone():
            names = os.listdir(self._path)
            if MANIFEST in names:
                self._check(job)
            elif not all(map(_UNFINISHED.fullmatch, names)):
                raise InvalidArgument(f"{self._path} holds files that `splice batch` did not write. Name a new folder.")
            for name in filter(_UNFINISHED.fullmatch, names):
                (self._path / name).unlink()
            if MANIFEST not in names:
                with atomic_write(self._path / MANIFEST) as file:
                    file.write(json.dumps(job.manifest(), indent=1).encode())
            yield

    def version(self) -> int:
        """The version of the format in which the folder was begun, or will be."""
        return self._saved_manifest()["version"] if os.path.exists(self._path / MANIFEST) else VERSION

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

    def _check(self, job: Job) -> None:
        """Raise unless the folder is this job's. A folder keeps the version of the format with which it was begun."""
        saved = self._saved_manifest()
        wanted = job.manifest(saved["version"])
        # A folder may have been begun with a kept column's own narrow dictionary.
        saved["schema"] = json.loads(_NARROW_INDICES.sub(r"\1int32", json.dumps(saved["schema"])))
        for key, difference in _DIFFERENCES.items():
            if saved[key] != wanted[key]:
                raise InvalidArgument(f"{self._path} was written {difference}. Name a new folder, or delete this one.")

    def _saved_manifest(self) -> dict[str, Any]:
        try:
            saved = json.loads((self._path / MANIFEST).read_bytes())
            version = saved["version"]
            if saved["format"] != FORMAT or version not in READABLE_VERSIONS:
                raise InvalidArgument(f"{self._path} has version {version} of the format. Upgrade Splice.")
            return {key: saved[key] for key in ("version", *_DIFFERENCES)}
        except (OSError, json.JSONDecodeError, UnicodeError, LookupError, TypeError):
            raise InvalidArgument(f"{self._path / MANIFEST} is damaged. Name a new folder.") from None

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
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if getattr(error, "errno", None):  # The system's, and not Arrow's word for a footer that makes no sense.
            raise InvalidArgument(f"{path} cannot be read: {error}. Make it readable, or delete it.") from None
        return None
