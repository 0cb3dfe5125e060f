"""Every form of mask and bias of onnxruntime's Attention and MultiHeadAttention, on each provider and as a body."""

import numpy as np
import onnx
import pytest

from splice.errors import InvalidArgument
from support.contrib import agree, call, int32, octets, on_standard_operators
from support.models import PROVIDERS, alone, assert_close, graph, normal, oracle

BATCH, TOKENS, HEADS = 2, 5, 2
X = normal(BATCH, TOKENS, 16)
OPERATORS = ["Attention", "MultiHeadAttention"]
LOWEST = np.finfo(np.float32).min


def attention(operator, settings, mask=None, bias=None, past=0, x=X):
    """The node and its inputs, and a keyword for its outputs."""
    node, cache = f"{operator}<num_heads = {HEADS}, {settings}>", normal(2, BATCH, HEADS, past, 8)
    if operator == "Attention":
        inputs = x, normal(16, 48) / 4, normal(48), mask, cache if past else None, bias
        return (node, *inputs), {"outputs": "y, present" if past else "y"}
    inputs = x, np.tanh(x[::-1]), -x, normal(48), mask, bias, *(cache if past else ())
    return (node, *inputs), {"outputs": "y, k, v" if past else "y"}


def flags(*shape):
    """Random flags, with the first key shown to every query."""
    mask = octets(*shape, dtype=np.int32, limit=2)
    mask[..., 0] = 1
    return mask


MASKS = {
    "lengths": lambda keys: int32(3, keys),
    "lengths and offsets": lambda keys: int32(3, keys, 0, TOKENS, 2 * TOKENS, 0, keys, 2 * keys),
    "ends and starts": lambda keys: int32(keys - 1, keys, 0, 0),
    "keys": lambda keys: flags(BATCH, keys),
    "keys that are not 0 or 1": lambda keys: flags(BATCH, keys) * 5 - 2,
    "pairs": lambda keys: flags(BATCH, TOKENS, keys),
}


def with_operators(forms):
    """Each form with each operator for which onnxruntime takes it."""
    return [(op, form) for op in OPERATORS for form in forms if op == "Attention" or form != "ends and starts"]


def bias_for(operator, tokens, past):
    """A bias, but none for an Attention with a past, where onnxruntime refuses it."""
    return None if past and operator == "Attention" else normal(1, HEADS, tokens, past + tokens)


@pytest.mark.parametrize(("operator", "form"), with_operators(MASKS))
@pytest.mark.parametrize(("causal", "past", "biased"), [(0, 0, False), (1, 0, True), (0, 3, True), (1, 3, False)])
def test_each_form_of_mask(operator, form, causal, past, biased):
    keys, bias = past + TOKENS, bias_for(operator, TOKENS, past) if biased else None
    node, outputs = attention(operator, f"unidirectional = {causal}", MASKS[form](keys), bias, past)
    agree(*node, **outputs, opsets=[18])


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("shape", [(1, 1), (BATCH, 1), (1, HEADS), (BATCH, HEADS)], ids=str)
def test_a_bias_is_broadcast_over_sequences_and_heads(operator, shape):
    node, _ = attention(operator, "unidirectional = 1", bias=normal(*shape, TOKENS, TOKENS))
    agree(*node, opsets=[18])


@pytest.mark.parametrize("mask", [[[0], [1]], [[0]], [[1]]], ids=str)
def test_a_mask_of_one_column_hides_nothing(mask):
    node, _ = attention("Attention", "unidirectional = 0", np.int32(mask))
    agree(*node, opsets=[18])


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("setting", [2, -1])
def test_only_1_means_unidirectional(operator, setting):
    agree(*attention(operator, f"unidirectional = {setting}")[0], opsets=[18])


@pytest.mark.parametrize(
    ("operator", "mask"),
    [
        *(("Attention", mask) for mask in (int32(0, 9), int32(2, 9, 3, -1), int32(5, 5, 9, 2), int32(3, 4, 1, 2))),
        *(("MultiHeadAttention", mask) for mask in (int32(0, 9), int32(-1, 2))),
    ],
    ids=str,
)
def test_lengths_may_lie_outside_the_keys(operator, mask):
    """The filler is small, so that a query without a key still has exact scores, and a key hidden twice would show."""
    agree(*attention(operator, "mask_filter_value = -2.0", mask)[0], opsets=[18])


LEFT_PADDED = {
    "ends and starts": int32(TOKENS, TOKENS, 2, 0),
    "keys": np.int32([[0, 0, 1, 1, 1], [1] * TOKENS]),
    "pairs": np.int32([[[0, 0, 1, 1, 1]] * TOKENS, [[1] * TOKENS] * TOKENS]),
}


