"""What reaches a provider whole, what it can change, and what it can hand to another compiler."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import splice
from splice.errors import PluginError
from support.cards import CHAIN, WEIGHTS, Card, spec
from support.models import alone, assert_close, model, normal, oracle, placement, session

NUMBERS = np.random.default_rng(0).integers(-9, 9, (8, 8), np.int8)
RESIDUAL = model(
    """(uint8[2, 8] x8) => (uint8[2, 8] y8) {
        w = DequantizeLinear<axis = -1>(numbers, scales)  x = DequantizeLinear(x8, scale, zero)
        a = MatMul(x, w)  r = Relu(a)  a8 = QuantizeLinear(r, scale, zero)
        b = DequantizeLinear(a8, scale, zero)  y = Add(b, x)  y8 = QuantizeLinear(y, scale, zero) }""",
    numbers=NUMBERS,
    scales=np.full(8, 1 / 32, np.float32),
    scale=np.float32(0.25),
    zero=np.uint8(100),
)
FEEDS = {"x8": np.arange(90, 106, dtype=np.uint8).reshape(2, 8)}


class Exporting:
    """Runs what `choose` claims through `ctx.to_onnx`, on the oracle."""

    def __init__(self, choose, seen=None):
        self.claim, self.seen = choose, [] if seen is None else seen

    def compile(self, partition, ctx):
        proto = ctx.to_onnx(partition)
        onnx.checker.check_model(proto, full_check=True)
        self.seen.append((partition, ctx))
        fed = {i: value.name for i, value in enumerate(partition.inputs) if ctx.constant(value) is None}
        assert [info.name for info in proto.graph.input] == list(fed.values())
        return lambda inputs: oracle(proto.SerializeToString(), {name: inputs[i] for i, name in fed.items()})


def exporting(choose, seen=None, **traits):
    return spec(kind=Exporting, **traits), {"choose": choose, "seen": seen}


def groups_of(*op_types):
    return lambda free, ctx: [splice.Claim(g.nodes, data=g) for g in splice.find_quantized_groups(op_types, free, ctx)]


def everything(free, ctx):
    return [splice.Claim([node]) for node in free]


def test_quantised_groups_arrive_whole_even_where_they_share_an_input():
    seen = []
    opened = alone(RESIDUAL, exporting(groups_of("MatMul", "Add"), seen))
    assert_close(opened.run(None, FEEDS), oracle(RESIDUAL, FEEDS))
    ((partition, ctx),) = seen
    product, add = (claim.data for claim in partition.claims)
    x, w = product.inputs
    np.testing.assert_array_equal(ctx.constant(w.numbers), NUMBERS, strict=True)
    assert (w.axis, w.zero_point.tolist(), x.axis, x.zero_point, x.numbers.name) == (1, [0] * 8, None, 100, "x8")
    assert (product.activation.op_type, add.activation, add.output.numbers.name) == ("Relu", None, "y8")


@pytest.mark.parametrize("provider", [exporting(groups_of("Conv")), exporting(groups_of("MatMul"), preview=False)])
def test_what_nobody_claims_is_folded_as_ever(provider):
    opened = session(RESIDUAL, provider, "fused")
    assert placement(opened) == placement(session(RESIDUAL, "fused"))


def test_a_provider_that_wants_constant_weights_still_gets_them():
    def choose(free, ctx):
        return [
            splice.Claim([n]) for n in free if n.op_type == "DequantizeLinear" or ctx.constant(n.inputs[-1]) is not None
        ]

    assert ("card", ["DequantizeLinear", "MatMul"]) in placement(session(RESIDUAL, exporting(choose)))


def test_a_group_that_spills_is_folded_for_the_next_provider():
    options = splice.SessionOptions()
    options.restrict_provider("card", min_nodes=20)
    opened = splice.InferenceSession(RESIDUAL, options, [exporting(groups_of("MatMul", "Add")), "fused"])
    assert placement(opened) == placement(session(RESIDUAL, "fused"))


def test_a_value_that_is_asked_for_ends_its_group():
    opened = session(RESIDUAL, exporting(groups_of("MatMul", "Add")))
    names = ["a", "x", "w", "y8"]
    assert_close(opened.run(names, FEEDS), session(RESIDUAL, "numpy").run(names, FEEDS))


FUNCTION = """(float[n, 4] x) => (float[n, 4] y) { a = Neg(x)  y = test.Outer(a) }
    <domain: "test", opset_import: ["test": 1]> Outer(p) => (q) { q = test.Inner(p) }
    <domain: "test", opset_import: ["": 20]> Inner(p) => (q) { q = Softplus(p) }"""
GELU = "(float[n, 4] x) => (float[n, 4] y) { a = Neg(x)  y = Gelu(a) }"


@pytest.mark.parametrize("text, domain, op_type", [(FUNCTION, "test", "Outer"), (GELU, "", "Gelu")])
def test_a_function_stays_whole_for_a_provider_that_claims_it_only_in_a_pattern(text, domain, op_type):
    pattern = splice.NodePattern(op_type, splice.NodePattern("Neg", "x"), domain=domain)
    data, feeds = model(text, 20), {"x": normal(3, 4)}
    opened = alone(
        data, exporting(lambda free, ctx: [splice.Claim(m.nodes) for m in splice.find_matches([pattern], free, ctx)])
    )
    assert placement(opened) == [("card", ["Neg", op_type])]
    assert_close(opened.run(None, feeds), oracle(data, feeds))


def test_an_exported_partition_brings_what_its_bodies_capture():
    text = """(bool c, float[2, 32] x) => (float[2, 32] y) { y = If(c) <
        then_branch = t () => (float[2, 32] p) { p = MatMul(x, w0) },
        else_branch = e () => (float[2, 32] q) { q = Neg(x) }> }"""
    data, feeds = model(text, w0=WEIGHTS["w0"]), {"c": np.array(True), "x": normal(2, 32)}
    assert_close(alone(data, exporting(everything)).run(None, feeds), oracle(data, feeds))


def fingerprint(data, shape=None):
    seen = []
    opened = alone(data, exporting(everything, seen))
    if shape:
        opened.resize({"x": shape})
    partition, ctx = seen[-1]
    return ctx.fingerprint(partition)


def test_a_fingerprint_follows_weights_attributes_and_shapes_and_nothing_else():
    text = "(float[n, 4] x) => (float[n, 4] y) {{ y = Gemm<alpha = {}>(x, w) }}"
    base = model(text.format(1.0), w=normal(4, 4))
    others = [fingerprint(model(text.format(2.0), w=normal(4, 4))), fingerprint(base, [3, 4])]
    others.append(fingerprint(model(text.format(1.0), w=normal(4, 4, seed=1))))
    assert len({fingerprint(base), *others}) == 4
    script = f"import sys; sys.path[:0] = {sys.path!r}; import {__name__} as m; print(m.fingerprint({base!r}))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == fingerprint(base)


@splice.hookimpl
def splice_rewrite(model):
    """Doubles the first weight, and puts a Neg in place of each Relu."""
    weight = model.graph.initializers["w0"]
    weight.const_value = ir.tensor(2 * weight.const_value.numpy())
    for node in model.graph:
        if node.op_type == "Relu":
            node.op_type = "Neg"


@splice.hookimpl
def splice_providers():
    return [spec(kind=Card)]


def assert_rewritten(opened, is_so=True):
    x = normal(2, 32)
    first = -2 * x @ WEIGHTS["w0"] if is_so else np.maximum(x @ WEIGHTS["w0"], 0)
    assert_close(opened.run(None, {"x": x}), [first @ WEIGHTS["w1"] @ WEIGHTS["w2"] @ WEIGHTS["w3"]])


def test_a_plugin_rewrites_only_the_sessions_that_use_it(tmp_path):
    (path := tmp_path / "plugins.toml").write_text(f'version = 1\n[[provider]]\nname = "card"\nmodule = "{__name__}"')
    opened = session(CHAIN, "card", plugins_file=path, rewriters=[__name__])
    assert_rewritten(opened)
    assert_rewritten(pickle.loads(pickle.dumps(opened)))
    assert_rewritten(opened := session(CHAIN, "card", plugins_file=path))
    opened.set_providers(["fused"])
    assert_rewritten(opened, False)


def test_a_rewritten_plan_is_stored_apart(tmp_path):
    for rewriters in ([], [__name__], [], [__name__]):
        with session(CHAIN, cache_dir=tmp_path, rewriters=rewriters) as opened:
            assert_rewritten(opened, bool(rewriters))


class Rewriter:
    def __init__(self, change):
        self.change = change

    @splice.hookimpl
    def splice_rewrite(self, model):
        self.change(model.graph)


def test_a_rewriter_cannot_fold_what_a_feed_may_override():
    data, seen = model("(float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }", w=np.float32([1, 2])), []
    opened = session(data, rewriters=[Rewriter(lambda graph: seen.extend(graph.initializers))])
    assert seen == [] and opened.run(None, {"x": np.float32([1, 1])})[0].tolist() == [2, 3]
    assert opened.run(None, {"x": np.float32([1, 1]), "w": np.float32([5, 5])})[0].tolist() == [6, 6]


def test_a_model_with_a_map_in_a_body_can_be_rewritten():
    def branch(label):
        zipped = f"m{label} = ai.onnx.ml.ZipMap<classlabels_int64s = [{label}]>(x)"
        return f"g{label} () => (seq(map(int64, float[])) m{label}) {{ {zipped} }}"

    text = f"""<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 1]>
        g (bool c, float[1, 1] x) => (seq(map(int64, float[])) y) {{
            y = If<then_branch = {branch(3)}, else_branch = {branch(4)}>(c) }}"""
    opened = session(onnx.parser.parse_model(text).SerializeToString(), rewriters=[Rewriter(len)])
    assert opened.run(None, {"c": np.array(False), "x": np.float32([[2]])}) == [[{4: 2.0}]]


@pytest.mark.parametrize(
    "plugin, message",
    [
        (Rewriter(lambda graph: 1 / 0), "'Rewriter' failed: ZeroDivisionError"),
        (Rewriter(lambda graph: graph.outputs.clear()), "They must stay 'y'"),
        (object(), "no function splice_rewrite"),
    ],
)
def test_a_rewriters_mistake_is_named(plugin, message):
    with pytest.raises(PluginError, match=message):
        session(CHAIN, rewriters=[plugin])
