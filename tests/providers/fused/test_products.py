import numpy as np
import pytest

from support.models import alone, assert_both_match, assert_close, constants, fused, graph, normal, programs
from support.targets import RUNNABLE


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (7, 17), (33, 48), (64, 200), (1100, 700)])
def test_constant_weights_at_every_ragged_number_of_rows(depth, columns, target):
    w, b = normal(depth, columns), normal(columns)
    data = graph("p = MatMul(x, w) y = Add(p, b)", {"x": normal(1, depth)}, dynamic=True, w=w, b=b)
    opened = fused(data, target)
    for rows in [*range(20), 301]:
        x = normal(rows, depth)
        assert_close(opened.run(None, {"x": x}), [(x.astype(float) @ w + b).astype(np.float32)])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5, 9), (9, 70)),
        ((2, 3, 13, 600), (2, 3, 600, 19)),
        ((2, 1, 4, 5), (3, 5, 6)),
        ((2, 1, 3, 4, 5), (1, 2, 3, 5, 6)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((5,), (5,)),
        ((3, 0), (0, 4)),
    ],
)
def test_factors_known_only_at_run_time(left, right, dynamic):
    assert_both_match("y = MatMul(a, b)", {"a": normal(*left), "b": normal(*right)}, dynamic=dynamic)


@pytest.mark.parametrize("bias", [(), (7,), (5, 1), (5, 7)])
@pytest.mark.parametrize("transposed", [0, 1])
def test_gemm(transposed, bias):
    body = f"y = Gemm<alpha = 0.5, beta = -2.0, transA = {transposed}, transB = {transposed}>(a, b, c)"
    a, b = (normal(9, 5), normal(7, 9)) if transposed else (normal(5, 9), normal(9, 7))
    assert_both_match(body, {"a": a, "c": np.asarray(normal(*bias))}, b=b)


def test_weights_are_packed_once_for_all_programs_even_if_transposed_and_the_depth_is_open():
    w = normal(70, 30)
    opened = alone(graph("t = Transpose(w) y = MatMul(x, t)", {"x": normal(1, 30)}, dynamic=True, w=w), "fused")
    for x in (normal(2, 30), normal(0, 30)):
        assert_close(opened.run(None, {"x": x}), [x @ w.T])
    first = programs(opened)[-1]
    assert len(first.listing.nodes) == 1
    opened._opened.engine.plan.kernels[0]._compile([normal(5, 30)], winograd=True)
    assert list(map(id, constants(programs(opened)[0]))) == list(map(id, constants(first)))


def test_the_number_of_threads_changes_no_bit():
    feeds = {"x": normal(2, 64, 20, 20)}
    body = "a = Conv<pads = [1, 1, 1, 1]>(x, w) b = Flatten<axis = 2>(a) c = MatMul(b, v) y = Softmax(c)"
    data = graph(body, feeds, w=normal(96, 64, 3, 3) / 24, v=normal(400, 300) / 20)
    (one,), *others = (fused(data, threads=threads).run(None, feeds) for threads in (1, 2, 3, 8))
    for (other,) in others:
        np.testing.assert_array_equal(other, one)
