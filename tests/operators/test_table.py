"""OpTable: what it declines and why, what a compiling provider finds in it, and what it tells of shapes."""

import functools
import pickle
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import splice
from splice import axis_of, errors, option_of
from splice.operators.inferred import infer_with
from support.models import graph, ints, session

X = np.float32([[1, -2, 3], [-4, 5, -6]])


class Onlooker:
    """A provider that keeps what it is offered. It claims everything, and its kernels are never run."""

    def claim(self, free, ctx):
        self.nodes, self.ctx = free, ctx
        return [splice.Claim(free)]

    def compile(self, partition, ctx):
        return list


def first_node(body, feeds=None, outputs="y", **details):
    """The first node as a provider sees it, and the Context."""
    onlooker = Onlooker()
    session(graph(body, feeds or {"x": X}, outputs, **details), splice.ProviderSpec("onlooker", 1, lambda: onlooker))
    return onlooker.nodes[0], onlooker.ctx


def run(table, body, outputs="y", **details):
    opened = session(graph(body, {"x": X}, outputs, **details), table.spec(), allow_fallback=False)
    return opened.run(None, {"x": X})


def test_each_opset_gets_the_last_form_registered_before_it():
    table = splice.OpTable("mine")
    table.op("Relu", since=14)(lambda x: x + 14)
    table.op("Relu", since=13)(lambda x: x + 13)
    np.testing.assert_equal(run(table, "y = Relu(x)", opset=13), [X + 13])
    np.testing.assert_equal(run(table, "y = Relu(x)", opset=18), [X + 14])
    assert table.objection(*first_node("y = Relu(x)", opset=12)) == "Relu is not implemented in its opset-6 form"
    assert table.objection(*first_node("y = test.Relu(x)")) == "test.Relu is not implemented"
    assert table.operators() == {("", "Relu"): 13}


@pytest.mark.parametrize(
    ("limits", "taken", "declined", "reason"),
    [
        ({"types": [np.float32]}, "y = test.Op(x)", "y = test.Op(i)", "Op is not implemented for int64"),
        ({"constants": [1, 2]}, "y = test.Op(x, w)", "y = test.Op(x, i)", "its input 'i' is not a constant"),
        ({"max_inputs": 2}, "y = test.Op(x, x)", "y = test.Op(x, x, x)", "only the first 2 inputs of Op are"),
        ({"max_outputs": 1}, "y, z = test.Op(x)", "z, y = test.Op(x)", "only the first 1 of Op's outputs are"),
        ({"max_outputs": 1}, "y = test.Op(x)", "a, b = test.Op(x) y = Neg(b)", "only the first 1 of Op's outputs"),
        ({"neutral": {"k": [1, 1]}}, "y = test.Op<k = [1, 1]>(x)", "y = test.Op<k = [1, 2]>(x)", "only as [1, 1]"),
        ({"neutral": {"off": 0}}, "y = test.Op<off = 0>(x)", "y = test.Op<off = 1>(x)", "'off' is not implemented"),
        ({"neutral": {"off": {-1, 0}}}, "y = test.Op<off = -1>(x)", "y = test.Op<off = 1>(x)", "'off' is not"),
        ({}, "y = test.Op<k = 2>(x)", "y = test.Op<other = 0>(x)", "its attribute 'other' is not implemented"),
    ],
)
def test_a_node_outside_the_limits_is_declined_with_the_reason(limits, taken, declined, reason):
    table, feeds = splice.OpTable("mine"), {"x": X, "i": ints(1)}
    table.op("Op", domain="test", **limits)(lambda *inputs, k=None: inputs[0])
    assert table.objection(*first_node(taken, feeds, w=X)) is None
    assert reason in table.objection(*first_node(declined, feeds, w=X))


def test_an_attribute_that_the_function_lacks_may_only_have_its_default():
    table = splice.OpTable("mine")
    table.op("Flatten")(lambda x: x.reshape(len(x), -1))
    assert table.objection(*first_node("y = Flatten<axis = 1>(x)")) is None
    assert table.objection(*first_node("y = Flatten<axis = 0>(x)")) == "its attribute 'axis' is not implemented"


