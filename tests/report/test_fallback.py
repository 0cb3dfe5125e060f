import numpy as np
import pytest

import splice
from splice.cli.profile import remarks
from splice.contract import Timing
from support.models import graph, model, normal, session

DOUBLES = {"x": normal(4, 4).astype(np.float64)}
INTEGERS = {"x": normal(4, 4).astype(np.int32)}


def test_explain_warns_when_most_heavy_nodes_are_left_to_the_fallback():
    data = graph("a = MatMul(x, x) b = Gemm(a, x) c = Cast<to = 1>(b) y = MatMul(c, c)", INTEGERS)
    explanation = splice.InferenceSession(data).explain()
    (warning,) = explanation.to_dict()["warnings"]
    assert warning.startswith("The fallback, numpy, probably takes most of a run's time: it has 2 of the 3 heavy nodes")
    assert "('MatMul', 'Gemm')" in warning and "The fallback, numpy" in str(explanation)


def test_explain_does_not_warn_of_light_nodes_or_of_a_provider_that_was_asked_for():
    light = graph("a = Asinh(x) b = Cast<to = 1>(a) y = MatMul(b, b)", DOUBLES)
    assert splice.InferenceSession(light).explain().to_dict()["warnings"] == []
    assert session(graph("y = MatMul(x, x)", DOUBLES), "numpy").explain().to_dict()["warnings"] == []


def branching(kind):
    branch = f"b () => ({kind}[4, 4] z) {{ z = MatMul(x, x) }}"
    text = f"(bool c, {kind}[4, 4] x) => (y) {{ [choice] y = If<then_branch = {branch}, else_branch = {branch}>(c) }}"
    return splice.InferenceSession(model(text))


@pytest.mark.parametrize(("kind", "blamed"), [("int32", True), ("float", False)])
def test_a_body_counts_for_the_provider_that_runs_it(kind, blamed):
    opened = branching(kind)
    assert bool(opened.explain().to_dict()["warnings"]) == blamed
    assert bool(remarks(opened, [("numpy", Timing("If", ["choice"], 1.0))])) == blamed


def test_profile_gives_the_share_and_the_slowest_kernel_only_above_a_half():
    opened = splice.InferenceSession(graph("y = Asinh(x)", DOUBLES))
    left = [("numpy", Timing("Det", ["a"], 1.0)), ("numpy", Timing("Unique", ["b"], 2.0))]
    _, remark = remarks(opened, [*left, ("fused", Timing("Gemm", ["c"], 1.0))])
    assert "takes 75% of the time, most of all in Unique." in remark
    assert remarks(opened, [*left, ("fused", Timing("Gemm", ["c"], 3.5))]) == []
