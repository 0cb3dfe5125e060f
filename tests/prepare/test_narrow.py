"""A part of a product's rows is taken before the product."""

import numpy as np
import pytest

from support.models import PROVIDERS, alone, assert_close, graph, ints, model, normal, oracle, placement, session

FEEDS = {"x": normal(2, 5, 8)}
WEIGHTS = {
    "w": normal(8, 6),
    "bias": normal(6),
    "table": normal(5, 6),
    "last": ints(-1),
    "end": ints(99),
    "one": ints(1),
}
WEIGHTS |= {"index": ints(-1).reshape(()), "two": ints(2), "twice": ints(0, 0)}


def order(body, outputs="y"):
    data = graph(f"p = MatMul(x, w) {body}", FEEDS, outputs, dynamic=True, **WEIGHTS)
    for provider in PROVIDERS:
        assert_close(alone(data, provider).run(None, FEEDS), oracle(data, FEEDS))
    return " ".join(placement(session(data, "numpy"))[0][1])


@pytest.mark.parametrize(
    "body, expected",
    [
        ("y = Slice(p, last, end, one)", "Slice MatMul"),
        (
            "a = Add(p, bias) t = Tanh(a) g = Gather<axis = 1>(t, index) y = Softmax(g)",
            "Gather MatMul Add Tanh Softmax",
        ),
        ("g = Gather<axis = -3>(p, last) y = Slice(g, last, end, one)", "Gather MatMul Slice"),
        ("y = Slice(p, last, end, two)", "MatMul Slice"),
        ("y = Slice(p, last, end, last)", "MatMul Slice"),
        ("y = Gather<axis = 1>(p, twice)", "MatMul Gather"),
        ("a = Add(p, table) y = Slice(a, last, end, one)", "MatMul Add Slice"),
        ("s = Slice(p, last, end, one) y = Add(s, p)", "MatMul Slice Add"),
    ],
)
def test_only_rows_that_nothing_else_needs_are_left_out(body, expected):
    assert order(body) == expected


@pytest.mark.parametrize("axis", [1, -2])
def test_a_rank_that_is_declared_wrongly_changes_no_result(axis):
    text = "(float[?, ?, ?] x) => (float[] y) <float[?, ?, 8] h>"
    text += "{ h = Squeeze(x) p = MatMul(h, w) y = Slice(p, last, end, a) }"
    feeds = {"x": normal(1, 5, 8)}
    opened = session(model(text, a=ints(axis), **WEIGHTS), "numpy")
    assert_close(opened.run(None, feeds), [np.take(feeds["x"][0] @ WEIGHTS["w"], [-1], axis)])


def test_the_whole_product_can_still_be_asked_for():
    assert order("y = Slice(p, last, end, one)", "y p") == "MatMul Slice"
    opened = session(graph("p = MatMul(x, w) y = Slice(p, last, end, one)", FEEDS, **WEIGHTS))
    assert opened.get_outputs()[0].shape == [2, 1, 6]
    assert [each.shape for each in opened.run(["p", "y"], FEEDS)] == [(2, 5, 6), (2, 1, 6)]
