"""`splice.batch` beside a bare loop over the same batches, and its peak memory at ten times the rows.

    python benchmarks/batch.py ENCODER.onnx [--rows 500]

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
    """Of 8 to 64 tokens, in one row group."""
    rng = np.random.default_rng(0)
    ids = [rng.integers(1000, 30_000, size) for size in rng.integers(8, 65, count)]
    ones, zeros = list(map(np.ones_like, ids)), list(map(np.zeros_like, ids))
    pq.write_table(
        pa.table({"id": range(count), "input_ids": ids, "attention_mask": ones, "token_type_ids": zeros}), path
    )


def measure(model: str, rows: Path) -> tuple[float, float, float]:
    """The seconds in all and within `session.run`, which is the bare loop at the same moments; and peak MiB."""
    run, calls = splice.InferenceSession.run, []

    def timed(session, names, feeds):
        start = time.perf_counter()
        results = run(session, names, feeds)
        calls.append((len(feeds["input_ids"]), time.perf_counter() - start))
        return results

    with tempfile.TemporaryDirectory() as output, patch.object(splice.InferenceSession, "run", timed):
        summary = score(model, rows, output, keep=["id"])
    # The trial runs at the start are overhead.
    needed = np.cumsum([count for count, _ in calls[::-1]]) <= summary.rows
    bare = sum(seconds for (_, seconds), counts in zip(calls[::-1], needed, strict=True) if counts)
    return summary.seconds, bare, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, default=500)
    arguments = parser.parse_args()
    for count in (arguments.rows, 10 * arguments.rows):
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as process:
            write_rows(rows := Path(folder, "rows.parquet"), count)
            seconds, bare, peak = process.submit(measure, arguments.model, rows).result()
        print(f"{count:,} rows: {count / seconds:.1f} rows/s, {bare / seconds:.1%} of the bare loop, {peak:.0f} MiB")
