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
    assert bool(opened._opened.lineup.members[0].provider._runtime._idle) == arena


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
    crew = opened._opened.lineup.members[0].provider._runtime.pool._crew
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
        options = splice.SessionOptions(intra_op_num_threads=2, allow_fallback=False, cache_dir="")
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


def child(tmp_path, script):
    """Run a script that has `splice`, `open_session` and `feeds`, and give what it wrote to stderr."""
    (tmp_path / "model.onnx").write_bytes(MODEL)
    start = """if True:
        import sys, numpy as np, splice
        open_session = lambda: splice.InferenceSession(sys.argv[1], splice.SessionOptions(intra_op_num_threads=2))
        feeds = {"x": np.ones((8, 256), np.float32)}
    """
    command = [sys.executable, "-c", start + script, tmp_path / "model.onnx"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    if done.returncode == 77:
        pytest.skip("this kernel cannot forbid executable memory")
    assert done.returncode == 0, done.stderr
    return done.stderr


@linux
def test_ctrl_c_during_runs_leaves_the_pool_free(tmp_path):
    script = """
        import random, signal
        session, delays = open_session(), random.Random(0)
        (want,) = session.run(None, feeds)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(2000):
            try:
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-4, 6e-4))
                while True:
                    session.run(None, feeds)
            except KeyboardInterrupt:
                pass
        assert not session._opened.lineup.members[0].provider._runtime.pool._crew.busy.locked()
        assert np.array_equal(session.run(None, feeds)[0], want)
        session.close()
    """
    child(tmp_path, script)


@linux
def test_a_forked_child_may_turn_to_gevent(tmp_path):
    script = """
        import os, signal
        session = open_session()
        (want,) = session.run(None, feeds)
        if not (pid := os.fork()):
            from gevent import monkey
            monkey.patch_all()
            signal.alarm(60)
            same = np.array_equal(session.run(None, feeds)[0], want)
            session.close()
            os._exit(not same)
        assert os.waitpid(pid, 0)[1] == 0
    """
    child(tmp_path, script)


@linux
def test_without_executable_memory_numpy_answers(tmp_path):
    script = """
        import ctypes
        SET_MEMORY_DENY_WRITE_EXECUTE = 65
        if ctypes.CDLL(None).prctl(SET_MEMORY_DENY_WRITE_EXECUTE, 1, 0, 0, 0):
            sys.exit(77)
        session = open_session()
        assert {each["provider"] for each in session.explain().to_dict()["partitions"]} == {"numpy"}
        assert session.run(None, feeds)[0].shape == (8, 256)
    """
    assert "may not make memory executable" in child(tmp_path, script)
