"""Mixtures of experts against onnxruntime. What its CPU kernels refuse is compared with a form that they take."""

import numpy as np
import pytest

from splice.errors import InvalidArgument, UnsupportedOperator
from support.contrib import agree, call, octets
from support.models import PROVIDERS, alone, assert_close, normal, oracle, session

EXPERTS, HIDDEN, INNER = 4, 32, 64
X, LOGITS = normal(2, 3, HIDDEN), normal(6, EXPERTS)
SWIGLU = 'k = 2, activation_type = "swiglu", swiglu_fusion = 1'
ON_NUMPY = {"providers": ["numpy"], "opsets": []}


def layer(rows, columns, seed=0):
    return normal(EXPERTS, rows, columns, seed=seed) / 8, normal(EXPERTS, rows, seed=seed)


UP, BESIDE, FUSED, DOWN = layer(INNER, HIDDEN), layer(INNER, HIDDEN, 1), layer(2 * INNER, HIDDEN), layer(HIDDEN, INNER)


def answer(node, *inputs):
    data, feeds = call(node, *inputs)
    return alone(data, "numpy").run(None, feeds)


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "identity"])
@pytest.mark.parametrize(("k", "normalised"), [(1, 0), (2, 0), (2, 1), (EXPERTS, 1)])
def test_experts(activation, k, normalised):
    node = f'MoE<k = {k}, normalize_routing_weights = {normalised}, activation_type = "{activation}">'
    agree(node, X, LOGITS, *UP, *DOWN, **ON_NUMPY)


@pytest.mark.parametrize("more", ["", ", swiglu_limit = 0.7, activation_alpha = 1.702, activation_beta = 1.0"])
def test_swiglu_of_packed_tokens_without_biases(more):
    agree(f"MoE<{SWIGLU}{more}>", X.reshape(6, HIDDEN), LOGITS, FUSED[0], None, DOWN[0], **ON_NUMPY)


@pytest.mark.parametrize("logits", [np.zeros_like(LOGITS), LOGITS.round()], ids=["all", "some"])
def test_equal_logits_pick_the_same_experts(logits):
    agree("MoE<k = 2>", X, logits, *UP, *DOWN, **ON_NUMPY)


def test_float16_experts():
    agree(f"MoE<{SWIGLU}>", *(x.astype(np.float16) for x in (X, LOGITS, *FUSED, *DOWN)), tolerance=2e-3, **ON_NUMPY)


def test_the_gate_may_come_before_the_linear_half_or_be_a_layer_of_its_own():
    pairs = list(zip(UP, BESIDE, strict=True))
    interleaved = [np.stack(pair, 2).reshape(like.shape) for pair, like in zip(pairs, FUSED, strict=True)]
    want = oracle(*call(f"MoE<{SWIGLU}>", X, LOGITS, *interleaved, *DOWN))
    halves = [np.concatenate(pair, 1) for pair in pairs]
    assert_close(answer('MoE<k = 2, activation_type = "swiglu", swiglu_fusion = 2>', X, LOGITS, *halves, *DOWN), want)
    for activation in ("swiglu", "silu"):
        assert_close(answer(f'MoE<k = 2, activation_type = "{activation}">', X, LOGITS, *UP, *DOWN, *BESIDE), want)


def quantised(rows, columns, bits, block):
    """A layer's packed weights, scales and bias, and its zero points."""
    blocks = [columns // block] if block else []
    scales = (1 + np.abs(normal(EXPERTS, rows, *blocks))) / 2 ** (bits + 2)
    zeros = octets(EXPERTS, rows, -(-blocks[0] * bits // 8)) if block else octets(EXPERTS, rows * bits // 8)
    return (octets(EXPERTS, rows, columns * bits // 8), scales, normal(EXPERTS, rows)), zeros


def quantised_call(bits, block=0, zeros=False, more="", shares=None):
    (up, up_zeros), (down, down_zeros) = (
        quantised(2 * INNER, HIDDEN, bits, block),
        quantised(HIDDEN, INNER, bits, block),
    )
    node = f"QMoE<{SWIGLU}, expert_weight_bits = {bits}{f', block_size = {block}' if block else ''}{more}>"
    return node, X, LOGITS, *up, *down, *[None] * 3, *((up_zeros, down_zeros) if zeros else (None, None)), None, shares


@pytest.mark.parametrize(("bits", "block"), [(2, 0), (2, 16), (4, 0), (4, 16), (4, 32), (8, 0)])
@pytest.mark.parametrize("zeros", [False, True])
def test_quantised_experts(bits, block, zeros):
    agree(*quantised_call(bits, block, zeros), **ON_NUMPY)


def test_blocks_of_8_bits_are_like_their_floats():
    """onnxruntime's kernel for these rounds the activations to 8 bits too."""
    floats = []
    for sizes in ((2 * INNER, HIDDEN), (HIDDEN, INNER)):
        (packed, scales, bias), zeros = quantised(*sizes, 8, 16)
        floats += [(np.float32(packed) - zeros.repeat(16, 2)) * scales.repeat(16, 2), bias]
    want = oracle(*call(f"MoE<{SWIGLU}, normalize_routing_weights = 1>", X, LOGITS, *floats))
    assert_close(answer(*quantised_call(8, 16, zeros=True)), want)


@pytest.mark.parametrize("normalised", [0, 1])
@pytest.mark.parametrize("shares", [None, np.abs(normal(6, EXPERTS, seed=1))], ids=["softmax", "given"])
def test_the_shares_of_quantised_experts(normalised, shares):
    agree(*quantised_call(4, more=f", normalize_routing_weights = {normalised}", shares=shares), **ON_NUMPY)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_every_line_up_runs_experts(provider):
    data, feeds = call(*quantised_call(4, 16))
    assert_close(session(data, provider).run(None, feeds), oracle(data, feeds))


@pytest.mark.parametrize(
    ("node", "logits", "message"),
    [
        ("MoE<k = 5>", LOGITS, "k = 5 experts or more"),
        ("MoE", LOGITS[:, :3], "a matrix for each column"),
        ("MoE", LOGITS[:4], "a row for each token"),
        ('MoE<activation_type = "tanh">', LOGITS, "activation_type"),
    ],
)
def test_bad_input_is_named(node, logits, message):
    with pytest.raises(InvalidArgument, match=message):
        answer(node, X, logits, *UP, *DOWN)


@pytest.mark.parametrize("more", ["weights_prepacked = 1", 'quant_type = "fp4"', "use_sparse_mixer = 1"])
def test_a_form_for_gpus_is_refused_at_load(more):
    with pytest.raises(UnsupportedOperator, match=more.split()[0]):
        session(call(*quantised_call(4, more=f", {more}"))[0], "numpy")
