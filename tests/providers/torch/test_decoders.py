"""The operators of language models that are not attention: packed embeddings, experts and hybrid layers."""

import ml_dtypes
import numpy as np
import pytest

from splice.errors import InvalidArgument
from splice_torch.ops import experts
from support.contrib import call, octets, with_open_sizes
from support.models import graph, ints, normal
from support.torch_operators import assert_like_numpy, on_all_devices, on_real_devices, run

ROWS = ints(4, 0, -2, 4).reshape(2, 2)
EXPERTS, HIDDEN, INNER = 4, 32, 64
SWIGLU = 'k = 2, activation_type = "swiglu", swiglu_limit = 0.9, activation_alpha = 1.7, activation_beta = 1.0'


def gathering(attributes, table, rows, *parameters):
    """The rows are fed, and the table is a constant."""
    constants = dict(zip(["table", "scales", "zeros"], [table, *parameters], strict=False))
    inputs = ", ".join(["table", "rows", *list(constants)[1:]])
    body = f"y = com.microsoft.GatherBlockQuantized<block_size = 16, {attributes}>({inputs})"
    return graph(body, {"rows": rows}, opset=21, **constants), {"rows": rows}


@on_all_devices
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize("rows", [ROWS, np.array(3), ints()], ids=["matrix", "one", "none"])
def test_rows_of_a_table_of_bytes(device, bits, with_zeros, rows):
    zeros = [octets(5, -(-3 * bits // 8))] if with_zeros else []
    assert_like_numpy(device, *gathering(f"bits = {bits}", octets(5, 5 * bits), rows, normal(5, 3), *zeros))


@on_all_devices
@pytest.mark.parametrize(("dtype", "with_zeros"), [("int4", False), ("int4", True), ("uint4", True)])
@pytest.mark.parametrize(("gathered", "blocked"), [(0, 2), (1, 0), (0, 0)])
def test_rows_of_a_table_of_4_bit_integers(device, dtype, with_zeros, gathered, blocked):
    def nibbles(*shape):
        return (octets(*shape, dtype=np.int8, limit=16) - 8 * (dtype == "int4")).astype(getattr(ml_dtypes, dtype))

    shape = [18, 5, 40]
    blocks = [-(-size // 16) if axis == blocked else size for axis, size in enumerate(shape)]
    parameters = normal(*blocks), *([nibbles(*blocks)] if with_zeros else [])
    axes = f"gather_axis = {gathered}, quantize_axis = {blocked}"
    assert_like_numpy(device, *gathering(axes, nibbles(*shape), ROWS, *parameters))


@on_real_devices
def test_a_row_outside_the_table_is_refused(device):
    with pytest.raises(InvalidArgument, match="out of range"):
        run(device, *gathering("bits = 4", octets(5, 8), ints(5), normal(5, 1)))


def layer(rows, columns, seed=0):
    return normal(EXPERTS, rows, columns, seed=seed) / 8, normal(EXPERTS, rows, seed=seed)


def routed(tokens):
    return normal(1, tokens, HIDDEN), normal(tokens, EXPERTS).round(1)


@on_all_devices
@pytest.mark.parametrize("tokens", [0, 1, 37])
@pytest.mark.parametrize(
    ("attributes", "width", "beside"),
    [
        ('k = 1, activation_type = "relu"', INNER, ()),
        ('k = 4, activation_type = "gelu", normalize_routing_weights = 1', INNER, ()),
        ('k = 2, activation_type = "silu"', INNER, layer(INNER, HIDDEN, 1)),
        (f"{SWIGLU}, swiglu_fusion = 1", 2 * INNER, ()),
        (f"{SWIGLU}, swiglu_fusion = 2", 2 * INNER, ()),
    ],
    ids=["relu", "gelu", "gated", "interleaved", "halves"],
)
def test_experts(device, tokens, attributes, width, beside):
    inputs = *routed(tokens), *layer(width, HIDDEN), *layer(HIDDEN, INNER), *beside
    assert_like_numpy(device, *call(f"MoE<{attributes}>", *inputs))


@on_real_devices
def test_all_tokens_may_pick_the_same_experts_and_no_other_counts(device, monkeypatch):
    for name in ("_WEIGHTS_ON_CPU", "_WEIGHTS_ON_GPU"):
        monkeypatch.setattr(experts, name, 3 * INNER * HIDDEN)
    up, bias = layer(INNER, HIDDEN)
    up[:2] = np.nan
    x, logits = routed(21)
    assert_like_numpy(device, *call("MoE<k = 2>", x, np.zeros_like(logits), up, bias, *layer(HIDDEN, INNER)))


@on_real_devices
def test_float16_experts(device):
    inputs = *routed(9), *layer(INNER, HIDDEN), *layer(HIDDEN, INNER)
    assert_like_numpy(device, *call("MoE<k = 2>", *(x.astype(np.float16) for x in inputs)), 4e-3)


@on_all_devices
@pytest.mark.parametrize(("bits", "block", "tokens"), [(2, 16, 1), (4, 0, 9), (4, 32, 2), (8, 0, 1), (8, 16, 9)])
@pytest.mark.parametrize("extras", [False, True])
def test_quantised_experts(device, bits, block, tokens, extras):
    def quantised(rows, columns):
        blocks = [columns // block] if block else []
        scales = (1 + np.abs(normal(EXPERTS, rows, *blocks))) / 2 ** (bits + 2)
        zeros = octets(EXPERTS, rows, -(-blocks[0] * bits // 8)) if block else octets(EXPERTS, rows * bits // 8)
        return (octets(EXPERTS, rows, columns * bits // 8), scales, normal(EXPERTS, rows)), zeros

    (up, up_zeros), (down, down_zeros) = quantised(2 * INNER, HIDDEN), quantised(HIDDEN, INNER)
    more = (None, None, None, up_zeros, down_zeros, None, np.abs(normal(tokens, EXPERTS, seed=1))) if extras else ()
    node = f"QMoE<{SWIGLU}, swiglu_fusion = 1, normalize_routing_weights = 1, expert_weight_bits = {bits}>"
    assert_like_numpy(device, *call(node, *routed(tokens), *up, *down, *more))


@on_all_devices
@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
@pytest.mark.parametrize(
    ("tokens", "heads", "key_heads", "value_heads", "per_key"),
    [(0, 2, 2, 2, False), (1, 4, 2, 2, True), (1, 2, 2, 4, False), (37, 4, 1, 2, True), (129, 2, 2, 4, False)],
)
def test_linear_attention(device, rule, tokens, heads, key_heads, value_heads, per_key):
    parts = (
        normal(2, tokens, heads * 4),
        normal(2, tokens, key_heads * 4, seed=1) / 3,
        normal(2, tokens, value_heads * 3),
    )
    past = normal(2, value_heads, 4, 3) if tokens < 100 else None
    decay = -np.abs(normal(2, tokens, value_heads * (4 if per_key else 1))) / 4
    decay[:, 9:10], decay[:, 20:21] = -np.inf, -1e4
    beta = np.abs(normal(2, tokens, 1 if per_key else value_heads)) / 2
    gates = decay if "gated" in rule else None, beta if "delta" in rule else None
    node = f'LinearAttention<q_num_heads = {heads}, kv_num_heads = {value_heads}, update_rule = "{rule}">'
    assert_like_numpy(device, *call(node, *parts, past, *gates, outputs="y, state"))


@on_real_devices
@pytest.mark.parametrize("rule", ["gated", "gated_delta"])
@pytest.mark.parametrize("poisoned", range(5))
def test_a_nan_reaches_no_earlier_token(device, rule, poisoned):
    inputs = [*(normal(1, 9, 8, seed=seed) / 3 for seed in range(3)), -np.abs(normal(1, 9, 2)), normal(1, 9, 2)]
    inputs[poisoned][0, 5, 1] = np.nan
    node = f'LinearAttention<q_num_heads = 2, kv_num_heads = 2, update_rule = "{rule}">'
    gates = inputs[3:] if "delta" in rule else inputs[3:4]
    assert_like_numpy(device, *call(node, *inputs[:3], None, *gates, outputs="y, state"))


@on_all_devices
@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize(("taps", "tokens", "with_past"), [(4, 5, False), (4, 1, True), (1, 5, False), (2, 0, True)])
def test_causal_convolution(device, channels_last, taps, tokens, with_past):
    x, past = (normal(2, n, 6) if channels_last else normal(2, 6, n) for n in (tokens, 2 * (taps - 1)))
    node = f'CausalConvWithState<activation = "silu", dilation = 2, channels_last = {channels_last}>'
    more = (normal(6), past) if with_past else ()
    assert_like_numpy(device, *with_open_sizes(node, x, normal(6, 1, taps), *more, outputs="y, state"))


@on_all_devices
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_a_gated_norm(device, activation):
    node = f'GatedRMSNorm<activation = "{activation}", epsilon = 0.1>'
    assert_like_numpy(device, *with_open_sizes(node, normal(2, 5, 6), normal(3), normal(2, 5, 6, seed=1)))


@on_all_devices
@pytest.mark.parametrize(
    ("more", "x"),
    [
        ("scale = 0.5", normal(2, 5, 24)),
        ("mrope_layout = 1, interleaved = 1, rotary_embedding_dim = 12", normal(2, 3, 5, 16)),
    ],
    ids=["sections", "alternating"],
)
def test_multimodal_rotation(device, more, x):
    inputs = x, octets(3, 2, 5, dtype=np.int64, limit=9), normal(9, 6), normal(9, 6, seed=1)
    assert_like_numpy(device, *with_open_sizes(f"MRotaryEmbedding<mrope_section = [3, 2, 1], {more}>", *inputs))


@on_all_devices
def test_a_circular_cache_without_rows_refuses_an_update(device):
    data, feeds = call('TensorScatter<mode = "circular">', normal(1, 0, 2), normal(1, 3, 2), ints(1), domain="")
    with pytest.raises(InvalidArgument, match="out of range"):
        run(device, data, feeds)
