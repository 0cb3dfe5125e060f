import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import onnx.parser
import pytest

from splice import errors
from splice.model import limits
from splice.prepare import fold
from splice.system.machine import usable_memory
from support.models import PROVIDERS, alone, graph, ints, model, normal, placement, session

X, MIB, HUGE = {"x": normal(1, 1, 1, 1)}, 1 << 20, 500_000
each_provider = pytest.mark.parametrize("provider", PROVIDERS)
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")


def doubling(node, first):
    return graph(" ".join([f"v0 = {first}", *(f"v{i + 1} = {node.format(f'v{i}')}" for i in range(40))]), X, "v40")


def sparse():
    proto = onnx.ModelProto.FromString(graph("y = Add(x, w)", X))
    values, indices = onnx.numpy_helper.from_array(normal(1), "w"), onnx.numpy_helper.from_array(ints(0))
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [HUGE, HUGE]))
    return proto.SerializeToString()


TERABYTES = [
    graph("c = ConstantOfShape(s) y = Add(c, x)", X, s=ints(HUGE, HUGE)),
    graph("c = ConstantOfShape<value = int64[1] {1}>(s) y = Reshape(x, c)", X, s=ints(HUGE**2)),
    graph("y = Expand(x, s)", X, s=ints(HUGE, HUGE)),
    graph("y = Tile(x, s)", X, s=ints(1, 1, HUGE, HUGE)),
    graph("y = Range(a, b, a)", X, a=np.int64(1), b=np.int64(HUGE**2)),
    graph("y = Pad(x, s)", X, s=ints(0, 0, 0, 0, 0, 0, HUGE, HUGE)),
    graph('y = Resize(x, "", s)', X, s=np.float32([1, 1, HUGE, HUGE])),
    graph(f"y = RandomNormal<shape = [{HUGE}, {HUGE}]>()", X),
    graph(f"y = Conv<pads = [0, 0, {HUGE}, {HUGE}]>(x, w)", X, w=normal(1, 1, 1, 1)),
    graph("a = Expand(x, s) b = Transpose<perm = [0, 1, 3, 2]>(a) y = MatMul(a, b)", X, s=ints(HUGE, 1)),
    sparse(),
]


@each_provider
@pytest.mark.parametrize("number", range(len(TERABYTES)))
def test_a_small_model_that_asks_for_a_terabyte_is_refused_before_any_allocation(provider, number):
    with pytest.raises(errors.OutOfMemory, match=r"needs [\d.]+ [GT]iB of memory, and this process can have"):
        opened = session(TERABYTES[number], provider)
        declined = provider == "fused" and b"RandomNormal" in TERABYTES[number]
        assert (provider in dict(placement(opened))) != declined
        opened.run(None, X)


@linux
def test_under_a_cap_of_2_gib_running_out_is_a_typed_error(tmp_path):
    models = [
        *TERABYTES,
        graph("y = Expand(x, s)", X, s=ints(2**30)),
        doubling("Concat<axis = 0>({0}, {0})", "Shape(x)"),
    ]
    for i, data in enumerate(models):
        (tmp_path / f"{i}.onnx").write_bytes(data)
    script = """if True:
        import pathlib, resource, sys
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
        import numpy as np, splice
        for path in pathlib.Path(sys.argv[1]).iterdir():
            try:
                splice.InferenceSession(path).run(None, {"x": np.ones((1, 1, 1, 1), np.float32)})
            except splice.errors.OutOfMemory:
                print("refused")
    """
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == ["refused"] * len(models), done.stderr


@each_provider
@pytest.mark.parametrize(
    "data",
    [doubling("Concat<axis = 0>({0}, {0})", "Shape(x)"), doubling("Gather({0}, {0})", "Cast<to = 7>(x)")],
    ids=["sizes", "axes"],
)
def test_what_doubles_at_each_node_does_not_stall_loading(provider, data):
    with pytest.raises(errors.InvalidArgument):
        session(data, provider, memory_limit=8 * MIB).run(None, {"x": X["x"] * 0})


