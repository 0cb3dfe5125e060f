"""A stored plan gives what a fresh one gives, without the compiler."""

import copy
import gc
import pickle
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import splice
from splice.cache import shelf, writer
from support.models import assert_close, constants, graph, ints, kernels, model, normal, oracle, programs, session
from support.stored import bits, compile_ahead, has_compiled

IMAGE, ROWS = {"x": normal(1, 32, 12, 12)}, {"x": normal(5, 40)}
DENSE = model("(float[n, 40] x) => (y) { h = MatMul(x, w) y = Softmax(h) }", w=normal(40, 300))
LOOP = """y, all = Loop(n, "", x)
    <body = g (int64 i, bool c, float[5, 40] s) => (bool d, float[5, 40] t, float[5, 40] u) {
    d = Identity(c)  k = Gather(steps, i)  p = Slice(s, zero, five)  m = MatMul(p, w)  t = Tanh(m)
    f = Cast<to = 1>(k)  u = Mul(t, f) }>"""
LOOP_WEIGHTS = {"w": normal(40, 40) / 8, "steps": np.arange(300), "zero": ints(0), "five": ints(5)}
CASES = {
    "products": (DENSE, ROWS),
    "winograd and resize": (
        graph(
            'a = Conv(x, w) y = Resize<mode = "linear">(a, "", s)',
            IMAGE,
            dynamic=True,
            w=normal(32, 32, 3, 3),
            s=np.float32([1, 1, 1.5, 2]),
        ),
        IMAGE,
    ),
    "two providers": (graph("a = Relu(x) b = NonZero(a) c = Cast<to = 1>(b) y = Tanh(c)", ROWS, dynamic=True), ROWS),
    "a loop": (graph(LOOP, ROWS, "y all", n=np.int64(20), **LOOP_WEIGHTS), ROWS),
    "a loop without trips": (graph(LOOP, ROWS, "y all", n=np.int64(0), **LOOP_WEIGHTS), ROWS),
    "branches": (
        graph(
            """m = ReduceMax<keepdims = 0>(x) c = Greater(m, t)
            y = If(c) <then_branch = a () => (p) { p = Exp(x) }, else_branch = b () => (q) { q = Neg(x) }>""",
            ROWS,
            t=np.float32(0),
        ),
        ROWS,
    ),
    "stages": (
        graph(
            "k = NonMaxSuppression(b, s, n) y = Add(k, n)",
            {"b": normal(1, 9, 4), "s": normal(1, 2, 9)},
            n=ints(3),
        ),
        {"b": normal(1, 9, 4), "s": normal(1, 2, 9)},
    ),
    "strings and maps": (
        graph(
            """c = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "é"], values_floats = [1.0, 2.0]>(x)
            y = ai.onnx.ml.ZipMap<classlabels_strings = ["p", "q"]>(c)""",
            {"x": np.array([["é", "z"]], object)},
        ),
        {"x": np.array([["é", "z"]], object)},
    ),
    "seeded random numbers": (graph("y = RandomNormalLike<seed = 3.0>(x)", ROWS), ROWS),
    "float16": (
        graph("y = MatMul(x, w)", {"x": normal(5, 40).astype(np.float16)}, w=normal(40, 8).astype(np.float16)),
        {"x": normal(5, 40).astype(np.float16)},
    ),
    "a constant output": (graph("y = Transpose(w)", {}, w=normal(3, 4)), {}),
}


def stored(data, folder, feeds, *providers, **settings):
    """A session that has found the plan which another left after a run on these feeds."""
    with session(data, *providers, cache_dir=folder, **settings) as first:
        first.run(None, feeds)
    second = session(data, *providers, cache_dir=folder, **settings)
    assert not has_compiled(second)
    return second


def described(opened):
    return opened.explain().to_dict(), opened.get_inputs(), opened.get_outputs(), opened.get_modelmeta()


