"""The tokens that a stream gives, and the cache behind them."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import numpy as np
import pytest

import splice
from splice.errors import InvalidArgument, SessionClosed
from splice.generate import Generator
from support import decoders
from support.decoders import CONTEXT, ROPE_SWITCH, VOCABULARY, Oracle, genai_folder, greedy, optimum_folder, prompt

FOLDERS = {
    "shared": genai_folder,
    "unshared": partial(genai_folder, past_present_share_buffer=False),
    "unshared sliding": partial(genai_folder, kind="sliding", past_present_share_buffer=False),
    **{kind: partial(genai_folder, kind=kind) for kind in ("sliding", "recurrent", "longrope")},
    **{kind: partial(optimum_folder, kind=kind) for kind in ("plain", "unpositioned", "float16", "uncached", "merged")},
}


def opened(folder, provider="numpy"):
    options = splice.SessionOptions(intra_op_num_threads=1)
    options.append_provider(provider)
    return Generator(folder, options)


@pytest.fixture
def made(request, tmp_path):
    """A generator of the kind that the test's parameter names, and its oracle."""
    folder = FOLDERS[getattr(request, "param", "shared")](tmp_path)
    return opened(folder), Oracle(folder / "model.onnx")


def kinds(*names):
    return pytest.mark.parametrize("made", names or FOLDERS, indirect=True)


@pytest.fixture
def runs(monkeypatch):
    """The number of tokens in each run, whichever way it is fed."""
    lengths, run, bind = [], splice.InferenceSession.run, splice.IOBinding.bind_cpu_input

    def counted_run(session, names, feeds):
        lengths.append(feeds["input_ids"].size)
        return run(session, names, feeds)

    def counted_bind(binding, name, feed):
        if name == "input_ids":
            lengths.append(feed.size)
        bind(binding, name, feed)

    monkeypatch.setattr(splice.InferenceSession, "run", counted_run)
    monkeypatch.setattr(splice.IOBinding, "bind_cpu_input", counted_bind)
    return lengths


@pytest.mark.parametrize("kind", ["shared", "plain"])
def test_greedy_tokens_are_those_of_a_plain_loop(kind, tmp_path):
    session = splice.InferenceSession(FOLDERS[kind](tmp_path) / "model.onnx")
    tokens, pasts, start = prompt(9), decoders.empty_pasts(session), 0
    for _ in range(30):
        logits, *presents = session.run(None, decoders.feeds_for(session, tokens[start:], start) | pasts)
        pasts, start = dict(zip(pasts, presents, strict=True)), len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    found = greedy(Generator(tmp_path), prompt(9), 30)
    assert found == tokens[9:] and len(set(found)) > 10
    assert {type(token) for token in found} == {int}


@kinds()
def test_each_turn_gives_what_it_would_give_without_a_cache(made):
    generator, oracle = made
    first = prompt(5)
    second = first + oracle.greedy(first, 12) + prompt(80)
    turns = [first, second, second, second[:30] + prompt(4), second[:8], prompt(7), prompt(1)]
    for turn in turns:
        assert greedy(generator, turn, 12) == oracle.greedy(turn, 12)


def test_a_model_that_takes_one_token_a_run_is_given_its_prompt_so(tmp_path):
    oracle = Oracle(optimum_folder(tmp_path / "whole") / "model.onnx")
    assert greedy(opened(optimum_folder(tmp_path, "single")), prompt(6), 6) == oracle.greedy(prompt(6), 6)


def test_optimums_file_for_later_steps_is_given_one_token_a_run(tmp_path, runs):
    greedy(opened(optimum_folder(tmp_path, file="decoder_with_past_model.onnx")), prompt(3), 1)
    assert runs == [1, 1, 1]


@kinds("shared", "plain", "sliding", "recurrent")
def test_a_later_turn_runs_only_what_is_new(made, runs):
    generator, _ = made
    answer = greedy(generator, prompt(20), 3)
    greedy(generator, prompt(20) + answer + prompt(4), 2)
    assert runs == [20, 1, 1, 5, 1]


@kinds("shared", "plain")
def test_a_changed_conversation_runs_from_the_change(made, runs):
    generator, _ = made
    greedy(generator, list(range(20)), 1)
    greedy(generator, [*range(15), 99, 98], 1)
    assert runs == [20, 2]


@pytest.mark.parametrize("provider", ["numpy", "fused"])
def test_the_shared_buffers_grow_in_few_steps_and_keep_their_rows(provider, tmp_path, monkeypatch):
    capacities, bind = [], splice.IOBinding.bind_ortvalue_output

    def noted(binding, name, value):
        capacities.append(value.shape()[2])
        bind(binding, name, value)

    monkeypatch.setattr(splice.IOBinding, "bind_ortvalue_output", noted)
    generator, oracle = opened(genai_folder(tmp_path), provider), Oracle(tmp_path / "model.onnx")
    for length in (5, 250, 440):
        assert greedy(generator, prompt(440)[:length], 12) == oracle.greedy(prompt(440)[:length], 12)
    assert capacities[::2] == [256, 448, CONTEXT]


@kinds()
def test_a_long_prompt_gives_the_same_in_chunks(made, monkeypatch):
    generator, oracle = made
    monkeypatch.setattr("splice.generate.decoder.CHUNK", 8)
    assert greedy(generator, prompt(35), 6) == oracle.greedy(prompt(35), 6)


