import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from splice_torch.passes import precision as precision_module
from support.models import alone, assert_close, graph, ints, normal, session
from support.torch_devices import on
from support.torch_operators import on_real_devices

TOLERANCES = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
LOWEST = np.finfo(np.float32).min
each_low = pytest.mark.parametrize("precision", ["float16", "bfloat16"])
each_precision = pytest.mark.parametrize("precision", TOLERANCES)


def both(device, precision, data, feeds):
    return alone(data, on(device, precision=precision)).run(None, feeds), session(data, "numpy").run(None, feeds)


def assert_near(device, precision, data, feeds):
    assert_close(*both(device, precision, data, feeds), TOLERANCES[precision])


class Types(TorchDispatchMode):
    """Notes the type of each operator's last float argument."""

    def __init__(self):
        super().__init__()
        self.of = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if floats := [x.dtype for x in args if isinstance(x, torch.Tensor) and x.is_floating_point()]:
            self.of[function.overloadpacket.__name__] = floats[-1]
        return function(*args, **(kwargs or {}))


@each_low
def test_products_and_their_glue_have_16_bits_and_sums_have_32(precision):
    feeds = {"x": normal(4, 8)}
    body = "a = MatMul(x, w) t = Tanh(a) b = MatMul(t, w) e = Sigmoid(b) p = Softmax(e) y = ReduceSum(p)"
    opened = alone(graph(body, feeds, w=normal(8, 8)), on("cpu:1", precision=precision))
    with Types() as types:
        (y,) = opened.run(None, feeds)
    assert y.dtype == np.float32
    assert types.of["tanh"] == getattr(torch, precision)
    assert [types.of[name] for name in ("sigmoid", "_softmax", "sum")] == [torch.float32] * 3


@on_real_devices
@each_low
def test_a_network_is_near_and_not_equal(device, precision):
    feeds = {"x": normal(2, 8, 9, 9)}
    body = """c = Conv<pads = [1, 1, 1, 1]>(x, w, b) r = Relu(c) d = Conv<pads = [1, 1, 1, 1]>(r, w) s = Add(d, r)
        f = Flatten(s) n = LayerNormalization(f, scale) y = Gemm(n, m)"""
    data = graph(body, feeds, w=normal(8, 8, 3, 3) / 8, b=normal(8), scale=normal(648), m=normal(648, 16))
    got, want = both(device, precision, data, feeds)
    assert_close(got, want, TOLERANCES[precision])
    assert np.abs(got[0] - want[0]).max() > 1e-5 * np.abs(want[0]).max()


@on_real_devices
@pytest.mark.parametrize("square", ["Mul(a, a)", "Pow(a, two)"])
@pytest.mark.parametrize("ending", ["n = Mul(u, scale)", "n = Identity(u)"], ids=["matched", "written out"])
def test_a_norm_squares_in_float32(device, square, ending):
    feeds = {"x": normal(4, 16) * 500}
    body = f"""a = MatMul(x, w) s = {square} m = ReduceMean(s, last) e = Add(m, tiny) r = Sqrt(e) u = Div(a, r)
        {ending} y = MatMul(n, w)"""
    weights = {"two": np.float32(2), "tiny": np.float32(1e-12), "last": ints(-1), "scale": normal(16)}
    assert_near(device, "float16", graph(body, feeds, w=normal(16, 16), **weights), feeds)


@on_real_devices
def test_weights_beyond_the_range_of_float16_stay_float32(device):
    feeds = {"x": normal(4, 16) * 1e-6}
    assert_near(device, "float16", graph("y = MatMul(x, w)", feeds, w=normal(16, 16) * 1e6), feeds)


@on_real_devices
@each_low
def test_positions_are_not_rounded_on_their_way_to_angles(device, precision):
    feeds = {"at": ints(3001, 3002)[None, None]}
    data = graph("f = Cast<to = 1>(at) a = MatMul(speeds, f) y = Cos(a)", feeds, speeds=np.abs(normal(1, 8, 1)))
    assert_close(*both(device, precision, data, feeds), 1e-3)


def masks():
    """A row of each kind: all keys hidden in several ways, some hidden, and none."""
    mask = np.zeros((2, 1, 8, 16), np.float32)
    mask[0, 0, 0], mask[0, 0, 1], mask[0, 0, 2, :9], mask[0, 0, 3] = LOWEST, -1e30, LOWEST, -np.inf
    mask[1, 0, 0], mask[1, 0, 0, 3], mask[1, 0, 1, 4:], mask[1, 0, 2, 1] = LOWEST, LOWEST / 2, -np.inf, np.nan
    return mask


