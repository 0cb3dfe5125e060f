import numpy as np
import pytest

from support.models import Level, assert_close, fused, graph, ints, normal, oracle, programs

LAYER_NORM = """
    mean = ReduceMean(x, axes)  centred = Sub(x, mean)  square = Pow(centred, power)
    variance = ReduceMean(square, {axes})  padded = Add(variance, epsilon)  deviation = Sqrt(padded)
    unit = Div(centred, deviation)  y = Mul(unit, scale)
"""


def steps(body, feeds, outputs="y", level=Level.ORT_ENABLE_ALL, **weights):
    """How many native steps it takes, given that the answer is right."""
    data = graph(body, feeds, outputs, **weights)
    opened = fused(data, graph_optimization_level=level)
    assert_close(opened.run(None, feeds), oracle(data, feeds))
    return len(programs(opened)[0].listing.nodes)


def layer_norm_steps(outputs="y", power=2, axes="axes"):
    constants = {"axes": ints(-1), "other": ints(0), "power": np.float32(power), "epsilon": np.float32(1e-5)}
    return steps(LAYER_NORM.format(axes=axes), {"x": normal(20, 20)}, outputs, scale=normal(20), **constants)


def test_a_spelled_out_layer_norm_is_one_step():
    assert layer_norm_steps() == 1


@pytest.mark.parametrize(
    "change", [{"power": 4}, {"axes": "other"}, {"outputs": "y variance"}, {"outputs": "y square"}]
)
def test_a_near_miss_of_layer_norm_keeps_its_meaning(change):
    assert layer_norm_steps(**change) > 1


SWISH = "p = MatMul(x, w) z = Add(p, b) gate = Sigmoid(z) s = Mul(z, gate) y = Add(s, x)"


@pytest.mark.parametrize(
    ("outputs", "level", "count"),
    [("y", Level.ORT_ENABLE_ALL, 1), ("y gate", Level.ORT_ENABLE_ALL, 3), ("y", Level.ORT_ENABLE_BASIC, 5)],
)
def test_a_chain_joins_its_product_unless_part_of_it_is_wanted(outputs, level, count):
    assert steps(SWISH, {"x": normal(9, 20)}, outputs, level, w=normal(20, 20), b=normal(20)) == count


def test_concat_reshape_and_transpose_cost_no_step():
    body = """a = MatMul(x, w)  b = Tanh(x)  c = Concat<axis = 1>(a, b)
              d = Reshape(c, shape)  e = Transpose<perm = [1, 0, 2]>(d)  y = Relu(e)"""
    assert steps(body, {"x": normal(9, 20)}, w=normal(20, 12), shape=ints(9, 2, 16)) == 3


def test_an_operand_is_overwritten_only_after_its_last_reader():
    body = """a = MatMul(x, w)  view = Transpose(a)  p = MatMul(x, v)  b = Add(p, a)
              c = MatMul(b, w)  y = Add(c, view)"""
    assert steps(body, {"x": normal(20, 20)}, w=normal(20, 20), v=normal(20, 20, seed=1)) == 3


def test_a_very_long_chain_is_cut_into_a_few_kernels():
    body = "v0 = Neg(x)" + "".join(f" v{i + 1} = Add(v{i}, x)" for i in range(1500)) + " y = Neg(v1500)"
    assert steps(body, {"x": np.arange(5, dtype=np.float32)}) < 30
