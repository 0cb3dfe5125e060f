"""Generation with the cache on a device: torch's CPU under a second name, and a GPU if there is one."""

from functools import partial

import pytest
import torch

import splice
from splice.generate import Generator
from splice.runtime.steps import Transfer
from support.decoders import CONTEXT, ROPE_SWITCH, Oracle, genai_folder, greedy, optimum_folder, prompt
from support.torch_devices import on

LONGROPE = {"rope_scaling": {"long_factor": [2]}, "original_max_position_embeddings": ROPE_SWITCH}
FIXED = {
    "shared": genai_folder,
    **{kind: partial(genai_folder, kind=kind) for kind in ("sliding", "recurrent", "longrope")},
    "masked": partial(optimum_folder, masked=True),
    "masked float16": partial(optimum_folder, kind="float16", masked=True),
    "masked longrope": partial(optimum_folder, masked=True, **LONGROPE),
}
UNFIXED = {
    "gated": partial(genai_folder, kind="gated"),
    "unshared": partial(genai_folder, past_present_share_buffer=False),
    "unshared sliding": partial(genai_folder, kind="sliding", past_present_share_buffer=False),
    **{kind: partial(optimum_folder, kind=kind) for kind in ("plain", "float16", "uncached", "merged")},
    **{f"masked {kind}": partial(optimum_folder, kind=kind, masked=True) for kind in ("unpositioned", "counting")},
    "masked in chunks": partial(optimum_folder, masked=True, attention_chunk_size=64),
}
FOLDERS = FIXED | UNFIXED
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["cpu:1", pytest.param("cuda", marks=NEEDS_GPU)])
def options(request):
    options = splice.SessionOptions(intra_op_num_threads=1, allow_fallback=False)
    if request.param == "cuda":
        options.append_provider("torch", device="cuda", cuda_graphs=True)
    else:
        options.append_provider(on(request.param))
    return options


@pytest.fixture
def made(request, tmp_path, options):
    """A generator of the kind that the test's parameter names, and its oracle."""
    folder = FOLDERS[request.param](tmp_path)
    with Generator(folder, options) as generator:
        yield generator, Oracle(folder / "model.onnx")


def kinds(*names):
    return pytest.mark.parametrize("made", names or FOLDERS, indirect=True)


@pytest.fixture
def steps(monkeypatch):
    """The shapes of the feeds of each bound run on one token."""
    shapes, run = [], splice.InferenceSession.run_with_iobinding

    def noted(session, binding):
        feeds = binding._inputs
        if feeds["input_ids"].size == 1:
            shapes.append({name: tuple(getattr(feed, "_tensor", feed).shape) for name, feed in feeds.items()})
        run(session, binding)

    monkeypatch.setattr(splice.InferenceSession, "run_with_iobinding", noted)
    return shapes


def widths(steps):
    return list(dict.fromkeys(step["attention_mask"][1] for step in steps))


@kinds()
def test_each_turn_gives_what_it_would_give_without_a_cache(made):
    generator, oracle = made
    first = prompt(5)
    second = first + oracle.greedy(first, 12) + prompt(80)
    for turn in [first, second, second, second[:30] + prompt(4), second[:8], prompt(7), prompt(1)]:
        assert greedy(generator, turn, 12) == oracle.greedy(turn, 12)


@kinds()
def test_the_cache_keeps_its_rows_as_it_grows_to_the_end_of_the_context(made):
    generator, oracle = made
    tokens = prompt(5)
    for length, count in [(5, 2), (250, 10), (380, 10), (CONTEXT - 4, 4)]:
        tokens += prompt(length - len(tokens))
        answer = greedy(generator, tokens, count)
        assert answer == oracle.greedy(tokens, count)
        tokens += answer
    assert list(generator.stream(tokens[:-2])) == tokens[-2:]


@kinds()
def test_a_long_prompt_gives_the_same_in_chunks(made, monkeypatch):
    generator, oracle = made
    monkeypatch.setattr("splice.generate.decoder.CHUNK", 8)
    assert greedy(generator, prompt(33), 6) == oracle.greedy(prompt(33), 6)


@kinds("longrope", "masked longrope")
def test_the_mask_stays_within_longropes_original_context_while_the_sequence_does(made, steps):
    generator, oracle = made
    tokens = prompt(ROPE_SWITCH - 3) + oracle.greedy(prompt(ROPE_SWITCH - 3), 8)
    for start, count in [(ROPE_SWITCH - 3, 4), (ROPE_SWITCH, 1), (ROPE_SWITCH - 2, 7)]:
        assert greedy(generator, tokens[:start], count) == tokens[start : start + count]
    assert widths(steps) == [ROPE_SWITCH, 256]


