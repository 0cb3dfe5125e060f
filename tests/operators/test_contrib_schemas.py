"""The schemas of the operators that are not in the standard. test_microsoft.py checks their bodies' answers."""

import functools

import numpy as np
import onnx
import pytest
from onnxruntime.capi._pybind_state import get_all_operator_schema

import splice
from splice.errors import InvalidArgument, InvalidModel, UnsupportedOperator
from splice.operators.contrib import CONTRIB_SCHEMAS
from splice.operators.schemas import find_schema, schema_defaults
from splice_numpy.provider import filled_table
from support.contrib import StandardOnly, call, on_standard_operators
from support.models import PROVIDERS, assert_close, graph, model, normal, oracle, placement, session

X, ROW = normal(2, 5, 16), normal(16)
OCTETS, SCALE, ZERO = np.arange(64, dtype=np.uint8).reshape(4, 16), np.float32(0.05), np.uint8(20)

THEIRS = {(each.domain, each.name): each for each in get_all_operator_schema()}
THEIRS["com.microsoft", "SimplifiedLayerNormalization"] = THEIRS["", "SimplifiedLayerNormalization"]
FROM_ONNXRUNTIME = [key for key in CONTRIB_SCHEMAS if key[0] != "ai.splice"]
OPTIONAL_ZERO_POINTS = {"QGemm", "QLinearConcat", "QLinearGlobalAveragePool", "QLinearSoftmax", "QLinearWhere"}


def test_every_operator_that_the_fallback_runs_has_a_schema():
    assert [key for key in filled_table().operators() if find_schema(*key, 1) is None] == []


def test_none_enters_onnxs_registry():
    assert on_standard_operators(call("Gelu", X)[0]).run(None, {"i0": X})
    assert [key for key in CONTRIB_SCHEMAS if onnx.defs.has(key[1], key[0])] == []
    assert not {"com.microsoft", "ai.splice"} & onnx.defs.C.schema_version_map().keys()


@pytest.mark.parametrize("key", FROM_ONNXRUNTIME, ids=".".join)
def test_inputs_and_outputs_are_onnxruntimes(key):
    ours, theirs = find_schema(*key, 1), THEIRS[key]

    def option(formal):
        laxer = key[1] in OPTIONAL_ZERO_POINTS and formal.name.endswith("zero_point")
        return "Optional" if laxer else formal.option.name

    for mine, wanted in ((ours.inputs, theirs.inputs), (ours.outputs, theirs.outputs)):
        assert [(each.name, each.option.name, each.type_str, set(each.types)) for each in mine] == [
            (each.name, option(each), each.typeStr, set(each.types)) for each in wanted
        ]


@pytest.mark.parametrize("key", FROM_ONNXRUNTIME, ids=".".join)
def test_attributes_are_onnxruntimes(key):
    ours, theirs = find_schema(*key, 1).attributes, THEIRS[key].attributes
    assert {name: (each.type.name, each.required) for name, each in ours.items()} == {
        name: (each.type.name, each.required) for name, each in theirs.items()
    }
    protos = {name: onnx.AttributeProto.FromString(each._default_value) for name, each in theirs.items()}
    defaults = {name: onnx.helper.get_attribute_value(proto) for name, proto in protos.items() if proto.type}
    assert schema_defaults(*key, 1) == {name: v.decode() if isinstance(v, bytes) else v for name, v in defaults.items()}


def seen_by_a_provider(data, look):
    """What `look(node, ctx)` gives for the model's last node."""
    seen = []

    class Looking(StandardOnly):
        def claim(self, free, ctx):
            seen.append(look(free[-1], ctx))
            return []

    session(data, splice.ProviderSpec("looking", splice.API_VERSION, Looking))
    return seen[-1]


def test_a_provider_sees_the_defaults_and_the_opset_of_the_domain():
    data, _ = call("SimplifiedLayerNormalization<axis = 2>", X, ROW, domain="", opset=18)
    version, attributes = seen_by_a_provider(data, lambda node, ctx: (ctx.since_version(node), ctx.attributes(node)))
    assert (version, attributes["epsilon"], attributes["stash_type"]) == (18, np.float32(1e-5), 1)
    assert {**attributes} == {"axis": 2}  # A provider that passes them on gets no name that it does not know.


@pytest.mark.parametrize(
    ("node", "inputs"),
    [
        ('FusedGemm<activation = "Relu">', [X[0], normal(16, 3)]),
        ("DynamicQuantizeMatMul", [X, OCTETS.T, SCALE]),
        ("QuantizeLinear", [X, SCALE]),
        ("QuantizeLinear", [X, SCALE, np.int8(1)]),
        ("DequantizeLinear", [OCTETS, SCALE]),
        ("QGemm", [OCTETS, SCALE, ZERO, OCTETS.T, SCALE, ZERO]),
        ("QGemm", [OCTETS, SCALE, ZERO, OCTETS.T, SCALE, ZERO, None, SCALE, ZERO]),
    ],
)
def test_an_output_has_the_type_that_onnxruntime_gives(node, inputs):
    data, feeds = call(node, *inputs)
    assert seen_by_a_provider(data, lambda node, _: node.outputs[0].dtype.numpy()) == oracle(data, feeds)[0].dtype