def test_a_default_that_is_not_the_neutral_value_is_declined():
    table = splice.OpTable("mine")
    table.op("ReduceMax", neutral={"keepdims": 0})(lambda x: x.max())
    assert run(table, "y = ReduceMax<keepdims = 0>(x)") == [5]
    assert table.objection(*first_node("y = ReduceMax(x)")) == "its attribute 'keepdims' is implemented only as 0"


def test_an_output_that_nothing_consumes_need_not_be_computed():
    table = splice.OpTable("mine")
    table.op("Op", domain="test", max_outputs=1)(np.negative)
    np.testing.assert_equal(run(table, "y, unused = test.Op(x)"), [-X])


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = test.Op<by = 2>(x, x)", None),
        ("y = test.Op(x, x)", "it lacks the attribute 'by'"),
        ("y = test.Op<by = 2>(x)", "Op is not implemented for these 1 inputs"),
        ("y = test.Op<by = 2>(x, x, x, x)", "Op is not implemented for these 4 inputs"),
        ("y = test.Op<by = 2, shift = 1>(x, x)", "its attribute 'shift' is not implemented"),
    ],
)
def test_a_node_without_a_schema_must_fit_the_functions_signature(body, reason):
    table = splice.OpTable("mine", supplied=["builder", "stream"])
    table.op("Op", domain="test")(lambda builder, x, shift, bias=None, *, by, stream, num_outputs: x)
    assert table.objection(*first_node(body)) == reason


def test_outside_the_standard_a_functions_own_default_stands():
    table = splice.OpTable("mine")
    table.op("QuickGelu", domain="com.microsoft")(lambda x, *, alpha=2.0: alpha * x)
    table.op("FusedMatMul", domain="com.microsoft")(lambda a, b, **attributes: np.float32([[len(attributes)]]))
    table.op("Elu")(lambda x, *, alpha=2.0: alpha * x)
    np.testing.assert_equal(run(table, "y = com.microsoft.QuickGelu(x)"), [2 * X])
    assert run(table, "y = com.microsoft.FusedMatMul<transB = 1>(x, x)") == [1]
    np.testing.assert_equal(run(table, "y = Elu(x)"), [X])


def test_a_decorator_may_supply_arguments_of_its_own():
    def scale(factor, x):
        return factor * x

    table = splice.OpTable("mine")
    table.op("Triple", domain="test")(functools.wraps(scale)(lambda x: scale(3, x)))
    np.testing.assert_equal(run(table, "y = test.Triple(x)"), [3 * X])


def test_the_tables_check_comes_before_an_operators_limits_and_its_own_check_after_them():
    def no_integers(node, ctx):
        return "no integers" if node.inputs[0].dtype == ir.DataType.INT64 else None

    table = splice.OpTable("mine", check=no_integers)
    table.op("Neg", types=["float32"], check=lambda node, ctx: "not this one")(np.negative)
    reasons = [table.objection(*first_node("y = Neg(x)", {"x": X.astype(each)})) for each in ("i8", "f8", "f4")]
    assert reasons == ["no integers", "Neg is not implemented for float64", "not this one"]


def test_a_provider_words_its_own_reasons():
    table = splice.OpTable("mine", reasons={"version": "the chip has {op_type} from opset {since}"})
    table.op("Relu", since=14)(np.abs)
    assert table.objection(*first_node("y = Relu(x)", opset=13)) == "the chip has Relu from opset 14"
    assert table.objection(*first_node("y = Neg(x)")) == "Neg is not implemented"
    with pytest.raises(errors.InvalidArgument, match="no kind of reason 'verison'"):
        splice.OpTable("mine", reasons={"verison": ""})


def test_a_compiling_provider_finds_its_traits_and_the_bound_attributes():
    table = splice.OpTable("mine", supplied=["stream", "unasked"])

    @table.op("Selu", traits={"cycles": 3})
    def selu(x, *, alpha, gamma, stream, num_outputs):
        return x, alpha, stream

    node, ctx = first_node("y = Selu<alpha = 2.0>(x)")
    entry = table.find(node, ctx)
    assert (entry.function, entry.traits) == (selu, {"cycles": 3})
    attributes = entry.attributes(node, ctx, stream=7, unasked=8)
    assert attributes == {"alpha": 2, "gamma": pytest.approx(1.050701), "stream": 7, "num_outputs": 1}
    assert entry.bind(node, ctx, stream=7)("input") == ("input", 2, 7)
    with pytest.raises(KeyError, match="no entry for this form of Neg"):
        table.find(*first_node("y = Neg(x)"))


