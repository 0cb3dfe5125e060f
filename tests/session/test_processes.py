"""Sessions among threads, processes and signals, and over a long life."""

import copy
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import splice
from splice import errors
from support.models import PROVIDERS, graph, leaving, model, normal, session

BLOCK = graph(
    """q = MatMul(x, w) k = Transpose<perm = [0, 2, 1]>(q) s = MatMul(q, k) p = Softmax(s) a = MatMul(p, x)
    t = Asinh(a) r = Add(t, x) y = LayerNormalization(r, g)""",
    {"x": normal(1, 1, 32)},
    dynamic=True,
    w=normal(32, 32) / 8,
    g=normal(32),
)
ENDLESS = model(
    """(float[2] x, bool go) => (y) {
        y = Loop("", go, x)<body = b (int64 i, bool c, float[2] v) => (bool d, w) { d = Identity(c) w = Neg(v) }> }"""
)
FEEDS = {"x": normal(2, 9, 32)}
DECLINED = {"numpy": [], "fused": ["Asinh"], "torch": []}  # The operators of BLOCK that each leaves to numpy.
each_provider = pytest.mark.parametrize("provider", PROVIDERS)
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's fork and /proc")


def printed(tmp_path, script, data=BLOCK, *arguments):
    """By a process of its own, in which `opened(...)` makes a session."""
    (tmp_path / "m.onnx").write_bytes(data)
    (path := tmp_path / "script.py").write_text(f"""
import multiprocessing, os, signal, sys, threading, time, numpy as np, splice
def opened(*providers):
    return splice.InferenceSession("m.onnx", splice.SessionOptions(intra_op_num_threads=2), providers)
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
def feeds(batch, rows):
    return {{"x": np.random.default_rng(rows).standard_normal((batch, rows, 32), np.float32)}}
def work(session, rows=300):
    return (session or opened()).run(None, feeds(4, rows))[0]
if __name__ == "__main__":{script}""")
    done = subprocess.run([sys.executable, path, *arguments], capture_output=True, text=True, timeout=200, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@each_provider
def test_eight_threads_of_a_thousand_runs_at_mixed_shapes_equal_one_thread(provider):
    feeds = [{"x": normal(1 + i % 3, 1 + i, 32)} for i in range(41)]
    single, shared = (leaving(DECLINED[provider], BLOCK, provider, intra_op_num_threads=2) for _ in range(2))
    want = [single.run(None, each)[0] for each in feeds]

    def work(seed):
        order = np.random.default_rng(seed).integers(len(feeds), size=1000)
        return sum(np.array_equal(shared.run(None, feeds[i])[0], want[i]) for i in order)

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(work, range(8))) == [1000] * 8


def test_closing_while_threads_run_gives_right_answers_or_says_closed():
    opened, started = session(BLOCK, intra_op_num_threads=2), threading.Barrier(5)
    want = opened.run(None, FEEDS)

    def work():
        started.wait()
        with pytest.raises(errors.SessionClosed):
            while True:
                np.testing.assert_equal(opened.run(None, FEEDS), want)

    with ThreadPoolExecutor(4) as threads:
        futures = [threads.submit(work) for _ in range(4)]
        started.wait()
        time.sleep(0.05)
        opened.close()
    assert [future.exception() for future in futures] == [None] * 4


@each_provider
@pytest.mark.parametrize("clone", [lambda each: pickle.loads(pickle.dumps(each)), copy.deepcopy, copy.copy])
def test_a_pickled_session_keeps_its_settings_and_needs_no_file(tmp_path, provider, clone):
    onnx.save(onnx.ModelProto.FromString(BLOCK), path := tmp_path / "m.onnx", save_as_external_data=True)
    with leaving(DECLINED[provider], path, provider, intra_op_num_threads=1, memory_limit=1 << 30) as opened:
        for file in tmp_path.iterdir():
            file.unlink()
        opened.resize({"x": (2, None, 32)})
        opened.label = "mine"
        want, other = opened.run(None, FEEDS), clone(opened)
        assert (other.get_providers(), other.get_inputs()) == (opened.get_providers(), opened.get_inputs())
    assert (other.label, other.get_session_options().memory_limit) == ("mine", 1 << 30)
    np.testing.assert_equal(other.run(None, FEEDS), want)
    with pytest.raises(errors.SessionClosed):
        pickle.dumps(opened)


