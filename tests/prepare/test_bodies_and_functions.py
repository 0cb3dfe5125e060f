import numpy as np
import onnx
import pytest

import splice
from splice import errors
from support.device import FakeDevice
from support.models import assert_close, graph, ints, leaving, model, normal, oracle, placement, session

both = pytest.mark.parametrize("provider", ["fused", "numpy"])

NESTED = model(
    """(float[n, 4] x, int64 trips) => (float[m, 4] grown, float[t] sums) {
        captured = Tanh(x)
        [loop] grown, sums = Loop(trips, "", x) <body = step (int64 i, bool go, float[k, 4] rows)
                                                          => (bool again, float[l, 4] more, float total) {
            again = Identity(go)
            first = Equal(i, zero)
            [choice] extra = If(first) <then_branch = a () => (float[n, 4] p) { p = MatMul(captured, w) },
                                        else_branch = b () => (float[k, 4] q) { q = Neg(rows) }>
            more = Concat<axis = 0>(rows, extra)
            size = Size(rows)
            total = Cast<to = 1>(size)
        }>
    }""",
    w=normal(4, 4),
    zero=np.int64(0),
)


@both
@pytest.mark.parametrize("trips", [0, 1, 3])
def test_nested_bodies_see_outer_values_and_growing_shapes(provider, trips):
    feeds = {"x": normal(3, 4), "trips": np.array(trips)}
    opened = leaving(["Loop"] if provider == "fused" else [], NESTED, provider)
    assert_close(opened.run(None, feeds), oracle(NESTED, feeds))


def test_bodies_are_partitioned_and_explained():
    explanation = session(NESTED).explain()

    def node(described, name):
        return next(each for part in described["partitions"] for each in part["nodes"] if each["name"] == name)

    branch = node(node(explanation.to_dict(), "loop")["bodies"]["body"], "choice")["bodies"]["then_branch"]
    assert [(each["provider"], each["nodes"][0]["op_type"]) for each in branch["partitions"]] == [("fused", "MatMul")]
    assert "In the then_branch of choice" in str(explanation)


def test_a_captured_value_comes_back_from_its_device():
    feeds = {"x": normal(3, 4), "trips": np.array(2)}
    provider = FakeDevice("card").provider(Tanh=np.tanh, MatMul=np.matmul)
    assert_close(leaving(["Loop"], NESTED, provider).run(None, feeds), oracle(NESTED, feeds))


def test_missing_operators_in_bodies_are_listed_with_the_rest():
    text = """(bool c, float[1] x) => (y) { a = test.Outer(x)
        y = If(c) <then_branch = t () => (float[1] p) { p = test.Left(a) },
                   else_branch = e () => (float[1] q) { q = test.Right(a) }> }"""
    with pytest.raises(errors.UnsupportedOperator, match=r"(?s)Outer.*Left.*Right"):
        session(model(text))


FUNCTIONS = """(float[2, 3] x) => (y, z) { [call] y, z = test.Outer<slope = 0.5>(x) }
    <domain: "test", opset_import: ["": 18, "test": 1]>
    Outer <slope> (a) => (b, c) { t = test.Inner<alpha: float = @slope>(a)  b = test.Inner(t)  c = Neg(a) }
    <domain: "test", opset_import: ["": 18]>
    Inner <alpha: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @alpha>(a) }"""


def test_functions_are_inlined_with_their_attributes_and_defaults():
    opened, x = session(model(FUNCTIONS)), normal(2, 3)
    assert_close(opened.run(None, {"x": x}), [np.where(x < 0, x / 8, x), -x])
    assert placement(opened) == [("fused", ["LeakyRelu", "LeakyRelu", "Neg"])]


def test_a_function_is_offered_whole_first():
    table = splice.OpTable("mine")
    table.op("Inner", domain="test")(lambda a, alpha=0.25: np.where(a < 0, a * alpha, a))
    assert ("mine", ["Inner", "Inner"]) in placement(session(model(FUNCTIONS), table.spec()))


def test_a_recursive_function_is_refused():
    text = """(float[1] x) => (y) { y = test.Again(x) }
        <domain: "test", opset_import: ["test": 1]> Again (a) => (b) { t = test.Again(a) b = test.Again(t) }"""
    with pytest.raises(errors.InvalidModel, match="Again calls itself"):
        session(model(text))


def test_sequences_and_optionals_as_feeds():
    text = """(seq(float[n]) s, optional(float[1]) o) => (longer, has) {
        first = SequenceAt(s, zero)  longer = SequenceInsert(s, first)  has = OptionalHasElement(o) }"""
    opened, items = session(model(text, zero=np.int64(0))), [normal(2), normal(3)]
    longer, has = opened.run(None, {"s": items})
    assert_close(longer, [*items, items[0]])
    assert len(items) == 2 and not has
    assert not any(np.shares_memory(items[0], each) for each in longer)
    with pytest.raises(errors.InvalidArgument, match="must be float32"):
        opened.run(None, {"s": [np.zeros(2)]})


def test_sparse_initializers_and_constants():
    proto = onnx.ModelProto.FromString(graph("y = Add(w, c)", {}))
    values = onnx.numpy_helper.from_array(np.float32([5, 7]), "w")
    flat, nested = (onnx.numpy_helper.from_array(at) for at in (ints(1, 2), ints(0, 0, 0, 1).reshape(2, 2)))
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, flat, [2, 2]))
    sparse = onnx.helper.make_sparse_tensor(values, nested, [2, 2])
    proto.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["c"], sparse_value=sparse))
    assert session(proto.SerializeToString()).run(None, {})[0].tolist() == [[5, 12], [7, 0]]


def test_gradient_agrees_with_finite_differences():
    feeds = {"x": normal(3, 4).astype(float), "w": normal(5, 4).astype(float), "b": normal(5).astype(float)}
    body = """h = Gemm<transB = 1>(x, w, b)  t = Tanh(h)  p = MatMul(t, w)  d = Sub(p, x)
        s = Mul(d, d)  loss = ReduceMean(s)
        dw, db = ai.onnx.preview.training.Gradient<xs = ["w", "b"], zs = ["x"], y = "loss">(w, b, x)"""
    proto = onnx.ModelProto.FromString(graph(body, feeds, "loss dw db"))
    proto.opset_import.append(onnx.helper.make_opsetid("ai.onnx.preview.training", 1))
    opened = session(proto.SerializeToString())
    loss, *gradients = opened.run(None, feeds)
    for name, gradient in zip("wb", gradients, strict=True):
        step = normal(*gradient.shape, seed=9).astype(float) * 1e-7
        (moved,) = opened.run(["loss"], feeds | {name: feeds[name] + step})
        np.testing.assert_allclose((moved - loss).item(), (gradient * step).sum(), rtol=1e-4)
