import numpy as np
import pytest

from support.models import assert_close, fused, graph, ints, kernels, model, normal, oracle, programs, session
from support.targets import RUNNABLE

NUMBERS = {"two": np.float32(2), "zero": np.float32(0), "low": np.float32(-1e4)}
PLAIN = "t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t) d = Div(s, two) m = Add(d, mask) p = Softmax(m)"


def inputs(queries, keys, size, value_size=None):
    shapes = {"q": (queries, size), "k": (keys, size), "v": (keys, value_size or size)}
    feeds = {name: normal(2, 3, *shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}
    return feeds | {"mask": normal(2, 1, queries, keys)}


def check(body, feeds, outputs="y", target=None, whole=True, **details):
    data = graph(body, feeds, outputs, **NUMBERS, **details)
    opened = fused(data, target)
    assert_close(opened.run(None, feeds), session(data, "numpy").run(None, feeds))
    assert ("Attention" in kernels(opened, feeds)) == whole


@pytest.mark.parametrize("target", RUNNABLE)
def test_ragged_sizes_on_both_paths_share_one_program(target):
    data = graph(f"{PLAIN} y = MatMul(p, v)", inputs(5, 5, 5), dynamic=True, **NUMBERS)
    opened = fused(data, target)
    for sizes in [(1, 1, 1), (1, 70, 64), (2, 19, 7, 70), (3, 17, 33), (50, 131, 20, 67), (7, 64, 16)]:
        assert_close(opened.run(None, inputs(*sizes)), oracle(data, inputs(*sizes)))
    assert len(programs(opened)) == 2  # The one made at load time guessed that the mask has three heads.


@pytest.mark.parametrize("queries", [1, 9])
@pytest.mark.parametrize("ending", ["y = MatMul(p, v)", "n = IsNaN(p) z = Where(n, zero, p) y = MatMul(z, v)"])
@pytest.mark.parametrize("poisoned", [None, "q", "k", "v"])
def test_nan_and_fully_masked_rows_come_out_as_written(queries, ending, poisoned):
    feeds = inputs(queries, 21, 8)
    feeds["mask"][0, 0, 0], feeds["mask"][1, 0, -1] = -np.inf, np.finfo(np.float32).min
    if poisoned:
        feeds[poisoned][1, 2, 0, 4] = np.nan
    check(f"{PLAIN} {ending}", feeds)


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        (f"{PLAIN} y = MatMul(p, v)", "y p"),
        (f"{PLAIN} y = MatMul(p, v)", "y m"),
        (f"{PLAIN.replace('Softmax', 'Softmax<axis = 2>')} y = MatMul(p, v)", "y"),
        (f"{PLAIN} z = Mul(p, mask) y = MatMul(z, v)", "y"),
        (f"{PLAIN} n = IsNaN(p) z = Where(n, two, p) y = MatMul(z, v)", "y"),
        (f"{PLAIN} z = MatMul(p, v) y = Add(z, p)", "y"),
    ],
)
def test_a_near_miss_keeps_its_meaning(body, outputs):
    check(body, inputs(8, 8, 8), outputs, whole=False)


def test_any_elementwise_work_on_the_scores_comes_along():
    body = """a = Mul(q, two) t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(a, t) c = Tanh(s)
              hidden = Less(mask, zero) m = Where(hidden, low, c) p = Softmax(m) z = MatMul(p, v) y = Add(z, q)"""
    check(body, inputs(9, 21, 8))


def test_three_axes():
    feeds = {"q": normal(6, 9, 8), "k": normal(6, 8, 21), "v": normal(6, 21, 5)}
    check("s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v)", feeds)


DECODER = model(
    """(float[b, n, 24] x, float[b, 2, p, 4] past) => (float[b, 6, n, 4] y, float[b, 2, t, 4] present) {
        a = MatMul(x, wq) ra = Reshape(a, heads) q = Transpose<perm = [0, 2, 1, 3]>(ra)
        c = MatMul(x, wk) rc = Reshape(c, heads) new = Transpose<perm = [0, 2, 1, 3]>(rc)
        present = Concat<axis = 2>(past, new) u = Unsqueeze(present, third) e = Expand(u, thrice)
        first = Shape<end = 1>(x) last = Shape<start = 2>(present) shape = Concat<axis = 0>(first, six, last)
        k = Reshape(e, shape) kt = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, kt) w = Softmax(s) y = MatMul(w, k)
    }""",
    wq=normal(24, 24) / 4,
    wk=normal(24, 8) / 4,
    heads=ints(0, 0, -1, 4),
    third=ints(2),
    thrice=ints(1, 1, 3, 1, 1),
    six=ints(6),
)


def test_a_decoder_has_one_program_one_product_and_no_copy_of_its_shared_heads():
    opened = fused(DECODER)
    for batch, new, past in [(1, 5, 0), (1, 1, 5), (2, 1, 70), (3, 4, 1)]:
        feeds = {"x": normal(batch, new, 24), "past": normal(batch, 2, past, 4)}
        assert_close(opened.run(None, feeds), oracle(DECODER, feeds))
    assert len(programs(opened)) == 1
    assert [kind.replace("Weave", "Map") for kind in kernels(opened, feeds)] == ["Gemm", "Map", "Map", "Attention"]
