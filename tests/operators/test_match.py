"""The matcher alone: what it finds, and the guards by which it finds nothing that would change an answer."""

import numpy as np
import pytest

import splice
from splice import NodePattern, find_matches
from support.models import graph, ints, model, placement, session

X = np.float32([[1, -2], [-3, 4]])
FEEDS = {"x": X, "z": X + 1, "go": np.array(True)}
SWISH = NodePattern("Mul", "x", NodePattern("Sigmoid", "x"))


class Onlooker:
    """A provider that keeps what it is offered. It claims everything, and its kernels are never run."""

    def claim(self, free, ctx):
        self.nodes, self.ctx = free, ctx
        return [splice.Claim(free)]

    def compile(self, partition, ctx):
        return list


def offered(data):
    onlooker = Onlooker()
    session(data, splice.ProviderSpec("onlooker", 1, lambda: onlooker))
    return onlooker.nodes, onlooker.ctx


def matches(patterns, body, outputs="y", **details):
    return find_matches(patterns, *offered(graph(body, FEEDS, outputs, **details)))


def found(patterns, body, outputs="y", **details):
    """Each match as the names of what its nodes compute."""
    return ["".join(node.outputs[0].name for node in m.nodes) for m in matches(patterns, body, outputs, **details)]


def test_a_match_tells_its_nodes_in_running_order_and_its_named_values():
    left, right = NodePattern("Neg", "first"), NodePattern("Abs", "second")
    pattern = NodePattern("Sub", left, right)
    (match,) = matches([SWISH, pattern], "b = Abs(z) a = Neg(x) y = Sub(a, b)")
    assert [node.op_type for node in match.nodes] == ["Abs", "Neg", "Sub"]
    assert {name: value.name for name, value in match.values.items()} == {"first": "x", "second": "z"}
    assert (match.pattern, match.output.name, match.node_of[left].op_type) == (pattern, "y", "Neg")


def test_only_commutative_operators_match_in_either_order():
    assert found([SWISH], "s = Sigmoid(x) y = Mul(s, x)") == ["sy"]
    assert found([NodePattern("Div", "x", NodePattern("Sigmoid", "x"))], "s = Sigmoid(x) y = Div(s, x)") == []


def test_one_name_is_one_value_and_one_pattern_is_one_node():
    assert found([SWISH], "s = Sigmoid(z) y = Mul(x, s)") == []
    negated = NodePattern("Neg", "x")
    assert found([NodePattern("Sub", negated, negated)], "a = Neg(x) y = Sub(a, a)") == ["ay"]
    assert found([NodePattern("Sub", negated, negated)], "a = Neg(x) b = Neg(x) y = Sub(a, b)") == []


CAPTURE = "w = If(go)<then_branch = t () => (a) { a = Neg(s) }, else_branch = e () => (b) { b = Neg(x) }>"
DEEP_CAPTURE = f"v = If(go)<then_branch = u () => (w) {{ {CAPTURE} }}, else_branch = f () => (c) {{ c = Neg(x) }}>"


@pytest.mark.parametrize(
    ("more", "outputs"), [("w = Neg(s)", "y w"), ("", "y s"), (CAPTURE, "y w"), (DEEP_CAPTURE, "y v")]
)
def test_no_value_vanishes_that_a_node_an_output_or_a_subgraph_needs(more, outputs):
    body = f"s = Sigmoid(x) y = Mul(x, s) {more}"
    assert found([SWISH], body, outputs) == []


def test_a_consumer_that_never_runs_does_not_count():
    assert found([SWISH], "s = Sigmoid(x) y = Mul(x, s) dead = Neg(s)") == ["sy"]


def test_a_named_value_is_never_one_that_vanishes():
    assert found([NodePattern("Add", NodePattern("Neg", "x"), "other")], "a = Neg(x) y = Add(a, a)") == []


def test_only_first_outputs_match_and_the_others_must_be_unused():
    dropout = NodePattern("Dropout", "x")
    assert found([NodePattern("Neg", dropout)], "a, mask = Dropout(x) y = Neg(a)") == ["ay"]
    assert found([NodePattern("Neg", dropout)], "a, mask = Dropout(x) y = Neg(a)", "y mask") == []
    assert found([NodePattern("Not", dropout)], "a, mask = Dropout(x) y = Not(mask)") == []
    assert found([dropout], "y, mask = Dropout(x)", "y mask") == []


def test_nodes_that_were_not_offered_are_not_matched():
    (sigmoid, product), ctx = offered(graph("s = Sigmoid(x) y = Mul(x, s)", FEEDS))
    assert len(find_matches([SWISH], [sigmoid, product], ctx)) == 1
    assert find_matches([SWISH], [product], ctx) == []


def test_an_operator_of_another_domain_is_another_operator():
    body = "s = test.Sigmoid(x) y = Mul(x, s)"
    assert found([SWISH], body) == []
    assert found([NodePattern("Mul", "x", NodePattern("Sigmoid", "x", domain="test"))], body) == ["sy"]


