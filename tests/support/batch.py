"""A small encoder with a data set for it, and scripts that run without a network."""

import os
import subprocess
import sys
import textwrap
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.models import ints, model, normal

TABLE = normal(50, 8)
ENCODER = model(
    """(int64[batch, seq] ids) => (float[batch, seq, 8] hidden, float[batch, 8] pooled) {
        e = Gather(table, ids) hidden = Tanh(e) pooled = ReduceMean<keepdims = 0>(hidden, one) }""",
    table=TABLE,
    one=ints(1),
)


def sequences(count):
    rng = np.random.default_rng(0)
    return [rng.integers(50, size=size).tolist() for size in rng.integers(1, 9, count)]


def write_inputs(folder, count, files=3):
    """Write the model as m.onnx, and `count` rows in the folder `in`."""
    (folder / "m.onnx").write_bytes(ENCODER)
    (folder / "in").mkdir()
    table, size = pa.table({"id": range(count), "ids": sequences(count)}), -(-count // files)
    for i in range(files):
        pq.write_table(table.slice(i * size, size), folder / f"in/{i}.parquet", row_group_size=size // 3 + 1)


def assert_scored(output, count):
    """Assert that the output has every row once, in order, with its own results."""
    table = pq.read_table(output).to_pydict()
    assert table["id"] == list(range(count))
    want = [np.tanh(TABLE[ids]) for ids in sequences(count)]
    assert list(map(len, table["hidden"])) == list(map(len, want))
    np.testing.assert_allclose(np.concatenate(table["hidden"]), np.concatenate(want), atol=1e-6)
    np.testing.assert_allclose(table["pooled"], [each.mean(0) for each in want], atol=1e-6)


# Brings the loopback interface up, once it is sure that there is no other.
_PRELUDE = """
import fcntl, socket, struct
assert [name for _, name in socket.if_nameindex()] == ["lo"]
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 0x41))
"""


@cache
def _unshare():
    for flags in ("-n", "-rn"):
        command = ["unshare", flags, "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        try:
            subprocess.run([*command, sys.executable, "-c", _PRELUDE], check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            continue
        return command
    return None


def offline(script, folder):
    """Run a script in a network namespace with nothing but loopback. Every process that it starts ends with it."""
    if not (command := _unshare()):
        pytest.skip("Ray starts only in a network namespace with nothing but loopback, and `unshare` cannot make one")
    (folder / "script.py").write_text(_PRELUDE + textwrap.dedent(script))
    paths = [str(folder), str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [*command, sys.executable, "script.py"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout
