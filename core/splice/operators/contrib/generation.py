"""The operators that generate text: each calls its subgraphs in a loop, and chooses tokens from their logits."""

from __future__ import annotations

import onnx_ir as ir

from splice.operators.contrib.schema import INT, ContribSchema

_GRAPH = ir.AttributeType.GRAPH

_REQUIRED = ["decoder", "eos_token_id", "pad_token_id"]
_ATTRIBUTES = {
    "decoder": _GRAPH,
    "init_decoder": _GRAPH,
    "encoder": _GRAPH,
    "model_type": 0,
    "eos_token_id": INT,
    "pad_token_id": INT,
    "decoder_start_token_id": -1,
    "no_repeat_ngram_size": 0,
    "vocab_size": -1,
}

_GREEDY_INPUTS = (
    "input_ids: I, max_length: I, min_length?: I, repetition_penalty?: T, vocab_mask?: I, prefix_vocab_mask?: I, "
    "attention_mask?: I"
)
_GREEDY_TYPES = {"T": "float", "I": "int32"}

_BEAM_INPUTS = (
    "input_ids: F, max_length: I, min_length?: I, num_beams: I, num_return_sequences: I, length_penalty?: T, "
    "repetition_penalty?: T, vocab_mask?: M, prefix_vocab_mask?: M, attention_mask?: I, decoder_input_ids?: I, "
    "logits_processor?: I"
)
_BEAM_OUTPUTS = "sequences: I, sequences_scores?: T, scores?: T"
_BEAM_TYPES = {"T": "float float16", "F": "float int32 float16", "I": "int32", "M": "int32"}

SCHEMAS = [
    ContribSchema(
        "GreedySearch",
        "Each prompt, continued with the likeliest token at each step.",
        inputs=_GREEDY_INPUTS,
        outputs="sequences: I",
        types=_GREEDY_TYPES,
        attributes=_ATTRIBUTES,
        required=_REQUIRED,
    ),
    ContribSchema(
        "Sampling",
        "Each prompt, continued with tokens drawn from the likeliest, whose probabilities sum to `top_p`.",
        inputs=f"{_GREEDY_INPUTS}, presence_mask?: I, seed?: I",
        outputs="sequences: I, filtered_logits?: T",
        types=_GREEDY_TYPES,
        attributes={
            **_ATTRIBUTES,
            "temperature": 1.0,
            "top_p": 0.0,
            "filter_value": -1e20,
            "min_tokens_to_keep": 0,
            "presence_penalty": 0.0,
            "custom": 0,
        },
        required=_REQUIRED,
    ),
    ContribSchema(
        "BeamSearch",
        "The best continuations of each prompt, found by keeping `num_beams` of them at each step.",
        inputs=_BEAM_INPUTS,
        outputs=_BEAM_OUTPUTS,
        types=_BEAM_TYPES,
        attributes={**_ATTRIBUTES, "early_stopping": 0},
        required=_REQUIRED,
    ),
    ContribSchema(
        "WhisperBeamSearch",
        "BeamSearch from audio features, with Whisper's rules for timestamps.",
        inputs=f"{_BEAM_INPUTS}, cross_qk_layer_head?: I, extra_decoding_ids?: I, temperature?: T",
        outputs=f"{_BEAM_OUTPUTS}, cross_qk?: V, non_speech_probs?: T",
        types={**_BEAM_TYPES, "V": "float"},
        attributes={
            **_ATTRIBUTES,
            "model_type": 2,
            "early_stopping": 0,
            "translate_token_id": INT,
            "transcribe_token_id": INT,
            "start_of_lm_token_id": INT,
            "no_speech_token_id": INT,
            "no_timestamps_token_id": INT,
            "beginning_timestamp_token_id": INT,
            "decoder_output_cross_qk": INT,
        },
        required=_REQUIRED,
    ),
]
