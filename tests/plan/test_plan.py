import json
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import numpy as np
import pytest

import splice
from splice import errors
from splice.plugins.registry import Registry
from support.device import Boxed, FakeDevice
from support.models import assert_close, graph, ints, normal, oracle, placement, session

FEEDS = {"x": normal(2, 3)}
CHAIN = graph("[neg] a = Neg(x) [relu] b = Relu(a) [tanh] y = Tanh(b)", FEEDS)


def provider(kernel=None, claim=None, compile=None, **spec):
    """One that claims Relu, unless told otherwise."""
    made = types.SimpleNamespace(
        claim=claim or (lambda free, ctx: [splice.Claim([node]) for node in free if node.op_type == "Relu"]),
        compile=compile or (lambda partition, ctx: kernel),
    )
    return splice.ProviderSpec("mine", splice.API_VERSION, lambda: made, **spec)


def raising(error):
    def function(*_):
        raise error

    return function


def test_an_operator_that_only_numpy_has_splits_two_convolutions_and_explain_says_why():
    feeds = {"x": normal(1, 8, 9, 9)}
    data = graph("[one] a = Conv(x, w) [wave] b = Asinh(a) [two] y = Conv(b, w)", feeds, w=normal(8, 8, 3, 3) / 8)
    opened = splice.InferenceSession(data)
    assert_close(opened.run(None, feeds), oracle(data, feeds))
    assert json.loads(json.dumps(opened.explain().to_dict())) == {
        "partitions": [
            {"provider": "fused", "device": "cpu", "nodes": [{"name": "one", "op_type": "Conv"}]},
            {"provider": "numpy", "device": "cpu", "nodes": [{"name": "wave", "op_type": "Asinh"}]},
            {"provider": "fused", "device": "cpu", "nodes": [{"name": "two", "op_type": "Conv"}]},
        ],
        "transfers": [],
        "declined": [{"node": "wave", "provider": "fused", "reason": "no kernel for Asinh"}],
        "warnings": [],
    }
    assert "fused declined wave: no kernel for Asinh" in str(opened.explain())


def test_tensors_move_as_explain_says_once_per_device_and_weights_only_at_load():
    left, right = FakeDevice("left"), FakeDevice("right")
    data = graph(
        "a = Add(x, w) b = Mul(a, a) c = Asinh(b) d = Add(c, x) e = Add(d, a) y = Add(e, w)", FEEDS, w=normal(3)
    )
    opened = session(data, left.provider(Add=np.add), right.provider(Mul=np.multiply))
    assert (left.uploads, right.uploads) == (1, 0)
    moves = [(each["tensor"], each["source"], each["target"]) for each in opened.explain().to_dict()["transfers"]]
    assert moves == [
        ("x", "cpu", "left"),
        ("a", "left", "cpu"),
        ("a", "cpu", "right"),
        ("b", "right", "cpu"),
        ("c", "cpu", "left"),
        ("y", "left", "cpu"),
    ]
    assert "Transfer b: right -> cpu" in str(opened.explain())
    for runs in (1, 2):
        assert_close(opened.run(None, FEEDS), oracle(data, FEEDS))
        assert (left.uploads, left.downloads, right.uploads, right.downloads) == (1 + 2 * runs, 2 * runs, runs, runs)


def test_values_on_host_and_baked_constants_are_not_uploaded():
    device = FakeDevice("card")

    def claim(free, ctx):
        return [splice.Claim(free, "all of it", on_host=[free[0].inputs[1]])]

    def compile(partition, ctx):
        w = ctx.bake(partition.inputs[2])

        def kernel(inputs):
            x, shape, baked = inputs
            assert baked is None
            return [Boxed(device, device.unbox(x).reshape(shape) + w)]

        return kernel

    feeds = FEEDS | {"shape": ints(3, 2)}
    data = graph("a = Reshape(x, shape) y = Add(a, w)", feeds, w=normal(2))
    opened = session(data, provider(claim=claim, compile=compile, device=device.device))
    assert_close(opened.run(None, feeds), oracle(data, feeds))
    assert device.uploads == 1
    assert "(all of it)" in str(opened.explain())


def test_a_tensor_is_freed_after_its_last_use():
    table, made = splice.OpTable("mine"), []

    @table.op("Neg")
    def neg(x):
        made.append(weakref.ref(y := -x))
        return y

    @table.op("Tanh")
    def tanh(x):
        assert made[0]() is None
        return np.tanh(x)

    assert_close(session(CHAIN, table.spec()).run(None, FEEDS), oracle(CHAIN, FEEDS))


def test_unsupported_at_compile_time_hands_the_partition_on():
    opened = session(CHAIN, provider(compile=raising(splice.Unsupported("not today"))), "fused")
    assert {name for name, _ in placement(opened)} == {"fused"}
    assert {"node": "relu", "provider": "mine", "reason": "not today"} in opened.explain().to_dict()["declined"]
    assert_close(opened.run(None, FEEDS), oracle(CHAIN, FEEDS))


def test_unsupported_at_run_time_hands_only_that_run_on():
    device, taken = FakeDevice("card"), []

    def kernel(inputs):
        if (x := device.unbox(inputs[0])).shape[0] > 2:
            raise splice.Unsupported("too many rows")
        taken.append(len(x))
        return [Boxed(device, np.maximum(x, 0))]

    data = graph("a = Neg(x) b = Relu(a) y = Tanh(b)", FEEDS, dynamic=True)
    opened = session(data, provider(kernel, device=device.device))
    for rows in (1, 5, 2):
        assert_close(opened.run(None, {"x": normal(rows, 3)}), oracle(data, {"x": normal(rows, 3)}))
    assert taken == [1, 2]
    assert "too many rows" in opened.explain().to_dict()["warnings"][0]
    with pytest.raises(errors.UnsupportedOperator, match="mine: never"):
        alone = session(
            graph("y = Relu(x)", FEEDS), provider(raising(splice.Unsupported("never"))), allow_fallback=False
        )
        alone.run(None, FEEDS)


