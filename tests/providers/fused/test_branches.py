"""If as native steps, against onnxruntime."""

import numpy as np
import pytest

from splice.cli.profile import measure
from splice.errors import InvalidArgument, InvalidModel
from splice_fused.lower import control
from splice_fused.run.kernel import FusedKernel
from support.models import alone, assert_close, fused, graph, ints, normal, oracle, placement, session

CONSTANTS = {"w": normal(70, 70) / 8, "v": normal(70, 70, seed=1) / 8, "zero": np.float32(0), "first": ints(0)}
POSITIVE = "s = ReduceSum<keepdims = 0>(x) c = Greater(s, zero)"


def choice(results, condition, yes, no):
    """An If. A branch is its results, a colon, and its nodes."""
    then, otherwise = (f"b () => ({names}) {{ {nodes} }}" for names, nodes in (yes.split(":"), no.split(":")))
    return f"{results} = If<then_branch = {then}, else_branch = {otherwise}>({condition})"


INNER = "m = ReduceMax<keepdims = 0>(x) k = Constant<value_float = 4.0>() d = Greater(m, k) " + choice(
    "a", "d", "e: e = MatMul(x, w)", "f: f = Sin(x)"
)
MODELS = {
    "products of one input": (choice("y", "c", "a: a = MatMul(x, w)", "b: b = MatMul(x, v)"), "y"),
    "work shared with the outside": (
        "h = MatMul(x, w) g = Relu(h) " + choice("r", "c", "a: a = Tanh(g)", "b: b = Identity(x)") + " y = Add(r, h)",
        "y",
    ),
    "work that only a branch reads": ("h = MatMul(x, w) " + choice("y", "c", "a: a = Exp(h)", "b: b = Neg(x)"), "y"),
    "several results": (
        choice("y, z", "c", "a, e: a = Softmax(x) e = Transpose(a)", "b, f: b = Abs(x) f = Transpose(x)"),
        "y z",
    ),
    "a constant result": (choice("y", "c", "a: a = Identity(w)", "b: t = Transpose(x) b = MatMul(t, x)"), "y"),
    "nested": (choice("y", "c", f"a: {INNER}", "b: b = Cos(x)"), "y"),
    "two on one condition": (
        choice("r", "c", "a: a = Relu(x)", "b: b = Neg(x)") + choice(" y", "c", "e: e = Abs(r)", "f: f = Sin(r)"),
        "y",
    ),
    "into a Concat": (choice("r", "c", "a: a = Relu(x)", "b: b = Neg(x)") + " y = Concat<axis = 1>(x, r)", "y"),
}


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_either_branch_runs_within_the_partition(name, guarded):
    nodes, outputs = MODELS[name]
    data = graph(f"{POSITIVE} {nodes}", {"x": normal(1, 70)}, outputs, dynamic=True, **CONSTANTS)
    opened = alone(data, ("fused", {"guard_pages": guarded}), intra_op_num_threads=2)
    for rows, shift in [(300, 1), (300, -1), (3, 0.5), (3, -1), (300, 1)]:
        feeds = {"x": normal(rows, 70) + np.float32(shift)}
        assert_close(opened.run(None, feeds), oracle(data, feeds), 1e-4)


def test_a_fault_counts_only_in_the_branch_that_is_taken():
    feeds = {"x": normal(5, 3), "i": ints(7), "c": np.array(False)}
    data = graph(choice("y", "c", "a: a = Gather(x, i)", "b: b = ReduceSum(x, first)"), feeds, **CONSTANTS)
    opened = fused(data)
    assert_close(opened.run(None, feeds), oracle(data, feeds))
    with pytest.raises(InvalidArgument, match="an index is out of range"):
        opened.run(None, feeds | {"c": np.array(True)})


@pytest.mark.parametrize("condition", ["n = Size(x) c = Cast<to = 9>(n)", POSITIVE])
def test_a_branch_may_not_suit_the_shapes_for_which_it_is_not_taken(condition):
    nodes = choice("y", "c", "a: t = Constant<value_ints = [1, 3]>() a = Reshape(x, t)", "b: b = Identity(row)")
    data = graph(f"{condition} {nodes}", {"x": normal(3)}, dynamic=True, row=normal(1, 3), **CONSTANTS)
    opened = session(data, "fused")
    assert [name for name, _ in placement(opened)] == ["fused"]
    for x in (np.ones(3, np.float32), np.ones(0, np.float32)):
        assert_close(opened.run(None, {"x": x}), oracle(data, {"x": x}))
    with pytest.raises(InvalidArgument, match="Reshape"):
        opened.run(None, {"x": np.ones(4, np.float32)})