def test_a_declared_shape_is_kept_where_none_is_inferred():
    data = model("(float[5, 16] x) => (float[5, 3] y) { y = com.microsoft.FusedGemm(x, w) }", w=normal(16, 3))
    assert seen_by_a_provider(data, lambda node, _: node.outputs[0].shape.numpy()) == (5, 3)


@pytest.mark.parametrize(
    ("node", "inputs", "message"),
    [
        ("SkipLayerNormalization", [X, None, ROW], "lacks its input 1"),
        ("Gelu", [X, X], "has 2 inputs, and takes at most 1"),
        ('QuickGelu<alpha = "big">', [X], "'alpha' that is not of type FLOAT"),
        ("MultiHeadAttention<num_heads = 0>", [X, X, X], "needs a positive attribute 'num_heads'"),
        ("QLinearSoftmax", [OCTETS, SCALE, ZERO, SCALE, ZERO], "lacks its attribute 'opset'"),
    ],
)
def test_a_malformed_node_is_invalid(node, inputs, message):
    with pytest.raises(InvalidModel, match=message):
        session(call(node, *inputs)[0])


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(
    ("node", "inputs"),
    [
        ("QuickGelu<novelty = 1>", [X]),
        ("MultiHeadAttention<num_heads = 2, novelty = 0>", [X, X, X]),
        ("MultiHeadAttention<num_heads = 2>", [X, X, X, *[None] * 7, X]),
        ("QLinearSigmoid", [OCTETS, SCALE, ZERO, SCALE, ZERO, X]),
    ],
)
def test_what_a_later_onnxruntime_adds_is_declined_and_gets_no_body(provider, node, inputs):
    with pytest.raises(UnsupportedOperator, match=rf"{node.partition('<')[0]} \(com.microsoft"):
        session(call(node, *inputs)[0], provider, allow_fallback=False)


def test_a_provider_that_knows_a_later_attribute_runs_the_node():
    own = splice.OpTable("own")
    own.op("Gelu", domain="com.microsoft")(lambda x, *, novelty: x + novelty)
    data, feeds = call("Gelu<novelty = 2>", X)
    assert_close(session(data, own.spec()).run(None, feeds), [X + 2])


def test_mixed_float_types_and_whole_numbers_for_floats_still_run():
    data, feeds = call("BiasGelu", X, ROW.astype(np.float16))
    want = oracle(*call("BiasGelu", X, ROW.astype(np.float16).astype(np.float32)))
    assert_close(session(data, "numpy").run(None, feeds), want)
    data, feeds = call('FusedGemm<beta = 2, activation = "Relu">', X[0], normal(16, 3), normal(3))
    want = oracle(*call('FusedGemm<beta = 2.0, activation = "Relu">', X[0], normal(16, 3), normal(3)))
    for opened in (session(data, "numpy"), on_standard_operators(data)):
        assert_close(opened.run(None, feeds), want)


def test_a_table_function_gets_a_default_only_if_it_has_none_of_its_own():
    own, seen = splice.OpTable("own"), {}

    @own.op("FusedMatMul", domain="com.microsoft")
    def fused_matmul(a, b, *, transA, alpha=None, **others):
        seen.update(others, transA=transA, alpha=alpha)
        return a @ b.T

    data, feeds = call("FusedMatMul<transB = 1>", X, X[0])
    session(data, own.spec()).run(None, feeds)
    assert seen == {"transA": 0, "alpha": None, "transB": 1}


def test_a_node_stays_whole_if_any_provider_takes_it():
    data, _ = call("BiasGelu", X, ROW)
    opened = session(data, splice.ProviderSpec("standard", splice.API_VERSION, StandardOnly))
    assert placement(opened) == [("numpy", ["BiasGelu"])]


@pytest.mark.parametrize("imports", [[], [("ai.onnx", 12)], [("", 11)]], ids=str)
def test_a_body_suits_the_default_opset_or_brings_one(imports):
    data, feeds = call("SkipLayerNormalization", X, X, ROW)
    proto = onnx.ModelProto.FromString(data)
    del proto.opset_import[:]
    proto.opset_import.extend(onnx.helper.make_opsetid(*each) for each in [*imports, ("com.microsoft", 1)])
    assert_close(on_standard_operators(proto.SerializeToString()).run(None, feeds), oracle(data, feeds))