@kinds(*FIXED)
def test_steps_have_the_same_shapes_until_the_buffers_grow(made, steps):
    generator, _ = made
    answer = greedy(generator, prompt(20), 5)
    greedy(generator, prompt(20) + answer + prompt(220), 20)
    assert len(steps) == 23 and len({tuple(sorted(step.items())) for step in steps}) == 2
    assert widths(steps)[0] == 256 and widths(steps)[1] >= 384


@kinds(*UNFIXED)
def test_a_model_that_padding_may_mislead_gets_none(made, steps):
    greedy(made[0], prompt(20), 4)
    assert widths(steps) in ([21, 22, 23], [])


@kinds(*FIXED, "gated", "unshared", "plain")
def test_no_step_moves_the_cache(made, monkeypatch):
    stream = made[0].stream(prompt(20), temperature=0)
    for _ in range(12):  # A kernel's first results may be downloaded, to check their shapes.
        next(stream)
    moved, transfer, download = set(), Transfer.run, splice.OrtValue.numpy
    monkeypatch.setattr(Transfer, "run", lambda step, inputs: moved.add(step.tensor) or transfer(step, inputs))
    monkeypatch.setattr(splice.OrtValue, "numpy", lambda value: moved.add(value._device.name) or download(value))
    monkeypatch.setattr(splice.OrtValue, "ortvalue_from_numpy", None)
    for _ in range(3):
        next(stream)
    assert "logits" in moved and moved <= {"input_ids", "attention_mask", "position_ids", "logits", "cpu"}


@kinds("shared", "masked")
def test_another_conversation_uses_the_same_buffers(made, monkeypatch):
    generator, oracle = made
    greedy(generator, prompt(20), 3)
    monkeypatch.setattr(splice.IOBinding, "bind_ortvalue_output", None)
    assert greedy(generator, prompt(9), 5) == oracle.greedy(prompt(9), 5)


@kinds("shared", "recurrent", "masked", "plain")
def test_an_interrupted_step_leaves_nothing_wrong_in_the_cache(made, monkeypatch):
    generator, oracle = made
    run, stream = splice.InferenceSession.run_with_iobinding, generator.stream(prompt(9), temperature=0)
    tokens = [*prompt(9), next(stream), next(stream)]

    def interrupted(session, binding):
        run(session, binding)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(splice.InferenceSession, "run_with_iobinding", interrupted)
        next(stream)
    assert greedy(generator, tokens, 8) == oracle.greedy(tokens, 8)


@pytest.mark.parametrize("masked", [False, True])
def test_a_model_that_takes_one_token_a_run_is_given_its_prompt_so(masked, tmp_path, options):
    oracle = Oracle(optimum_folder(tmp_path / "whole") / "model.onnx")
    generator = Generator(optimum_folder(tmp_path, "single", masked=masked), options)
    assert greedy(generator, prompt(6), 6) == oracle.greedy(prompt(6), 6)


@pytest.mark.parametrize(("kind", "loads"), [("shared", 1), ("masked", 1), ("merged", 1), ("gated", 1), ("plain", 2)])
def test_only_a_model_that_was_rewritten_in_vain_is_loaded_again(kind, loads, tmp_path, options, monkeypatch):
    folder, sessions, session = FOLDERS[kind](tmp_path), [], splice.InferenceSession
    monkeypatch.setattr(splice, "InferenceSession", lambda *given: sessions.append(given) or session(*given))
    Generator(folder, options)
    assert len(sessions) == loads


def test_a_model_is_not_rewritten_for_the_host(tmp_path):
    partitions = Generator(FOLDERS["masked"](tmp_path))._session.explain().to_dict()["partitions"]
    assert sum(node["op_type"] == "Slice" for each in partitions for node in each["nodes"]) == 1  # Of the logits.


def test_pasts_that_the_host_reads_stay_there_beside_a_device(tmp_path, options, steps):
    options.allow_fallback = True
    options.restrict_provider("torch", exclude_ops=["Concat"])
    generator = Generator(FOLDERS["masked"](tmp_path), options)
    assert greedy(generator, prompt(6), 6) == Oracle(tmp_path / "model.onnx").greedy(prompt(6), 6)
    assert not steps
