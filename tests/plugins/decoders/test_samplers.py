"""DRY and the filters against llama.cpp's own samplers, and n-grams against transformers."""

import ctypes
import random
from types import SimpleNamespace

import numpy as np
import pytest

from gateway.testing import ScriptedRunner, check_processor
from gateway.testing.scripted import TOKENIZER
from gateway_filters import ExcludeTopChoices, TopNSigma, Typical
from gateway_filters.adaptive import DynamicTemperature, Mirostat
from gateway_repetition import Dry, Fields, NoRepeatedNgrams, RecentPenalty
from tests.support.lazy import Lazy, torch, transformers

llama = Lazy("llama_cpp")


def by_llama_cpp(sampler, logits, history=()):
    for token in history:
        llama.llama_sampler_accept(sampler, token)
    entries = (llama.llama_token_data * len(logits))(*((id, it, 0) for id, it in enumerate(logits)))
    array = llama.llama_token_data_array(entries, len(logits), -1, False)
    llama.llama_sampler_apply(sampler, ctypes.byref(array))
    llama.llama_sampler_free(sampler)
    result = np.full_like(logits, -np.inf)
    for entry in array.data[: array.size]:
        result[entry.id] = entry.logit
    return result


def by_us(processor, logits, history=()):
    branch = SimpleNamespace(ids=np.array(history, np.int32), random=lambda _: random.Random(0))
    processor.apply(result := logits.copy(), branch)
    return result


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_the_filters_equal_llama_cpps(seed):
    chance = random.Random(seed)
    logits = np.random.default_rng(seed).normal(0, chance.choice([1, 4]), 500).astype(np.float32)
    sigmas, mass, threshold = chance.uniform(0.1, 3), chance.random(), chance.uniform(0.005, 0.2)
    for ours, theirs in (
        (TopNSigma(sigmas), llama.llama_sampler_init_top_n_sigma(sigmas)),
        (Typical(mass), llama.llama_sampler_init_typical(mass, 0)),
        (ExcludeTopChoices(1, threshold), llama.llama_sampler_init_xtc(1, threshold, 0, 0)),
    ):
        assert np.array_equal(by_us(ours, logits), by_llama_cpp(theirs, logits)), ours


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_the_dynamic_temperature_and_the_recent_penalty_equal_llama_cpps(seed):
    chance = random.Random(seed)
    logits = np.random.default_rng(seed).normal(0, 3, 500).astype(np.float32)
    settings = chance.uniform(0.5, 1.5), chance.uniform(0.1, 1), chance.uniform(0.5, 2)
    ours = by_us(DynamicTemperature(*settings), logits / np.float32(settings[0]))
    theirs = by_llama_cpp(llama.llama_sampler_init_temp_ext(*settings), logits)
    assert ours - ours.max() == pytest.approx(theirs - theirs.max(), rel=1e-3, abs=1e-3)
    history, window = chance.choices(range(60), k=99), chance.randint(1, 64)
    theirs = by_llama_cpp(penalties(window, 1.3), logits, history)
    assert by_us(RecentPenalty(1.3, window), logits, history) == pytest.approx(theirs)


def penalties(window, penalty):
    function = llama.llama_sampler_init_penalties
    return function(*[500] * (len(function.argtypes) - 4), window, penalty, 0, 0)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("tau", [2, 4])
def test_mirostat_holds_the_mean_surprise_at_tau(version, tau):
    chance, zipf = np.random.default_rng(0), -1.1 * np.log(np.arange(1, 2001, dtype=np.float32))
    mirostat, surprises = Mirostat(version, tau, 0.1, 2 * tau), []
    for _ in range(1000):
        chances = np.exp(by_us(mirostat, zipf).astype(float))
        mirostat.advance(token := chance.choice(2000, p=chances / chances.sum()))
        surprises.append(-np.log2(chances[token] / chances.sum()))
    assert np.mean(surprises) == pytest.approx(tau, abs=0.1)


