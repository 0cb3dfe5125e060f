"""`compile=True`. Most tests stop before Inductor, which takes seconds for each graph and only makes it faster."""

from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager

from splice import errors
from support.models import alone, assert_close, graph, ints, normal, session
from support.torch_devices import DECODER, on

pytestmark = pytest.mark.filterwarnings("error:torch.compile failed")


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that torch.compile has traced."""
    traced = []

    def backend(module, inputs, options):
        traced.append(module)
        return aot_eager(module, inputs)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    return traced


def assert_runs_match(opened, data, runs, tolerance=1e-5):
    for feeds in runs:
        assert_close(opened.run(None, feeds), session(data, "numpy").run(None, feeds), tolerance)


def prompts(*sizes):
    return [{"tokens": np.arange(count)[None], "past": normal(1, 2, past, 4)} for count, past in sizes]


@pytest.mark.parametrize("device", ["cpu", *(["cuda:0"] if torch.cuda.is_available() else [])])
def test_inductor_compiles_a_decoder(device):
    opened = alone(DECODER, on(device, compile=True, graphs=device != "cpu"))
    assert_runs_match(opened, DECODER, prompts((3, 5), (4, 6), (4, 6), (4, 6)))
    with pytest.raises(errors.InvalidArgument, match="out of range"):
        opened.run(None, prompts((11, 5))[0])


@pytest.mark.parametrize("device", ["cpu", "cpu:1"])
def test_one_graph_serves_all_sizes(graphs, device):
    opened = alone(DECODER, on(device, compile=True))
    assert_runs_match(opened, DECODER, prompts((3, 5), (4, 6), (7, 2), (2, 30)))
    assert len(graphs) == 1
    with pytest.raises(errors.InvalidArgument, match="out of range"):
        opened.run(None, prompts((11, 5))[0])


@pytest.mark.parametrize(
    "body",
    [
        "s = Shape(x) n = Gather(s, one) h = Div(n, two) u = Unsqueeze(h, first) y = Slice(x, first, u, second)",
        "s = Shape(x) m = Max(s, floor) p = Sub(m, s) pads = Concat<axis = 0>(p, p) y = Pad(x, pads)",
        "s = Shape(x) e = Equal(s, minus) w = Where(e, floor, s) c = ConstantOfShape(w) y = Add(c, x)",
        "n = Size(x) r = Mod(n, two) c = Cast<to = 6>(r) t = Cast<to = 6>(x) y = Add(t, c)",
        "s = Shape(x) a, b = Split<num_outputs = 2>(s) t = Concat<axis = 0>(b, a) y = Reshape(x, t)",
        'i = Unsqueeze(x, front) y = Resize<mode = "nearest">(i, "", twice)',
    ],
)
def test_arithmetic_on_sizes_keeps_them_symbols(graphs, body):
    numbers = {"one": np.int64(1), "two": np.int64(2), "first": ints(0), "second": ints(1), "floor": ints(20, 20)}
    numbers |= {"minus": np.int64(-1), "front": ints(0, 1), "twice": np.float32([1, 1, 2, 2])}
    data = graph(body, {"x": normal(3, 8)}, dynamic=True, **numbers)
    runs = [{"x": normal(*shape)} for shape in [(3, 8), (5, 9), (4, 11)]]
    assert_runs_match(alone(data, on("cpu", compile=True)), data, runs)
    assert len(graphs) == 1


def test_a_size_as_a_float_is_compiled_for_each_value(graphs):
    body = "s = Shape<start = 1>(x) f = Cast<to = 1>(s) r = Sqrt(f) y = Div(x, r)"
    data = graph(body, {"x": normal(3, 8)}, dynamic=True)
    runs = [{"x": normal(*shape)} for shape in [(3, 8), (5, 8), (4, 11)]]
    assert_runs_match(alone(data, on("cpu", compile=True)), data, runs)
    assert len(graphs) == 2


def test_sizes_that_are_fed_may_change(graphs):
    data = graph("t = Tanh(x) y = Reshape(t, dims)", {"x": normal(24), "dims": ints(2, 12)})
    runs = [{"x": normal(24), "dims": ints(rows, 24 // rows)} for rows in (2, 3, 4, 6)]
    assert_runs_match(alone(data, on("cpu", compile=True)), data, runs)


def test_what_waits_for_a_size_runs_after_the_compiled_part(graphs):
    data = graph("a = MatMul(x, w) r = Relu(a) y = NonZero(r)", {"x": normal(3, 4)}, dynamic=True, w=normal(4, 5))
    assert_runs_match(alone(data, on("cpu", compile=True)), data, [{"x": normal(rows, 4)} for rows in (3, 6)])
    assert len(graphs) == 1


def test_partitions_of_one_shape_do_not_share_their_code(graphs):
    for operator in ("Tanh", "Sin"):
        data = graph(f"y = {operator}(x)", {"x": normal(3)})
        assert_runs_match(alone(data, on("cpu", compile=True)), data, [{"x": normal(3)}])
    assert len(graphs) == 2


def test_bad_feeds_raise_as_without_it_and_do_not_end_compiling(graphs):
    feeds = {"x": normal(2, 3), "z": normal(2, 3)}
    data = graph("[sum] y = Add(x, z)", feeds, dynamic=True)
    opened = alone(data, on("cpu", compile=True))
    with pytest.raises(errors.InvalidArgument, match="Cannot run node 'sum'"):
        opened.run(None, {**feeds, "z": normal(2, 4)})
    assert_runs_match(opened, data, [feeds])
    assert len(graphs) == 1


def test_a_failure_to_compile_warns_once_and_the_partition_runs_eagerly(monkeypatch):
    def backend(module, inputs, options):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    opened = alone(DECODER, on("cpu", compile=True))
    with pytest.warns(RuntimeWarning, match=r"torch.compile failed.*runs eagerly.*no C\+\+ compiler") as caught:
        assert_runs_match(opened, DECODER, prompts((3, 5), (4, 6), (3, 5)))
    assert len([each for each in caught if each.category is RuntimeWarning]) == 1


@pytest.mark.parametrize(
    "body",
    [
        "s = Shape(x) g = Gather(halves, s) w = Cast<to = 7>(g) y = Add(w, w)",
        "s = Shape(x) m = Mul(s, huge) y = Cast<to = 6>(m)",
    ],
)
def test_sizes_are_cut_and_wrapped_as_numbers_are(graphs, body):
    numbers = {"halves": np.arange(9, dtype=np.float32) + 0.5, "huge": np.int64(2**30)}
    feeds = {"x": normal(3, 8), "i": np.ones(2, "i4" if "to = 6" in body else "i8")}
    data = graph(f"{body} z = Mul(i, y)", feeds, "z", dynamic=True, **numbers)
    assert_runs_match(alone(data, on("cpu", compile=True)), data, [feeds])


def test_a_classical_model_runs_after_the_compiled_part(graphs):
    feeds = {"x": normal(3, 2)}
    data = graph("t = Tanh(x) y = ai.onnx.ml.LinearRegressor<coefficients = [1.0, 2.0]>(t)", feeds)
    assert_runs_match(alone(data, on("cpu", compile=True)), data, [feeds])
    assert len(graphs) == 1
