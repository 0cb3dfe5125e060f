import numpy as np
import pytest

from support.models import assert_both_match, fused, graph, ints, normal
from support.targets import RUNNABLE


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize(("shape", "axis"), [((3, 1), 1), ((2, 3, 37), -1), ((2, 5, 3), 1), ((2, 4100), 1)])
def test_softmax_of_large_logits(op, shape, axis, target):
    assert_both_match(f"y = {op}<axis = {axis}>(x)", {"x": normal(*shape) * 5 + 1000}, target=target)


def test_softmax_before_opset_13_flattens():
    assert_both_match("y = Softmax(x)", {"x": normal(2, 3, 5)}, opset=11)


def test_softmax_of_special_values():
    x = np.array([[0, -np.inf, 0], [np.nan, 1, 2], [1, 2, np.nan], [-3e38, -3e38, -3e38]], np.float32)
    (got,) = fused(graph("y = Softmax(x)", {"x": x})).run(None, {"x": x})
    np.testing.assert_allclose(got, [[0.5, 0, 0.5], [np.nan] * 3, [np.nan] * 3, [1 / 3] * 3], rtol=1e-6)


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"])
@pytest.mark.parametrize("axes", [[3], [1], [0, 2], [-1, -2], [0, 1, 2, 3]])
def test_reductions(op, axes):
    assert_both_match(f"y = {op}<keepdims = 0>(x, axes)", {"x": normal(2, 150, 3, 21) + 1}, axes=ints(*axes))


def test_reducing_nothing_gives_the_neutral_value():
    feeds = {"x": normal(2, 0)}
    data = graph("s = ReduceSum(x, axes) m = ReduceMax(x, axes)", feeds, "s m", axes=ints(1))
    assert [each.tolist() for each in fused(data).run(None, feeds)] == [[[0], [0]], [[-np.inf], [-np.inf]]]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_long_mean_does_not_drift(axis):
    x = np.full((200_000, 2) if axis == 0 else (2, 200_000), 0.9, np.float32)
    (got,) = fused(graph("y = ReduceMean(x, axes)", {"x": x}, axes=ints(axis))).run(None, {"x": x})
    np.testing.assert_allclose(got, 0.9, rtol=2e-5)


def test_layer_normalization_centres_before_squaring():
    x = np.array([[4096 - 1, 4096 + 1] * 16], np.float32)
    data = graph("y = LayerNormalization<epsilon = 0.0>(x, scale)", {"x": x}, scale=np.ones(32, np.float32))
    assert fused(data).run(None, {"x": x})[0].tolist() == [[-1, 1] * 16]


def test_other_normalisations():
    weights = {name: np.abs(normal(6, seed=seed)) for seed, name in enumerate("sbmv")}
    body = "i = InstanceNormalization(x, s, b) y = BatchNormalization(i, s, b, m, v)"
    assert_both_match(body, {"x": normal(2, 6, 5, 7)}, "i y", **weights)
