import gc
import logging
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

import splice
from splice import errors
from splice.system.machine import usable_cores
from support.models import PROVIDERS, assert_close, graph, ints, model, normal, oracle, placement, session

W = normal(4, 3, 3, 3)
CNN = model(
    """(float[batch, 3, 8, 8] image) => (float[batch, 4, 6, 6] y, float[batch, 4, 1, 1] pooled) {
        [conv] c = Conv(image, w)  [relu] y = Relu(c)  [pool] pooled = GlobalAveragePool(y)
        [halves] first, second = Split<axis = 1, num_outputs = 2>(c)
    }""",
    w=W,
)
FEEDS = {"image": normal(2, 3, 8, 8)}
both = pytest.mark.parametrize("provider", ["fused", "numpy"])


def test_importing_splice_loads_no_jit_and_no_torch():
    script = "import splice, sys; assert not {'llvmlite', 'torch', 'onnxruntime', 'splice_fused'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_it_describes_the_model():
    opened = splice.InferenceSession(CNN)
    assert [(x.name, x.shape, x.type) for x in opened.get_inputs()] == [("image", ["batch", 3, 8, 8], "tensor(float)")]
    assert [(y.name, y.shape) for y in opened.get_outputs()] == [
        ("y", ["batch", 4, 6, 6]),
        ("pooled", ["batch", 4, 1, 1]),
    ]
    assert opened.get_providers() == ["fused", "numpy"]


@both
def test_outputs_inner_tensors_and_nodes_come_by_name_in_the_order_asked(provider):
    opened = session(CNN, provider)
    y, pooled = oracle(CNN, FEEDS)
    (c,) = oracle(graph("y = Conv(image, w)", FEEDS, w=W), FEEDS)
    assert_close(opened.run(None, FEEDS), [y, pooled])
    assert_close(opened.run([], FEEDS), [y, pooled])
    assert_close(opened.run(["pooled", "y"], FEEDS), [pooled, y])
    assert_close(opened.run(["c", "relu", "conv", "image", "w"], FEEDS), [c, y, c, FEEDS["image"], W])
    assert_close(opened.run(["halves"], FEEDS)[0], [c[:, :2], c[:, 2:]])


@both
def test_results_share_memory_with_nothing(provider):
    feeds = {"x": normal(2, 3)}
    body = "same = Identity(x) view = Flatten(x) y = Relu(x) again = Identity(y) part = Flatten(y)"
    opened = session(graph(body, feeds, "x w same view y again part", w=W), provider)
    for _ in range(2):
        results = opened.run(["y", *["x", "w", "same", "view", "y", "again", "part"]], feeds)
        np.testing.assert_array_equal(results[2], W)
        for i, result in enumerate(results):
            assert not any(np.shares_memory(result, other) for other in [feeds["x"], *results[:i]])
            result[...] = 7
    np.testing.assert_array_equal(feeds["x"], normal(2, 3))


def test_a_contiguous_feed_is_read_in_place_and_cannot_be_changed():
    table, seen = splice.OpTable("spy"), []
    table.op("Relu")(lambda x: seen.append(x) or x + 0)
    feeds = {"x": normal(2, 3)}
    session(graph("y = Relu(x)", feeds), table.spec()).run(None, feeds)
    assert np.shares_memory(seen[0], feeds["x"])
    assert not seen[0].flags.writeable
    assert feeds["x"].flags.writeable


