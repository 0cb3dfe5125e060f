"""The com.microsoft operators against onnxruntime, on each provider and as their function bodies."""

import ml_dtypes
import numpy as np
import pytest

from splice.errors import InvalidArgument, UnsupportedOperator
from support.contrib import agree, call, int32, octets, on_standard_operators
from support.models import PROVIDERS, assert_close, graph, ints, normal, oracle, placement, session

X = normal(2, 5, 16)


@pytest.mark.parametrize(
    "mask", [None, int32(3, 5), int32(4, 5, 1, 0), octets(2, 5, dtype=np.int32, limit=2) | int32(1, 0, 0, 0, 0)]
)
@pytest.mark.parametrize("causal", [0, 1])
def test_attention(mask, causal):
    if not (causal and mask is not None and len(mask) == 4):  # There the first query would see nothing at all.
        agree(f"Attention<num_heads = 2, unidirectional = {causal}>", X, normal(16, 48) / 4, normal(48), mask)
    agree(
        "Attention<num_heads = 2, qkv_hidden_sizes = [8, 8, 12], scale = 0.2>", X, normal(16, 28) / 4, normal(28), mask
    )


def test_an_unimplemented_attribute_is_refused_unless_it_is_neutral():
    agree("Attention<num_heads = 2, do_rotary = 0>", X, normal(16, 48) / 4, normal(48))
    data, _ = call("Attention<num_heads = 2, do_rotary = 1>", X, normal(16, 48), normal(48))
    for provider in PROVIDERS:
        with pytest.raises(UnsupportedOperator, match="'do_rotary' is implemented only as 0"):
            session(data, provider, allow_fallback=False)


def test_attention_with_a_past():
    inputs = X, normal(16, 48) / 4, normal(48), None, normal(2, 2, 2, 3, 8)
    agree("Attention<num_heads = 2, unidirectional = 1>", *inputs, outputs="y, present")


def test_multi_head_attention():
    node, k, v = "MultiHeadAttention<num_heads = 2>", normal(2, 7, 16), normal(2, 7, 16, seed=1)
    agree(node, X, k, v, normal(48), int32(4, 7), normal(1, 2, 5, 7))
    agree(node, X, normal(2, 2, 7, 8), normal(2, 2, 7, 8, seed=1))
    past = normal(2, 2, 3, 8), normal(2, 2, 3, 8, seed=1)
    agree("MultiHeadAttention<num_heads = 2, unidirectional = 1>", X, X, -X, None, None, None, *past, outputs="y, k, v")


@pytest.mark.parametrize(("queries", "keys"), [(1, 4), (2, 4), (3, 5), (3, 2), (4, 1)])
@pytest.mark.parametrize("masked", [False, True])
def test_causal_attention_with_unequal_lengths(queries, keys, masked):
    q, k, v = normal(2, queries, 16), normal(2, keys, 16, seed=1), normal(2, keys, 16, seed=2)
    agree("MultiHeadAttention<num_heads = 2, unidirectional = 1>", q, k, v, None, int32(keys, 1) if masked else None)


@pytest.mark.parametrize(("queries", "keys"), [(2, 4), (3, 2)])
def test_causal_attention_with_a_past_and_unequal_lengths(queries, keys):
    q, k, v = normal(2, queries, 16), normal(2, keys, 16, seed=1), normal(2, keys, 16, seed=2)
    past = normal(2, 2, 3, 8), normal(2, 2, 3, 8, seed=1)
    agree("MultiHeadAttention<num_heads = 2, unidirectional = 1>", q, k, v, None, None, None, *past, outputs="y, k, v")


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(("count", "last"), [(1, [5, 3]), (2, [5])])
@pytest.mark.parametrize("rotary", [0, 1])
def test_group_query_attention_reads_a_cache_that_another_layer_filled(provider, count, last, rotary):
    n, angles = len(last), [normal(9, 8), normal(9, 8, seed=1)] if rotary else []
    parts = normal(n, count, 64), normal(n, 0, 32), normal(n, 0, 32)
    rest = normal(n, 2, 6, 16), normal(n, 2, 6, 16, seed=1), int32(*last), np.int32(6), *angles
    node = f"GroupQueryAttention<num_heads = 4, kv_num_heads = 2, do_rotary = {rotary}>"
    data, feeds = call(node, *parts, *rest, outputs="y, k, v")
    assert_close(session(data, provider).run(["y"], feeds), oracle(data, feeds)[:1])
    data, feeds = call(node, *parts, None, None, *rest[2:], outputs="y, k, v")
    with pytest.raises(InvalidArgument, match="needs a past"):
        session(data, provider).run(None, feeds)