@pytest.mark.parametrize(
    ("other", "reason"),
    [("b = Concat<axis = 0>(x, x)", "different shapes"), ("b = Hardmax(x)", "Hardmax in a branch: no kernel")],
)
def test_the_report_says_why_an_if_is_left_to_numpy(other, reason):
    feeds = {"x": normal(2, 3), "c": np.array(False)}
    data = graph(choice("y", "c", "a: a = Relu(x)", f"b: {other}"), feeds)
    opened = session(data, "fused")
    assert placement(opened) == [("numpy", ["If"])]
    assert reason in str(opened.explain())
    assert_close(opened.run(None, feeds), oracle(data, feeds))


def test_a_shape_that_a_branch_reads_is_known_before_the_native_call():
    feeds = {"x": normal(6), "c": np.array(True), "f": np.float32([2.5, 3.5])}
    nodes = choice("y", "c", "a: r = Reshape(x, t) q = Softmax(r) a = ReduceMax<keepdims = 0>(q)", "b: b = Neg(zero)")
    data = graph(f"t = Cast<to = 7>(f) {nodes}", feeds, **CONSTANTS)
    assert_close(session(data, "fused").run(None, feeds), oracle(data, feeds))


def test_a_profile_credits_the_steps_to_the_if():
    feeds = {"x": normal(4, 70), "c": np.array(True)}
    opened = fused(graph(choice("y", "c", "a: a = MatMul(x, w)", "b: b = Neg(x)"), feeds, **CONSTANTS))
    (node,) = opened.explain().to_dict()["partitions"][0]["nodes"]
    assert {name for _, timing in measure(opened, feeds, 1) for name in timing.nodes} == {node["name"]}


def test_a_loop_that_holds_an_if_needs_no_python_between_trips(monkeypatch):
    calls, call = [], FusedKernel.__call__
    monkeypatch.setattr(FusedKernel, "__call__", lambda *args: calls.append(1) or call(*args))
    nodes = choice("t", "c", "a: p = MatMul(s, w) a = Sin(p)", "b: b = Cos(s)")
    test = "m = ReduceSum<keepdims = 0>(s) c = Greater(m, zero)"
    body = (
        f"step (int64 i, bool go, float[?, 70] s) => (bool on, float[?, 70] t) {{ on = Identity(go) {test} {nodes} }}"
    )
    feeds = {"x": normal(2, 70), "trips": np.array(200)}
    data = graph(f'y = Loop<body = {body}>(trips, "", x)', feeds, **CONSTANTS)
    assert_close(session(data, "fused").run(None, feeds), oracle(data, feeds), 1e-3)
    assert len(calls) < 4


@pytest.mark.parametrize(
    "condition", ["c = Greater(p, zero)", "c = Equal(p, zero)", "c = Cast<to = 9>(p)", "c = IsNaN(p)"]
)
def test_a_condition_on_floats_is_not_taken_for_one_on_sizes(condition):
    feeds = {"x": normal(3), "u": normal(4), "p": np.array(0, np.float32)}
    nodes = choice("y", "c", "a: a = Relu(x)", "b: b = Neg(u)")
    data = graph(f"{condition} {nodes}", feeds, dynamic=True, **CONSTANTS)
    opened = session(data, "fused")
    for value in (0.5, -0.5, 0, np.nan, np.inf):
        feeds["p"] = np.array(value, np.float32)
        assert_close(opened.run(None, feeds), oracle(data, feeds))


def test_a_condition_may_come_from_an_integer_product():
    feeds = {"x": normal(3), "u": normal(4), "p": np.int8([[1, 3]]), "q": np.int8([[100], [3]])}
    nodes = "m = MatMulInteger(p, q) c = Cast<to = 9>(m) " + choice("y", "c", "a: a = Relu(x)", "b: b = Neg(u)")
    data = graph(nodes, feeds, dynamic=True)
    assert_close(session(data, "fused").run(None, feeds), oracle(data, feeds))