def test_dry_equals_llama_cpps(load, toy):
    vocabulary = llama.llama_model_get_vocab(load(toy())._model.handle)
    chance, logits, changed = random.Random(0), np.zeros(259, np.float32), 0
    for _ in range(200):
        history = chance.choices(b"abc:", [8, 8, 1, 1], k=chance.randint(1, 60))
        breakers = chance.choice([[":"], [":", "cc"], ["?"]])
        fields = Fields(dry_multiplier=0.8, dry_allowed_length=chance.randint(1, 3))
        fields.dry_sequence_breakers = breakers
        names = (ctypes.c_char_p * len(breakers))(*map(str.encode, breakers))
        arguments = 0.8, 1.75, fields.dry_allowed_length, 4096, names, len(breakers)
        expected = by_llama_cpp(
            llama.llama_sampler_init_dry(vocabulary, *arguments), logits, history
        )
        assert np.allclose(by_us(Dry(fields, TOKENIZER), logits, history), expected), bytes(history)
        changed += expected.any()
    assert changed > 100


@pytest.mark.slow
def test_banned_ngrams_equal_transformers():
    chance, logits = random.Random(0), np.zeros(259, np.float32)
    for _ in range(200):
        history, size = chance.choices(b"abc", k=chance.randint(1, 30)), chance.randint(1, 5)
        theirs = transformers.NoRepeatNGramLogitsProcessor(size)
        expected = theirs(torch.tensor([history]), torch.zeros(1, 259))[0].numpy()
        assert np.array_equal(by_us(NoRepeatedNgrams(size, TOKENIZER), logits, history), expected)


def steady(_):
    logits = np.full(259, -np.inf, np.float32)
    logits[[*b"abcd"]] = np.log([0.5, 0.3, 0.15, 0.05])
    return logits


def test_xtc_comes_after_the_filters_and_acts_as_often_as_asked(serve):
    client, body = serve(ScriptedRunner(steady)), {"prompt": "Go", "seed": 1, "max_tokens": 400}
    assert set(client.text(**body, xtc_probability=1)) == {"c", "d"}
    assert set(client.text(**body, xtc_probability=1, min_p=0.5)) == {"b"}
    text = client.text(**body, xtc_probability=0.25, temperature=0)
    assert (set(text), 70 < text.count("c") < 130) == ({"a", "c"}, True)


def test_a_filter_that_drops_nothing_leaves_a_seeded_reply_as_it_was(serve):
    client, body = serve(), {"prompt": "Go", "seed": 1, "temperature": 0.7, "top_p": 0.9}
    assert client.text(**body, xtc_probability=1, xtc_threshold=0.6) == client.text(**body)


@pytest.mark.parametrize(
    "fields",
    [
        {"dry_multiplier": 5.0, "dry_allowed_length": 1},
        {"no_repeat_ngram_size": 2},
        {"xtc_probability": 0.5},
        {"typical_p": 0.3},
        {"dynatemp_range": 0.9},
        {"mirostat": 2, "mirostat_tau": 1},
        {"repeat_last_n": 4, "repetition_penalty": 9},
        {"top_n_sigma": 0.05},
        {"allowed_token_ids": [97, 98]},
        {"bad_words": ["a", "bc", "e", "tu"]},
        {"guidance_scale": 3, "negative_prompt": "No"},
    ],
    ids=str,
)
def test_each_keeps_a_processors_contract(fields):
    assert check_processor(None, **fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"allowed_token_ids": [259]},
        {"allowed_token_ids": []},
        {"bad_words": [""]},
        {"bad_words": ["a"] * 1025},
        {"dry_base": 2},
        {"xtc_threshold": 0.2},
        {"contrast_weight": 1},
        {"contrast_model": "absent"},
        {"negative_prompt": "No"},
        {"bad_words": ["\ufffd"]},
        {"negative_prompt": "a" * 8192, "guidance_scale": 2},
        {"no_repeat_ngram_size": 1, "guided_regex": "o"},
    ],
    ids=lambda fields: str(fields)[:50],
)
def test_a_bad_request_names_its_field(serve, fields):
    assert serve().error(prompt="Go", **fields)["param"].startswith(next(iter(fields)))


def test_a_models_defaults_wait_for_their_feature_and_can_be_turned_off(serve):
    settings = {"dry_base": 2, "xtc_threshold": 0.2, "negative_prompt": "No", "contrast_weight": 1}
    body = {"model": "fake", "prompt": "Go", "seed": 1}
    plain = serve().text(**body)
    assert serve(model={"defaults": settings}).text(**body) == plain
    client = serve(
        model={"defaults": {"contrast_model": "small"}}, others={"small": {"lazy": True}}
    )
    assert client.text(**body, contrast_model=False) == plain != client.text(**body)