@pytest.mark.parametrize(
    "more",
    [
        "scale = 0.3",
        "do_rotary = 1",
        "do_rotary = 1, rotary_interleaved = 1",
        "local_window_size = 2",
        "softcap = 1.5",
        "smooth_softmax = 1",
    ],
)
@pytest.mark.parametrize(("count", "past", "last"), [(5, 0, [4, 4]), (1, 4, [4, 2]), (3, 4, [6])])
def test_group_query_attention(more, count, past, last):
    n = len(last)
    angles = [normal(9, 8), normal(9, 8, seed=1)] if "rotary" in more else []
    parts = normal(n, count, 64), normal(n, count, 32), normal(n, count, 32, seed=1)
    rest = normal(n, 2, past, 16), normal(n, 2, past, 16, seed=1), int32(*last), np.int32(count + past), *angles
    node = f"GroupQueryAttention<num_heads = 4, kv_num_heads = 2, {more}>"
    details = {"outputs": "y, k, v", "opsets": [], "providers": ["numpy"] if "smooth" in more else PROVIDERS}
    agree(node, *parts, *rest, **details)
    agree(node, np.concatenate(parts, -1), None, None, *rest, **details)


STEP = [normal(2, 1, 64), normal(2, 1, 32), normal(2, 1, 32, seed=1), normal(2, 2, 4, 16), normal(2, 2, 4, 16, seed=1)]
STEP += [int32(4, 2), np.int32(5)]


@pytest.mark.parametrize(
    "more", ["smooth_softmax = -1", "causal = 1", "qk_output = 0", 'k_quant_type = "NONE"', "qk_norm_epsilon = 0.1"]
)
def test_every_provider_takes_an_attribute_that_changes_nothing(more):
    agree(f"GroupQueryAttention<num_heads = 4, kv_num_heads = 2, {more}>", *STEP, outputs="y, k, v", opsets=[])


def test_positions_and_a_bias_in_group_query_attention():
    inputs = *STEP, normal(9, 8), normal(9, 8, seed=1), ints(3, 1).reshape(2, 1), normal(2, 4, 1, 5)
    agree("GroupQueryAttention<num_heads = 4, kv_num_heads = 2, do_rotary = 1>", *inputs, outputs="y, k, v", opsets=[])


@pytest.mark.parametrize("provider", ["fused", "torch"])
@pytest.mark.parametrize(("more", "sinks"), [("smooth_softmax = 1", None), ("scale = 0.3", normal(4))])
def test_a_softmax_with_sinks_runs_on_torch_and_is_left_by_fused(provider, more, sinks):
    node = f"GroupQueryAttention<num_heads = 4, kv_num_heads = 2, {more}>"
    data, feeds = call(node, *STEP, None, None, None, None, sinks, outputs="y, k, v")
    opened = session(data, provider)
    assert placement(opened) == [(provider.replace("fused", "numpy"), ["GroupQueryAttention"])]
    assert_close(opened.run(None, feeds), oracle(data, feeds))


def test_a_mask_of_lengths_may_go_on_with_offsets():
    mask = int32(3, 5, 0, 5, 10, 0, 5, 10)
    agree("Attention<num_heads = 2>", X, normal(16, 48) / 4, normal(48), mask)
    agree("MultiHeadAttention<num_heads = 2>", X, X, -X, None, mask)


