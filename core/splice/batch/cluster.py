"""Score parts on Ray Data, which schedules them and retries those of a worker that dies.

Rows are read on the driver's node, and the driver writes the results, so workers need none of its files.
Each block is one row that holds a pickled part. That way Ray neither splits a part nor converts its types.
"""

from __future__ import annotations

import copy
import logging
import os
import pickle
import tempfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from splice.batch.inputs import Cut, File, Part, read_parts
from splice.batch.scorer import Recipe, Scorer, write_tables
from splice.batch.survey import needed_columns
from splice.errors import Fail, ProviderUnavailable, SpliceError
from splice.model.source import Source
from splice.options import Request, SessionOptions
from splice.ort.terms.providers import CPU, device_of, is_ort_name
from splice.plugins.config import VARIABLE, load_config
from splice.plugins.registry import Registry
from splice.plugins.start import resolve
from splice.session import InferenceSession, pickling
from splice.system.once import once

try:
    import ray
    import ray.data

    from splice.batch.attempts import Attempts, counting_attempts
    from splice.batch.launch import connected
except ImportError as error:
    raise ProviderUnavailable(
        f"Ray cannot be imported ({error}). Install Splice with the extra [ray], or run `pip install 'ray[data]'`."
    ) from None

THREADS = 4  # For a worker, unless the options or the number of workers say otherwise.
_READERS = 2


@dataclass(frozen=True)
class Work:
    source: Source
    options: SessionOptions
    requests: list[Request]
    recipe: Recipe
    cut: Cut


def _gpus(options: SessionOptions, requests: Sequence[Request]) -> list[tuple[Request, int]]:
    """Each provider, with how many GPUs it must see."""
    registry, found = Registry(load_config(options.plugins_file)), []
    for request in requests or [(name, {}) for name in registry.config.order]:
        if is_ort_name(request[0]):
            device = device_of(*request)
        else:
            spec, settings = resolve(registry, request)
            device = str(settings.get("device", spec.device.name))
        kind, _, index = device.partition(":")
        number = int(index) if index.isdecimal() else 0
        found.append((request, number + 1 if kind == "cuda" else 0))
    return found


def without_gpus(options: SessionOptions, requests: Sequence[Request]) -> list[Request]:
    return [request for request, gpus in _gpus(options, requests) if not gpus] or [(CPU, {})]