@pytest.mark.parametrize(("operator", "form"), with_operators(LEFT_PADDED))
@pytest.mark.parametrize("filler", [-4.0, -1e30, float(LOWEST)])
@pytest.mark.parametrize("biased", [False, True])
def test_causal_attention_with_left_padding(operator, form, filler, biased):
    """A query in the padding sees no key. Its row must be onnxruntime's too, since a NaN there would spread."""
    bias = normal(BATCH, HEADS, TOKENS, TOKENS) if biased else None
    node, _ = attention(operator, f"unidirectional = 1, mask_filter_value = {filler}", LEFT_PADDED[form], bias)
    agree(*node, opsets=[18])


@pytest.mark.parametrize(("operator", "form"), with_operators(LEFT_PADDED))
def test_left_padding_with_the_usual_filler(operator, form):
    """In the padding, scores are rounded to the precision of -10000, so those rows need only be finite."""
    node, _ = attention(operator, "unidirectional = 1", LEFT_PADDED[form], normal(BATCH, HEADS, TOKENS, TOKENS))
    data, feeds = call(*node)
    (want,), real = oracle(data, feeds), LEFT_PADDED["keys"] > 0
    for opened in (*(alone(data, provider) for provider in PROVIDERS), on_standard_operators(data)):
        (got,) = opened.run(None, feeds)
        assert_close([got[real]], [want[real]], 2e-5)
        assert np.isfinite(got).all()


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("filler", [-1e9, LOWEST, -np.inf])
@pytest.mark.parametrize("causal", [0, 1])
def test_left_padding_that_is_written_as_a_bias(operator, filler, causal):
    bias = np.where(LEFT_PADDED["pairs"][:, None], normal(BATCH, HEADS, TOKENS, TOKENS), np.float32(filler))
    agree(*attention(operator, f"unidirectional = {causal}", bias=bias)[0], opsets=[18])


@pytest.mark.parametrize(
    "mask", [int32(4, 7), flags(BATCH, 7), flags(BATCH, TOKENS, 7)], ids=["lengths", "keys", "pairs"]
)
def test_cross_attention_with_values_of_another_width(mask):
    inputs = X, normal(BATCH, 7, 16), normal(BATCH, 7, 12), normal(44), mask, normal(BATCH, 1, TOKENS, 7)
    agree("MultiHeadAttention<num_heads = 2>", *inputs, opsets=[18])


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("mask", [int32(2, 4), flags(BATCH, 4), flags(BATCH, 1, 4)], ids=["lengths", "keys", "pairs"])
def test_one_step_after_a_past(operator, mask):
    node, outputs = attention(operator, "unidirectional = 1", mask, bias_for(operator, 1, 3), past=3, x=X[:, :1])
    agree(*node, **outputs, opsets=[18])


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_mask_that_is_fed_may_change_its_form(provider):
    body = "y = com.microsoft.Attention<num_heads = 2>(x, w, b, mask)"
    data = graph(body, {"x": X, "mask": int32(3, 5)}, dynamic=True, w=normal(16, 48) / 4, b=normal(48))
    opened = alone(data, provider)
    for mask in (int32(3, 5), int32(4, 5, 1, 2), int32(2, 1)):
        assert_close(opened.run(None, {"x": X, "mask": mask}), oracle(data, {"x": X, "mask": mask}))


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("shape", [(BATCH, 4), (3, TOKENS), (BATCH, 4, TOKENS), (BATCH, 1, TOKENS, TOKENS)], ids=str)
def test_a_mask_that_does_not_fit_is_refused(provider, operator, shape):
    data, feeds = call(*attention(operator, "unidirectional = 0", flags(*shape))[0])
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        oracle(data, feeds)
    with pytest.raises(InvalidArgument, match=operator):
        alone(data, provider).run(None, feeds)


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("operator", OPERATORS)
def test_a_bias_for_more_queries_than_there_are_is_refused(provider, operator):
    data, feeds = call(*attention(operator, "unidirectional = 0", bias=normal(1, 1, 3, 1), x=X[:, :1])[0])
    with pytest.raises(InvalidArgument, match=operator):
        alone(data, provider).run(None, feeds)


def test_the_scores_of_multi_head_attention():
    node, _ = attention("MultiHeadAttention", "mask_filter_value = -9.0", flags(BATCH, 8), normal(1, 1, 5, 8), past=3)
    data, feeds = call(*node, outputs="y, k, v, scores")
    proto = onnx.ModelProto.FromString(data)
    proto.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT  # onnxruntime cannot infer it.
    assert_close(alone(data, "numpy").run(None, feeds), oracle(proto.SerializeToString(), feeds))