@pytest.mark.parametrize(
    ("wanted", "constant", "fits"),
    [
        (0.1, np.float32(0.1), True),
        (0.1, np.float32(0.1001), False),
        (0.1, np.float32([[[0.1]]]), False),
        (2.0, np.int64(2), True),
        (2**40, np.int64(2**40 + 1), False),
    ],
)
def test_a_number_matches_only_a_0d_constant_of_that_value(wanted, constant, fits):
    assert bool(found([NodePattern("Pow", "x", wanted)], "y = Pow(x, c)", c=constant)) == fits


def test_a_feed_is_no_constant():
    nodes, ctx = offered(model("(float[2] x, float c) => (y) { y = Pow(x, c) }"))
    assert find_matches([NodePattern("Pow", "x", 2.0)], nodes, ctx) == []
    (match,) = find_matches([NodePattern("Pow", "x", "c")], nodes, ctx)
    assert match.scalar("c") is None


@pytest.mark.parametrize(
    ("attributes", "setting", "fits"),
    [
        (None, "", True),
        (None, "<alpha = 0.01>", True),
        (None, "<alpha = 0.2>", False),
        ({"alpha": 0.2}, "<alpha = 0.2>", True),
        ({"alpha": 0.2}, "", False),
        ({"alpha": ...}, "<alpha = 0.3>", True),
    ],
)
def test_an_attribute_that_the_pattern_does_not_mention_must_have_its_default(attributes, setting, fits):
    assert bool(found([NodePattern("LeakyRelu", "x", attributes=attributes)], f"y = LeakyRelu{setting}(x)")) == fits


def test_an_attribute_without_a_default_matches_only_if_mentioned():
    plain, swapping = NodePattern("Transpose", "x"), NodePattern("Transpose", "x", attributes={"perm": [1, 0]})
    assert [match.pattern for match in matches([plain, swapping], "y = Transpose<perm = [1, 0]>(x)")] == [swapping]
    assert [match.pattern for match in matches([swapping, plain], "y = Transpose(x)")] == [plain]


def test_an_older_form_is_matched_by_its_newest_inputs_unless_since_excludes_it():
    body = "y = Unsqueeze<axes = [0]>(x)"
    (match,) = matches([NodePattern("Unsqueeze", "x", "axes")], body, opset=11)
    np.testing.assert_equal(match.ctx.constant(match.values["axes"]), ints(0))
    assert found([NodePattern("Unsqueeze", "x", "axes", since=13)], body, opset=11) == []


def test_every_input_must_be_accounted_for_and_none_stands_for_one_left_out():
    clip, bounds = NodePattern("Clip", "x", ["low", None], ["high", None]), {"a": np.float32(0), "b": np.float32(6)}
    for inputs, names in (("x", ["x"]), ('x, "", b', ["high", "x"]), ("x, a, b", ["high", "low", "x"])):
        (match,) = matches([clip], f"y = Clip({inputs})", **bounds)
        assert sorted(match.values) == names
    assert found([NodePattern("Clip", "x", "low")], "y = Clip(x, a, b)", **bounds) == []
    assert found([NodePattern("Clip", "x", "low")], "y = Clip(x)") == []


def test_a_failed_guard_or_condition_leads_to_the_next_alternative():
    scaled = NodePattern("Mul", "x", "by", where=lambda match: match.scalar("by") is not None)
    pattern, two = NodePattern("Relu", [scaled, "x"]), np.float32(2)
    assert found([pattern], "a = Mul(two, x) y = Relu(a)", two=two) == ["ay"]
    assert found([pattern], "a = Mul(z, x) y = Relu(a)") == ["y"]
    assert found([pattern], "a = Mul(two, x) y = Relu(a)", "y a", two=two) == ["y"]


def test_matches_share_no_node_and_the_later_end_and_the_earlier_pattern_win():
    once, twice = NodePattern("Neg", "x"), NodePattern("Neg", NodePattern("Neg", "x"))
    body = "a = Neg(x) b = Neg(a) c = Neg(b) d = Neg(c) y = Neg(d)"
    assert found([twice], body) == ["bc", "dy"]
    assert found([twice, once], body) == ["a", "bc", "dy"]
    assert found([once, twice], body) == list("abcdy")


def test_a_provider_claims_a_match_and_finds_it_again_to_compile():
    class Swisher:
        def claim(self, free, ctx):
            return [splice.Claim(match.nodes) for match in find_matches([SWISH], free, ctx)]

        def compile(self, partition, ctx):
            steps = [(match.values["x"], match.output) for match in find_matches([SWISH], partition.nodes, ctx)]

            def kernel(inputs):
                values = dict(zip(partition.inputs, inputs, strict=True))
                for x, y in steps:
                    values[y] = values[x] / (1 + np.exp(-values[x]))
                return [values[value] for value in partition.outputs]

            return kernel

    data = graph("s = Sigmoid(x) a = Mul(x, s) t = Sigmoid(a) b = Mul(t, a) y = Mul(b, z)", FEEDS)
    opened = session(data, splice.ProviderSpec("swisher", 1, Swisher), "numpy")
    assert placement(opened) == [("swisher", ["Sigmoid", "Mul", "Sigmoid", "Mul"]), ("numpy", ["Mul"])]
    np.testing.assert_allclose(opened.run(None, FEEDS), session(data, "numpy").run(None, FEEDS), rtol=1e-6)
