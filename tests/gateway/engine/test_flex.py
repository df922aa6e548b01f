"""Flex requests use what the others leave. Times are the scripted runner's own."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gateway.testing.scripted import ScriptedRunner
from tests.support.checkpoints import byte_tokenizer, confine_to_letters, save_checkpoint
from tests.support.scheduling import ended, finish, make_request, outcome, run, scheduler_for
from tests.support.server import float32, running, user


def timed_runner(**capacity):
    runner = ScriptedRunner(batch_tokens=128, **capacity)
    runner.cost = lambda tokens: 0.015 + 0.001 * tokens
    return runner


def bulk(runner, count, flex=True, **fields):
    return [make_request(runner, b"%03d" % at * 20, flex=flex, **fields) for at in range(count)]


def chat_times(scheduler, runner, prompt):
    chat, began = make_request(runner, prompt * 200, max_tokens=100), runner.clock()
    scheduler.add(chat)
    while chat.state == "prefilling":
        scheduler.step()
    first = runner.clock() - began
    finish(scheduler, chat)
    return np.array([first, runner.clock() - began])


@pytest.mark.parametrize(("flex", "is_quick"), [(True, True), (False, False)])
def test_a_chat_beside_bulk_work_is_hardly_slower(flex, is_quick):
    scheduler = scheduler_for(runner := timed_runner(sequences=16))
    alone = chat_times(scheduler, runner, b"a")
    for request in bulk(runner, 64, flex, max_tokens=50):
        scheduler.add(request)
    for _ in range(5):
        scheduler.step()
    assert (chat_times(scheduler, runner, b"b") < 1.15 * alone).all() == is_quick


def test_alone_it_takes_the_same_passes_and_after_a_chat_short_ones():
    def passes(flex, *first):
        scheduler = scheduler_for(runner := timed_runner())
        run(scheduler, *(make_request(runner, it) for it in first))
        runner.batches.clear()
        run(scheduler, *(requests := bulk(runner, 20, flex)))
        return [sum(len(it.tokens) for it in batch) for batch in runner.batches], requests

    (usual, expected), (short, requests) = passes(False), passes(True, b"Hi")
    assert passes(True)[0] == usual
    assert max(short) <= 32 < max(usual)
    assert [*map(outcome, requests)] == [*map(outcome, expected)]


@pytest.mark.parametrize("chats", [1, 8])
def test_a_server_that_is_never_idle_lets_it_finish(chats):
    """Eight chats leave it no sequence."""
    scheduler = scheduler_for(runner := timed_runner(sequences=4))
    chatting, requests = [], bulk(runner, 3)
    for request in requests:
        scheduler.add(request)
    while not all(map(ended, requests)):
        assert runner.clock() < 60
        chatting = [it for it in chatting if not ended(it)]
        while len(chatting) < chats:
            chatting.append(make_request(runner, b"Hi"))
            scheduler.add(chatting[-1])
        scheduler.step()
    assert all(map(outcome, requests))


@pytest.mark.parametrize("seed", range(10))
def test_giving_way_changes_no_reply(seed):
    def requests_on(runner, flexes):
        chance = np.random.default_rng(seed)
        kinds = [{}, {"beams": True, "n": 3}, {"ahead": True}, {"score": True}, {"n": 2}]
        return [
            make_request(runner, chance.integers(97, 100, 60).tolist(), flex=it, **kinds[at % 5])
            for at, it in enumerate(flexes)
        ]

    flexes = np.random.default_rng(seed).random(12) < 0.6
    mixed = requests_on(runner := timed_runner(sequences=5, tokens=300), flexes)
    scheduler = scheduler_for(runner)
    for request in mixed:
        scheduler.add(request)
        scheduler.step()
    finish(scheduler, *mixed)
    plain = requests_on(runner := timed_runner(sequences=5, tokens=300), [False] * 12)
    run(scheduler_for(runner), *plain)
    assert [*map(outcome, mixed)] == [*map(outcome, plain)]


def test_the_service_tier_asks_for_it(serve):
    sdk, short = serve().sdk, {"model": "fake", "service_tier": "flex"}
    assert (
        sdk.chat.completions.create(messages=user("a"), max_tokens=1, **short).service_tier
        == "flex"
    )
    assert sdk.responses.create(input="a", max_output_tokens=1, **short).service_tier == "flex"
    assert (
        sdk.responses.create(model="fake", input="a", max_output_tokens=1).service_tier == "default"
    )


@pytest.mark.slow
def test_on_llama_cpp_a_chat_interrupts_a_pass_and_changes_no_reply(tmp_path, monkeypatch):
    from gateway_llama_cpp.runner import LlamaRunner

    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 4}
    folder = confine_to_letters(save_checkpoint(tmp_path, byte_tokenizer(), **sizes))
    chance, whole, stopped = np.random.default_rng(0), LlamaRunner.try_forward, []

    def noting(runner, feeds, stop):
        stopped.append((rows := whole(runner, feeds, stop)) is None)
        return rows

    def answer(prompt, **fields):
        body = {"prompt": prompt, "temperature": 0, "max_tokens": 8, "logprobs": 0, **fields}
        return client.choice(cache_salt=str(fields), **body)["logprobs"]["token_logprobs"]

    monkeypatch.setattr(LlamaRunner, "try_forward", noting)
    with (
        running({"models": {"m": float32(folder, "llama_cpp")}}) as client,
        ThreadPoolExecutor(8) as threads,
    ):
        while sum(stopped) < 10:
            prompts = chance.integers(97, 123, (8, 200)).tolist()
            bulk_work = [threads.submit(answer, it, service_tier="flex") for it in prompts]
            while not all(each.done() for each in bulk_work):
                client.text(prompt="Hi", max_tokens=1)
                time.sleep(chance.uniform(0, 0.05))
            assert stopped
            for prompt, each in zip(prompts, bulk_work, strict=True):
                assert each.result() == pytest.approx(answer(prompt), abs=1e-3)
