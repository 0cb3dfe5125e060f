"""One call of `score`, from the checks to the last part."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from tqdm import tqdm

from splice.batch.formats.base import Wanted
from splice.batch.inputs import Cut, File, Part, find_paths, open_files, read_parts, without_null_partitions
from splice.batch.manifest import Job
from splice.batch.outputs import Folder
from splice.batch.scorer import Recipe, Scorer, write_tables
from splice.batch.survey import choices_for, needed_columns, survey
from splice.errors import InvalidArgument
from splice.model.files import ModelArgument
from splice.options import ProviderArgument, SessionOptions, check_options, read_requests
from splice.session import InferenceSession

Span = tuple[File, int, int]
"""Rows of one file that have no results yet."""


@dataclass(frozen=True)
class Summary:
    """What a call of `score` did."""

    rows: int
    """The rows that this call scored."""
    skipped: int
    """The rows that were in the output from an earlier call."""
    seconds: float
    """The time that it took after the model was loaded."""

    @property
    def rows_per_second(self) -> float:
        """The speed of this call."""
        return self.rows / self.seconds

    def __str__(self) -> str:
        earlier = f"; {self.skipped:,} were done before" if self.skipped else ""
        return f"Scored {self.rows:,} rows in {self.seconds:.1f} s, {self.rows_per_second:,.1f} rows/s{earlier}"


def score(
    model: ModelArgument,
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    batch_size: int = 32,
    providers: Sequence[ProviderArgument] | None = None,
    keep: Sequence[str] = (),
    columns: Mapping[str, str | Sequence[str]] | None = None,
    ray: str | None = None,
    workers: int | None = None,
    sess_options: SessionOptions | None = None,
    progress: bool = False,
) -> Summary:
    """Run the model on every row of a file or folder, and write the results to the folder `output`.

    The input is Parquet, CSV or JSON Lines. `columns` maps an input to a column of another name, or to a column for
    each feature: `["a", "b"]`, `"a,b"` or `"f*"`. `ray` is "local" or a cluster's address. Calling it again goes on
    where it stopped.
    """
    options = SessionOptions() if sess_options is None else sess_options
    check_options(options)
    _check(input, output, batch_size, columns, ray, workers)
    keep = list(dict.fromkeys([keep] if isinstance(keep, str) else keep or ()))
    requests = read_requests(providers) or options._providers
    paths = find_paths(Path(input))
    if ray:
        from splice.batch import cluster

    with ExitStack() as stack:
        # The driver only tries a few rows, and need not have the workers' GPU.
        own = cluster.without_gpus(options, requests) if ray else requests
        session = stack.enter_context(InferenceSession(model, options, own))
        start, source, folder = time.perf_counter(), session._open().source, Folder(Path(output))
        choices = choices_for(session, columns or {})
        numbers = [choices[each.name] for each in session.get_inputs() if each.type != "tensor(string)"]
        wanted = Wanted(list(choices.values()), numbers, [[name] for name in keep])
        files = open_files(Path(input), paths, wanted)
        if folder.version() == 1:
            files = without_null_partitions(files, wanted)
        recipe, cut = survey(session, files, choices, keep, int(batch_size))
        given = Path(model) if isinstance(model, str | os.PathLike) else bytes(model)
        stack.enter_context(folder.claimed(Job(given, source, files, choices, recipe.schema)))
        total = sum(file.rows for file in files)
        spans = _spans(files, folder.missing(total))
        left = sum(end - begin for _, begin, end in spans)
        pause = 0.1 if sys.stderr and sys.stderr.isatty() else 10
        bar = tqdm(total=total, initial=total - left, unit="row", mininterval=pause, disable=not progress)
        stack.enter_context(bar)
        if ray and spans:
            session.close()
            work = cluster.Work(source, options, requests, recipe, cut)
            for first, rows, data in stack.enter_context(closing(cluster.scored(work, spans, ray, workers))):
                with folder.new_part(first, rows) as file:
                    file.write(data)
                bar.update(rows)
        else:
            _score_here(Scorer(session, recipe), recipe, cut, spans, folder, bar.update)
        if not total:
            with folder.new_part(0, 0) as file:
                write_tables([], recipe, file)
        if folder.missing(total):
            raise InvalidArgument(f"Parts went missing from {output} during the run. Run the command again.")
        folder.finish()
        return Summary(left, total - left, time.perf_counter() - start)


def _score_here(
    scorer: Scorer, recipe: Recipe, cut: Cut, spans: Sequence[Span], folder: Folder, advance: Callable[[int], object]
) -> None:
    """Score in this process. One part is written while the next is scored."""

    def write(part: Part, tables: Iterable[Any]) -> None:
        with folder.new_part(part.first, len(part.table)) as file:
            write_tables(tables, recipe, file)

    with ThreadPoolExecutor(1, "splice-writer") as writer:
        written = writer.submit(lambda: None)
        for part in (part for span in spans for part in read_parts(*span, needed_columns(recipe), cut)):
            tables = scorer.score(part, advance)
            written.result()
            written = writer.submit(write, part, tables)
        written.result()


def _spans(files: Sequence[File], gaps: Sequence[tuple[int, int]]) -> list[Span]:
    bounds = ((file, max(a - file.first, 0), min(b - file.first, file.rows)) for file in files for a, b in gaps)
    return [(file, start, end) for file, start, end in bounds if start < end]


def _is_choice(value: Any) -> bool:
    return (
        isinstance(value, str | list | tuple) and value not in ([], ()) and all(isinstance(each, str) for each in value)
    )


def _check(input: Any, output: Any, batch_size: Any, columns: Any, ray: Any, workers: Any) -> None:
    for name, path in (("input", input), ("output", output)):
        if not isinstance(path, str | os.PathLike) or "://" in str(path):
            raise InvalidArgument(f"The {name} must be a path on this machine, but is {path!r:.100}. Mount it.")
    if Path(output).resolve().is_relative_to(Path(input).resolve()):
        raise InvalidArgument(f"The output {output} lies within the input {input}. Name a folder outside it.")
    for name, count in (("batch_size", batch_size), ("workers", 1 if workers is None else workers)):
        if not isinstance(count, Integral) or count < 1:
            raise InvalidArgument(f"{name} must be a whole number from 1, but is {count!r}.")
    if not isinstance(columns, Mapping | None) or not all(map(_is_choice, (columns or {}).values())):
        raise InvalidArgument(f"columns must be a dict from input name to column name, but is {columns!r}.")
    if ray is not None and (not isinstance(ray, str) or not ray or ray.startswith(("ray://", "http"))):
        raise InvalidArgument(f"ray must be 'local', 'auto' or HOST:PORT, on a node of the cluster, but is {ray!r}.")
    if workers and not ray:
        raise InvalidArgument("Workers are Ray's. Add --ray local, or leave --workers out.")