def test_a_session_on_a_table_of_functions_pickles():
    (table := splice.OpTable("mine")).op("Asinh")(np.negative)
    other = pickle.loads(pickle.dumps(session(graph("y = Asinh(x)", FEEDS), table.spec())))
    np.testing.assert_equal(other.run(None, FEEDS), [-FEEDS["x"]])


def test_a_pickle_of_version_1_opens():
    opened = pickle.loads((Path(__file__).parent / "session1.pickle").read_bytes())
    assert opened.get_inputs()[0].shape == [2]
    assert opened.run(None, {"x": [1, 2]})[0].tolist() == [3, 6]


@linux
@pytest.mark.parametrize("provider", ["fused", "torch"])
def test_a_session_works_in_forked_and_spawned_workers(tmp_path, provider):
    script = """
    want = work(session := opened(sys.argv[1]))
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(np.allclose(pool.apply(work, [session]), want, atol=1e-5))
    """
    assert printed(tmp_path, script, BLOCK, provider) == ["True"] * 2


@linux
@each_provider
def test_a_fork_in_the_middle_of_other_threads_runs_and_compiles(tmp_path, provider):
    script = """
    want = work(session := opened(sys.argv[1]))
    def churn():
        while True:
            for name in "qkspatry":  # More plans than are kept, so that it compiles all the time.
                session.run([name], feeds(4, 300)), session.run([name, "q"], feeds(4, 300))
    for _ in range(2):
        threading.Thread(target=churn, daemon=True).start()
    for _ in range(10):
        time.sleep(0.02)
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(not np.allclose(session.run(["y", "t"], feeds(4, 300))[0], want, atol=1e-5))
        print(os.wait()[1], flush=True)
    os._exit(0)
    """
    assert printed(tmp_path, script, BLOCK, provider) == ["0"] * 10


@linux
@pytest.mark.parametrize(
    "stack",
    ["walk walk", "entry_points", "get_host_cpu_name __exit__", "_create <module>"],
)
def test_a_child_opens_a_session_wherever_another_thread_was_in_opening_one(tmp_path, stack):
    """The thread lingers where `functools.cached_property`, llvmlite or an import would hold a lock."""
    script = """
    import collections, contextlib, splice_fused, splice_numpy, splice_torch, traceback
    os.environ["SPLICE_CACHE_DIR"], arrived = "cache", threading.Event()
    def linger(frame, *_):
        if not arrived.is_set() and frame.f_code.co_name == sys.argv[-1]:
            names = collections.Counter(each.f_code.co_name for each, _ in traceback.walk_stack(frame))
            if collections.Counter(sys.argv[1:]) <= names:
                arrived.set()
                time.sleep(0.3)
    def search_and_work():
        with contextlib.suppress(splice.errors.UnknownProvider):
            opened("none")
        work(None)
    threading.Thread(target=lambda: (sys.settrace(linger), search_and_work())).start()
    assert arrived.wait(60)
    if os.fork() == 0:
        signal.alarm(20)
        search_and_work()
        os._exit(0)
    print(os.wait()[1])
    """
    assert printed(tmp_path, script, BLOCK, *stack.split()) == ["0"]


@each_provider
def test_a_fork_would_wait_for_every_import_that_opening_and_running_make(tmp_path, provider):
    script = """
    from splice.system import locks
    class Watcher:
        def find_spec(self, name, *_):
            if not any(lock._lock._is_owned() for lock in locks._delaying_locks()):
                print(name)
    given = {**feeds(4, 300), "text": np.array(["ab", "c"], object)}
    sys.meta_path.insert(0, Watcher())
    print(*opened(sys.argv[1]).run(None, given)[1])
    """
    both = model(
        """(float[b, n, 32] x, string[2] text) => (y, matches) {
            s = Softmax(x) y = Asinh(s) matches = RegexFullMatch<pattern = "a.*">(text) }"""
    )
    assert printed(tmp_path, script, both, provider) == ["True", "False"]


@each_provider
def test_terminate_stops_an_endless_loop(provider):
    opened, options = leaving([] if provider == "numpy" else ["Loop"], ENDLESS, provider), splice.RunOptions()
    threading.Timer(0.1, setattr, (options, "terminate", True)).start()
    with pytest.raises(errors.Terminated):
        opened.run(None, {"x": [1, 2], "go": True}, options)
    assert opened.run(None, {"x": [1, 2], "go": False})[0].tolist() == [1, 2]


