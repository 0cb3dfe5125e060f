"""Older opsets and rare attributes, which the standard's cases leave out. Most are checked against onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from support.models import PROVIDERS, alone, assert_close, assert_providers_match, graph, ints, leaving, normal

IMAGE = {"x": normal(2, 4, 7, 6)}
everywhere = pytest.mark.parametrize("provider", PROVIDERS)

# The providers that decline a node whose text holds these words, and so leave it to numpy.
DECLINED = {
    "ReduceLogSumExp": ["fused"],
    "Hardmax": ["fused"],
    "LpPool": ["fused"],
    "MaxRoiPool": ["fused"],
    "spatial = 0": ["fused", "torch"],
    "clip = ": ["fused"],
    "input_forget": ["fused"],
}


def agree(body, opset, feeds=IMAGE, outputs="y", providers=PROVIDERS, **weights):
    declining = [name for words, names in DECLINED.items() if words in body for name in names]
    assert_providers_match(graph(body, feeds, outputs, opset, **weights), feeds, 2e-5, declining, providers)


@everywhere
@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (7, "Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(x)"),
        (7, 'Upsample<scales = [1.0, 1.0, 2.0, 3.0], mode = "linear">(x)'),
        (9, 'Upsample<mode = "linear">(x, up)'),
        (10, "Resize(x, mixed)"),
        (10, 'Resize<mode = "linear">(x, mixed)'),
        (11, 'Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn">(x, none, up)'),
        (7, "Pad<pads = [0, 0, 1, -2, 0, 1, 2, 0], value = 1.5>(x)"),
        (7, "Slice<starts = [1, -4], ends = [99, -1], axes = [3, 2]>(x)"),
        (7, "Clip<min = -0.5>(x)"),
        (7, "Unsqueeze<axes = [0, 3]>(x)"),
        (11, "ReduceMean<axes = [-1, 1], keepdims = 0>(x)"),
        (11, "ReduceLogSumExp<axes = [2]>(x)"),
        (12, "ReduceSum(x)"),
        (11, "Softmax<axis = 2>(x)"),
        (11, "LogSoftmax(x)"),
        (11, "Hardmax(x)"),
        (7, "BatchNormalization(x, c, c, c, c)"),
        (7, "BatchNormalization<spatial = 0>(x, full, full, full, full)"),
        (7, "Dropout(x)"),
        (7, "GlobalLpPool<p = 3>(x)"),
        (7, "MaxRoiPool<pooled_shape = [2, 3], spatial_scale = 0.5>(x, rois)"),
    ],
)
def test_older_forms(opset, node, provider):
    constants = {
        "up": np.float32([1, 1, 2, 1.5]),
        "mixed": np.float32([1, 1, 0.6, 1.7]),
        "none": np.float32([]),
        "c": np.abs(normal(4)),
        "full": np.abs(normal(4, 7, 6)),
        "rois": np.float32([[1, 0, 1, 9, 11], [0, 3, 3, 20, 5]]),
    }
    agree(f"y = {node}", opset, providers=[provider], **constants)


@everywhere
def test_forms_older_than_onnxruntime_runs(provider):
    x, row = IMAGE["x"], normal(4)
    body = """a = Add<broadcast = 1, axis = 1>(x, row)  b, c = Split<axis = 1, split = [1, 3]>(a)
              d = Reshape<shape = [2, -1]>(b)  y = Cast<to = "DOUBLE">(d)  z = Pad<paddings = [0, 1, 0, 0]>(d)"""
    d = (x[:, 0] + row[0]).reshape(2, -1)
    left = [] if provider == "numpy" else ["Add", "Split", "Reshape", "Cast", "Pad"]  # No other may misread them.
    got = leaving(left, graph(body, IMAGE, "y z", 1, row=row), provider).run(None, IMAGE)
    assert_close(got, [d.astype(np.float64), np.pad(d, [(0, 0), (1, 0)])])


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize("pads", [(2, 1, 0, 3), (-1, 2, 2, -2)])
def test_pad(mode, pads):
    agree(f'y = Pad<mode = "{mode}">(x, pads, "", axes)', 19, pads=ints(*pads), axes=ints(2, -1))


@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
@pytest.mark.parametrize(
    "mode",
    [
        '"linear"',
        '"cubic"',
        *(f'"nearest", nearest_mode = "{m}"' for m in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")),
    ],
)
def test_resize(coordinates, mode):
    node = f'y = Resize<coordinate_transformation_mode = "{coordinates}", mode = {mode}>'
    agree(f'{node}(x, "", scales)', 19, scales=np.float32([1, 1, 1.73, 0.5]))
    agree(f'{node}(x, "", "", sizes)', 19, sizes=ints(2, 4, 14, 3))


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize(
    "node", ["Conv<{}>(x, w)", "ConvTranspose<{}>(x, w)", "MaxPool<{}>(x)", "AveragePool<{}>(x)", "LpPool<{}>(x)"]
)
@everywhere
def test_auto_pad(node, auto_pad, provider):
    attributes = f'auto_pad = "{auto_pad}", strides = [2, 1], kernel_shape = [3, 2]'
    agree(f"y = {node.format(attributes)}", 19, providers=[provider], w=normal(4, 4, 3, 2))


@pytest.mark.parametrize(
    "attributes",
    ["group = 2, dilations = [2, 1]", "output_padding = [1, 0], pads = [1, 0, 2, 1]", "output_shape = [14, 11]"],
)
def test_conv_transpose(attributes):
    agree(f"y = ConvTranspose<strides = [2, 2], {attributes}>(x, w)", 13, w=normal(4, 3, 3, 2))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("RNN", 1, "clip = 0.7"),
        ("GRU", 3, "linear_before_reset = 1"),
        ("GRU", 3, "clip = 0.7"),
        ("LSTM", 4, "input_forget = 1"),
        ("LSTM", 4, "clip = 0.7"),
    ],
)
def test_recurrent_layers_with_lengths(op, gates, attributes, direction):
    d = 2 if direction == "bidirectional" else 1
    outputs = "y h c" if op == "LSTM" else "y h"
    weights = {
        "w": normal(d, 3 * gates, 4),
        "r": normal(d, 3 * gates, 3),
        "b": normal(d, 6 * gates),
        "first": normal(d, 2, 3),
    }
    node = f'{op}<hidden_size = 3, direction = "{direction}", {attributes}>(x, w, r, b, lengths, first)'
    agree(
        f"{outputs.replace(' ', ', ')} = {node}",
        14,
        {"x": normal(5, 2, 4)},
        outputs,
        lengths=np.int32([5, 2]),
        **weights,
    )


def test_a_seeded_random_node_repeats_between_sessions_and_goes_on_between_runs():
    data = graph(
        "y = RandomNormal<shape = [4000], mean = 3.0, scale = 2.0, seed = 1.0>() p = Sigmoid(y) b = Bernoulli(p)",
        {},
        "y p b",
    )
    opened = alone(data, "numpy")
    (y, p, b), second = opened.run(None, {}), opened.run(None, {})[0]
    np.testing.assert_array_equal(alone(data, "numpy").run(None, {})[0], y)
    assert not np.array_equal(y, second)
    np.testing.assert_allclose([y.mean(), y.std(), b.mean()], [3, 2, p.mean()], atol=0.1)


def test_multinomial_follows_its_logits():
    feeds = {"x": np.log(np.float32([[0.1, 0.2, 0.7]]))}
    (y,) = alone(graph("y = Multinomial<sample_size = 9000, seed = 2.0>(x)", feeds), "numpy").run(None, feeds)
    np.testing.assert_allclose(np.bincount(y[0]) / 9000, [0.1, 0.2, 0.7], atol=0.02)


def test_casts_to_and_from_text():
    feeds = {"x": np.array(["9007199254740993", "-4"], object), "f": np.float32([0.1, np.nan, -np.inf])}
    ints_, text = alone(graph("a = Cast<to = 7>(x) b = Cast<to = 8>(f)", feeds, "a b"), "numpy").run(None, feeds)
    assert (ints_.tolist(), text.tolist()) == ([2**53 + 1, -4], ["0.1", "NaN", "-INF"])


@pytest.mark.skipif(not onnx.defs.has("DequantizePacked"), reason="the installed onnx is older")
@pytest.mark.parametrize(
    ("name", "count", "size"),
    [
        ("q8_1", 32, 36),
        ("q8_k", 256, 292),
        ("q1_0", 128, 18),
        ("q2_0", 64, 18),
        ("q4_k", 256, 144),
        ("iq2_s", 256, 82),
        ("nvfp4", 64, 36),
    ],
)
def test_packed_formats(name, count, size):
    feeds = {"x": np.random.default_rng(0).integers(0, 100, 2 * size, np.uint8)}
    data = graph(f'y = DequantizePacked<format = "gguf:{name}", shape = [2, {count}]>(x)', feeds, opset=29)
    assert_close(alone(data, "numpy").run(None, feeds), ReferenceEvaluator(data).run(None, feeds))