@kinds("longrope")
def test_longrope_runs_the_sequence_again_when_its_table_changes(made, runs):
    greedy(made[0], prompt(ROPE_SWITCH - 1), 4)
    assert runs == [ROPE_SWITCH - 1, 1, ROPE_SWITCH + 1, 1]


def test_optimums_settings_tell_where_longrope_changes_its_table(tmp_path, runs):
    rope = {"rope_scaling": {"type": "longrope", "long_factor": [2]}, "original_max_position_embeddings": 6}
    greedy(opened(optimum_folder(tmp_path, **rope)), prompt(5), 4)
    assert runs == [5, 1, 7, 1]


@kinds("shared", "plain", "recurrent")
def test_interleaved_and_abandoned_streams_do_not_disturb_each_other(made):
    generator, oracle = made
    prompts = [prompt(9), prompt(9), prompt(9)[:4] + prompt(3), prompt(14)]
    abandoned = generator.stream(prompt(9), temperature=0)
    beginning = list(islice(abandoned, 3))
    steps = zip(*(generator.stream(each, max_new_tokens=6, temperature=0) for each in prompts), strict=True)
    assert [list(each) for each in zip(*steps, strict=True)] == [oracle.greedy(each, 6) for each in prompts]
    assert beginning + list(islice(abandoned, 3)) == oracle.greedy(prompt(9), 6)


def test_threads_may_share_a_generator(made):
    generator, oracle = made
    prompts = [prompt(length) for length in range(3, 7)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda each: greedy(generator, each, 15), prompts))
    assert found == [oracle.greedy(each, 15) for each in prompts]


@kinds("shared", "recurrent")
def test_an_interrupted_run_leaves_nothing_wrong_in_the_cache(made, monkeypatch):
    generator, oracle = made
    run, longer = splice.InferenceSession.run_with_iobinding, prompt(9) + prompt(4)

    def interrupted(session, binding):
        run(session, binding)
        raise KeyboardInterrupt

    for other in (longer, prompt(9)[:3] + prompt(4)):
        greedy(generator, prompt(9), 1)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(splice.InferenceSession, "run_with_iobinding", interrupted)
            greedy(generator, other, 1)
        assert greedy(generator, longer, 8) == oracle.greedy(longer, 8)


def test_the_prompt_is_read_at_the_call_and_left_alone(made):
    generator, oracle = made
    tokens = prompt(6)
    stream = generator.stream(tokens, max_new_tokens=4)
    tokens.clear()
    assert list(stream) == greedy(generator, np.int32(prompt(6)), 4) == oracle.greedy(prompt(6), 4)
    assert tokens == []


@kinds("shared", "plain")
def test_a_stream_ends_when_the_context_is_full(made):
    generator, oracle = made
    assert generator.context_length == CONTEXT
    assert list(generator.stream(prompt(CONTEXT - 3))) == oracle.greedy(prompt(CONTEXT - 3), 3)
    assert greedy(generator, prompt(3), 0) == []


def test_a_stream_ends_before_any_end_of_sequence_token(tmp_path):
    want = Oracle(optimum_folder(tmp_path) / "model.onnx").greedy(prompt(5), 8)
    optimum_folder(tmp_path, eos_token_id=want[1])
    assert greedy(opened(tmp_path), prompt(5), 8) == want[:1]
    decoders.write_json(tmp_path / "generation_config.json", {"eos_token_id": [want[6], want[4]]})
    assert greedy(opened(tmp_path), prompt(5), 8) == want[:4]
    assert list(opened(tmp_path).stream(prompt(5), max_new_tokens=8, ignore_eos=True)) == want


@pytest.mark.parametrize(
    ("tokens", "settings", "message"),
    [
        ([1] * CONTEXT, {}, f"has {CONTEXT} tokens, but the model's context holds {CONTEXT}"),
        ([], {}, "no tokens"),
        ([1, VOCABULARY], {}, f"from 0 to {VOCABULARY - 1}, but got {VOCABULARY}"),
        ([-1], {}, "but got -1"),
        ([1.0], {}, "but got 1.0"),
        ([True], {}, "but got True"),
        (np.int64([[1, 2]]), {}, r"but got \[1, 2\]"),
        (b"hello", {}, "but got bytes"),
        (None, {}, "but got NoneType"),
        ({"role": "user", "content": "Hello"}, {}, "but got dict"),
        *(([1], {"temperature": bad}, "temperature must") for bad in (-1, float("nan"), float("inf"), 10**400, "1")),
        *(([1], {"top_p": bad}, "top_p must be a finite number from 0 to 1") for bad in (-0.1, 90)),
        *(([1], {name: bad}, f"{name} must") for name in ("top_k", "seed", "max_new_tokens") for bad in (-1, 1.5)),
        ([1], {"ignore_eos": "no"}, "ignore_eos must"),
    ],
)
def test_a_bad_argument_is_refused_at_the_call(made, tokens, settings, message):
    with pytest.raises(InvalidArgument, match=message):
        made[0].stream(tokens, **settings)


def test_a_closed_generator_says_so(made):
    with made[0] as generator:
        stream = generator.stream([1])
    for use in (lambda: next(stream), lambda: generator.stream([1])):
        with pytest.raises(SessionClosed, match="new Generator"):
            use()


@pytest.mark.parametrize("kind", ["shared", "plain"])
def test_only_the_last_positions_logits_are_computed(kind, tmp_path):
    (partition,) = opened(FOLDERS[kind](tmp_path))._session.explain().to_dict()["partitions"]
    operators = [node["op_type"] for node in partition["nodes"]]
    assert operators[-2:] == ["Slice", "MatMul"]
