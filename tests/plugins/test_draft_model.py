"""A small model drafts for a large one, and changes nothing but the number of passes."""

import logging
import random
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from gateway import StartupError
from gateway.testing.scripted import TOKENIZER, ScriptedBackend, ScriptedRunner, babble, saying
from tests.support.process import gateway_process
from tests.support.schemas import record
from tests.support.server import Client, float32, running, user

ASK = {"prompt": "Go", "max_tokens": 60, "seed": 1, "logprobs": 2}


def nearly(tokens):
    """`babble`, with an error of its own at each position."""
    return babble(tokens) + np.random.default_rng(tokens[-3:]).normal(0, 0.2, 1)[0] * np.sin(
        np.arange(len(TOKENIZER.pieces), dtype=np.float32) * len(tokens)
    ).astype(np.float32)


@pytest.fixture
def pair():
    def start(small=None, *, usual=True, large=None, names=("large", "small", "other"), **config):
        runners = {
            "large": large or ScriptedRunner(batch_logits=32),
            "small": small or ScriptedRunner(nearly),
            "other": ScriptedRunner(babble),
        }
        models = {
            it: {"source": it, "backend": "scripted", "lazy": it != "large"} for it in runners
        }
        models["large"]["defaults"] = {"draft_model": "small"} if usual else {}
        models = {name: models[name] for name in names}
        backends = {"scripted": ScriptedBackend(**runners)}
        client = stack.enter_context(running({"models": models, **config}, backends))
        vars(client).update(runners)
        return client

    with ExitStack() as stack:
        yield start


def passes(client, **request):
    client.large.batches.clear()
    return client.reply(**request)["choices"], len(client.large.batches)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0},
        {"top_p": 0.8, "frequency_penalty": 0.5, "logit_bias": {"97": 2}},
        {"guided_regex": "([a-f][g-m][n-z])+"},
        {"guided_json": record(a={"type": "string", "minLength": 50})},
        {"prompt": ["Go", "On", "And on"]},
    ],
    ids=str,
)
def test_drafts_use_the_requests_own_draws_and_grammar_and_change_nothing(pair, fields):
    client = pair()
    plain, many = passes(client, **ASK | fields, draft_model=False, prompt_lookup=False)
    assert not client.small.batches
    quick, few = passes(client, **ASK | fields)
    assert quick == plain
    assert few < many / 2


def test_it_drafts_for_a_batch_together_and_keeps_its_prefixes_within_a_scope(pair):
    client, start = pair(), "A long beginning. " * 8
    client.reply(**ASK | {"prompt": [start + it for it in "abc"]})
    assert max(map(len, client.small.batches)) == 3
    for salt, is_kept in (("", True), ("own", False)):
        client.small.batches.clear()
        client.reply(**ASK | {"prompt": start + "d", "max_tokens": 5, "cache_salt": salt or None})
        assert (len(client.small.fed) < 20) == is_kept


@pytest.mark.parametrize("seed", range(6))
def test_no_limit_of_either_model_changes_a_reply(pair, seed):
    chance = random.Random(seed)
    small = ScriptedRunner(
        nearly,
        **chance.choice(
            [{"context_length": 40, "tokens": 60}, {"context_length": 90, "tokens": 90}]
        ),
        sequences=chance.randint(1, 3),
        batch_tokens=chance.choice([3, 16]),
        batch_logits=chance.randint(1, 2),
        can_trim=seed % 2 == 0,
        can_save=True,
    )
    shape = {"batch_logits": chance.choice([4, 16]), "can_trim": seed < 3, "can_save": True}
    large = ScriptedRunner(context_length=80, tokens=120, **shape)
    client = pair(small, large=large)
    for _ in range(4):
        prompts = ["ab" * chance.randint(1, 15) + it for it in "xyz"]
        request = ASK | {
            "prompt": prompts,
            "n": chance.randint(1, 2),
            "stop": "qq",
            "max_tokens": 30,
        }
        assert passes(client, **request)[0] == passes(client, **request, draft_model=False)[0]
    client.small.batches.clear()
    client.reply(**ASK | {"max_tokens": 5})
    assert client.small.batches  # It has not failed on the way.


def test_a_hybrid_drafts_for_a_hybrid_and_neither_reads_its_prompt_again(pair):
    hybrid = {"can_trim": False, "can_save": True, "batch_logits": 32}
    client = pair(ScriptedRunner(nearly, **hybrid), large=ScriptedRunner(**hybrid))
    request = ASK | {"prompt": "Z" * 300, "prompt_lookup": False, "max_tokens": 150}
    quick, few = passes(client, **request)
    assert [it.fed.count(ord("Z")) for it in (client.large, client.small)] == [300, 300]
    plain, many = passes(client, **request, draft_model=False)
    assert (quick, few < many / 2) == (plain, True)


