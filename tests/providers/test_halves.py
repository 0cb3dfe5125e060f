"""Every provider computes 16-bit floats in float32 across a partition."""

import ml_dtypes
import numpy as np
import pytest

from support.models import PROVIDERS, Level, alone, graph, ints, session

each_provider = pytest.mark.parametrize("provider", PROVIDERS)


def halves(*values):
    return np.array(values, np.float16)


@each_provider
@pytest.mark.parametrize("level", [Level.ORT_DISABLE_ALL, Level.ORT_ENABLE_ALL])
@pytest.mark.parametrize(
    "body",
    [
        "s = Mul(x, x) y = Sqrt(s)",
        "s = Pow(x, two) r = Reshape(s, column) t = Transpose(r) f = Reshape(t, flat) y = Div(f, x)",
        "s = Mul(x, x) c = Concat<axis = 0>(s, x) g = Gather(c, first) y = Sqrt(g)",
        "r = Reshape(x, column) p = MatMul(r, large) f = Reshape(p, flat) y = Div(f, thousand)",
        "s = Mul(x, x) w = Cast<to = 1>(s) r = Sqrt(w) y = Cast<to = 10>(r)",
    ],
)
def test_inner_values_may_exceed_the_range_of_float16(provider, level, body):
    feeds = {"x": halves(300, 1000, 2)}
    weights = {"column": ints(-1, 1), "flat": ints(-1), "first": ints(0, 1, 2)}
    weights |= {"two": halves(2), "large": halves([1000]), "thousand": halves(1000)}
    (got,) = alone(graph(body, feeds, **weights), provider, graph_optimization_level=level).run(None, feeds)
    np.testing.assert_array_equal(got, feeds["x"], strict=True)


@each_provider
@pytest.mark.parametrize(("dtype", "to"), [(np.float16, 10), (ml_dtypes.bfloat16, 16)])
def test_a_cast_and_an_output_are_rounded_and_nothing_else(provider, dtype, to):
    feeds = {"x": np.array([4096], dtype), "one": np.array([1], dtype)}
    body = f"s = Add(x, one) kept = Sub(s, x) c = Cast<to = {to}>(s) lost = Sub(c, x)"
    got = alone(graph(body, feeds, "s kept lost"), provider).run(None, feeds)
    assert [(each.dtype, each.item()) for each in got] == [(dtype, 4096), (dtype, 1), (dtype, 0)]


def test_bodies_sequences_and_bits_get_the_declared_type():
    feeds = {"x": halves(1, 2), "c": np.array(True)}
    body = """s = Add(x, x) q = SequenceConstruct(s) b = BitCast<to = 4>(s)
        y = If<then_branch = a () => (float16[2] t) { t = Neg(s) },
               else_branch = b () => (float16[2] e) { e = Abs(s) }>(c)"""
    sequence, bits, chosen = session(graph(body, feeds, "q b y", opset=26), "numpy").run(None, feeds)
    np.testing.assert_array_equal(sequence[0], halves(2, 4), strict=True)
    np.testing.assert_array_equal(bits, halves(2, 4).view(np.uint16), strict=True)
    np.testing.assert_array_equal(chosen, halves(-2, -4), strict=True)
