"""The layers that hybrid language models have in place of attention, against onnxruntime."""

import numpy as np
import pytest

from splice.errors import InvalidArgument
from support.contrib import agree, agree_whatever_is_known, call, on_standard_operators, with_open_sizes
from support.models import alone, assert_close, normal, oracle, placement, session

X = normal(2, 5, 6)


@pytest.mark.parametrize("more", ['activation = "none"', 'activation = "silu", dilation = 2'])
@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize(("taps", "tokens", "with_past"), [(4, 5, False), (4, 1, True), (3, 5, True), (1, 5, False)])
def test_causal_convolution(more, channels_last, taps, tokens, with_past):
    history = (taps - 1) * (2 if "dilation" in more else 1)
    x, past = (normal(2, n, 6) if channels_last else normal(2, 6, n) for n in (tokens, history))
    inputs = x, normal(6, 1, taps), *((normal(6), past) if with_past else ())
    agree_whatever_is_known(
        f"CausalConvWithState<{more}, channels_last = {channels_last}>", *inputs, outputs="y, state"
    )


def test_a_past_of_the_wrong_length_is_named():
    data, feeds = with_open_sizes("CausalConvWithState", X, normal(5, 1, 4), None, normal(2, 5, 2), outputs="y, state")
    with pytest.raises(InvalidArgument, match="past_state 3 tokens"):
        alone(data, "numpy").run(None, feeds)


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
@pytest.mark.parametrize(("heads", "key_heads", "value_heads"), [(2, 2, 2), (4, 2, 2), (2, 2, 4)])
@pytest.mark.parametrize("with_past", [False, True])
def test_linear_attention(rule, heads, key_heads, value_heads, with_past):
    parts = normal(2, 5, heads * 4), normal(2, 5, key_heads * 4, seed=1) / 3, normal(2, 5, value_heads * 3)
    past = normal(2, value_heads, 4, 3) if with_past else None
    decay = -np.abs(normal(2, 5, value_heads * (4 if with_past else 1))) if "gated" in rule else None
    beta = np.abs(normal(2, 5, 1 if with_past else value_heads)) / 2 if "delta" in rule else None
    node = f'LinearAttention<q_num_heads = {heads}, kv_num_heads = {value_heads}, update_rule = "{rule}">'
    agree(node, *parts, past, decay, beta, outputs="y, state", providers=["numpy"], opsets=[])


def test_a_missing_input_of_the_update_rule_is_named():
    data, feeds = call("LinearAttention<q_num_heads = 2, kv_num_heads = 2>", X, X, X, outputs="y, state")
    with pytest.raises(InvalidArgument, match="needs the input decay"):
        alone(data, "numpy").run(None, feeds)


def test_the_gates_of_linear_attention():
    agree("LinearAttentionGate", X * 40, normal(6), normal(6, seed=1), X[::-1], outputs="decay, beta")
    agree("LinearAttentionGate", X, normal(6), normal(6, seed=1))


@pytest.mark.parametrize("activation", ["silu", "swish", "sigmoid"])
@pytest.mark.parametrize("width", [3, 6])
def test_a_gated_norm(activation, width):
    agree_whatever_is_known(f'GatedRMSNorm<activation = "{activation}", epsilon = 0.1>', X, normal(width), X[::-1])


def test_a_gated_sum():
    agree("GatedAdd", X, X[::-1], normal(2, 5, 1))


def test_a_gated_sum_may_project_its_own_gate():
    """onnxruntime takes this form only in bfloat16."""
    hidden, weights = normal(2, 5, 6, seed=1), normal(6, 1)
    want = oracle(*call("GatedAdd", X, X[::-1], 1 / (1 + np.exp(-hidden @ weights))))
    data, feeds = call("GatedAdd", X, X[::-1], hidden, weights)
    assert_close(on_standard_operators(data).run(None, feeds), want)


@pytest.mark.parametrize("provider", ["fused", "torch"])
@pytest.mark.parametrize(
    ("node", "inputs", "outputs"),
    [
        ("CausalConvWithState", [X, normal(5, 1, 3)], "y, state"),
        ("GatedRMSNorm", [X, normal(3), X], "y"),
        (
            "MRotaryEmbedding<mrope_section = [1, 1, 1]>",
            [X, np.ones((3, 2, 5), np.int64), X[0, :, :3], X[1, :, :3]],
            "y",
        ),
    ],
    ids=["convolution", "norm", "rotary"],
)
def test_with_known_sizes_nothing_falls_back_to_numpy(provider, node, inputs, outputs):
    data, _ = call(node, *inputs, outputs=outputs)
    assert {name for name, _ in placement(session(data, provider))} == {provider}
