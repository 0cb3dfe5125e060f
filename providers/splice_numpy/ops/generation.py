"""Generating text. The subgraphs are bodies, so their nodes may run on any provider, and a run stops within a step."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from splice import Body, Context, reserve
from splice.errors import InvalidArgument
from splice_numpy.ops.activation import log_softmax
from splice_numpy.search.beams import Beams
from splice_numpy.search.decoders import Decoder
from splice_numpy.search.rules import Rules
from splice_numpy.search.sampling import Draws, unlikely
from splice_numpy.search.settings import Settings, check_shape, scalar
from splice_numpy.search.whisper import Timestamps, force
from splice_numpy.table import MICROSOFT, Array, op

if TYPE_CHECKING:
    from onnx_ir import Node

Search = Callable[..., Any]

_SCORES, _CROSS_QK = 2, 3  # Positions among a beam search's outputs.


def _search(op_type: str, max_inputs: int) -> Callable[[Search], Search]:
    """Register a factory that names its own attributes, and passes the others on to `Settings`."""

    def register(factory: Search) -> Search:
        known = {*inspect.signature(factory).parameters, *inspect.signature(Settings).parameters}

        def check(node: Node, _: Context) -> str | None:
            if any(value.name == "past_sequence_length" for value in node.attributes["decoder"].as_graph().inputs):
                return "its decoder has one buffer for past and present: export the model for the CPU, without one"
            if node.attributes.get_int("decoder_output_cross_qk", 0) or _has_output(node, _CROSS_QK):
                return "its output cross_qk is not implemented: export the model without --collect_cross_qk"
            unknown = sorted(node.attributes.keys() - known)
            return f"its attribute {unknown[0]!r} is not implemented" if unknown else None

        return op(op_type, domain=MICROSOFT, factory=True, check=check, max_inputs=max_inputs)(factory)

    return register


def _has_output(node: Node, position: int) -> bool:
    return position < len(node.outputs) and bool(node.outputs[position].name)


def _token_by_token(decoder: Decoder, rules: Rules, choose: Callable[[Array], Array]) -> Array:
    """Continue each prompt with what `choose` picks from the scores. From the end token on, a row is padding."""
    batch, given = decoder.prompts.shape
    reserve(4 * batch * rules.max_length)
    sequences, ended = np.full((batch, rules.max_length), rules.pad, np.int32), np.zeros(batch, bool)
    sequences[:, :given] = decoder.prompts
    for step, length in enumerate(range(given, rules.max_length)):
        scores = rules.vocabulary(decoder.step(sequences[:, :length], None) if step else decoder.start(1))
        rules.apply(scores, sequences[:, :length], step)
        tokens = choose(scores)
        ended |= tokens == rules.eos
        sequences[~ended, length] = tokens[~ended]
        if ended.all():
            break
    return sequences


@_search("GreedySearch", max_inputs=7)
def greedy_search(*, model_type: int, **common: Any) -> Search:
    settings = Settings(model_type=model_type, **common)

    def run(
        input_ids: Array,
        max_length: Array,
        min_length: Array | None = None,
        repetition_penalty: Array | None = None,
        vocab_mask: Array | None = None,
        prefix_vocab_mask: Array | None = None,
        attention_mask: Array | None = None,
        **bodies: Body,
    ) -> Array:
        decoder = settings.decoder(bodies, input_ids, attention_mask, None)
        rules = settings.rules(decoder, max_length, min_length, repetition_penalty, vocab_mask, prefix_vocab_mask)
        return _token_by_token(decoder, rules, lambda scores: scores.argmax(1))

    return run


@_search("Sampling", max_inputs=9)
def sampling(
    *,
    model_type: int,
    temperature: float,
    top_p: float,
    filter_value: float,
    min_tokens_to_keep: int,
    presence_penalty: float,
    custom: int,
    **common: Any,
) -> Search:
    settings = Settings(model_type=model_type, **common)

    def run(
        input_ids: Array,
        max_length: Array,
        min_length: Array | None = None,
        repetition_penalty: Array | None = None,
        vocab_mask: Array | None = None,
        prefix_vocab_mask: Array | None = None,
        attention_mask: Array | None = None,
        presence_mask: Array | None = None,
        seed: Array | None = None,
        **bodies: Body,
    ) -> tuple[Array, Array]:
        decoder = settings.decoder(bodies, input_ids, attention_mask, None)
        rules = settings.rules(
            decoder, max_length, min_length, repetition_penalty, vocab_mask, prefix_vocab_mask, temperature
        )
        draws, filtered = Draws(scalar("seed", seed, 0)), np.empty(0, np.float32)

        def choose(scores: Array) -> Array:
            nonlocal filtered
            check_shape("presence_mask", presence_mask, *scores.shape)
            if presence_mask is not None:
                scores -= presence_mask.astype(np.float32) * presence_penalty
            outside = unlikely(scores, top_p, min_tokens_to_keep, from_the_top=bool(custom))
            filtered = np.where(outside, filter_value, scores)
            return draws.tokens(filtered)

        sequences = _token_by_token(decoder, rules, choose)
        return sequences, filtered

    return run


@_search("BeamSearch", max_inputs=12)
@_search("WhisperBeamSearch", max_inputs=15)
def beam_search(
    *,
    num_outputs: int,
    model_type: int,
    early_stopping: int,
    translate_token_id: int = -1,
    transcribe_token_id: int = -1,
    start_of_lm_token_id: int = -1,
    no_speech_token_id: int = -1,
    no_timestamps_token_id: int = -1,
    beginning_timestamp_token_id: int = -1,
    decoder_output_cross_qk: int = 0,
    **common: Any,
) -> Search:
    settings = Settings(model_type=model_type, **common)
    timestamps = Timestamps(
        first=beginning_timestamp_token_id,
        eos=settings.eos,
        never=[token for token in (no_timestamps_token_id, start_of_lm_token_id) if token >= 0],
        only_before=[token for token in (settings.start, translate_token_id, transcribe_token_id) if token >= 0],
    )
    if num_outputs > _CROSS_QK + 1 and no_speech_token_id < 0:
        raise InvalidArgument("it has the output non_speech_probs, and lacks the attribute no_speech_token_id.")

    def run(
        input_ids: Array,
        max_length: Array,
        min_length: Array | None,
        num_beams: Array,
        num_return_sequences: Array,
        length_penalty: Array | None = None,
        repetition_penalty: Array | None = None,
        vocab_mask: Array | None = None,
        prefix_vocab_mask: Array | None = None,
        attention_mask: Array | None = None,
        decoder_input_ids: Array | None = None,
        logits_processor: Array | None = None,
        cross_qk_layer_head: Array | None = None,
        extra_decoding_ids: Array | None = None,
        temperature: Array | None = None,
        **bodies: Body,
    ) -> tuple[Array | None, ...]:
        decoder = settings.decoder(bodies, input_ids, attention_mask, decoder_input_ids)
        divisor = scalar("temperature", temperature, 1.0)
        rules = settings.rules(
            decoder, max_length, min_length, repetition_penalty, vocab_mask, prefix_vocab_mask, divisor
        )
        width, count = scalar("num_beams", num_beams), scalar("num_return_sequences", num_return_sequences)
        if not 1 <= count <= width:
            raise InvalidArgument(
                f"num_return_sequences must be from 1 to num_beams, which is {width}, but is {count}."
            )
        timed = settings.from_audio and scalar("logits_processor", logits_processor, 0) == 1
        batch, given = decoder.prompts.shape
        check_shape("extra_decoding_ids", extra_decoding_ids, batch, "length")
        forced = [] if extra_decoding_ids is None else list(extra_decoding_ids.T)
        reserve(4 * batch * width * rules.max_length)
        exponent = scalar("length_penalty", length_penalty, 1.0)
        beams = Beams(decoder.prompts, width, rules.eos, rules.pad, exponent, bool(early_stopping))

        scores = log_softmax(rules.vocabulary(decoder.start(width)), axis=1)
        no_speech = np.exp(scores[::width, no_speech_token_id])
        history = None
        if num_outputs > _SCORES:
            reserve((rules.max_length - given) * scores.nbytes)
            history = np.zeros((rules.max_length - given, batch, width, scores.shape[1]), np.float32)
        for step in range(rules.max_length - given):
            rules.apply(scores, beams.sequences, step)
            if timed:
                timestamps.apply(scores, beams.sequences)
            if step < len(forced):
                force(scores, forced[step])
            scores += beams.scores[:, None]
            if history is not None:
                history[step] = scores.reshape(batch, width, -1)
            parents = beams.advance(scores)
            if beams.done.all() or beams.sequences.shape[1] == rules.max_length:
                break
            logits = decoder.step(beams.sequences, parents if width > 1 else None)
            scores = log_softmax(rules.vocabulary(logits), axis=1)

        sequences, sequence_scores = beams.finish(count, rules.max_length)
        floats = [x.dtype for x in (length_penalty, repetition_penalty, temperature) if x is not None]
        dtype = floats[0] if floats else np.dtype(np.float32)
        history = None if history is None else history.astype(dtype, copy=False)
        return sequences, sequence_scores.astype(dtype), history, None, no_speech.astype(dtype)

    return run