@pytest.mark.parametrize(
    ("node", "inputs", "opset"),
    [
        ("Gelu", [X], 8),
        ("QuantizeLinear<axis = 2>", [X, np.abs(ROW)], 12),
        ("DequantizeLinear", [OCTETS.astype(np.int16), SCALE], 19),
    ],
)
def test_no_body_is_offered_in_an_opset_that_cannot_say_it(node, inputs, opset):
    with pytest.raises(UnsupportedOperator, match=r"\(com.microsoft"):
        on_standard_operators(call(node, *inputs, opset=opset)[0])


def test_a_body_runs_with_open_sizes_and_within_a_subgraph():
    branch = "() => (p) { p = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, x, x, b, m) }"
    body = f"y = If(c)<then_branch = a {branch}, else_branch = b () => (q) {{ q = Neg(x) }}>"
    data = model(f"(float[N, T, 16] x, int32[N] m, bool c) => (float[N, T, 16] y) {{ {body} }}", b=normal(48))
    opened = on_standard_operators(data)
    for x, lengths in ((X, [3, 5]), (normal(1, 2, 16), [2])):
        feeds = {"x": x, "m": np.int32(lengths), "c": np.array(True)}
        assert_close(opened.run(None, feeds), oracle(data, feeds))


def test_the_cores_own_operators_have_types_and_bodies():
    body = "ones = ai.splice.Ones(x) sum = ai.splice.Total(x, x, ones) zeros = ai.splice.Total(x)"
    proto = onnx.ModelProto.FromString(graph(body, {"x": X}, "sum zeros"))
    proto.opset_import.append(onnx.helper.make_opsetid("ai.splice", 1))
    data = proto.SerializeToString()
    for opened in (session(data, "numpy"), on_standard_operators(data)):
        assert_close(opened.run(None, {"x": X}), [X + 1, np.zeros_like(X)])
    assert seen_by_a_provider(data, lambda node, _: node.outputs[0].dtype.numpy()) == np.float32


def test_a_node_stays_whole_if_a_provider_takes_it_with_its_neighbour():
    class Pairs:
        def claim(self, free, ctx):
            return [splice.Claim(free)] if [node.op_type for node in free] == ["Neg", "Gelu"] else []

        def compile(self, partition, ctx):
            return lambda inputs: inputs

    data = graph("a = Neg(x) y = com.microsoft.Gelu(a)", {"x": X})
    opened = session(data, splice.ProviderSpec("pairs", splice.API_VERSION, Pairs), allow_fallback=False)
    assert placement(opened) == [("pairs", ["Neg", "Gelu"])]


def defaulting(function):
    @functools.wraps(function)
    def wrapper(*inputs, alpha=3):
        return function(*inputs, alpha=alpha)

    return wrapper


class Scaling:
    @defaulting
    def __call__(self, x, *, alpha):
        return alpha * x


@pytest.mark.parametrize(
    ("node", "function"),
    [
        ("QuickGelu", defaulting(lambda x, *, alpha: alpha * x)),
        ("QuickGelu", Scaling()),
        ("Unknown", Scaling()),
        ("Unknown", np.vectorize(lambda x: np.float32(3 * x))),
        ("Unknown<x = 3>", lambda x, /, **attributes: attributes["x"] * x),
    ],
)
def test_a_table_calls_a_function_as_its_decorator_and_signature_allow(node, function):
    own = splice.OpTable("own")
    own.op(node.partition("<")[0], domain="com.microsoft")(function)
    data, feeds = call(node, X)
    assert_close(session(data, own.spec(), allow_fallback=False).run(None, feeds), [3 * X])


def test_a_body_goes_by_the_real_sizes_and_not_by_their_names():
    text = "(float[N, T, 16] x, int32[N] m) => (y) { y = com.microsoft.Attention<num_heads = 2>(x, w, b, m) }"
    data, feeds = model(text, w=normal(16, 48) / 4, b=normal(48)), {"x": X, "m": np.int32([4, 5, 2, 1])}
    assert_close(on_standard_operators(data).run(None, feeds), oracle(data, feeds))
    text = "(float[N, T, 16] x, int64[M, T] p) => (y) { y = com.microsoft.RotaryEmbedding(x, p, cos, sin) }"
    opened = on_standard_operators(model(text, cos=normal(9, 4), sin=normal(9, 4, seed=1)))
    with pytest.raises(InvalidArgument):
        opened.run(None, {"x": X, "p": [[3]]})


def test_a_body_scales_a_float16_product_before_it_rounds():
    large = np.full((4, 4), 200, np.float16)
    data, feeds = call("FusedMatMul<alpha = 0.001>", large, large)
    assert_close(on_standard_operators(data).run(None, feeds), [np.full((4, 4), 160, np.float16)], 1e-3)


def test_a_body_refuses_a_negative_id():
    text = "(int32[1, 2] ids) => (y, m) { y, m = com.microsoft.EmbedLayerNormalization(ids, , w, w, , g, g) }"
    with pytest.raises(InvalidArgument):
        on_standard_operators(model(text, w=normal(5, 16), g=ROW)).run(None, {"ids": [[1, -1]]})
