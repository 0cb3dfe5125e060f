"""BeamSearch, GreedySearch, Sampling and WhisperBeamSearch, against onnxruntime."""

import sys

import numpy as np
import pytest

import splice
from splice.errors import InvalidArgument, InvalidModel, OutOfMemory, Terminated, UnsupportedOperator
from splice_numpy.provider import NumpyProvider
from support.generation import PAD, START, VOCABULARY, encoder_decoder, fed, gpt, gpt_decoder, search
from support.models import alone, assert_close, normal, oracle, session

PROMPTS = [[PAD, PAD, 7, 9], [5, 11, 5, 20], [PAD, 14, PAD, 2], [8, 8, 21, 6]]
AUDIO = normal(3, 8, 6)
TOKENS = np.arange(VOCABULARY)
SCORED = "sequences sequence_scores scores"
WHISPER_TOKENS = {
    "translate_token_id": 5,
    "transcribe_token_id": 6,
    "start_of_lm_token_id": 7,
    "no_timestamps_token_id": 9,
    "beginning_timestamp_token_id": 30,
}

# Inputs that every search has.
COMMON = [
    {},
    {"min_length": 11},
    {"repetition_penalty": 1.6},
    {"vocab_mask": TOKENS % 3 != 2},
    {"prefix_vocab_mask": np.arange(4)[:, None] == TOKENS % 4},
    {"attention_mask": [[0, 1, 1, 1], [0, 0, 0, 1], [1, 1, 1, 1], [1, 0, 1, 1]]},
]
BEAMS = [
    *COMMON,
    {"num_beams": 1, "num_return_sequences": 1},
    {"num_beams": 5, "num_return_sequences": 5, "length_penalty": 2.0},
    {"length_penalty": -0.5},
]
MODELS = {
    "gpt": gpt(),
    "gpt with init_decoder": {**gpt(), "init_decoder": gpt_decoder(logits="logits = MatMul(y, head)")},
    "t5": encoder_decoder(encoder_decodes=False),
    "t5 whose encoder decodes": encoder_decoder(hidden_states=True),
    "t5 that takes all tokens": encoder_decoder(length="S"),
}


def beams(**changes):
    defaults = {"input_ids": PROMPTS, "max_length": 14, "num_beams": 3, "num_return_sequences": 2}
    return fed(**{**defaults, "length_penalty": 1.0, **changes})


def whisper(outputs=SCORED, attributes=(), **changes):
    subgraphs = encoder_decoder(audio=True, vocabulary=100)
    feeds = beams(input_ids=AUDIO, **changes)
    return search("WhisperBeamSearch", feeds, outputs, 100, **subgraphs, **WHISPER_TOKENS, **dict(attributes))


def run(data, feeds):
    return alone(data, "numpy").run(None, feeds)


def assert_same_beams(data, feeds, opened=None):
    got, want = (opened or alone(data, "numpy")).run(None, feeds), oracle(data, feeds)
    assert_close(got[:2], want[:2])
    steps = got[2].any((1, 2, 3)).sum()  # onnxruntime does not clear the scores of the steps that it does not take.
    assert steps >= (want[0] != PAD).sum(2).max() - len(PROMPTS[0])
    assert got[2].shape == want[2].shape
    np.testing.assert_allclose(got[2][:steps], want[2][:steps], rtol=1e-4, atol=1e-4, strict=True)


def assert_same_tokens(data, feeds):
    (got,), (want,) = run(data, feeds), oracle(data, feeds)
    end = np.flatnonzero((got != PAD).any(0))[-1] + 2  # onnxruntime does not clear what follows its last step.
    assert got.shape == want.shape
    assert_close([got[:, :end]], [want[:, :end]])


@pytest.mark.parametrize("inputs", BEAMS, ids=" ".join)
@pytest.mark.parametrize("model", ["gpt", "t5"])
def test_beam_search_follows_each_input(model, inputs):
    assert_same_beams(*search("BeamSearch", beams(**inputs), SCORED, **MODELS[model]))


@pytest.mark.parametrize("early_stopping", [0, 1])
@pytest.mark.parametrize("model", MODELS)
def test_beam_search_runs_each_layout_to_its_end(model, early_stopping):
    attributes = {**MODELS[model], "early_stopping": early_stopping, "no_repeat_ngram_size": 2}
    assert_same_beams(*search("BeamSearch", beams(max_length=30), SCORED, **attributes))