ATTENTIONS = {
    "plain": "t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t) d = Div(s, eight) m = Add(d, mask) p = Softmax(m) "
    "y = MatMul(p, v)",
    "zeroing": "t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t) d = Div(s, eight) m = Add(d, mask) "
    "p = Softmax(m) n = IsNaN(p) z = Where(n, zero, p) y = MatMul(z, v)",
    "operator": "y = Attention(q, k, v, mask)",
}


@on_real_devices
@each_precision
@pytest.mark.parametrize("form", ATTENTIONS)
def test_a_query_with_all_keys_hidden_by_the_lowest_float_gets_their_mean(device, precision, form):
    feeds = {"q": normal(2, 2, 8, 64), "k": normal(2, 2, 16, 64), "v": normal(2, 2, 16, 64, seed=1), "mask": masks()}
    data = graph(ATTENTIONS[form], feeds, opset=23, eight=np.float32(8), zero=np.float32(0))
    got, want = both(device, precision, data, feeds)
    assert_close(got, want, TOLERANCES[precision])
    np.testing.assert_allclose(got[0][0, :, 0], feeds["v"][0].mean(1), atol=TOLERANCES[precision])


@on_real_devices
@each_precision
@pytest.mark.parametrize("form", ATTENTIONS)
@pytest.mark.parametrize("poisoned", "qkv")
def test_nan_spreads_through_attention_as_in_the_reference(device, precision, form, poisoned):
    feeds = {name: normal(1, 2, 16, 64, seed=seed) for seed, name in enumerate("qkv")} | {"mask": normal(16, 16)}
    feeds[poisoned][0, 1, 3, 4] = np.nan
    assert_near(
        device, precision, graph(ATTENTIONS[form], feeds, opset=23, eight=np.float32(8), zero=np.float32(0)), feeds
    )


@on_real_devices
@pytest.mark.parametrize("shape", [(4, 64), (2, 4, 64), (1, 2, 4, 64)])
def test_scores_may_exceed_float16_before_they_are_scaled(device, shape, monkeypatch):
    monkeypatch.setattr(precision_module, "widened", lambda function: function)  # As on a GPU.
    feeds = {"q": 40 + normal(*shape) / 64, "k": 40 + np.zeros(shape, "f").swapaxes(-1, -2), "v": normal(*shape)}
    body = "a = Mul(q, root) b = Mul(k, root) s = MatMul(a, b) p = Softmax(s) y = MatMul(p, v)"
    assert_near(device, "float16", graph(body, feeds, root=np.float32(8**-0.5)), feeds)


@on_real_devices
@each_low
@pytest.mark.parametrize("last", ["Mul(c, large)", "Mul(c, small)", "Add(c, large)"])
def test_what_follows_the_last_product_is_not_folded_into_its_16_bits(device, precision, last):
    feeds = {"x": normal(1, 8, 4, 4) * 10}
    weights = {"w": normal(8, 8, 1, 1), "large": np.float32(1e4), "small": np.float32(1e-8)}
    (got,), (want,) = both(device, precision, graph(f"c = Conv(x, w) y = {last}", feeds, **weights), feeds)
    offset = 1e4 if last.startswith("Add") else 0
    assert_close([got - offset], [want - offset], TOLERANCES[precision])


@on_real_devices
def test_a_batch_norm_takes_its_root_in_float32(device):
    feeds = {"x": normal(1, 2, 4, 4)}
    body = "c = Conv(x, w) r = Relu(c) n = BatchNormalization<epsilon = 1e-9>(r, v, v, v, v) y = Conv(n, w)"
    assert_near(device, "float16", graph(body, feeds, w=normal(2, 2, 1, 1), v=np.float32([0, 1])), feeds)


@on_real_devices
@each_precision
def test_attention_reads_views_that_start_anywhere(device, precision):
    feeds = {"x": normal(1, 2, 33, 67)}
    body = """q = Slice(x, a, b, last) t = Transpose<perm = [0, 1, 3, 2]>(q)
        s = MatMul(q, t) p = Softmax(s) y = MatMul(p, q)"""
    assert_near(device, precision, graph(body, feeds, a=ints(3), b=ints(19), last=ints(-1)), feeds)
