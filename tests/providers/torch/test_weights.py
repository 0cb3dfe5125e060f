"""Constant weights that are packed, joined or folded at load time."""

import numpy as np
import pytest
import torch

from splice import errors
from splice_torch.passes import onednn
from support.models import alone, assert_close, graph, ints, normal, session
from support.torch_devices import on
from support.torch_operators import assert_like_numpy, on_all_devices, on_real_devices


def program(opened):
    return opened._opened.engine.plan.kernels[0]._program


def held(opened):
    return [t for each in program(opened).constants.values() for t in (each if isinstance(each, list) else [each])]


@pytest.mark.skipif(not onednn.has_type(torch.float32), reason="there is no oneDNN")
def test_on_the_cpu_weights_are_packed_and_nan_survives_a_relu():
    feeds = {"x": normal(1, 4, 6, 6)}
    feeds["x"][0, 0, 0, 0] = np.nan
    body = "c = Conv(x, w) r = Relu(c) f = Flatten<axis = 2>(r) y = MatMul(f, m)"
    data = graph(body, feeds, "y r", w=normal(8, 4, 3, 3), m=normal(16, 512))
    opened = alone(data, "torch")
    assert_close(opened.run(None, feeds), session(data, "numpy").run(None, feeds))
    assert [getattr(each, "latest", each).is_mkldnn for each in held(opened) if each is not None] == [True, True]


@pytest.mark.parametrize("product", ["MatMul(x, m)", "Conv(x, w)"])
@pytest.mark.parametrize("first", [1, np.inf, np.nan])
def test_a_gelu_within_a_product_keeps_infinities(product, first):
    feeds = {"x": normal(1, 4, 3, 64)}
    feeds["x"][0, 0, 0, 0] = first
    data = graph(f"p = {product} i = Identity(p) y = Gelu(i)", feeds, opset=20, m=normal(64, 64), w=normal(4, 4, 1, 1))
    assert len(program(alone(data, "torch")).steps) == (1 if onednn.has_type(torch.float32) else 2)
    assert_like_numpy("cpu", data, feeds)


def test_a_convolution_serves_many_sizes_of_input():
    data = graph("y = Conv<pads = [1, 1]>(x, w)", {"x": normal(1, 96, 5)}, dynamic=True, w=normal(80, 96, 3))
    opened = alone(data, "torch")
    for length in (1, 7, 45, 300, 2, 45, 1000):
        feeds = {"x": normal(1, 96, length)}
        assert_close(opened.run(None, feeds), session(data, "numpy").run(None, feeds))


@pytest.mark.parametrize("window", ["strides = [2, 2], ceil_mode = 1", "pads = [1, 0, 0, 2], dilations = [2, 1]"])
def test_a_large_channels_last_image_is_pooled_as_by_the_reference(window):
    feeds = {"x": normal(2, 3, 64, 66)}
    feeds["x"][0, 0, 5, 5] = np.nan
    data = graph(f"c = Conv(x, w) y = MaxPool<kernel_shape = [3, 2], {window}>(c)", feeds, w=normal(16, 3, 1, 1))
    assert_like_numpy("cpu", data, feeds)


@on_real_devices
@pytest.mark.parametrize("shape", [(64,), (0, 64), (3, 64), (2, 0, 64), (2, 3, 64), (2, 1, 3, 64)])
def test_products_of_one_input_are_joined(device, shape):
    feeds = {"x": normal(*shape)}
    body = " ".join(f"{n}0 = MatMul(x, w{n}) {n} = Add({n}0, b{n})" for n in "qkvo") + " z = Relu(k)"
    weights = {f"w{n}": normal(64, 64 + i) for i, n in enumerate("qkvo")}
    data = graph(body, feeds, "q z v o", **weights, **{f"b{n}": normal(64 + i) for i, n in enumerate("qkvo")})
    assert len(program(alone(data, on(device))).steps) == 3
    assert_like_numpy(device, data, feeds)


@on_real_devices
@pytest.mark.parametrize(("body", "bad"), [("y = MatMul(x, m)", (2, 3, 4, 65)), ("y = Conv(x, w)", (1, 4, 5, 64))])
def test_an_input_that_does_not_fit_packed_weights_is_refused(device, body, bad):
    opened = alone(graph(body, {"x": normal(*bad)}, dynamic=True, m=normal(64, 64), w=normal(4, 3, 3, 3)), on(device))
    with pytest.raises(errors.InvalidArgument, match="Cannot run node"):
        opened.run(None, {"x": normal(*bad)})


@on_real_devices
@pytest.mark.parametrize(
    ("after", "steps"),
    [
        ("a = Mul(c, each) b = Add(a, each) y = BatchNormalization(b, v, v, v, variance)", 1),
        ("y = Mul(c, half)", 1),
        ("y = Add(c, v)", 2),  # Along the width, which is as long as there are channels.
        ("y = Mul(c, endless)", 2),
        ("y = Add(c, deeper)", 2),
        ("a = Mul(c, each) y = Add(a, c)", 3),
    ],
)
def test_only_a_finite_scale_or_shift_of_each_channel_is_folded_into_a_convolution(device, after, steps):
    feeds = {"x": normal(2, 3, 6, 6)}
    weights = {"w": normal(4, 3, 3, 3), "each": normal(4, 1, 1), "v": normal(4), "variance": normal(4) ** 2}
    weights |= {"half": np.float32(0.5), "endless": np.float32(np.inf), "deeper": normal(1, 1, 4, 1, 1)}
    data = graph(f"c = Conv(x, w) {after}", feeds, **weights)
    assert len(program(alone(data, on(device))).steps) == steps
    assert_like_numpy(device, data, feeds)