@pytest.mark.parametrize("provider", ["fused", "torch"])
@pytest.mark.parametrize("model", ["gpt", "t5"])
def test_the_subgraphs_run_on_the_sessions_provider(model, provider):
    data, feeds = search("BeamSearch", beams(), SCORED, **MODELS[model])
    opened = session(data, provider)
    assert_same_beams(data, feeds, opened)
    _, *subgraphs = str(opened.explain()).split("\nIn the ")
    assert len(subgraphs) == (1 if model == "gpt" else 2)
    assert all(f"{provider} on cpu" in text and "numpy on cpu" not in text for text in subgraphs)


@pytest.mark.parametrize("inputs", COMMON, ids=" ".join)
def test_greedy_search_follows_each_input(inputs):
    assert_same_tokens(*search("GreedySearch", fed(input_ids=PROMPTS, max_length=14, **inputs), **gpt()))


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_no_ngram_is_repeated(size):
    feeds = fed(input_ids=PROMPTS, max_length=20, min_length=19)
    assert_same_tokens(*search("GreedySearch", feeds, no_repeat_ngram_size=size, **MODELS["gpt with init_decoder"]))


@pytest.mark.skipif(sys.platform != "linux", reason="onnxruntime draws with its C++ library, which differs elsewhere")
@pytest.mark.parametrize(
    "attributes",
    [
        {"top_p": 1.0},
        {"top_p": 0.8, "temperature": 2.0},
        {"top_p": 0.1, "min_tokens_to_keep": 4, "temperature": 3.0},
        {"top_p": 0.7, "custom": 1, "temperature": 2.0},
    ],
    ids=" ".join,
)
def test_sampling_draws_onnxruntimes_tokens_from_a_seed(attributes):
    for seed in ({}, {"seed": 77}):
        assert_same_tokens(*search("Sampling", fed(input_ids=PROMPTS, max_length=14, **seed), **gpt(), **attributes))


def test_a_presence_penalty_lowers_the_marked_tokens():
    mask = np.arange(4)[:, None] == TOKENS % 4
    feeds = fed(input_ids=PROMPTS, max_length=5, presence_mask=mask)
    free, lowered = (
        run(*search("Sampling", feeds, "sequences logits", top_p=1.0, presence_penalty=penalty, **gpt()))[1]
        for penalty in (0.0, 1.5)
    )
    assert_close([lowered], [free - np.float32(1.5) * mask])


@pytest.mark.parametrize(
    "inputs",
    [
        {"logits_processor": 0, "temperature": 0.6},
        {"logits_processor": 1, "max_length": 24},
        {"logits_processor": 1, "decoder_input_ids": [[START, 8, 6], [START, 8, 31], [START, 35, 12]]},
        {"logits_processor": 1, "vocab_mask": (np.arange(100) < 30) | (np.arange(100) % 9 == 0), "min_length": 12},
    ],
    ids=" ".join,
)
def test_whisper_follows_each_input(inputs):
    assert_same_beams(*whisper(**inputs))


def test_extra_decoding_ids_are_forced_until_a_negative_one():
    extra = [[11, 12], [13, -1], [-1, -1]]
    tokens, *_ = run(*whisper(extra_decoding_ids=extra, num_beams=1, num_return_sequences=1, min_length=13))
    assert tokens[0, 0, :3].tolist() == [START, 11, 12]
    assert tokens[1, 0, :2].tolist() == [START, 13]
    free, *_ = oracle(*whisper(num_beams=1, num_return_sequences=1, min_length=13))
    assert_close([tokens[2]], [free[2]])
    longer = whisper(decoder_input_ids=[[START, 13]] * 3, num_beams=1, num_return_sequences=1, min_length=13)
    assert tokens[1, 0, 2] == oracle(*longer)[0][1, 0, 2]


def test_the_probability_of_no_speech_is_that_of_its_token_at_the_first_step():
    _, probabilities = run(*whisper("sequences _ _ _ no_speech", {"no_speech_token_id": 8}))
    assert_close([probabilities], [np.exp(oracle(*whisper())[2][0, :, 0, 8])])


def test_a_search_of_one_step_gives_the_best_first_tokens():
    (tokens,) = run(*search("BeamSearch", beams(max_length=2, min_length=2), **MODELS["t5 whose encoder decodes"]))
    scores = oracle(*search("BeamSearch", beams(min_length=2), SCORED, **MODELS["t5 whose encoder decodes"]))[2]
    assert tokens[..., 1].tolist() == np.argsort(-scores[0, :, 0])[:, :2].tolist()


