"""Loops whose trips run natively, against onnxruntime."""

import signal
import threading

import numpy as np
import pytest

import splice
from splice.errors import InvalidArgument, Terminated
from splice_fused.run.kernel import FusedKernel
from support.models import assert_close, graph, ints, normal, oracle, session


@pytest.fixture
def calls(monkeypatch):
    """The calls that Python makes of fused kernels, ordinary ones and those of `repeat`."""
    made = []
    for name in ("__call__", "repeat"):
        method = getattr(FusedKernel, name)
        monkeypatch.setattr(FusedKernel, name, lambda *args, method=method: made.append(method) or method(*args))
    return made


def loop(step, going="Identity(c)"):
    ports = "(int64 i, bool c, float[?, ?] s) => (bool d, float[?, ?] t, float[?, ?] o)"
    return f"y, z = Loop<body = step {ports} {{ d = {going} {step} }}>(trips, yes, x)"


def opened_on(data, guarded, threads):
    return session(data, ("fused", {"guard_pages": guarded}), intra_op_num_threads=threads)


CONSTANTS = {"yes": np.array(True), "w": normal(70, 70) / 8, "zero": ints(0), "one": ints(1)}
STEADY = "p = MatMul(s, w) t = Tanh(p) o = Neg(t)"
GROWING = "o = ReduceMax(s, zero) h = Sin(o) t = Concat<axis = 0>(s, h)"
ROW_BY_ROW = "a = Unsqueeze(i, zero) b = Add(a, one) o = Slice(table, a, b, zero) t = Add(s, o)"


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("step", "guarded"), [(STEADY, True), (STEADY, False), (GROWING, False), (ROW_BY_ROW, True), (ROW_BY_ROW, False)]
)
def test_python_makes_few_calls_for_many_trips(calls, step, guarded, threads):
    feeds = {"x": normal(130, 70), "trips": np.array(300)}
    data = graph(loop(step), feeds, "y z", dynamic=True, table=normal(300, 70), **CONSTANTS)
    assert_close(opened_on(data, guarded, threads).run(None, feeds), oracle(data, feeds), 1e-4)
    assert len(calls) < 12


@pytest.mark.parametrize("last", [0, 1, 2, 5, 6, 256, 257, 700])
def test_the_condition_ends_the_loop_after_its_trip(last):
    feeds = {"x": normal(1, 70), "trips": np.array(2**62), "last": np.array(last)}
    data = graph(loop("t = Add(s, x) o = Neg(t)", "Less(i, last)"), feeds, "y z", **CONSTANTS)
    assert_close(opened_on(data, True, 1).run(None, feeds), oracle(data, feeds))


@pytest.mark.parametrize("fed", [False, True])
def test_bags_of_any_length_are_summed(calls, fed):
    lengths = np.random.default_rng(0).integers(1, 9, 400)
    lengths[[100, 399]] = 0
    offsets = {"starts": np.cumsum(lengths) - lengths, "ends": np.cumsum(lengths)}
    step = """f = Gather(starts, i) l = Gather(ends, i) a = Unsqueeze(f, zero) b = Unsqueeze(l, zero)
        bag = Slice(ids, a, b, zero) rows = Gather(w, bag) o = ReduceSum(rows, zero) t = Identity(s)"""
    feeds = {"x": normal(1, 1), "trips": np.array(400), "ids": np.arange(lengths.sum()) % 70} | (offsets if fed else {})
    data = graph(loop(step), feeds, "z", **CONSTANTS, **({} if fed else offsets))
    assert_close(opened_on(data, False, 1).run(None, feeds), oracle(data, feeds))
    assert len(calls) < 20


@pytest.mark.parametrize("guarded", [False, True])
def test_a_scan_runs_backwards_along_any_axis(calls, guarded):
    body = "step (float[3] s, float[3] row) => (float[3] t, float[3] o) { u = Add(s, row) t = Tanh(u) o = Mul(t, row) }"
    settings = "num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [1]"
    feeds = {"first": normal(3), "x": normal(3, 500)}
    data = graph(f"y, z = Scan<body = {body}, {settings}>(first, x)", feeds, "y z")
    assert_close(opened_on(data, guarded, 1).run(None, feeds), oracle(data, feeds))
    assert len(calls) == 2


def test_states_that_swap_or_stay_are_carried_rightly():
    ports = "(int64 i, bool c, float[3] a, float[3] b, float[3] k) => (bool c, float[3] b, float[3] t, float[3] k)"
    feeds = {"x": normal(3), "u": normal(3, seed=1), "trips": np.array(9)}
    text = f"y, z, v = Loop<body = step {ports} {{ s = Add(a, b) t = Mul(s, k) }}>(trips, yes, x, u, x)"
    a, b = feeds["x"], feeds["u"]
    for _ in range(9):
        a, b = b, (a + b) * feeds["x"]
    assert_close(session(graph(text, feeds, "y z v", **CONSTANTS), "fused").run(None, feeds), [a, b, feeds["x"]])


def test_a_fault_in_a_late_trip_names_its_node():
    feeds = {"x": normal(1, 70), "trips": np.array(99)}
    data = graph(loop("[pick] r = Gather(w, i) t = Add(s, r) o = Neg(t)"), feeds, "y", **CONSTANTS)
    with pytest.raises(InvalidArgument, match=r"'pick'.*out of range"):
        session(data, "fused").run(None, feeds)


def endless():
    feeds = {"x": normal(4, 70), "trips": np.array(2**62)}
    body = "step (int64 i, bool c, float[4, 70] s) => (bool c, float[4, 70] t) { p = MatMul(s, w) t = Tanh(p) }"
    return session(graph(f"y = Loop<body = {body}>(trips, yes, x)", feeds, **CONSTANTS), "fused"), feeds


def test_terminate_stops_native_trips():
    (opened, feeds), options = endless(), splice.RunOptions()
    threading.Timer(0.3, setattr, (options, "terminate", True)).start()
    with pytest.raises(Terminated):
        opened.run(None, feeds, options)


def test_ctrl_c_stops_native_trips():
    opened, feeds = endless()
    (want,), before = (
        opened.run(None, feeds | {"trips": np.array(9)}),
        signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
            opened.run(None, feeds)
    finally:
        signal.signal(signal.SIGINT, before)
    assert_close(opened.run(None, feeds | {"trips": np.array(9)}), [want], 0)


def test_the_results_of_a_loop_without_declarations_have_types():
    """An operator that runs only as its function body needs them."""
    body = "step (i, c, s) => (d, t, o) { d = Identity(c) t = Add(s, x) o = Neg(t) }"
    feeds = {"x": normal(1, 3), "trips": np.array(2)}
    data = graph(f'l, z = Loop<body = {body}>(trips, "", x) y = com.microsoft.GatedAdd(l, z, l)', feeds)
    x = feeds["x"]
    assert_close(session(data, "numpy").run(None, feeds), [3 * x - np.stack([2 * x, 3 * x]) * 3 * x])