def test_a_factory_that_refuses_its_attributes_makes_the_model_invalid():
    table = splice.OpTable("mine")
    table.op("Op", domain="test", factory=True)(lambda *, mode: option_of({"abs": np.abs}, mode, "mode"))
    np.testing.assert_equal(run(table, 'y = test.Op<mode = "abs">(x)'), [np.abs(X)])
    with pytest.raises(errors.InvalidModel, match=r"malformed: mode must be one of \['abs'\], but is 'neg'"):
        run(table, 'y = test.Op<mode = "neg">(x)')


def test_an_axis_out_of_range_is_the_callers_error_and_names_the_node():
    table = splice.OpTable("mine")
    table.op("Op", domain="test")(lambda x, *, axis: np.array(axis_of(axis, x.ndim)))
    assert run(table, "y = test.Op<axis = -1>(x)") == [1]
    with pytest.raises(errors.InvalidArgument, match=r"node 'far'.*axis 2 is out of range for 2 dimensions"):
        run(table, "[far] y = test.Op<axis = 2>(x)")


def test_numpy_adds_the_shapes_to_an_axis_out_of_range():
    feeds = {"x": X, "axis": np.array(2)}
    with pytest.raises(errors.InvalidArgument, match=r"2 dimensions \(its inputs have shapes \[2, 3\], \[\]\)"):
        session(graph("y = CumSum(x, axis)", feeds), "numpy").run(None, feeds)


def signs_table():
    def infer(node, ctx):
        x = node.inputs[0]
        return [(np.int8, [x.shape[0], "kept", None]), (x.dtype, None)]

    table = splice.OpTable("mine")
    table.op("Signs", domain="test", infer=infer)(lambda x: (np.sign(x).astype(np.int8)[..., None], x))
    table.op("Silent", domain="test")(np.negative)
    return table


def test_infer_gives_a_custom_operators_outputs_their_types_and_shapes():
    node, ctx = first_node("y, z = test.Signs(x)")
    assert infer_with(signs_table(), node, ctx)
    y, z = node.outputs
    assert (y.dtype, y.shape) == (ir.DataType.INT8, ir.Shape([2, "kept", None]))
    assert (z.dtype, z.shape) == (ir.DataType.FLOAT, None)


def test_a_provider_need_not_infer():
    assert not infer_with(signs_table(), *first_node("y = test.Silent(x)"))
    assert not infer_with(signs_table(), *first_node("y = test.Unknown(x)"))
    assert not infer_with(Onlooker(), *first_node("y, z = test.Signs(x)"))


def test_inferred_types_let_a_provider_that_needs_them_take_the_next_node():
    data = graph("s, z = test.Signs(x) y = MatMul(z, w)", {"x": X}, w=X.T.copy())
    opened = session(data, signs_table().spec(), "fused", allow_fallback=False)
    np.testing.assert_equal(opened.run(None, {"x": X}), [X @ X.T])


def test_a_session_on_a_table_that_release_4d458de_pickled_opens():
    """Its model is floor(cumsum(-abs(x), axis=1)): a declined node, a ufunc, a keyword and a factory."""
    opened = pickle.loads((Path(__file__).parent / "table1.pickle").read_bytes())
    assert opened.run(None, {"x": [[1.5, -2], [-3, 0.5]]})[0].tolist() == [[-2, -4], [-3, -4]]
    assert "released declined size: never taken" in str(opened.explain())


def test_a_table_with_limits_pickles():
    table = splice.OpTable("mine", reasons={"types": "no {type}"})
    table.op("Neg", types=[np.int64], traits="cheap")(np.negative)
    other, (node, ctx) = pickle.loads(pickle.dumps(table)), first_node("y = Neg(x)")
    assert (other.objection(node, ctx), other.find(node, ctx).traits) == ("no float32", "cheap")