@both
@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        lambda x: x[..., ::-1].copy()[..., ::-1],
        lambda x: x.astype(">f4"),
        lambda x: np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape),
        np.ndarray.tolist,
    ],
)
def test_any_kind_of_array_gives_the_same_answer(provider, disguise):
    assert_close(session(CNN, provider).run(None, {"image": disguise(FEEDS["image"])}), oracle(CNN, FEEDS))


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (None, {"imgae": FEEDS["image"]}, "no input 'imgae'. Did you mean 'image'"),
        (None, {}, "lack 'image'"),
        (None, [FEEDS["image"]], "must be a dict"),
        (None, {"image": np.zeros((1, 3, 8, 8))}, r"'image' must be float32, but got float64.*astype\(np.float32\)"),
        (None, {"image": normal(1, 3, 8, 9)}, r"\[batch, 3, 8, 8\], but got \[1, 3, 8, 9\]"),
        (None, {"image": normal(3, 8, 8)}, r"but got \[3, 8, 8\]"),
        (None, {"image": None}, "'image' must be an array"),
        (None, {"image": [[1.0], []]}, "'image' cannot be read"),
        (["poled"], FEEDS, "no output, tensor or node 'poled'. Did you mean 'pooled'"),
        ("y", FEEDS, "list of names"),
    ],
)
def test_a_wrong_call_names_the_cause(names, feeds, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        session(CNN, "numpy").run(names, feeds)


@pytest.mark.parametrize("feed", [[1.5], [2**40]])
def test_a_list_is_never_truncated(feed):
    with pytest.raises(errors.InvalidArgument, match="int32"):
        session(model("(int32[1] x) => (y) { y = Neg(x) }")).run(None, {"x": feed})


@both
def test_an_initializer_that_is_an_input_is_a_default(provider):
    data = model("(float[2] x, float[2] w) => (y) { v = Neg(w) y = Add(x, v) }", w=np.float32([1, 2]))
    opened, x = session(data, provider), np.float32([10, 10])
    assert [each.name for each in opened.get_inputs()] == ["x"]
    assert opened.run(None, {"x": x, "w": x})[0].tolist() == [0, 0]
    assert opened.run(None, {"x": x})[0].tolist() == [9, 8]


@both
def test_resize_fixes_shapes_even_those_that_the_model_fixed_otherwise(provider):
    opened, feeds = session(CNN, provider), {"image": normal(5, 3, 10, 4)}
    opened.resize({"image": (5, 3, 10, 4)})
    assert opened.get_inputs()[0].shape == [5, 3, 10, 4]
    assert [each.shape for each in opened.get_outputs()] == [[5, 4, 8, 2], [5, 4, 1, 1]]
    assert_close(opened.run(["c"], feeds), oracle(graph("y = Conv(image, w)", feeds, w=W), feeds))
    with pytest.raises(errors.InvalidArgument, match=r"\[5, 3, 10, 4\]"):
        opened.run(None, FEEDS)
    opened.resize({"image": (None, 3, 8, 8)})
    assert_close(opened.run(None, FEEDS), oracle(CNN, FEEDS))


@both
@pytest.mark.parametrize(
    "shapes",
    [{"image": (1, 5, 8, 8)}, {"image": (1, 3, 2, 2)}, {"image": (3, 8, 8)}, {"image": (-1, 3, 8, 8)}, {"x": (1,)}, 3],
)
def test_a_failed_resize_leaves_the_session_as_it_was(provider, shapes):
    opened = session(CNN, provider)
    with pytest.raises(errors.InvalidArgument):
        opened.resize(shapes)
    assert opened.get_inputs()[0].shape == ["batch", 3, 8, 8]
    assert_close(opened.run(None, FEEDS), oracle(CNN, FEEDS))


@both
@pytest.mark.parametrize("body", ["y = Reshape(x, shape)", "y = MatMul(x, w)", "y = Add(x, w)", "y = Gemm(x, w)"])
def test_resize_refuses_sizes_that_a_later_node_cannot_take(provider, body):
    opened = session(graph(body, {"x": normal(4, 4)}, dynamic=True, shape=ints(2, 8), w=normal(4, 4)), provider)
    with pytest.raises(errors.InvalidArgument, match="unchanged"):
        opened.resize({"x": (4, 5)})


def test_close_frees_the_weights_and_later_calls_say_so():
    with splice.InferenceSession(CNN) as opened:
        opened.run(None, FEEDS)
        weights = weakref.ref(opened._opened.source.weights["w"])
    assert weights() is None
    opened.close()
    for call in (opened.get_inputs, opened.explain, lambda: opened.run(None, FEEDS), lambda: opened.resize({})):
        with pytest.raises(errors.SessionClosed):
            call()


@pytest.mark.parametrize("provider", PROVIDERS)
def test_close_frees_the_weights_without_the_garbage_collector(provider):
    opened, collections = session(CNN, provider), []
    opened.run(None, FEEDS)
    weights = weakref.ref(opened._opened.source.weights["w"])
    gc.disable()
    gc.callbacks.append(lambda phase, info: collections.append(info))
    try:
        opened.close()
        assert weights() is None
    finally:
        gc.callbacks.pop()
        gc.enable()
    assert collections == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@both
def test_close_gives_the_memory_back(provider):
    def resident_mib():
        return int(Path("/proc/self/statm").read_text().split()[1]) / 256

    feeds = {"x": normal(1500, 4000)}
    data = graph("a = MatMul(x, w) y = ReduceMax(a)", feeds, w=normal(4000, 4000))
    opened = session(data, provider)
    opened.run(None, feeds)
    held = resident_mib()
    opened.close()
    assert held - resident_mib() > (135 if provider == "fused" else 55)  # 61 of weights; again packed; 23 of arena.


def test_a_run_under_way_survives_close():
    table, entered, closed = splice.OpTable("slow"), threading.Event(), threading.Event()
    table.op("Relu")(lambda x: entered.set() or (closed.wait(30) and x + 0))
    opened, results = session(CNN, table.spec(), "fused"), []
    thread = threading.Thread(target=lambda: results.extend(opened.run(["pooled"], FEEDS)))
    thread.start()
    entered.wait(30)
    opened.close()
    closed.set()
    thread.join()
    assert results[0].shape == (2, 4, 1, 1)


def test_providers_follow_the_order_of_append_and_numpy_comes_last_unless_forbidden():
    options = splice.SessionOptions()
    options.append_provider("numpy")
    options.append_provider("fused")
    assert placement(splice.InferenceSession(CNN, options)) == [("numpy", ["Conv", "Relu", "GlobalAveragePool"])]
    assert session(CNN, "fused").get_providers() == ["fused", "numpy"]
    assert session(CNN, allow_fallback=False).get_providers() == ["fused"]
    with pytest.raises(errors.UnsupportedOperator, match="fused: no kernel for Asinh"):
        session(graph("y = Asinh(image)", FEEDS), allow_fallback=False)


@pytest.mark.parametrize(
    ("providers", "settings", "message"),
    [
        (["fuzed"], {}, "no provider 'fuzed'. Did you mean 'fused'"),
        ([("fused", {"speed": 11})], {}, "'speed'.*options are: 'target'"),
        (["numpy", "numpy"], {}, "twice"),
        ([3], {}, "name, a ProviderSpec"),
        ([], {"intra_op_num_threads": -2}, "intra_op_num_threads"),
        ([], {"log_severity_level": 9}, "log_severity_level"),
        ([], {"graph_optimization_level": "all"}, "graph_optimization_level"),
    ],
)
def test_a_wrong_option_names_the_cause(providers, settings, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        session(CNN, *providers, **settings)


@pytest.mark.parametrize(
    ("severity", "levels"), [(0, "DEBUG INFO WARNING"), (1, "INFO WARNING"), (2, "WARNING"), (3, "")]
)
def test_the_log_level_is_the_sessions_own(caplog, severity, levels):
    with caplog.at_level(logging.DEBUG, "splice"):
        session(model("(float[2] x) => (float[3] y) { y = Relu(x) }"), log_severity_level=severity)
    assert {record.levelname for record in caplog.records} == set(levels.split())


@pytest.mark.skipif(sys.platform != "linux", reason="quotas are Linux's")
def test_the_default_thread_count_respects_a_container_quota(tmp_path):
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert usable_cores(tmp_path) == 1
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert usable_cores(tmp_path) == usable_cores(tmp_path / "absent")
