import numpy as np
import pytest

from splice.errors import InvalidArgument
from splice_fused.generate import jit
from support.models import (
    alone,
    assert_both_match,
    assert_close,
    fused,
    graph,
    ints,
    model,
    normal,
    oracle,
    placement,
    programs,
    session,
)

ENCODER = model(
    """(int64[batch, seq] ids, int64[batch, seq] mask) => (float[batch, seq, 24] y) {
        shape = Shape(ids)  length = Gather(shape, one)  end = Unsqueeze(length, zeros)
        places = Slice(positions, zeros, end)  words = Gather(vocabulary, ids)  x = Add(words, places)
        split = Concat<axis = 0>(shape, heads)  projected = MatMul(x, w)  parts = Reshape(projected, split)
        q = Transpose<perm = [0, 2, 1, 3]>(parts)  k = Transpose<perm = [0, 2, 3, 1]>(parts)
        scores = MatMul(q, k)  real = Cast<to = 1>(mask)  bias = Unsqueeze(real, middle)  biased = Add(scores, bias)
        weights = Softmax(biased)  mixed = MatMul(weights, q)  back = Transpose<perm = [0, 2, 1, 3]>(mixed)
        whole = Shape(x)  y = Reshape(back, whole)
    }""",
    one=np.int64(1),
    zeros=ints(0),
    heads=ints(3, 8),
    middle=ints(1, 2),
    positions=normal(100, 24),
    vocabulary=normal(50, 24),
    w=normal(24, 24) / 8,
)


def tokens(batch, seq):
    ids = np.random.default_rng(seq).integers(0, 50, (batch, seq))
    return {"ids": ids, "mask": ids % 2}


def test_new_shapes_need_no_new_program_and_no_new_code():
    opened = fused(ENCODER)
    routines = len(jit._names)
    for shape in [(1, 1), (1, 3), (3, 3), (2, 8), (3, 24), (1, 100), (7, 17)]:
        assert_close(opened.run(None, tokens(*shape)), oracle(ENCODER, tokens(*shape)))
    assert len(programs(opened)) == 1
    assert len(jit._names) == routines


@pytest.mark.parametrize("provider", ["fused", "numpy"])
@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        (tokens(1, 101), "Add"),
        (tokens(2, 5) | {"mask": np.ones((2, 6), np.int64)}, "Add"),
        (tokens(2, 5) | {"ids": np.full((2, 5), 50)}, "Gather.*index"),
        (tokens(2, 5) | {"ids": np.full((2, 5), -(2**63))}, "Gather.*index"),
    ],
)
def test_sizes_and_indices_that_do_not_fit_are_errors_and_the_session_survives(feeds, message, provider):
    opened = alone(ENCODER, provider)
    with pytest.raises(InvalidArgument, match=message):
        opened.run(None, feeds)
    assert_close(opened.run(None, tokens(2, 5)), oracle(ENCODER, tokens(2, 5)))


@pytest.mark.parametrize(
    ("inputs", "body", "w", "shapes"),
    [
        ("float[n, k] x", "y = MatMul(x, w)", (200, 8), [(1, 200), (5, 200)]),
        ("float[n, c, h, w] x", "y = Conv(x, w)", (4, 3, 3, 3), [(1, 3, 9, 8)]),
        ("float[n, 2, d, h, w] x", "y = Conv(x, w)", (4, 2, 3, 3, 3), [(1, 2, 5, 6, 7), (2, 2, 5, 6, 7)]),
    ],
    ids=["depth", "channels", "volumes"],
)
def test_shapes_that_can_be_guessed_are_compiled_at_load_time(inputs, body, w, shapes):
    data = model(f"({inputs}) => (y) {{ {body} }}", w=normal(*w))
    opened = fused(data)
    before = programs(opened)
    for shape in shapes:
        feeds = {"x": normal(*shape)}
        assert_close(opened.run(None, feeds), oracle(data, feeds))
    assert programs(opened) == before


def test_a_deep_model_with_an_open_size_needs_no_recursion():
    body = "v0 = Neg(x)" + "".join(f" v{i + 1} = MatMul(v{i}, w)" for i in range(1200))
    feeds = {"x": normal(3, 4)}
    data = graph(body, feeds, "v1200", dynamic=True, w=np.eye(4, dtype=np.float32))
    assert_close(alone(data, "fused").run(None, feeds), [-feeds["x"]])


def test_a_shape_may_be_fed():
    feeds = {"x": normal(4, 6), "shape": ints(3, 8)}
    opened = fused(graph("r = Reshape(x, shape) y = Relu(r)", feeds))
    for shape in [(3, 8), (8, 3), (-1, 2), (0, -1), (2, 12)]:
        want = np.maximum(feeds["x"], 0).reshape(shape[0] or 4, shape[1])
        assert_close(opened.run(None, feeds | {"shape": ints(*shape)}), [want])
    with pytest.raises(InvalidArgument, match=r"cannot be reshaped to \[5, 5\]"):
        opened.run(None, feeds | {"shape": ints(5, 5)})


def test_a_shape_computed_from_data_comes_from_numpy():
    feeds = {"x": normal(4, 6), "sizes": np.array([2, 12], np.float32)}
    data = graph("shape = Cast<to = 7>(sizes) r = Reshape(x, shape) y = Relu(r)", feeds)
    opened = session(data)
    assert placement(opened) == [("numpy", ["Cast"]), ("fused", ["Reshape", "Relu"])]
    assert_close(opened.run(None, feeds), oracle(data, feeds))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "bounds", [(1, -1, 1), (-3, 99, 2), (-1, -(2**63), -1), (5, 1, -2), (4, 2, 1), (-99, -100, -1), (0, 9, 2**62)]
)
def test_slice(bounds, dynamic):
    constants = dict(zip(["start", "end", "step"], map(ints, bounds), strict=True))
    assert_both_match(
        "y = Slice(x, start, end, axis, step)", {"x": normal(3, 7)}, dynamic=dynamic, axis=ints(1), **constants
    )


def test_sizes_can_be_results_and_data():
    body = """shape = Shape(x)  n = Gather(shape, one)  r = Range(zero, n, one)  f = Cast<to = 1>(r)
              y = Mul(x, f)  a, b = Split<axis = 1, num_outputs = 2>(y)  c = ConstantOfShape(shape)"""
    assert_both_match(body, {"x": normal(3, 7)}, "shape r a b c", dynamic=True, one=np.int64(1), zero=np.int64(0))
