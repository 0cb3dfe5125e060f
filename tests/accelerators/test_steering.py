"""Restrictions, plugins.toml, and the warning about a list that leaves fused out."""

import pickle

import numpy as np
import pytest

import splice
from splice.errors import InvalidArgument, PluginError, UnknownProvider, UnsupportedOperator
from support.cards import CHAIN, Card, reasons, run_chain, spec
from support.models import model, placement, session


def restricted(data=CHAIN, providers=None, name="card", options=None, **restriction):
    options = options or splice.SessionOptions()
    options.restrict_provider(name, **restriction)
    return splice.InferenceSession(data, options, [spec(), "fused"] if providers is None else providers)


@pytest.mark.parametrize(
    "restriction, expected",
    [
        ({"nodes": ["first", "relu"]}, "ccfff"),
        ({"nodes": ["/tail"]}, "ffccc"),
        ({"nodes": "/tail/?", "exclude_nodes": ["*2"]}, "ffccf"),
        ({"nodes": []}, "fffff"),
        ({"exclude_ops": ["Relu"]}, "cfccc"),
        ({"exclude_ops": ["Relu"], "min_nodes": 2}, "ffccc"),
        ({"min_nodes": 6}, "fffff"),
    ],
)
def test_a_restriction_keeps_nodes_from_a_provider_and_is_the_reason(restriction, expected):
    opened = restricted(**restriction)
    assert "".join(home[0] for home in run_chain(opened)) == expected
    assert [reason.split(":")[0] for reason in reasons(opened).values()] == ["restricted"] * expected.count("f")


def test_a_built_in_provider_is_restricted_alike_and_stored_plans_heed_it(tmp_path):
    for excluded, expected in (("Relu", "fnfff"), ("MatMul", "nnnnn"), ("Relu", "fnfff")):
        options = splice.SessionOptions(cache_dir=tmp_path)
        with restricted(
            CHAIN, [], "fused", options, exclude_ops=[excluded], min_nodes=1 + (excluded == "MatMul")
        ) as opened:
            assert "".join(home[0] for home in run_chain(opened)) == expected
    assert (
        "".join(home[0] for home in run_chain(pickle.loads(pickle.dumps(restricted(CHAIN, [], "fused", nodes=[])))))
        == "nnnnn"
    )


def test_a_stored_plan_that_was_settled_compiles_more_for_the_same_partitions(tmp_path):
    for rows in (3, 1):
        options = splice.SessionOptions(cache_dir=tmp_path)
        with restricted(CHAIN, [], "fused", options, exclude_ops=["Relu"], min_nodes=2) as opened:
            assert run_chain(opened, rows) == ["numpy"] * 2 + ["fused"] * 3
            assert not any("handed" in each for each in opened.explain().to_dict()["warnings"])


def test_a_function_that_only_the_restricted_provider_took_whole_is_inlined():
    text = """(float[2] x) => (float[2] y) { y = test.Flip(x) }
        <domain: "test", opset_import: ["": 18]> Flip(a) => (b) { b = Neg(a) }"""
    opened = restricted(model(text), [(spec(), {"ops": ["Flip"]})], min_nodes=2)
    assert placement(opened) == [("numpy", ["Neg"])]


def test_restrictions_reach_into_bodies():
    text = """(bool c, float[2] x) => (float[2] y) { y = If(c) <
        then_branch = t () => (float[2] a) { a = Neg(x) },
        else_branch = e () => (float[2] b) { r = Relu(x)  b = Neg(r) }> }"""
    opened = restricted(model(text), [spec()], min_nodes=2)
    bodies = opened.explain().to_dict()["partitions"][0]["nodes"][0]["bodies"]
    assert [bodies[each]["partitions"][0]["provider"] for each in ("then_branch", "else_branch")] == ["numpy", "card"]
    assert opened.run(None, {"c": np.array(True), "x": np.float32([1, -2])})[0].tolist() == [-1, 2]


def test_mistakes_in_a_restriction_are_named():
    with pytest.raises(UnknownProvider, match="Did you mean 'card'"):
        restricted(name="cart", min_nodes=2)
    with pytest.raises(InvalidArgument, match="'card' is on 'cpu'"):
        restricted(name="card@card:1", min_nodes=2)
    for wrong in ({"min_nodes": -1}, {"min_nodes": "2"}, {"nodes": [3]}, {"exclude_ops": 7}):
        with pytest.raises(InvalidArgument, match=next(iter(wrong))):
            restricted(**wrong)
    with pytest.raises(UnsupportedOperator, match="card: restricted"):
        restricted(providers=[spec()], options=splice.SessionOptions(allow_fallback=False), exclude_ops=["MatMul"])
    warnings = restricted(exclude_nodes=["frist"], exclude_ops=["relu", "Softmax"]).explain().to_dict()["warnings"]
    assert [each.split("Did you mean ")[1] for each in warnings] == ["'first'?", "'Relu'?"]


def on_card(number=0):
    return Card(device=splice.Device(f"card:{number}", np.array, np.array))


@splice.hookimpl
def splice_providers():
    return [spec(kind=on_card)]


def plugins_file(tmp_path, *tables):
    path = tmp_path / "plugins.toml"
    path.write_text(
        "version = 1\n" + "".join(f'[[provider]]\nname = "card"\nmodule = "{__name__}"\n{t}\n' for t in tables)
    )
    return path


def test_plugins_toml_lists_a_provider_for_each_device_with_its_restriction(tmp_path):
    path = plugins_file(tmp_path, 'nodes = ["first"]', 'options = { number = 1 }\nexclude_ops = ["Relu"]')
    expected = ["card", "fused", *["card@card:1"] * 3]
    assert run_chain(session(CHAIN, plugins_file=path)) == expected
    assert run_chain(session(CHAIN, "card", "fused", plugins_file=path)) == expected
    assert run_chain(session(CHAIN, ("card", {"number": 1}), "fused", plugins_file=path)) == [
        "card",
        "fused",
        *["card"] * 3,
    ]
    options = splice.SessionOptions(plugins_file=path)
    assert run_chain(restricted(CHAIN, [], "card@card:0", options, nodes=["first", "relu"]))[:3] == [
        "card",
        "card",
        "card@card:1",
    ]


@pytest.mark.parametrize(
    "tables, message",
    [
        (["", ""], "options of another device"),
        (["min_nodes = -3"], "min_nodes must"),
        (["nodes = [1]"], "list of names"),
    ],
)
def test_mistakes_in_plugins_toml_are_named(tmp_path, tables, message):
    with pytest.raises(PluginError, match=message):
        session(CHAIN, plugins_file=plugins_file(tmp_path, *tables))


def test_heavy_nodes_on_a_fallback_that_was_not_named_are_warned_of_with_the_fix(caplog):
    only_relu = spec(), {"ops": ["Relu"]}
    session(CHAIN, only_relu)
    assert "4 heavy nodes" in caplog.text and "providers=['card', 'fused']" in caplog.text
    caplog.clear()
    for quiet in ([only_relu, "fused"], [only_relu, "numpy"], ["numpy"], [(spec(), {"ops": ["MatMul"]})], []):
        session(CHAIN, *quiet)
    assert not caplog.text
