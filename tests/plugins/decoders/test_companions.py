"""Guidance and contrast: against transformers on real engines, and in a crowded scripted one."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from gateway.testing import ScriptedRunner, babble
from tests.support.agents import vocabulary
from tests.support.engines import on_tensorrt, serving
from tests.support.lazy import torch
from tests.support.reference import Reference
from tests.support.server import BACKENDS, COMPLETIONS, float32, running, user

PROMPT, NEGATIVE = [*b"Go on, go on"], [*b"Stop"]
GREEDY = {"prompt": PROMPT, "temperature": 0, "max_tokens": 10, "ignore_eos": True, "logprobs": 0}


@pytest.mark.parametrize("backend", [*BACKENDS, "tensorrt_llm"])
def test_guidance_equals_transformers(toy, backend):
    reference = Reference(toy())
    with serving(float32(toy(), backend)) if backend in BACKENDS else on_tensorrt(toy()) as client:
        for negative, penalty in ((NEGATIVE, 1.0), (None, 1.0), (NEGATIVE, 1.5)):
            fields = {"guidance_scale": 2.5, "repetition_penalty": penalty}
            ids = negative and torch.tensor([negative])
            tokens = reference.greedy(
                PROMPT, 10, negative_prompt_ids=ids, eos_token_id=None, **fields
            )
            choice = client.choice(**GREEDY, **fields, negative_prompt=negative and "Stop")
            assert choice["text"] == reference.decode(tokens)
            own = reference.scores(PROMPT + tokens)[-10:]
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(own, abs=0.01)


@pytest.mark.parametrize("backend", BACKENDS)
def test_contrast_follows_the_papers_formula(toy, backend):
    expert, amateur, ids = Reference(toy()), Reference(toy("qwen3")), list(PROMPT)
    for _ in range(10):
        large, small = expert.logprobs(ids)[-1], amateur.logprobs(ids)[-1]
        is_plausible = large >= np.log(0.2) + large.max()
        ids.append(int(np.where(is_plausible, 2 * large - small, -np.inf).argmax()))
    models = {
        "m": float32(toy(), backend),
        "small": float32(toy("qwen3"), "torch") | {"lazy": True},
    }
    with running({"models": models}) as client:
        fields = {"contrast_model": "small", "contrast_weight": 1, "contrast_cutoff": 0.2}
        text = client.text(**GREEDY, **fields, model="m")
        assert text == expert.decode(ids[len(PROMPT) :]) != client.text(**GREEDY, model="m")


def test_a_companion_shares_passes_and_the_prefix_cache(serve):
    client = serve(ScriptedRunner(batch_tokens=64))
    body = {"prompt": "a" * 30, "negative_prompt": "b" * 20, "guidance_scale": 2, "max_tokens": 9}
    body["prompt_lookup"] = False
    client.reply(**body, n=2)
    assert (len(client.runner.batches), len(client.runner.fed)) == (9, 50 + 4 * 8)
    client.runner.batches.clear()
    assert client.reply(**body)["usage"]["prompt_tokens_details"]["cached_tokens"] == 29
    assert len(client.runner.fed) == 2 * 9


def test_a_chats_negative_prompt_is_rendered_and_its_text_stays_text(serve):
    client, body = (
        serve(),
        {"messages": user("Hi"), "guidance_scale": 2, "seed": 1, "max_tokens": 5},
    )
    text = client.text(**body, negative_prompt="<end>")
    assert client.runner.fed.count(257) == 2
    assert text == client.text(**body, negative_prompt=user("<end>"))


@pytest.mark.parametrize("seed", range(8))
def test_a_crowded_engine_gives_what_a_roomy_one_does(serve, seed):
    chance = random.Random(seed)
    tight = {"context_length": 60, "tokens": 130, "batch_tokens": 7, "can_trim": seed % 2 == 0}
    tight["can_save"] = seed % 4 == 1
    clients = [serve(ScriptedRunner(**it), others={"small": {"lazy": True}}) for it in ({}, tight)]
    for client, sizes in zip(clients, ({}, tight | {"sequences": 3}), strict=True):
        client.runners["small"].__init__(lambda tokens: babble(tokens[-2:]), **sizes)
    options = [
        {"guidance_scale": 2, "negative_prompt": "No, not that"},
        {"contrast_model": "small"},
        {"use_beam_search": True},
        {"bad_words": ["a", "bc"]},
        {"echo": True, "logprobs": 1},
        {"guided_regex": "([d-f]xyz)+"},
    ]
    bodies = [
        {"model": "fake", "prompt": "Go on" * chance.randint(1, 4), "n": 2, "seed": 1}
        | {name: it for each in options if chance.random() < 0.6 for name, it in each.items()}
        for _ in range(8)
    ]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda body: clients[1].reply(**body)["choices"], bodies))
    assert found == [clients[0].reply(**body)["choices"] for body in bodies]


def test_a_companion_counts_against_the_sequences_and_the_cache(serve):
    client = serve(ScriptedRunner(context_length=40, tokens=40))
    body = {"prompt": "a" * 10, "negative_prompt": "b" * 10, "guidance_scale": 2, "max_tokens": 30}
    assert client.reply(**body)["usage"]["completion_tokens"] == 10
    assert "with companions" in client.error(**body, use_beam_search=True, n=5)["message"]
    assert client.error(**body | {"negative_prompt": "b" * 30})["param"] == "negative_prompt"


def test_a_key_needs_the_second_model_and_it_needs_the_same_vocabulary(serve):
    keys = [{"key": "narrow", "name": "a", "models": ["fake"]}, {"key": "wide", "name": "b"}]
    client = serve(others={"small": {"lazy": True}}, server={"api_keys": keys})
    client.runners["small"].tokenizer = vocabulary(words=map(str, range(2000)))
    body = {"model": "fake", "prompt": "Go", "contrast_model": "small"}
    assert client.with_key("narrow").error(403, **body)["param"] == "contrast_model"
    assert "differ in vocabulary" in client.with_key("wide").error(**body)["message"]


def test_a_second_model_that_fails_ends_only_the_request_and_serves_again(serve):
    client = serve(others={"small": {"lazy": True}})
    body, small = (
        {"model": "fake", "prompt": "Go", "contrast_model": "small"},
        client.runners["small"],
    )
    small.script = lambda _: 1 / 0
    assert "companion's model failed" in client.error(500, **body)["message"]
    small.script = babble
    assert client.text(**body)


def test_a_third_second_model_replaces_the_least_recent_one_that_is_idle(serve):
    client = serve(ScriptedRunner(delay=0.002), others={name: {"lazy": True} for name in "abc"})
    body = {"model": "fake", "prompt": "Go", "max_tokens": 2}
    for field, name in ("contrast_model", "a"), ("draft_model", "b"), ("draft_model", "a"):
        client.reply(**body, **{field: name})
    client.reply(**body, contrast_model="c")
    assert [client.runners[name].closed for name in "abc"] == [False, True, False]
    endless = body | {"max_tokens": 8000, "ignore_eos": True, "stream": True}
    with ExitStack() as streams:
        for name in "ac":
            own = endless | {"contrast_model": name}
            streams.enter_context(client.http.stream("POST", COMPLETIONS, json=own))
        assert "both in use" in client.error(429, **body, contrast_model="b")["message"]


def test_a_negative_prompts_messages_are_limited(serve):
    client = serve(limits={"messages": 2})
    error = client.error(messages=user("Go"), guidance_scale=2, negative_prompt=user("No") * 3)
    assert (error["param"], error["code"]) == ("negative_prompt", "limit_exceeded")