def test_a_mask_for_each_query():
    mask = np.tril(np.ones((2, 5, 5), np.int32))
    agree("Attention<num_heads = 2, mask_filter_value = -3.0>", X, normal(16, 48) / 4, normal(48), mask)


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(
    ("node", "inputs", "message"),
    [
        ("Attention<num_heads = 2>", [normal(16, 48), normal(48), int32(3)], "for each sequence"),
        ("MultiHeadAttention<num_heads = 2>", [X, X, None, int32(3, 4, 5)], "for each sequence"),
        ("MultiHeadAttention<num_heads = 2>", [], "three or four axes"),
        ("Attention<num_heads = 2>", [normal(16, 50), normal(50)], "do not split"),
        ("Attention<num_heads = 2, qkv_hidden_sizes = [8, 8, 12]>", [normal(16, 48), normal(48)], "do not split"),
        ("RotaryEmbedding", [ints(1, 2).reshape(2, 1), normal(9, 4), normal(9, 4)], "one for each token"),
    ],
)
def test_every_provider_refuses_the_shapes_that_onnxruntime_refuses(provider, node, inputs, message):
    data, feeds = call(node, X, *inputs)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        oracle(data, feeds)
    with pytest.raises(InvalidArgument, match=message):
        session(data, provider, allow_fallback=False).run(None, feeds)


@pytest.mark.parametrize("provider", ["numpy", "torch"])
@pytest.mark.parametrize("packed", [2, 3])
def test_packed_keys_and_values_are_like_separate_ones(provider, packed):
    """onnxruntime takes the packed forms only on a GPU."""
    node, parts = "MultiHeadAttention<num_heads = 2>", [normal(2, 5, 16, seed=seed) for seed in range(3)]
    stacked = np.stack([part.reshape(2, 5, 2, 8) for part in parts[-packed:]], 3)
    inputs = [stacked, None] if packed == 3 else [parts[0], stacked]
    data, feeds = call(node, *inputs, None, normal(48))
    got = session(data, provider, allow_fallback=False).run(None, feeds)
    assert_close(got, oracle(*call(node, *parts, normal(48))))


@pytest.mark.parametrize("provider", PROVIDERS)
def test_without_num_heads_the_tables_give_the_size_of_a_head(provider):
    """onnxruntime wants num_heads beside rotary_embedding_dim, and tables that are no wider than needed."""
    cos, sin = normal(9, 4), normal(9, 4, seed=1)
    data, feeds = call("RotaryEmbedding<rotary_embedding_dim = 4>", X, ints(2), cos, sin)
    want = oracle(*call("RotaryEmbedding<rotary_embedding_dim = 4, num_heads = 2>", X, ints(2), cos[:, :2], sin[:, :2]))
    assert_close(session(data, provider, allow_fallback=False).run(None, feeds), want)


@pytest.mark.parametrize("positions", [ints(2), ints(*range(10)).reshape(2, 5) % 9])
def test_rotary_embedding(positions):
    angles = normal(9, 4), normal(9, 4, seed=1)
    agree("RotaryEmbedding<interleaved = 1>", X, positions, *angles)
    agree("RotaryEmbedding<num_heads = 3, rotary_embedding_dim = 8>", normal(2, 3, 5, 12), positions, *angles)


def test_normalisations():
    a, b, c = (normal(16, seed=seed) for seed in range(3))
    agree("SkipLayerNormalization", X, X[::-1], a, b, c, outputs='y, "", "", total')
    agree("SkipSimplifiedLayerNormalization<epsilon = 0.01>", X, X[:1], a, b, outputs='y, "", "", total')
    agree("SkipLayerNormalization", X, X[::-1], a)
    agree("SimplifiedLayerNormalization<epsilon = 0.01>", X, a, domain="")
    agree("SimplifiedLayerNormalization<axis = 1>", X, X[0], domain="")
    agree("SimplifiedLayerNormalization", X, a, outputs="y, inverse", domain="", providers=["numpy", "torch"])
    ids, flags = octets(2, 5, dtype=np.int32, limit=9), int32(1, 1, 1, 0, 0, 1, 1, 1, 1, 1).reshape(2, 5)
    agree(
        "EmbedLayerNormalization", ids, flags, normal(9, 16), normal(6, 16), normal(2, 16), a, b, flags, outputs="y, n"
    )
    inputs = ids, None, normal(9, 16), normal(6, 16), None, a, b, None, ids % 6
    agree("EmbedLayerNormalization", *inputs, outputs="y, n, total")


