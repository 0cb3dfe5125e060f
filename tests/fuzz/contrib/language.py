"""Moves for the layers of language models beside attention: experts, and those that keep a state."""

import numpy as np

from fuzz.contrib.inputs import MS, divisor, given, whole
from fuzz.patterns import alike


def _rows(g, x, shape, width):
    return g.add("MatMul", x, g.weight(shape[-1], width, scale=shape[-1] ** -0.5))


def _routing(g, shape, experts):
    """The router's logits, and the attributes. The logits are not computed: a rounding could pick another expert."""
    logits = given(g, g.normal(int(np.prod(shape[:-1])), experts))
    return logits, f"k = {g.pick([1, 2])}, normalize_routing_weights = {g.pick([0, 1])}"


def _swiglu(g):
    more = g.pick(["", ", swiglu_limit = 0.8, activation_alpha = 1.702, activation_beta = 1.0"])
    return f'activation_type = "swiglu", swiglu_fusion = 1{more}'


def experts(g, x, shape):
    if len(shape) not in (2, 3):
        return
    count, depth, inner, gated = g.pick([2, 4]), shape[-1], g.pick([4, 9]), g.chance(0.5)
    logits, routing = _routing(g, shape, count)
    activation = _swiglu(g) if gated else f'activation_type = "{g.pick(["relu", "gelu", "silu", "identity"])}"'

    def layer(rows, columns):
        return g.weight(count, rows, columns, scale=columns**-0.5), g.pick(["", g.weight(count, rows)])

    layers = *layer(2 * inner if gated else inner, depth), *layer(depth, inner)
    g.add(f"{MS}MoE<{routing}, {activation}>", x, logits, *layers)


def quantised_experts(g, x, shape):
    if len(shape) not in (2, 3):
        return
    count, depth, inner, block = g.pick([2, 4]), 32, g.pick([32, 64]), g.pick([0, 16])
    logits, routing = _routing(g, shape, count)

    def layer(rows, columns):
        blocks = [columns // block] if block else []
        scales = np.float32(g.rng.uniform(0.01, 0.04, (count, rows, *blocks)))
        packed = whole(g, np.uint8, count, rows, columns // 2)
        return g.constant(packed), g.constant(scales), g.pick(["", g.weight(count, rows)])

    # With 8 bits, onnxruntime rounds the activations too.
    node = f"{MS}QMoE<{routing}, {_swiglu(g)}, expert_weight_bits = 4{f', block_size = {block}' if block else ''}>"
    g.add(node, _rows(g, x, shape, depth), logits, *layer(2 * inner, depth), *layer(depth, inner))


def causal_conv(g, x, shape):
    batch, last, taps, dilation = shape[0], g.pick([0, 1]), g.pick([1, 2, 4]), g.pick([1, 1, 2])
    channels, history = shape[2 if last else 1], (taps - 1) * dilation
    past = g.normal(batch, history, channels) if last else g.normal(batch, channels, history)
    settings = f'activation = "{g.pick(["none", "silu"])}", dilation = {dilation}, channels_last = {last}'
    inputs = x, g.weight(channels, 1, taps), g.pick(["", g.weight(channels)]), g.pick(["", given(g, past)])
    if len(shape) == 3:
        g.add_many(2, f"{MS}CausalConvWithState<{settings}>", *inputs)


def linear_attention(g, x, shape):
    batch, count, _ = shape
    kv_heads, size, value_size = g.pick([1, 2]), g.pick([4, 8]), g.pick([4, 5])
    heads, rule = kv_heads * g.pick([1, 2]), g.pick(["linear", "gated", "delta", "gated_delta"])
    query, value = _rows(g, x, shape, heads * size), _rows(g, x, shape, kv_heads * value_size)
    key = given(g, g.normal(batch, count, kv_heads * size, scale=0.5 * size**-0.5))  # Longer keys make the state grow.
    gates = _rows(g, x, shape, kv_heads)
    rates = g.constant(-np.abs(g.normal(kv_heads)))
    decay, beta = g.add_many(2, f"{MS}LinearAttentionGate", gates, g.weight(kv_heads), rates, gates)
    past = g.pick(["", given(g, g.normal(batch, kv_heads, size, value_size))])
    node = f'{MS}LinearAttention<q_num_heads = {heads}, kv_num_heads = {kv_heads}, update_rule = "{rule}">'
    g.add_many(2, node, query, key, value, past, decay if "gated" in rule else "", beta if "delta" in rule else "")


def gated(g, x, shape):
    if g.chance(0.5):
        scale = g.weight(shape[-1] // divisor(g, shape[-1]))
        node = f'{MS}GatedRMSNorm<epsilon = 0.1, activation = "{g.pick(["silu", "sigmoid"])}">'
        g.add(node, x, scale, alike(g, shape))
    else:
        gate = g.pick([[g.weight(*shape[:-1], 1)], [alike(g, shape), g.weight(shape[-1], 1)]])
        g.add(f"{MS}GatedAdd", x, alike(g, shape), *gate)


LANGUAGE = [experts, quantised_experts, causal_conv, linear_attention, gated]