def test_logits_beyond_vocab_size_are_padding():
    ids = np.array(PROMPTS) % 16
    got = run(*search("GreedySearch", fed(input_ids=ids, max_length=9, min_length=8), vocab_size=16, **gpt()))
    masked = fed(input_ids=ids, max_length=9, min_length=8, vocab_mask=TOKENS < 16)
    assert_close(got, oracle(*search("GreedySearch", masked, **gpt())))


@pytest.mark.parametrize("stop", [Terminated, KeyboardInterrupt])
def test_a_search_stops_within_a_step_and_the_session_goes_on(stop):
    options, steps = splice.RunOptions(), []

    class Stopping(NumpyProvider):
        def compile(self, partition, ctx):
            kernel = super().compile(partition, ctx)

            def counted(inputs):
                steps.append(None)
                if len(steps) == 3 and stop is KeyboardInterrupt:
                    raise KeyboardInterrupt
                options.terminate = len(steps) == 3
                return kernel(inputs)

            return counted if len(partition.nodes) > 1 else kernel

    data, feeds = search("BeamSearch", beams(min_length=13), SCORED, **gpt())
    opened = alone(data, splice.ProviderSpec("stopping", splice.API_VERSION, Stopping))
    with pytest.raises(stop):
        opened.run(None, feeds, options)
    assert len(steps) == 3
    assert_same_beams(data, feeds, opened)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"max_length": 4}, "max_length counts the prompt too, so it must be over 4, but is 4"),
        ({"max_length": [9, 9]}, "max_length must be one number"),
        ({"num_return_sequences": 4}, "from 1 to num_beams, which is 3, but is 4"),
        ({"num_beams": 0}, "num_beams, which is 0"),
        ({"repetition_penalty": 0.0}, "repetition_penalty must be above 0"),
        ({"input_ids": [5, 6]}, r"input_ids must have the shape \[batch, length\], but has \[2\]"),
        ({"input_ids": np.zeros((2, 0), int)}, "input_ids is empty"),
        ({"input_ids": [[5, -2]]}, "the token -2, and the vocabulary is 0 to 23"),
        ({"attention_mask": [[1, 1]]}, r"attention_mask must have the shape \[4, 4\]"),
        ({"vocab_mask": [1, 1]}, "vocab_mask must have a flag for each of 24 tokens, but has 2"),
        ({"prefix_vocab_mask": [TOKENS]}, r"prefix_vocab_mask must have the shape \[4, vocabulary\]"),
    ],
)
def test_a_bad_feed_is_named(inputs, message):
    with pytest.raises(InvalidArgument, match=message):
        run(*search("BeamSearch", beams(**inputs), **gpt()))


def test_timestamps_need_their_tokens():
    feeds = beams(input_ids=AUDIO, logits_processor=1)
    with pytest.raises(InvalidArgument, match="beginning_timestamp_token_id is missing"):
        run(*search("BeamSearch", feeds, **encoder_decoder(audio=True)))


def test_a_search_keeps_to_the_memory_limit():
    data, feeds = search("BeamSearch", beams(max_length=10**5), SCORED, **gpt())
    with pytest.raises(OutOfMemory, match="memory_limit"):
        alone(data, "numpy", memory_limit=2**24).run(None, feeds)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({**gpt(), "model_type": 5}, "model_type must be 0"),
        ({**gpt(), "model_type": 1}, "lacks the attribute 'encoder'"),
        ({**MODELS["t5"], "model_type": 0}, "must take input_ids, position_ids"),
        ({**MODELS["t5"], **gpt()}, "its decoder has 4 inputs and 2 outputs"),
        ({**MODELS["t5"], "model_type": 2}, "its encoder has 2 inputs and 2 outputs"),
    ],
)
def test_subgraphs_that_do_not_fit_are_refused_at_load(attributes, message):
    with pytest.raises(InvalidModel, match=message):
        session(search("BeamSearch", beams(), **attributes)[0], "numpy")


def test_what_is_exported_for_cuda_or_a_later_onnxruntime_is_declined():
    decoder = gpt_decoder()
    decoder.input.add().CopyFrom(decoder.input[0])
    decoder.input[-1].name = "past_sequence_length"
    with pytest.raises(UnsupportedOperator, match="export the model for the CPU"):
        session(search("BeamSearch", beams(), decoder=decoder)[0], "numpy")
    with pytest.raises(UnsupportedOperator, match="without --collect_cross_qk"):
        session(whisper("sequences _ _ qk")[0], "numpy")
    with pytest.raises(UnsupportedOperator, match="'novelty' is not implemented"):
        session(search("BeamSearch", beams(), novelty=1, **gpt())[0], "numpy")
