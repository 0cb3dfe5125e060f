import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.models import alone, graph, normal

MODEL = graph("a = MatMul(x, w) b = Tanh(a) y = MatMul(b, w)", {"x": normal(1, 256)}, dynamic=True, w=normal(256, 256))
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's fork and affinity")


def workers(before):
    return [thread for thread in threading.enumerate() if thread not in before]


@pytest.mark.parametrize("arena", [True, False])
def test_many_threads_share_a_session(arena):
    opened = alone(MODEL, "fused", intra_op_num_threads=3, enable_cpu_mem_arena=arena)
    feeds = [{"x": normal(rows, 256)} for rows in (1, 7, 64, 130)]
    want = [alone(MODEL, "fused", intra_op_num_threads=1).run(None, feed)[0] for feed in feeds]
    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(lambda i: np.array_equal(opened.run(None, feeds[i % 4])[0], want[i % 4]), range(600)))
    assert bool(opened._opened.lineup.members[0].provider._started[1]._idle) == arena


def test_the_thread_count_includes_the_caller_and_close_ends_the_workers():
    before = threading.enumerate()
    with alone(MODEL, "fused", intra_op_num_threads=4):
        assert len(workers(before)) == 3
    assert not workers(before)


def test_dropping_a_session_ends_its_workers():
    before = threading.enumerate()
    alone(MODEL, "fused", intra_op_num_threads=2).run(None, {"x": normal(64, 256)})
    assert not workers(before)


def test_idle_workers_go_to_sleep():
    opened = alone(MODEL, "fused", intra_op_num_threads=3)
    opened.run(None, {"x": normal(64, 256)})
    crew = opened._opened.lineup.members[0].provider._started[1]._pool._crew
    deadline = time.monotonic() + 30
    while not all(worker.asleep for worker in crew._workers):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@linux
@pytest.mark.parametrize("bind", [True, False])
def test_bind_threads_pins_the_workers_and_not_the_caller(bind):
    before, cores = threading.enumerate(), os.sched_getaffinity(0)
    with alone(MODEL, "fused", intra_op_num_threads=2, bind_threads=bind):
        (worker,) = workers(before)
        assert len(os.sched_getaffinity(worker.native_id)) == (1 if bind else len(cores))
        assert os.sched_getaffinity(0) == cores


@linux
def test_a_session_works_on_both_sides_of_a_fork_and_python_exits_cleanly(tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL)
    script = """if True:
        import os, sys, threading, numpy as np, splice
        options = splice.SessionOptions(intra_op_num_threads=2, allow_fallback=False)
        session = splice.InferenceSession(sys.argv[1], options, ["fused"])
        feeds = [{"x": np.full((64, 256), value, np.float32)} for value in (0.01, -0.02)]
        want = [session.run(None, feed)[0] for feed in feeds]
        child = os.fork() == 0
        own = 1 if child else 0
        assert all(np.array_equal(session.run(None, feeds[own])[0], want[own]) for _ in range(300))
        assert threading.active_count() == 2
        sys.exit(0 if child else os.waitstatus_to_exitcode(os.wait()[1]))
    """
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.onnx"], check=True, timeout=120)