def test_a_draft_model_drafts_under_guidance(pair):
    client, request = pair(), ASK | {"guidance_scale": 1.05, "negative_prompt": "No"}
    plain, many = passes(client, **request, draft_model=False, prompt_lookup=False)
    quick, few = passes(client, **request)
    assert (quick, few < many * 0.7) == (plain, True)


def test_a_draft_that_always_misses_is_seldom_checked(pair):
    client = pair(ScriptedRunner(saying("!" * 500)))
    _, count = passes(client, **ASK | {"max_tokens": 400}, prompt_lookup=False)
    assert len(client.large.fed) < count * 1.2
    assert sum(len(batch[0].tokens) for batch in client.large.batches[-300:]) < 310


def test_a_long_match_is_drafted_without_the_model(pair):
    text = "The ferry left the harbour at six, when the lamps were still on, with 41 passengers."
    client = pair(ScriptedRunner(saying(text)), large=ScriptedRunner(saying(text), batch_logits=16))
    assert client.text(prompt=f"{text}\n", max_tokens=200, temperature=0) == text
    assert len(client.small.batches) < 15


def test_requests_go_on_when_the_draft_fails(pair, caplog):
    client = pair(ScriptedRunner(lambda tokens: 1 / 0))
    assert passes(client, **ASK)[0] == passes(client, **ASK, draft_model=False)[0]
    assert "The draft model 'small' failed. It is no longer used." in caplog.text


def test_another_vocabulary_is_refused_with_both_names(pair):
    pieces = [b"?", *TOKENIZER.pieces[1:]]
    message = "'small' and 'large' differ in vocabulary"
    with pytest.raises(StartupError, match=message):
        pair(ScriptedRunner(tokenizer=replace(TOKENIZER, pieces=pieces)), names=("large", "small"))
    client = pair(ScriptedRunner(tokenizer=replace(TOKENIZER, pieces=pieces)), usual=False)
    for _ in range(2):
        assert message in client.error(**ASK, draft_model="small")["message"]
    for name in ("large", "unknown"):
        assert client.error(**ASK, draft_model=name)["param"] == "draft_model"


def test_a_key_needs_a_right_only_to_a_draft_that_it_chooses(pair):
    client = pair(server={"api_keys": [{"name": "a", "key": "secret", "models": ["large"]}]})
    client.with_key("secret").reply(**ASK)
    client.reply(**ASK, draft_model="small")
    assert client.small.batches
    assert client.error(403, **ASK, draft_model="other")["param"] == "draft_model"


def test_metrics_and_the_log_count_the_drafts(pair, caplog):
    caplog.set_level(logging.INFO)
    client = pair()
    _, count = passes(client, **ASK)
    checked = len(client.large.fed) - len("Go") - (count - 1)
    metrics = client.http.get("/metrics").text
    for name, expected in (("draft", checked), ("accepted_draft", ASK["max_tokens"] - count)):
        assert (
            f'gateway_{name}_tokens_total{{backend="scripted",model="large"}} {expected}.0'
            in metrics
        )
        assert f" {name}_tokens={expected}" in caplog.text


@pytest.mark.parametrize("isolate", [False, True])
def test_a_model_on_torch_drafts_for_one_on_llama_cpp(toy, isolate):
    large = float32(toy(), "llama_cpp") | {"defaults": {"draft_model": "small"}, "isolate": isolate}
    models = {"large": large, "small": float32(toy(), "torch") | {"lazy": True}}
    with running({"models": models}) as client:
        request = {"prompt": "Go", "seed": 1, "max_tokens": 40, "ignore_eos": True}
        assert client.text(**request) == client.text(**request, draft_model=False)
        metrics = client.http.get("/metrics").text
        assert float(metrics.partition("\ngateway_accepted_draft_tokens_total")[2].split()[1]) > 0


def test_the_flag_needs_no_file(toy):
    flags = (str(toy()), "--draft", str(toy()), "--quantization", "f32")
    with gateway_process(*flags) as process:
        client = Client(process.url)
        client.reply(messages=user("Go"), max_tokens=40, ignore_eos=True, seed=1)
        client.close()
        assert "Loading draft on llama_cpp" in process.log.read_text()
