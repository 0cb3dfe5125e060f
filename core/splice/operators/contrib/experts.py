"""Mixtures of experts. They have no body: standard operators would run every expert on every token."""

from __future__ import annotations

from splice.operators.contrib.schema import FLOAT, FLOATS_TO_32, INT, ContribSchema

_ATTRIBUTES = {
    "k": 1,
    "normalize_routing_weights": 0,
    "use_sparse_mixer": 0,
    "activation_type": "relu",
    "activation_alpha": 1.0,
    "activation_beta": 0.0,
    "swiglu_fusion": 0,
    "swiglu_limit": FLOAT,
    "swiglu_limit_after_activation": 0,
}

SCHEMAS = [
    ContribSchema(
        "MoE",
        "For each token, the sum of its k likeliest experts, each of two layers, weighted by the router's softmax.",
        inputs="""
            input: T, router_probs: T, fc1_experts_weights: T, fc1_experts_bias?: T,
            fc2_experts_weights: T, fc2_experts_bias?: T, fc3_experts_weights?: T, fc3_experts_bias?: T
        """,
        outputs="output: T",
        types={"T": FLOATS_TO_32},
        attributes=_ATTRIBUTES,
    ),
    ContribSchema(
        "QMoE",
        "MoE whose weights are packed several to a byte, with a scale for each row or for each block of a row.",
        inputs="""
            input: T, router_probs: T,
            fc1_experts_weights: T1, fc1_scales?: T2, fc1_experts_bias?: T,
            fc2_experts_weights: T1, fc2_scales?: T2, fc2_experts_bias?: T,
            fc3_experts_weights?: T1, fc3_scales?: T2, fc3_experts_bias?: T,
            fc1_zero_points?: T1, fc2_zero_points?: T1, fc3_zero_points?: T1, router_weights?: T,
            fc1_global_scale?: T4, fc2_global_scale?: T4, fc1_act_scale?: T4, fc2_act_scale?: T4,
            fc1_act_block_scale?: T2, fc2_act_block_scale?: T2
        """,
        outputs="output: T",
        types={
            "T": FLOATS_TO_32,
            "T1": "uint8 float8e4m3fn",
            "T2": f"{FLOATS_TO_32} float8e8m0 float8e4m3fn",
            "T4": "float",
        },
        attributes={
            **_ATTRIBUTES,
            "quant_type": "int",
            "expert_weight_bits": 4,
            "fc1_expert_weight_bits": INT,
            "fc2_expert_weight_bits": INT,
            "fc3_expert_weight_bits": INT,
            "block_size": INT,
            "weights_prepacked": -1,
            "accuracy_level": 0,
        },
    ),
]
