"""The first seeds of the long runs, and the faults that those found."""

import numpy as np
import onnx
import pytest

from fuzz import files, graphs, rounded, stored, text
from fuzz.shrink import shrink
from splice.testing.case import GRAPHS, Case
from support.models import PROVIDERS, alone, assert_close, graph, normal, placement, session


@pytest.mark.parametrize("first", range(0, 120, 20))
def test_generated_graphs(first, tmp_path):
    assert [finding for seed in range(first, first + 20) for finding in graphs.findings(seed, tmp_path)] == []


def test_generated_graphs_from_stored_plans():
    assert [finding for seed in range(24) for finding in stored.findings(seed, None)] == []


def test_generated_graphs_in_bfloat16():
    assert [finding for seed in range(60) for finding in rounded.findings(seed, None)] == []


@pytest.mark.parametrize("provider", ["fused", "torch"])
def test_a_provider_runs_most_nodes_of_the_generated_graphs(provider):
    """They need fallback for their control flow, so numpy could answer for everything."""
    partitions = [each for seed in range(40) for each in placement(session(graphs.generate(seed).model, provider))]
    runners = [name for name, operators in partitions for _ in operators]
    assert runners.count(provider) > 0.85 * len(runners)


def test_many_mutated_models_still_run():
    """A typed refusal is no finding, so refusing them all would pass for robust."""
    mutants = [files.mutant(seed) for seed in range(50)]
    for provider in files.PROVIDERS:
        assert sum(files.outcome(case, provider) is not None for case in mutants) >= 10


@pytest.mark.parametrize(("module", "count"), [(files, 400), (text, 1500)], ids=["files", "text"])
def test_mutations(module, count, tmp_path):
    assert [finding for seed in range(count) for finding in module.findings(seed, tmp_path)] == []


def test_a_failure_shrinks_to_the_node_that_causes_it():
    feeds = {"x": normal(3, 4)}
    case = Case("", GRAPHS, graph("a = Neg(x) b = Exp(a) c = Tanh(b) d = Abs(x) y = Add(c, d)", feeds, "y d"), [feeds])
    small = shrink(case, lambda each: b"Tanh" in each.model)
    assert [node.op_type for node in onnx.ModelProto.FromString(small.model).graph.node] == ["Tanh"]
    assert_close(list(small.feeds[0].values()), [np.exp(-feeds["x"])])


ROWS = np.float32([[[[np.nan, 1], [np.inf, 0], [1, 2]]]])
ATTENTION = "k = Transpose<perm = [0, 1, 3, 2]>(w) s = MatMul(x, k) p = Softmax(s) y = MatMul(p, w)"
GELU = "a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)"


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(
    ("body", "x", "want"),
    [
        ("y = LogSoftmax(x)", ROWS[..., :1, :], [np.nan, np.nan]),
        (ATTENTION, ROWS, [np.nan, np.nan, np.nan, np.nan, 1, 1]),
        (GELU, ROWS[..., 1:2, :], [np.inf, 0]),
        ("y = PRelu(x, w)", np.float32([[-2], [3]]), [-2, -2, 3, 3]),
    ],
)
def test_faults_that_were_found(provider, body, x, want):
    weights = {"w": np.ones((1, 1, 2, 2), np.float32), "root": np.float32(2**0.5)}
    data = graph(body, {"x": x}, **weights, one=np.float32(1), half=np.float32(0.5))
    np.testing.assert_allclose(alone(data, provider).run(None, {"x": x})[0].ravel(), want, rtol=1e-6)