@pytest.mark.parametrize("node", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_the_statistics_of_a_skip_normalisation(node):
    agree(node, X, X[::-1], normal(16), outputs="y, mean, inverse, total", providers=["numpy", "torch"])


@pytest.mark.parametrize("node", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_float16_is_normalised_in_float32(node):
    large = (X * 300).astype(np.float16)  # Its squares overflow.
    agree(node, large, large, normal(16).astype(np.float16), tolerance=1e-3)


@pytest.mark.parametrize("node", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_the_statistics_of_float16_are_float32(node):
    inputs = [x.astype(np.float16) for x in (X, X[::-1], normal(16))]
    agree(node, *inputs, outputs="y, mean, inverse, total", tolerance=1e-3, providers=["numpy", "torch"])


def test_activations_and_fused_layers():
    for node in ("Gelu", "FastGelu", "QuickGelu", "QuickGelu<alpha = 1.0>"):
        agree(node, X)
    for node in ("BiasGelu", "FastGelu"):
        agree(node, X, normal(16))
    agree("FusedMatMul<alpha = 0.5, transB = 1>", X, normal(2, 3, 16))
    agree("FusedMatMul<transA = 1, transBatchA = 1>", X, normal(5, 2, 3))
    agree("FusedMatMul<transBatchB = 1>", X, normal(16, 2, 3))
    agree('FusedGemm<activation = "HardSigmoid", activation_alpha = 0.1, activation_beta = 0.4>', X[0], normal(16, 3))
    agree('FusedGemm<activation = "LeakyRelu", activation_alpha = 0.3, transB = 1>', X[0], normal(3, 16), normal(3))
    image = normal(1, 3, 6, 6), normal(4, 3, 3, 3), normal(4)
    agree('FusedConv<activation = "Clip", activation_params = [-1.0, 2.0]>', *image, normal(1, 4, 4, 4))
    agree('FusedConv<activation = "Relu", pads = [1, 0, 1, 0], strides = [2, 1]>', *image[:2])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zeros", [False, True])
def test_block_quantised_weights(bits, zeros):
    points = octets(5, (3 * bits + 7) // 8) if zeros else None
    node = f"MatMulNBits<K = 40, N = 5, bits = {bits}, block_size = 16>"
    agree(node, normal(2, 3, 40), octets(5, 3, 2 * bits), normal(5, 3), points, None, normal(5))
    node = f"GatherBlockQuantized<block_size = 16, bits = {bits}>"
    agree(node, octets(5, 6 * bits), ints(4, 0, -2).reshape(1, 3), normal(5, 3), points, providers=["numpy"])


def test_gathering_int4_blocks():
    data = graph("y = com.microsoft.GatherBlockQuantized<block_size = 16>(w, x, s)", {"x": ints(1, 0)}, opset=21,
                 w=(octets(3, 32, dtype=np.int8, limit=16) - 8).astype(ml_dtypes.int4), s=normal(3, 2))  # fmt: skip
    for opened in (session(data, "numpy"), on_standard_operators(data)):
        assert_close(opened.run(None, {"x": ints(1, 0)}), oracle(data, {"x": ints(1, 0)}))


SCALE, ZERO = np.float32(0.05), np.uint8(120)


def test_integer_products():
    a, b, columns = octets(4, 16), octets(16, 6), np.abs(normal(6)) / 100
    agree("DynamicQuantizeMatMul", X, b, columns, octets(6), normal(6))
    agree("MatMulIntegerToFloat", a, b, SCALE, columns, ZERO, octets(6), normal(6))
    gemm = a, SCALE, ZERO, b.T, columns, octets(6), octets(6, dtype=np.int32)
    agree("QGemm<transB = 1, alpha = 0.5>", *gemm, providers=["numpy"])
    agree("QGemm<transB = 1>", *gemm, np.float32(0.2), ZERO, steps=1, providers=["numpy"])


@pytest.mark.parametrize(("scale", "zero"), [(np.float32(0.2), None), (None, ZERO)], ids=["scale", "zero point"])
def test_qgemm_with_half_of_the_results_quantisation(scale, zero):
    inputs = octets(4, 16), SCALE, ZERO, octets(16, 6), np.float32(0.01), ZERO, None, scale, zero
    agree("QGemm", *inputs, steps=0 if zero is None else 1, providers=["numpy"])


@pytest.mark.parametrize("counted", [0, 1])
@pytest.mark.parametrize("pads", [[0, 0, 0, 0], [1, 0, 0, 1]], ids=str)
def test_qlinear_average_pool_with_windows_past_the_edge(counted, pads):
    window = f"kernel_shape = [3, 3], strides = [2, 2], pads = {pads}, ceil_mode = 1, count_include_pad = {counted}"
    inputs = octets(2, 3, 6, 7), SCALE, ZERO, SCALE, ZERO
    agree(f"QLinearAveragePool<{window}>", *inputs, steps=1, providers=["numpy"], opsets=[] if counted else [21])


def test_quantising_and_dequantising():
    scales, zeros = np.abs(normal(5)) / 10, octets(5)
    agree("QuantizeLinear", X, SCALE, ZERO, steps=1, opsets=[11, 21])
    agree("QuantizeLinear<axis = 1>", X, scales, zeros, steps=1)
    agree("DequantizeLinear", octets(2, 5), SCALE, opsets=[11, 21])
    agree("DequantizeLinear<axis = 1>", octets(2, 5), scales, zeros)


def test_qlinear_conv_with_channels_last():
    inputs = octets(1, 6, 6, 3), SCALE, ZERO, octets(4, 3, 3, 3), np.float32(0.01), ZERO, np.float32(0.2), ZERO
    agree("QLinearConv<channels_last = 1, pads = [1, 0, 1, 0]>", *inputs, steps=1, providers=["numpy"])


def test_qlinear_reduce_mean():
    """onnxruntime has its schema, and no kernel."""
    x = octets(2, 3, 4)
    data, feeds = call("QLinearReduceMean<axes = [0, 2], keepdims = 0>", x, SCALE, ZERO, SCALE, ZERO)
    for opened in (session(data, "numpy"), on_standard_operators(data)):
        np.testing.assert_allclose(opened.run(None, feeds)[0], x.mean((0, 2)), atol=0.5)


def test_dynamic_quantize_lstm():
    scales = np.float32([0.002, 0.003]), octets(2)
    inputs = X, octets(2, 16, 12), octets(2, 3, 12), normal(2, 24), None, None, None, None, *scales, *scales
    node = 'DynamicQuantizeLSTM<hidden_size = 3, direction = "bidirectional">'
    agree(node, *inputs, outputs="y, h, c", providers=["numpy"], opsets=[])


@pytest.mark.parametrize(
    ("node", "arity", "scale"),
    [
        ("QLinearAdd", 2, 0.08),
        ("QLinearMul", 2, 0.2),
        ("QLinearSigmoid", 1, 1 / 128),
        ("QLinearLeakyRelu<alpha = 0.2>", 1, 0.06),
        ("QLinearSoftmax<opset = 13, axis = 1>", 1, 1 / 128),
        ("QLinearSoftmax<opset = 11, axis = 2>", 1, 1 / 256),
        ("QLinearGlobalAveragePool<channels_last = 1>", 1, 0.02),
        ("QLinearAveragePool<kernel_shape = [2, 2], pads = [1, 0, 0, 1]>", 1, 0.05),
    ],
)
def test_qlinear(node, arity, scale):
    inputs = [each for seed in range(arity) for each in (octets(2, 3, 4, 5, seed=seed), SCALE, ZERO)]
    agree(node, *inputs, np.float32(scale), np.uint8(0 if "Softmax" in node else 100), steps=1, providers=["numpy"])


def test_qlinear_selection():
    a, b = (octets(2, 3), SCALE, ZERO), (octets(2, 3, seed=1), np.float32(0.03), np.uint8(7))
    agree("QLinearConcat<axis = 1>", np.float32(0.07), ZERO, *a, *b, steps=1, providers=["numpy"])
    agree("QLinearWhere", octets(2, 3, seed=2) > 128, *a, *b, np.float32(0.07), ZERO, steps=1, providers=["numpy"])