def share_out(nodes: Sequence[Mapping[str, float]], gpus: int, workers: int | None, threads: int) -> tuple[int, int]:
    """The number of workers, and the CPUs of each, such that all fit on the nodes."""

    def fitting(cpus: int) -> int:
        rooms = [(node.get("CPU", 0) // cpus, node.get("GPU", 0) // gpus if gpus else 1e9) for node in nodes]
        return int(sum(map(min, rooms)))

    max_workers = fitting(1)
    if not max_workers:
        needs = f"a CPU and {gpus} GPU" if gpus else "a CPU"
        raise ProviderUnavailable(f"A worker needs {needs}, and no node of the Ray cluster has that. Add one.")
    if workers is None and gpus:
        workers = max_workers
    elif workers is None:  # As many threads as leave the fewest CPUs idle.
        options = range(threads or THREADS, 0, -1)
        cpus = next(filter(fitting, options)) if threads else max(options, key=lambda each: each * fitting(each))
        return fitting(cpus), cpus
    elif workers > max_workers:
        logging.getLogger("splice").warning(f"The cluster has room for {max_workers} workers, so it gets that many.")
        workers = max_workers
    largest = threads or int(max(node.get("CPU", 0) for node in nodes))
    return workers, next(cpus for cpus in range(largest, 0, -1) if fitting(cpus) >= workers)


def scored(
    work: Work,
    spans: Sequence[tuple[File, int, int]],
    address: str,
    workers: int | None,
) -> Generator[tuple[int, int, Any]]:
    """Each part's first row, its number of rows and its Parquet file, in any order."""
    gpus = max((count for _, count in _gpus(work.options, work.requests)), default=0)
    plugins = work.options.plugins_file or os.environ.get(VARIABLE)
    with connected(address), _settings(), counting_attempts(_this_node()) as attempts:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        workers, cpus = share_out(nodes, gpus, workers, max(work.options.intra_op_num_threads, 0))
        options = copy.copy(work.options)
        options.intra_op_num_threads, options.bind_threads = cpus, False
        model = ray.put(pickling.packed(pickling.Saved(work.source, options, work.requests)))
        rows = ray.data.from_arrow([_block(span) for span in spans]).map_batches(
            partial(_read, columns=needed_columns(work.recipe), cut=work.cut, attempts=attempts),
            compute=ray.data.TaskPoolStrategy(size=min(_READERS, len(spans))),
            num_cpus=0,
            label_selector=_this_node(),
            batch_size=None,
            batch_format="pyarrow",
        )
        results = rows.map_batches(
            Worker,
            fn_constructor_args=([model], work.recipe, Path(plugins).read_bytes() if plugins else None, attempts),
            compute=ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=2),
            num_cpus=cpus,
            num_gpus=gpus,
            batch_size=None,
            batch_format="pyarrow",
        )
        try:
            for block in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                for result in _contents(block):
                    if isinstance(result, SpliceError):
                        raise result
                    yield result
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise Fail(f"Ray gave up: {cause} Each node needs Splice, and memory for the model. Run again.") from error


def _this_node() -> dict[str, str]:
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


@contextmanager
def _settings() -> Iterator[None]:
    context, log = ray.data.DataContext.get_current().copy(), logging.getLogger("ray.data")
    level = log.level
    context.target_max_block_size = context.target_min_block_size = 1  # A part moves on as soon as it is made.
    context.enable_progress_bars = context.print_on_execution_start = False
    log.setLevel(logging.ERROR)
    try:
        with ray.data.DataContext.current(context):
            yield
    finally:
        log.setLevel(level)


def _block(content: object) -> pa.Table:
    return pa.table({"content": pa.array([pickle.dumps(content, 5)], pa.large_binary())})


def _contents(block: pa.Table) -> Iterator[Any]:
    return (pickle.loads(each.as_buffer()) for each in block["content"]) if len(block) else iter(())


def _rows_text(path: Path, start: int, end: int) -> str:
    return f"{path}, rows {start} to {end - 1} (the first is 0)"


def _read(block: pa.Table, columns: Sequence[str], cut: Cut, attempts: Attempts) -> Iterator[pa.Table]:
    try:
        for file, start, end in _contents(block):
            attempts.begin(f"reading {_rows_text(file.path, start, end)}")
            yield from map(_block, read_parts(file, start, end, columns, cut))
    except SpliceError as error:
        yield _block(error)


class Worker:
    """Scores parts on one Ray actor. Errors travel as results, so that the driver raises them as they are."""

    def __init__(self, model: list[Any], recipe: Recipe, plugins: bytes | None, attempts: Attempts) -> None:
        self._model, self._recipe, self._plugins, self._attempts = model, recipe, plugins, attempts

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        for part in _contents(block):
            yield _block(part if isinstance(part, SpliceError) else self._result(part))

    @once
    def _scorer(self) -> Scorer | SpliceError:
        """It is made for the first part, so that a death while the model loads counts as an attempt at that part."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "plugins.toml")
            path.write_bytes(self._plugins or b"version = 1")
            try:
                return Scorer(pickling.restored(InferenceSession, ray.get(self._model[0]), path), self._recipe)
            except SpliceError as error:
                return error

    def _result(self, part: Part) -> object:
        sink = pa.BufferOutputStream()
        try:
            self._attempts.begin(f"scoring {_rows_text(part.path, part.position, part.position + len(part.table))}")
            if isinstance(self._scorer, SpliceError):
                return self._scorer
            write_tables(self._scorer.score(part), self._recipe, sink)
            return part.first, len(part.table), sink.getvalue()
        except SpliceError as error:
            return error