@on_all_devices
@pytest.mark.parametrize(
    ("window", "sizes"),
    [
        ('auto_pad = "SAME_UPPER", strides = [2, 3]', (7, 8)),
        ('auto_pad = "SAME_LOWER", dilations = [2, 1]', (7, 8)),
        ("pads = [2, 0], strides = [2]", (9,)),
        ("pads = [1, 0, 1, 1, 1, 0]", (4, 5, 3)),
    ],
)
@pytest.mark.parametrize("batch", [0, 2])
def test_a_convolution_with_constant_weights_pads_as_the_reference(device, window, sizes, batch):
    feeds = {"x": normal(batch, 4, *sizes)}
    weights = normal(6, 2, *[2, 3, 2][: len(sizes)])
    assert_like_numpy(device, graph(f"y = Conv<group = 2, {window}>(x, w, b)", feeds, w=weights, b=normal(6)), feeds)


def four_bit_product(feeds, level=0, zeros=True):
    rng = np.random.default_rng(0)
    weights = {"w": rng.integers(256, size=(48, 3, 16), dtype=np.uint8), "scales": normal(48 * 3), "bias": normal(48)}
    weights["zeros"] = rng.integers(256, size=48 * 2, dtype=np.uint8)
    attributes = f"K = 96, N = 48, bits = 4, block_size = 32, accuracy_level = {level}"
    given = "zeros" if zeros else '""'
    return graph(f'y = com.microsoft.MatMulNBits<{attributes}>(x, w, scales, {given}, "", bias)', feeds, **weights)


@on_real_devices
@pytest.mark.parametrize("rows", [0, 1, 70])
@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize(("precision", "level"), [("bfloat16", 0), ("float32", 4)])
def test_four_bit_weights_stay_packed_where_bfloat16_is_allowed(device, rows, zeros, precision, level):
    feeds = {"x": normal(2, rows, 96)}
    opened = alone(four_bit_product(feeds, level, zeros), on(device, precision=precision))
    assert sum(each.nbytes for each in held(opened) if each is not None) < 48 * 96 * 1.25
    assert_close(opened.run(None, feeds), session(four_bit_product(feeds, 0, zeros), "numpy").run(None, feeds), 1e-2)


@on_real_devices
def test_four_bit_weights_are_exact_otherwise(device):
    feeds = {"x": normal(3, 96)}
    assert_like_numpy(device, four_bit_product(feeds), feeds)


@on_real_devices
@pytest.mark.parametrize(("operator", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
@pytest.mark.parametrize("layout", [0, 1])
def test_recurrent_weights_are_laid_out_once(device, operator, gates, layout):
    feeds = {"x": normal(3, 3, 8), "h": normal(*[(1, 3, 4), (3, 1, 4)][layout])}
    reset = ", linear_before_reset = 1" * (operator == "GRU")
    body = f'y, last = {operator}<hidden_size = 4, layout = {layout}{reset}>(x, w, r, "", "", h)'
    data = graph(body, feeds, "y last", w=normal(1, 4 * gates, 8), r=normal(1, 4 * gates, 4))
    assert len(program(alone(data, on(device))).constants) == 1
    assert_like_numpy(device, data, feeds)


@on_real_devices
@pytest.mark.parametrize(
    ("flat", "result"), [((-1, 4, 5), (2, 3, 5, 4)), ((6, 5, 4), (2, 3, 4, 5)), ((-1, 4, 5), (3, 2, 5, 4))]
)
def test_keys_that_are_turned_through_three_axes_end_where_the_reference_puts_them(device, flat, result):
    feeds = {"x": normal(2, 3, 4, 5)}
    body = "f = Reshape(x, flat) t = Transpose<perm = [0, 2, 1]>(f) y = Reshape(t, result)"
    assert_like_numpy(device, graph(body, feeds, flat=ints(*flat), result=ints(*result)), feeds)


@pytest.mark.parametrize(
    ("window", "kernel"),
    [
        ("strides = [4], pads = [2, 2]", (8,)),
        ("strides = [2], pads = [3, 1], output_padding = [1]", (6,)),
        ("strides = [2], output_padding = [1]", (2,)),
        ("strides = [2, 3], pads = [1, 0, 0, 2]", (4, 3)),
        ("strides = [2, 2]", (3, 2)),
        ("strides = [1, 2, 2]", (2, 2, 4)),
    ],
)
@pytest.mark.parametrize("batch", [0, 2])
def test_a_transposed_convolution_by_phases_gives_the_references_answer(window, kernel, batch):
    feeds = {"x": normal(batch, 3, *[5, 4, 3][: len(kernel)])}
    weights = {"w": normal(3, 4, *kernel), "b": normal(4), "each": normal(4, *[1] * len(kernel))}
    assert_like_numpy("cpu", graph(f"c = ConvTranspose<{window}>(x, w, b) y = Mul(c, each)", feeds, **weights), feeds)


@on_real_devices
@pytest.mark.parametrize(("outputs", "steps"), [("y", 3), ("y r", 4)])
def test_relus_become_one_behind_a_concat_and_a_pool_unless_they_are_read_elsewhere(device, outputs, steps):
    feeds = {"x": normal(1, 2, 6, 6), "z": normal(1, 3, 6, 6)}
    feeds["x"][0, 0, 0, 0] = np.nan
    body = (
        "r = Relu(x) s = Relu(z) c = Concat<axis = 1>(r, s) y = MaxPool<kernel_shape = [2, 2], pads = [1, 1, 0, 0]>(c)"
    )
    data = graph(body, feeds, outputs)
    assert len(program(alone(data, on(device))).steps) == steps
    assert_like_numpy(device, data, feeds)
