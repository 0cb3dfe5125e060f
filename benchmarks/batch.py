"""`splice.batch` beside a bare loop over the same batches, and its peak memory at ten times the rows.

    python benchmarks/batch.py ENCODER.onnx [--rows 5000] [--rounds 3]

The encoder takes input_ids, attention_mask and token_type_ids, as an export of all-MiniLM-L6-v2 does.
"""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import splice
from splice.batch import score


def write_rows(path: Path, count: int) -> None:
    """Write `count` rows of 8 to 64 tokens, in one row group."""
    rng = np.random.default_rng(0)
    ids = [rng.integers(1000, 30_000, size) for size in rng.integers(8, 65, count)]
    ones, zeros = list(map(np.ones_like, ids)), list(map(np.zeros_like, ids))
    pq.write_table(
        pa.table({"id": range(count), "input_ids": ids, "attention_mask": ones, "token_type_ids": zeros}), path
    )


def scored(model: str, rows: Path) -> float:
    with tempfile.TemporaryDirectory() as output:
        return score(model, rows, output, keep=["id"]).seconds


def peak_mib(model: str, rows: Path) -> float:
    scored(model, rows)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def batches_of(model: str, rows: Path) -> list[dict[str, np.ndarray]]:
    """The batches that `score` forms, without its trial runs at the start."""
    with patch.object(splice.InferenceSession, "run", autospec=True, side_effect=splice.InferenceSession.run) as run:
        scored(model, rows)
    batches = [call.args[2] for call in run.call_args_list]
    trial_rows = sum(len(feeds["input_ids"]) for feeds in batches) - pq.read_metadata(rows).num_rows
    while trial_rows > 0:
        trial_rows -= len(batches.pop(0)["input_ids"])
    return batches


def bare(session: splice.InferenceSession, batches: list[dict[str, np.ndarray]]) -> float:
    start = time.perf_counter()
    for feeds in batches:
        session.run(None, feeds)
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model = arguments.model
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.parquet")
        for count in (arguments.rows // 10, arguments.rows):
            write_rows(rows, count)
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                print(f"{count:,} rows: {process.submit(peak_mib, model, rows).result():.0f} MiB", flush=True)
        batches, session = batches_of(model, rows), splice.InferenceSession(model)
        for _ in range(arguments.rounds):
            loop, whole = bare(session, batches), scored(model, rows)
            print(f"{count / whole:.1f} rows/s; the bare loop {count / loop:.1f}; {loop / whole:.1%}", flush=True)