def test_only_the_branch_that_is_taken_has_to_fit_in_memory():
    square = "a: u = Unsqueeze(x, first) t = Transpose(u) m = Mul(t, x) s = Softmax(m) a = MatMul(s, x)"
    feeds = {"x": normal(1 << 20), "c": np.array(False)}
    data = graph(choice("y", "c", square, "b: b = Neg(x)"), feeds, dynamic=True, **CONSTANTS)
    opened = session(data, "fused")
    assert placement(opened) == [("fused", ["If"])]
    assert_close(opened.run(None, feeds), [-feeds["x"]])


def test_a_chain_of_ifs_lowers_each_branch_once(monkeypatch):
    nodes, depth = "r0 = ReduceSum<keepdims = 0>(x)", 8
    for i in range(1, depth + 1):
        fitting = f"float a{i}: t{i} = Reshape(x, k{i}) a{i} = ReduceMax<keepdims = 0>(t{i})"
        test = f"k{i} = Constant<value_ints = [{i}]>() c{i} = Equal(n, k{i}) "
        nodes = test + choice(f"r{i}", f"c{i}", fitting, f"float r{i - 1}: {nodes}")
    feeds = {"x": normal(40)}
    data = graph(f"n = Shape(x) {nodes}", feeds, f"r{depth}", dynamic=True)
    calls, lower = [], control.lower_calls
    monkeypatch.setattr(control, "lower_calls", lambda *args: calls.append(1) or lower(*args))
    opened = fused(data)
    assert len(calls) == 2 * depth * 2  # A size of 1 takes another branch, and gets a program of its own.
    for x in (normal(40), normal(3)):
        assert_close(opened.run(None, {"x": x}), oracle(data, {"x": x}))


def test_the_results_may_be_float64():
    feeds = {"x": normal(2, 3).astype(np.float64)}
    data = graph(
        choice("y", "c", "a: a = Transpose(x)", "b: t = Neg(x) b = Transpose(t)"), feeds | {"c": np.array(True)}
    )
    for flag in (True, False):
        feeds["c"] = np.array(flag)
        assert_close(fused(data).run(None, feeds), oracle(data, feeds), 0)


def test_a_branch_may_drop_the_string_labels_of_a_classifier():
    settings = 'coefficients = [1.0, 2.0, 3.0, 4.0], intercepts = [0.0, 1.0], classlabels_strings = ["p", "q"]'
    scores = f"a: label, s = ai.onnx.ml.LinearClassifier<{settings}>(x) a = Reshape(s, shape)"
    feeds = {"x": normal(3, 2), "c": np.array(True)}
    data = graph(choice("y", "c", scores, "b: b = Neg(x)"), feeds, shape=ints(3, 2))
    assert_close(fused(data).run(None, feeds), oracle(data, feeds))


def test_a_branch_with_inputs_of_its_own_is_an_invalid_model():
    both = "then_branch = t (float[3] p) => (a) { a = Relu(p) }, else_branch = e () => (b) { b = Neg(x) }"
    feeds = {"x": normal(3), "c": np.array(True)}
    with pytest.raises(InvalidModel, match="A body has 1 inputs"):
        session(graph(f"y = If<{both}>(c)", feeds), "fused").run(None, feeds)


def test_a_condition_that_may_decide_a_shape_is_computed_first():
    feeds = {"x": normal(3, 70), "u": normal(4, 70)}
    nodes = choice("y", "c", "a: a = MatMul(x, w)", "b: b = MatMul(u, v)")
    data = graph(f"{POSITIVE} {nodes}", feeds, dynamic=True, **CONSTANTS)
    opened = session(data, "fused")
    assert placement(opened) == [("fused", ["ReduceSum"]), ("numpy", ["Greater"]), ("fused", ["If"])]
    for sign in (1, -1):
        feeds["x"] = sign * np.abs(feeds["x"])
        assert_close(opened.run(None, feeds), oracle(data, feeds), 1e-4)
    assert opened.explain().to_dict()["warnings"] == []


def test_the_report_shows_the_nodes_of_the_branches():
    explanation = fused(graph(f"{POSITIVE} {MODELS['nested'][0]}", {"x": normal(2, 70)}, **CONSTANTS)).explain()
    (outer,) = explanation.to_dict()["partitions"]
    (middle,) = outer["nodes"][-1]["bodies"]["then_branch"]["partitions"]
    (inner,) = middle["nodes"][-1]["bodies"]["else_branch"]["partitions"]
    assert (inner["provider"], [node["op_type"] for node in inner["nodes"]]) == ("fused", ["Sin"])
    assert "Sin" in explanation.to_html()