@pytest.mark.parametrize("provider", ["fused", "numpy"])
@pytest.mark.parametrize("case", CASES)
def test_a_stored_plan_gives_the_same_bits_and_the_same_explanation(tmp_path, case, provider):
    data, feeds = CASES[case]
    fresh, loaded = session(data, provider), stored(data, tmp_path, feeds, provider)
    for _ in range(2):
        assert bits(loaded.run(None, feeds)) == bits(fresh.run(None, feeds))
    assert described(loaded) == described(fresh)
    assert not has_compiled(loaded)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("case", CASES)
def test_a_portable_plan_serves_any_number_of_threads(tmp_path, case, threads):
    data, feeds = CASES[case]
    compile_ahead(data, tmp_path, [], [feeds], intra_op_num_threads=2)
    loaded = session(data, cache_dir=tmp_path, intra_op_num_threads=threads)
    assert bits(loaded.run(None, feeds)) == bits(session(data, intra_op_num_threads=threads).run(None, feeds))
    assert not has_compiled(loaded)


@pytest.mark.parametrize("threads", [1, 2, 6])
def test_a_portable_plan_shares_the_work_out_as_a_fresh_one_does(tmp_path, threads):
    feeds = {"x": normal(1, 32, 40, 40)}
    data = graph("a = Conv(x, w) b = Softmax(a) y = MatMul(b, b)", feeds, w=normal(64, 32, 3, 3))
    compile_ahead(data, tmp_path, [], [], intra_op_num_threads=4)

    def tasks(opened):
        (program,) = programs(opened)
        values, words = program.setup([feeds["x"]]).job[3:], program.listing.words
        return [values[words[start // 8 + 2]] + words[start // 8 + 3] for start in program.listing.nodes]

    fresh = tasks(session(data, intra_op_num_threads=threads))
    assert tasks(session(data, cache_dir=tmp_path, intra_op_num_threads=threads)) == fresh
    assert (fresh[0] > 1) == (threads > 1)


def test_a_second_process_imports_no_compiler(tmp_path):
    script = """if True:
        import pickle, sys, splice
        for path in sys.argv[1:]:
            splice.InferenceSession(path).run(None, pickle.load(open(path + ".feeds", "rb")))
        print(*sorted({"onnx", "onnx_ir", "sympy", "google.protobuf"} & sys.modules.keys()))
    """
    paths = []
    for i, (data, feeds) in enumerate(each for name, each in CASES.items() if name != "a loop without trips"):
        paths.append(tmp_path / f"{i}.onnx")
        paths[-1].write_bytes(data)
        (tmp_path / f"{i}.onnx.feeds").write_bytes(pickle.dumps(feeds))
    imported = [subprocess.check_output([sys.executable, "-c", script, *paths], text=True).split() for _ in range(2)]
    assert imported == [["google.protobuf", "onnx", "onnx_ir", "sympy"], []]


def new_shape(opened):
    return opened.run(None, {"x": normal(0, 40)})


def inner_tensor(opened):
    return opened.run(["h"], ROWS)


def resized(opened):
    opened.resize({"x": [5, 40]})
    return opened.run(None, ROWS)


def on_numpy(opened):
    opened.set_providers(["numpy"])
    return opened.run(None, ROWS)


@pytest.mark.parametrize("use", [new_shape, inner_tensor, resized, on_numpy])
def test_what_a_stored_plan_cannot_serve_is_compiled_and_stored_too(tmp_path, use):
    want = bits(use(session(DENSE)))
    with stored(DENSE, tmp_path, ROWS) as second:
        assert bits(use(second)) == want
        assert has_compiled(second)
    third = session(DENSE, cache_dir=tmp_path)
    assert bits(use(third)) == want
    assert not has_compiled(third)


def test_a_handover_is_compiled_and_stored_too(tmp_path):
    data = graph('y = Resize(x, "", s)', {"x": normal(2, 3)}, dynamic=True, s=np.float32([1, 2]))
    refused = {"x": normal(0, 3)}
    with stored(data, tmp_path, {"x": normal(2, 3)}) as second:
        assert second.run(None, refused)[0].shape == (0, 6)
        (warning,) = second.explain().to_dict()["warnings"]
    third = session(data, cache_dir=tmp_path)
    assert third.run(None, refused)[0].shape == (0, 6)
    assert "handed" in warning and third.explain().to_dict()["warnings"] == [warning]
    assert not has_compiled(third)


def test_a_loop_that_was_stored_unrun_still_becomes_native(tmp_path):
    data, feeds = CASES["a loop"]
    session(data, cache_dir=tmp_path).close()
    for compiles in (True, False):
        with session(data, cache_dir=tmp_path) as opened:
            assert_close(opened.run(None, feeds), oracle(data, feeds), 1e-4)
            (body,) = opened._opened.engine.plan.bodies.values()
            assert any(body.kernels[0].loops.values()) and has_compiled(opened) == compiles


def test_a_later_program_shares_the_stored_weights_in_memory_and_on_disk(tmp_path):
    data = graph("y = MatMul(x, w)", ROWS, dynamic=True, w=normal(40, 300))
    with stored(data, tmp_path, ROWS) as opened:
        other = {"x": normal(40, 40)}
        opened._opened.engine.plan.kernels[0]._compile([other["x"]], winograd=True)
        new, old = programs(opened)
        assert list(map(id, constants(new))) == list(map(id, constants(old)))
        assert_close(opened.run(None, other), oracle(data, other))
    assert len(list(tmp_path.glob("plans/*.weights"))) == 1


def test_a_session_from_a_stored_plan_can_be_profiled_pickled_and_used_by_threads(tmp_path):
    want = bits(session(DENSE).run(None, ROWS))
    assert kernels(stored(DENSE, tmp_path, ROWS), ROWS) == kernels(session(DENSE), ROWS)
    assert bits(copy.deepcopy(stored(DENSE, tmp_path, ROWS)).run(None, ROWS)) == want
    opened = stored(DENSE, tmp_path, ROWS)
    with ThreadPoolExecutor(4) as pool:
        shapes = list(pool.map(lambda n: opened.run(None, {"x": normal(n, 40)})[0].shape, [0, 1, 0, 40]))
    assert shapes == [(0, 300), (1, 300), (0, 300), (40, 300)]


def test_an_entry_keeps_its_main_plan_and_the_newest_others(tmp_path, monkeypatch):
    monkeypatch.setattr(shelf, "MAX_PLANS", 3)
    data = model("(float[n, 40] x) => (y) { y = Relu(x) }")
    for rows in (1, 2, 3):
        with session(data, "numpy", cache_dir=tmp_path) as opened:
            opened.resize({"x": [rows, 40]})
    opened = session(data, "numpy", cache_dir=tmp_path)
    for rows, compiles in [(3, False), (2, False), (1, True)]:
        opened.resize({"x": [rows, 40]})
        assert has_compiled(opened) == compiles


def test_nothing_is_written_before_the_first_answer_and_all_soon_after(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "DELAY_SECONDS", 0)
    opened = session(DENSE, cache_dir=tmp_path)
    time.sleep(0.1)
    assert not (tmp_path / "plans").exists()
    opened.run(None, ROWS)
    opened._opened.planner.closing.writer._thread.join()
    assert not has_compiled(session(DENSE, cache_dir=tmp_path))


def test_a_session_that_is_dropped_is_stored_and_then_freed(tmp_path):
    gc.disable()
    try:
        opened = session(DENSE, cache_dir=tmp_path)
        own, weights = opened._opened.planner.closing.writer, weakref.ref(constants(programs(opened)[0])[0].base)
        del opened
        own.join()
        assert weights() is None
    finally:
        gc.enable()
    assert not has_compiled(session(DENSE, cache_dir=tmp_path))


def test_a_stored_plan_keeps_to_the_memory_limit(tmp_path):
    data = graph("y = Expand(x, s)", {"x": normal(1), "s": ints(1)})
    opened = stored(data, tmp_path, {"x": normal(1), "s": ints(5)}, "numpy", memory_limit=1 << 20)
    with pytest.raises(splice.errors.OutOfMemory, match="memory_limit"):
        opened.run(None, {"x": normal(1), "s": ints(1 << 22)})
