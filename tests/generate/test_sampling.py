import numpy as np
import pytest

from splice.errors import Fail
from splice.generate import Generator
from splice.generate.sampling import Sampling, choose
from support.decoders import Oracle, genai_folder, prompt
from support.models import normal


def chances(logits, temperature=1.0, top_k=0, top_p=1.0):
    """The definition, with a full sort."""
    order = np.argsort(-logits)[: top_k or None]
    weights = np.exp(np.float64(logits[order] - logits.max()) / temperature)
    weights[1:][(weights.cumsum() / weights.sum())[:-1] >= top_p] = 0
    found = np.zeros(len(logits))
    found[order] = weights / weights.sum()
    return found


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_k": 1000},
        {"top_p": 0.7},
        {"top_p": 0},
        {"temperature": 3, "top_k": 12, "top_p": 0.6},
    ],
    ids=str,
)
def test_tokens_are_drawn_with_their_chances(settings, dtype):
    logits, rng, draws = (normal(40) * 2).astype(dtype), np.random.default_rng(0), 4000
    logits[[0, -1]] = -np.inf
    want = chances(logits, **settings)
    counts = np.bincount([choose(logits, Sampling(**settings), rng) for _ in range(draws)], minlength=40)
    assert not counts[want == 0].any()
    assert (abs(counts - want * draws) <= 4 * np.sqrt(want * draws) + 1).all()


def test_top_p_cuts_equal_logits_too():
    rng = np.random.default_rng(0)
    assert len({choose(np.zeros(8, np.float32), Sampling(top_p=0.5), rng) for _ in range(200)}) == 4


@pytest.mark.filterwarnings("error")
def test_extreme_temperatures_do_not_overflow():
    logits, rng = np.float32([-3e38, 1, 2, -np.inf]), np.random.default_rng(0)
    assert {choose(logits, Sampling(1e-300), rng) for _ in range(50)} == {2}
    assert {choose(logits[1:], Sampling(1e300), rng) for _ in range(50)} == {0, 1}


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_no_numbers_are_an_error(temperature):
    with pytest.raises(Fail, match="logits hold nan"):
        choose(np.float32([9, np.nan]), Sampling(temperature), np.random.default_rng(0))


def test_a_seed_repeats_a_stream(tmp_path):
    generator = Generator(genai_folder(tmp_path))
    found = [list(generator.stream(prompt(4), max_new_tokens=20, temperature=5, seed=seed)) for seed in (1, 2, 1)]
    assert found[0] == found[2] != found[1]


def test_the_folders_settings_count_only_if_it_asks_for_sampling(tmp_path):
    def first_tokens(generator, **settings):
        return {next(generator.stream(prompt(4), seed=seed, **settings)) for seed in range(60)}

    sampled = Generator(genai_folder(tmp_path / "sampled", do_sample=True, temperature=100, top_k=3))
    unsampled = Generator(genai_folder(tmp_path / "unsampled", do_sample=False, temperature=100, top_k=3))
    likeliest = np.argsort(-Oracle(tmp_path / "sampled/model.onnx").logits(prompt(4))).tolist()
    assert first_tokens(sampled) == set(likeliest[:3])
    assert first_tokens(sampled, top_k=2) == set(likeliest[:2])
    assert first_tokens(sampled, temperature=0) == first_tokens(unsampled) == {likeliest[0]}
    assert len(first_tokens(unsampled, temperature=100)) > 30