@linux
def test_ctrl_c_stops_an_endless_loop(tmp_path):
    script = """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with opened() as session:
        for _ in range(5):
            try:
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                session.run(None, {"x": [1, 2], "go": True})
            except KeyboardInterrupt:
                print(session.run(None, {"x": [1, 2], "go": False})[0][1])
    """
    assert printed(tmp_path, script, ENDLESS) == ["2.0"] * 5


@linux
def test_the_default_thread_count_follows_affinity_and_idle_threads_do_not_run(tmp_path):
    script = """
    work(session := opened())
    def ticks():
        stats = [open(f"/proc/self/task/{each.native_id}/stat").read().split() for each in threading.enumerate()[1:]]
        return len(stats), sum(int(stat[13]) + int(stat[14]) for stat in stats)
    while any(each.name == "splice-cache" for each in threading.enumerate()):
        time.sleep(0.05)
    time.sleep(0.5)
    before = ticks()
    time.sleep(1)
    print(before[0], ticks() == before)
    session.close()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    work(session := splice.InferenceSession("m.onnx", splice.SessionOptions(cache_dir="")))
    print(threading.active_count())
    """
    assert printed(tmp_path, script) == ["1", "True", "1"]


def test_processes_fill_one_code_cache_at_once(tmp_path, monkeypatch):
    script = """
    os.environ["SPLICE_CACHE_DIR"] = "cache"
    with multiprocessing.get_context("spawn").Pool(3) as pool:
        pool.map(work, [None] * 3, 1)
    entries = {each.name: each.stat().st_ino for each in os.scandir("cache/code")}
    print(np.allclose(work(opened()), work(opened("numpy")), atol=1e-4), any(".part" in name for name in entries))
    print(all(os.stat(f"cache/code/{name}").st_ino == number for name, number in entries.items()), len(entries) > 3)
    """
    assert printed(tmp_path, script) == ["True", "False", "True", "True"]


@linux
def test_memory_stays_level_over_new_shapes_and_many_sessions(tmp_path):
    script = """
    session, marks = opened(), []
    shapes = np.random.default_rng(0).permutation([(1 + i // 100, 1 + i % 100) for i in range(10_000)])
    x = feeds(100, 100)["x"].ravel()
    for i, (batch, rows) in enumerate(shapes, 1):
        session.run(None, {"x": x[: batch * rows * 32].reshape(batch, rows, 32)})
        if i in (1000, 10_000):
            marks.append(resident())
    session.close()
    before = resident()
    for rows in range(1, 201):
        with opened() as session:
            work(session, rows)
    print(marks[1] / marks[0], resident() - before)
    """
    growth, left = map(float, printed(tmp_path, script))
    assert growth < 1.05 and left < 50


@linux
@pytest.mark.parametrize("provider", ["fused", "numpy"])
def test_a_limit_on_the_address_space_gives_the_answer_or_out_of_memory(tmp_path, provider):
    script = """
    import resource, splice_fused.provider, splice_numpy.provider
    splice.InferenceSession, splice.SessionOptions  # Their imports come before the limit.
    for mebibytes in (0, 4, 20, 36, 44, 70, 1000):
        if not os.fork():
            signal.alarm(100)
            size = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE") + (mebibytes << 20)
            given = feeds(4, 300)
            resource.setrlimit(resource.RLIMIT_AS, (size, size))
            try:
                print(opened(sys.argv[1]).run(None, given)[0].shape == (4, 300, 32), flush=True)
            except splice.errors.OutOfMemory:
                print("refused", flush=True)
            os._exit(0)
        assert os.wait()[1] == 0, mebibytes
    """
    outcomes = printed(tmp_path, script, BLOCK, provider)
    assert (outcomes[0], outcomes[-1], set(outcomes)) == ("refused", "True", {"refused", "True"})


@linux
def test_torch_takes_one_thread_where_the_address_space_has_no_room_for_more(tmp_path):
    script = """
    import resource, splice_torch.provider
    opened("numpy")
    size = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE") + (200 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (size, size))
    print(*work(splice.InferenceSession("m.onnx", splice.SessionOptions(intra_op_num_threads=64), ["torch"])).shape)
    """
    assert printed(tmp_path, script) == ["4", "300", "32"]