@pytest.mark.parametrize("stage", ["kernel", "compile", "claim"])
def test_a_providers_bug_surfaces_with_its_name(stage):
    bug = KeyError("oops")
    with pytest.raises(errors.ProviderError, match="'mine'.*oops" if stage == "claim" else "'mine'.*'relu'") as caught:
        session(CHAIN, provider(**{stage: raising(bug)})).run(None, FEEDS)
    assert caught.value.__cause__ is bug


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (provider(claim=lambda free, ctx: [splice.Claim(free), splice.Claim(free)]), "was not free"),
        (provider(claim=lambda free, ctx: free), "neither Claim nor Decline"),
        (provider(lambda inputs: inputs[0]), "must return a list of 1"),
        (splice.ProviderSpec("mine", 0, object), "contract version 0"),
    ],
)
def test_a_provider_that_breaks_the_contract_is_told_how(broken, message):
    with pytest.raises(errors.PluginError, match=message):
        session(CHAIN, broken).run(None, FEEDS)


def test_a_provider_that_is_not_reentrant_runs_one_kernel_at_a_time():
    inside = []

    def kernel(inputs):
        inside.append(None)
        result = [np.maximum(np.tile(inputs[0], 20_000), 0)[:, :3]]  # Long enough to let go of the GIL.
        assert len(inside) == 1
        inside.pop()
        return result

    opened, want = session(CHAIN, provider(kernel)), oracle(CHAIN, FEEDS)
    with ThreadPoolExecutor(4) as threads:
        for got in threads.map(lambda _: opened.run(None, FEEDS), range(100)):
            assert_close(got, want)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda a, b, c: [("mine", [a, b])], "left out node 'tanh'"),
        (lambda a, b, c: [("mine", [a, b, c, c])], "twice"),
        (lambda a, b, c: [("mine", [c]), ("mine", [a, b])], "before its input"),
        (lambda a, b, c: [("mine", [a]), ("mine", [b, c])], "split the claim"),
        (lambda a, b, c: [("other", [a, b, c])], "without a claim"),
    ],
)
def test_the_core_checks_a_partitioners_answer(answer, message, monkeypatch):
    def partition(_, graph, claims):
        claims[0].claim(graph.nodes)
        return [splice.Partition(*each) for each in answer(*graph.nodes)]

    monkeypatch.setattr(Registry, "partition", partition)
    with pytest.raises(errors.PluginError, match=message):
        session(CHAIN, provider(claim=lambda free, ctx: [splice.Claim(free[:2]), splice.Claim(free[2:])]))


def test_an_op_table_fills_in_defaults_hides_opsets_and_declines_unknown_attributes():
    table = splice.OpTable("mine")
    table.op("LeakyRelu")(lambda x, *, alpha: np.where(x < 0, alpha * x, x))
    table.op("Unsqueeze")(lambda x, axes: np.expand_dims(x, tuple(axes)))
    table.op("Transpose")(lambda x: x.T)
    table.op("Twice", domain="test")(lambda x: 2 * x)
    body = "a = LeakyRelu(x) b = test.Twice(a) c = Unsqueeze<axes = [0]>(b) y = Transpose<perm = [1, 0, 2]>(c)"
    opened = session(graph(body, FEEDS, opset=11), table.spec())
    assert placement(opened) == [("mine", ["LeakyRelu", "Twice", "Unsqueeze"]), ("numpy", ["Transpose"])]
    x = FEEDS["x"]
    assert_close(opened.run(None, FEEDS), [2 * np.where(x < 0, 0.01 * x, x)[:, None]])


def test_an_installed_plugin_is_used_only_when_named_and_a_broken_one_harms_no_other(monkeypatch):
    plugin = types.ModuleType("good_plugin")
    plugin.splice_providers = splice.hookimpl(lambda: [provider(lambda inputs: [np.maximum(inputs[0], 0)])])
    plugin.splice_partition = splice.hookimpl(lambda graph, claims: [])
    monkeypatch.setitem(sys.modules, "good_plugin", plugin)
    points = [
        metadata.EntryPoint("broken", "no_such_module", "splice"),
        metadata.EntryPoint("mine", "good_plugin", "splice"),
    ]
    monkeypatch.setattr(metadata, "entry_points", lambda group: points)
    assert splice.InferenceSession(CHAIN).get_providers() == ["fused", "numpy"]
    assert placement(session(CHAIN, "mine"))[1] == ("mine", ["Relu"])
    with pytest.raises(errors.PluginError, match="No module named 'no_such_module'"):
        session(CHAIN, "broken")


@pytest.mark.parametrize(
    ("result", "words"),
    [(np.ones((2, 3), np.float16), "an array of float16"), (None, "None"), ([1.0], "a list")],
)
def test_a_result_of_the_wrong_type_names_the_provider_and_the_node(result, words):
    opened = session(CHAIN, provider(lambda inputs: [result]))
    with pytest.raises(errors.PluginError, match=f"'mine' gave {words} for 'b', a result of node 'relu'.*float32"):
        opened.run(None, FEEDS)


def test_a_devices_result_of_the_wrong_type_is_found_when_it_comes_to_the_host():
    data = graph("a = Neg(x) y = Relu(a)", FEEDS, "a y")
    opened = session(data, FakeDevice("far").provider(Neg=np.negative, Relu=lambda x: x.astype(np.float64)))
    with pytest.raises(errors.PluginError, match="'far' gave an array of float64 for 'y'"):
        opened.run(None, FEEDS)