@each_provider
def test_the_memory_limit_refuses_one_run_and_not_the_next(provider):
    opened = alone(model("(float[1] x, int64[1] n) => (y) { a = Expand(x, n) y = Exp(a) }"), provider, memory_limit=MIB)
    with pytest.raises(errors.OutOfMemory, match="memory_limit is 1 MiB"):
        opened.run(None, {"x": [0], "n": [MIB]})
    kept = [opened.run(None, {"x": [0], "n": [MIB // 16]})[0] for _ in range(10)]  # Results are the caller's.
    assert np.sum(kept) == 10 * MIB // 16


@each_provider
def test_the_memory_limit_counts_what_lives_at_once(provider):
    body, feeds = "v0 = Softmax(x) " + " ".join(f"v{i + 1} = Softmax(v{i})" for i in range(9)), {"x": normal(256, 256)}
    assert alone(graph(body, feeds, "v9"), provider, memory_limit=MIB).run(None, feeds)[0].shape == (256, 256)
    with pytest.raises(errors.OutOfMemory, match="memory_limit"):
        alone(graph(body, feeds, "v1 v3 v5 v7 v9"), provider, memory_limit=MIB).run(None, feeds)


def test_the_memory_limit_stops_a_loop_that_gathers_for_ever():
    body = 'y = Loop("", "")<body = b (int64 i, bool c) => (bool d, z) { d = Identity(c) z = Neg(x) }>'
    with pytest.raises(errors.OutOfMemory, match="memory_limit"):
        session(graph(body, X), memory_limit=MIB // 8).run(None, X)


@each_provider
@pytest.mark.parametrize(("mode", "taps"), [("nearest", 1), ("linear", 2), ("cubic", 4)])
def test_resize_of_a_long_axis_takes_little_more_than_its_tables_and_counts_them(provider, mode, taps):
    feeds, length = {"x": np.ones((1, 1, 200_000), np.float32)}, 500_000
    data = graph(f'y = Resize<mode = "{mode}">(x, "", s)', feeds, dynamic=True, s=np.float32([1, 1, 2.5]))
    opened = alone(data, provider)
    tracemalloc.start()
    try:
        (y,) = opened.run(None, feeds)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(y, np.ones((1, 1, length)), rtol=1e-6)
    tables = 16 * taps * length  # An index and a weight for each tap of each output.
    assert peak < 2 * tables + 4 * y.nbytes
    with pytest.raises(errors.OutOfMemory, match="memory_limit"):
        alone(data, provider, memory_limit=y.nbytes + MIB).run(None, feeds)


@pytest.mark.parametrize("limit", [-1, "1 GB", np.nan])
def test_a_wrong_memory_limit(limit):
    with pytest.raises(errors.InvalidArgument, match="memory_limit must be a number of bytes"):
        session(TERABYTES[0], memory_limit=limit)


@linux
def test_a_containers_memory_counts(tmp_path):
    (tmp_path / "memory.max").write_text("12345678\n")
    assert usable_memory(tmp_path) == 12345678
    (tmp_path / "memory.max").write_text("max\n")
    assert usable_memory(tmp_path) == usable_memory(tmp_path / "absent") > 12345678


def nested(depth):
    """Built in place, since copying a message this deep would fail."""
    proto = onnx.ModelProto.FromString(graph("", X | {"c": np.array(True)}, "y0"))
    inner = proto.graph
    for i in range(depth):
        node = inner.node.add(op_type="If", input=["c"], output=[f"y{i}"])
        inner, other = (node.attribute.add(name=name, type="GRAPH").g for name in ("then_branch", "else_branch"))
        other.node.add(op_type="Abs", input=["x"], output=[other.output.add(name=f"z{i}").name])
        inner.output.add(name=f"y{i + 1}")
    inner.node.add(op_type="Neg", input=["x"], output=[f"y{depth}"])
    return proto.SerializeToString()


def test_subgraphs_nest_up_to_the_limit():
    np.testing.assert_equal(session(nested(limits.MAX_NESTING)).run(None, X | {"c": np.array(True)}), [-X["x"]])
    for depth in (limits.MAX_NESTING + 1, 200):
        with pytest.raises(errors.InvalidModel, match="nested over 30 deep"):
            session(nested(depth))


def calling(count, body):
    header = '<domain: "own", opset_import: ["": 18, "own": 1]>'
    functions = [f"{header} F{i} (a) => (b) {{ {body.replace('F', f'own.F{i + 1}')} }}" for i in range(count)]
    return onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 18, "own": 1]> g (float[1, 1, 1, 1] x) => (y) {{ y = own.F0(x) }}
        {" ".join(functions)} {header} F{count} (a) => (b) {{ b = Neg(a) }}"""
    ).SerializeToString()


def test_functions_expand_up_to_the_limits():
    np.testing.assert_equal(session(calling(limits.MAX_CALLS - 1, "b = F(a)")).run(None, X), [-X["x"]])
    branches = "b = If(a)<then_branch = t () => (p) { p = F(a) }, else_branch = e () => (q) { q = Neg(a) }>"
    for data, message in [
        (calling(limits.MAX_CALLS, "b = F(a)"), "nested over 64 deep"),
        (calling(40, "c = F(a) b = F(c)"), "expand to more than 2,000,000 nodes"),
        (calling(40, branches), "subgraphs nested over 30"),
    ]:
        with pytest.raises(errors.InvalidModel, match=message):
            session(data)


def test_the_node_count_has_a_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 2)
    with pytest.raises(errors.InvalidModel, match="has more than 2 nodes"):
        session(graph("a = Neg(x) b = Neg(a) y = Neg(b)", X))


def test_folding_stops_at_its_total_and_the_run_does_the_rest(monkeypatch):
    monkeypatch.setattr(fold, "MAX_TOTAL", 2500)
    opened = session(graph("a = ConstantOfShape(s) b = Exp(a) c = Neg(b) y = Add(c, x)", X, s=ints(1000)), "numpy")
    assert placement(opened) == [("numpy", ["Neg", "Add"])]
    np.testing.assert_equal(opened.run(None, X)[0].ravel(), np.repeat(X["x"] - 1, 1000))
