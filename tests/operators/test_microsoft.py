"""The com.microsoft operators, against onnxruntime."""

import ml_dtypes
import numpy as np
import pytest

from splice.errors import UnsupportedOperator
from support.models import PROVIDERS, assert_close, graph, ints, normal, oracle, session

RNG = np.random.default_rng(0)


def octets(*shape, dtype=np.uint8, limit=256):
    return RNG.integers(0, limit, shape).astype(dtype)


def int32(*values):
    return np.array(values, np.int32)


def agree(node, *inputs, outputs="y", steps=0, domain="com.microsoft."):
    """The first input is fed, and the others are constants. Integers may differ by `steps`."""
    names = ["" if x is None else f"i{n}" for n, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    feeds = {"i0": arrays.pop("i0")}
    call = ", ".join(name or '""' for name in names)
    data = graph(
        f"{outputs} = {domain}{node}({call})", feeds, outputs.replace('"",', "").replace(",", ""), opset=21, **arrays
    )
    for provider in PROVIDERS:
        got, want = session(data, provider).run(None, feeds), oracle(data, feeds)
        if steps:
            assert got[0].dtype == want[0].dtype
            np.testing.assert_allclose(got[0].astype(int), want[0].astype(int), atol=steps, strict=True)
        else:
            assert_close(got, want, 2e-5)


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
    with pytest.raises(UnsupportedOperator, match="do_rotary"):
        agree("Attention<num_heads = 2, do_rotary = 1>", X, normal(16, 48), normal(48))


def test_attention_with_a_past():
    inputs = X, normal(16, 48) / 4, normal(48), None, normal(2, 2, 2, 3, 8)
    agree("Attention<num_heads = 2, unidirectional = 1>", *inputs, outputs="y, present")


def test_multi_head_attention():
    node, k, v = "MultiHeadAttention<num_heads = 2>", normal(2, 7, 16), normal(2, 7, 16, seed=1)
    agree(node, X, k, v, normal(48), int32(4, 7), normal(1, 2, 5, 7))
    agree(node, X, normal(2, 2, 7, 8), normal(2, 2, 7, 8, seed=1))
    past = normal(2, 2, 3, 8), normal(2, 2, 3, 8, seed=1)
    agree("MultiHeadAttention<num_heads = 2, unidirectional = 1>", X, X, -X, None, None, None, *past, outputs="y, k, v")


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
    n, angles = len(last), [normal(9, 8), normal(9, 8, seed=1)] * ("rotary" in more)
    parts = normal(n, count, 64), normal(n, count, 32), normal(n, count, 32, seed=1)
    rest = normal(n, 2, past, 16), normal(n, 2, past, 16, seed=1), int32(*last), np.int32(count + past), *angles
    node = f"GroupQueryAttention<num_heads = 4, kv_num_heads = 2, {more}>"
    agree(node, *parts, *rest, outputs="y, k, v")
    agree(node, np.concatenate(parts, -1), None, None, *rest, outputs="y, k, v")


@pytest.mark.parametrize("positions", [ints(2), ints(*range(10)).reshape(2, 5) % 9])
def test_rotary_embedding(positions):
    angles = normal(9, 4), normal(9, 4, seed=1)
    agree("RotaryEmbedding<interleaved = 1>", X, positions, *angles)
    agree("RotaryEmbedding<num_heads = 3, rotary_embedding_dim = 8>", normal(2, 3, 5, 12), positions, *angles)


def test_normalisations():
    a, b, c = (normal(16, seed=seed) for seed in range(3))
    agree("SkipLayerNormalization", X, X[::-1], a, b, c, outputs='y, "", "", total')
    agree("SkipSimplifiedLayerNormalization<epsilon = 0.01>", X, X[:1], a, b, outputs='y, "", "", total')
    agree("SimplifiedLayerNormalization<epsilon = 0.01>", X, a, domain="")
    ids, flags = octets(2, 5, dtype=np.int32, limit=9), int32(1, 1, 1, 0, 0, 1, 1, 1, 1, 1).reshape(2, 5)
    agree(
        "EmbedLayerNormalization", ids, flags, normal(9, 16), normal(6, 16), normal(2, 16), a, b, flags, outputs="y, n"
    )


def test_activations_and_fused_layers():
    for node in ("Gelu", "FastGelu", "QuickGelu", "QuickGelu<alpha = 1.0>"):
        agree(node, X)
    for node in ("BiasGelu", "FastGelu"):
        agree(node, X, normal(16))
    agree("FusedMatMul<alpha = 0.5, transB = 1>", X, normal(2, 3, 16))
    agree("FusedMatMul<transA = 1, transBatchA = 1>", X, normal(5, 2, 3))
    agree('FusedGemm<activation = "LeakyRelu", activation_alpha = 0.3, transB = 1>', X[0], normal(3, 16), normal(3))
    image = normal(1, 3, 6, 6), normal(4, 3, 3, 3), normal(4)
    agree('FusedConv<activation = "Clip", activation_params = [-1.0, 2.0]>', *image, normal(1, 4, 4, 4))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zeros", [False, True])
def test_block_quantised_weights(bits, zeros):
    points = octets(5, (3 * bits + 7) // 8) if zeros else None
    node = f"MatMulNBits<K = 40, N = 5, bits = {bits}, block_size = 16>"
    agree(node, normal(2, 3, 40), octets(5, 3, 2 * bits), normal(5, 3), points, None, normal(5))
    node = f"GatherBlockQuantized<block_size = 16, bits = {bits}>"
    agree(node, octets(5, 6 * bits), ints(4, 0, -2).reshape(1, 3), normal(5, 3), points)


def test_gathering_int4_blocks():
    data = graph("y = com.microsoft.GatherBlockQuantized<block_size = 16>(w, x, s)", {"x": ints(1, 0)}, opset=21,
                 w=(octets(3, 32, dtype=np.int8, limit=16) - 8).astype(ml_dtypes.int4), s=normal(3, 2))  # fmt: skip
    assert_close(session(data, "numpy").run(None, {"x": ints(1, 0)}), oracle(data, {"x": ints(1, 0)}))


SCALE, ZERO = np.float32(0.05), np.uint8(120)


def test_integer_products():
    a, b, columns = octets(4, 16), octets(16, 6), np.abs(normal(6)) / 100
    agree("DynamicQuantizeMatMul", X, b, columns, octets(6), normal(6))
    agree("MatMulIntegerToFloat", a, b, SCALE, columns, ZERO, octets(6), normal(6))
    gemm = a, SCALE, ZERO, b.T, columns, octets(6), octets(6, dtype=np.int32)
    agree("QGemm<transB = 1, alpha = 0.5>", *gemm)
    agree("QGemm<transB = 1>", *gemm, np.float32(0.2), ZERO, steps=1)


def test_dynamic_quantize_lstm():
    scales = np.float32([0.002, 0.003]), octets(2)
    inputs = X, octets(2, 16, 12), octets(2, 3, 12), normal(2, 24), None, None, None, None, *scales, *scales
    agree('DynamicQuantizeLSTM<hidden_size = 3, direction = "bidirectional">', *inputs, outputs="y, h, c")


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
    inputs = [each for _ in range(arity) for each in (octets(2, 3, 4, 5), SCALE, ZERO)]
    agree(node, *inputs, np.float32(scale), np.uint8(0 if "Softmax" in node else 100), steps=1)


def test_qlinear_selection():
    a, b = (octets(2, 3), SCALE, ZERO), (octets(2, 3), np.float32(0.03), np.uint8(7))
    agree("QLinearConcat<axis = 1>", np.float32(0.07), ZERO, *a, *b, steps=1)
    agree("QLinearWhere", octets(2, 3) > 128, *a, *b, np.float32(0.07), ZERO, steps=1)
