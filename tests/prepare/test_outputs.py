"""The shapes that `get_outputs` states. Each is written out here, and held against a run."""

import numpy as np
import pytest

from support.models import ints, model, session

X = np.ones((3, 4), np.float32)
BRANCHES = (
    "then_branch = a () => (float[1, 4] p) { p = ReduceSum(x, zero) }, else_branch = b () => (float[] q) { q = Neg(x) }"
)
DOUBLING = """body = b (int64 i, bool c, float[3, 4] p) => (bool d, float[6, 4] q) {
    d = Identity(c) q = Concat<axis = 0>(p, p)
}"""
REGRESSOR = "ai.onnx.ml.LinearRegressor<targets = 2, coefficients = [1., 1., 1., 1., 1., 1., 1., 1.]>"
WEIGHTS = {
    "zero": ints(0),
    "one": ints(1),
    "sizes": ints(6, 6),
    "flat": ints(0, -1),
    "twice": np.int64(2),
    "yes": np.True_,
}
FEEDS = {"x": X, "z": X[:1], "k": ints(1), "no": np.array(False)}


@pytest.mark.parametrize(
    ("inputs", "declared", "body", "want"),
    [
        ("float[n, 4] x", "[1, 4]", "y = Neg(x)", ["n", 4]),
        ("float[3, 4] x", "[7, 4]", "y = Neg(x)", [None, 4]),
        ("float[3, 4] x", "[2, 6]", "y = NonZero(x)", [2, None]),
        ("float[n, 4] x", "[a, b]", "y = Reshape(x, flat)", ["a", 4]),
        ("float[n, 4] x", "[1, 2]", f"p = {REGRESSOR}(x) y = Neg(p)", [None, 2]),
        ("float[m, 4] z, float[n, 4] x", "[]", "y = Add(z, x)", [None, 4]),
        ("float[1, 4] z, int64[1] k", "[]", "p = Unsqueeze(z, one) y = Squeeze(p, k)", []),
        ("float[n, 4] z", "[]", "y = Squeeze(z)", []),
        ("float[3, 4] x, int64[1] k", "[]", "y = Slice(x, zero, one, k)", [None, None]),
        ("float[n, 4] x", "[]", 'y = Slice(x, zero, one, "", one)', [None, None]),
        ("float[n, 4] x", "[1, 4]", "y = Slice(x, zero, one, one)", [None, None]),
        ("float[3, 4] x", "[]", "y = Unique<axis = 0>(x)", []),
        ("float[3, 4] x", "[]", 'y = Resize<keep_aspect_ratio_policy = "not_larger">(x, "", "", sizes)', [None, None]),
        ("float[3, 4] x", "[]", f"y = Loop<{DOUBLING}>(twice, yes, x)", []),
        ("float[3, 4] x, bool no", "[]", f"y = If<{BRANCHES}>(no)", []),
    ],
)
def test_no_false_size_is_stated(inputs, declared, body, want):
    kind = "int64" if "NonZero" in body else "float"
    opened = session(model(f"({inputs}) => ({kind}{declared} y) {{ {body} }}", **WEIGHTS), "numpy")
    assert opened.get_outputs()[0].shape == want
    (y,) = opened.run(None, {each.name: FEEDS[each.name] for each in opened.get_inputs()})
    assert all(size == y.shape[axis] for axis, size in enumerate(want) if isinstance(size, int))


def test_a_declared_size_stays_where_inference_cannot_see():
    body = "s = Shape(x) c = ConstantOfShape(s) y = Add(c, x)"
    assert session(model(f"(float[n, 4] x) => (float[n, 4] y) {{ {body} }}")).get_outputs()[0].shape == ["n", 4]


def test_a_declaration_of_another_rank_gives_no_size():
    opened = session(model("(float[3, 4] x) => (float[12] y) { y = Neg(x) }"))
    assert 12 not in opened.get_outputs()[0].shape
