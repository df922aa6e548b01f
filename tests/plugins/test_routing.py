import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import openai
import pytest

from gateway import StartupError
from gateway.testing.scripted import ScriptedBackend, ScriptedRunner
from tests.support.process import gateway_process
from tests.support.server import Client, running, text_of, user, wait_until
from tests.support.upstream import answering, chunk, cut, listing, mock_upstream, stall, streaming

ASK = {"model": "pool", "prompt": "Go"}
REPLICA = """
from gateway.testing.scripted import ScriptedBackend, ScriptedRunner
backend = ScriptedBackend(fake=ScriptedRunner(delay=0.002))
"""


@pytest.fixture
def fleet():
    """Mocks `a` and `b`, and the local model `cpu`, behind the name `pool`."""
    with ExitStack() as stack:

        def start(*tiers, **settings):
            a, b = (stack.enter_context(mock_upstream()) for _ in range(2))
            models = {"a": remote(a.url), "b": remote(b.url)}
            models["cpu"] = {"source": "fake", "backend": "scripted"}
            routing = {"routes": {"pool": list(tiers)}, **settings}
            config = {"models": models, "plugins": {"routing": routing}}
            plugins = {"scripted": ScriptedBackend(fake=ScriptedRunner())}
            return stack.enter_context(running(config, plugins)), a, b

        yield start


def remote(url):
    return {"source": url, "options": {"retries": 0}}


def served_by(client, times=1, **fields):
    return [client.reply(**ASK | fields)["model"] for _ in range(times)]


def test_a_conversation_returns_to_its_replica_and_new_ones_spread(serve):
    routing = {"routes": {"pool": [["fake", "b", "c"]]}}
    client = serve(others={"b": {}, "c": {}}, plugins={"routing": routing})
    system = {"role": "system", "content": "Be brief. " * 100}
    chats = [[system, *user(f"Question {number}")] for number in range(4)]
    homes = [client.reply(model="pool", messages=it, max_tokens=1)["model"] for it in chats]
    assert homes == ["fake", "b", "c", "fake"]
    for number in (2, 2, 0, 3, 1, 0):
        chats[number] += [{"role": "assistant", "content": "Hm."}, *user("And then?")]
        reply = client.reply(model="pool", messages=chats[number], max_tokens=1)
        assert reply["model"] == homes[number]
        usage = reply["usage"]
        assert usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] < 40


def test_a_conversation_leaves_a_replica_that_is_much_busier(fleet):
    client, a, _ = fleet(["a", "b"])
    long = {"prompt": "Once upon a time. " * 100}
    assert served_by(client, 2, **long) == ["a", "a"]
    with ExitStack() as streams:
        for _ in range(5):
            assert served_by(client, **long) == ["a"]
            a.acts.append(streaming(chunk("x"), stall))
            streams.enter_context(client.sdk.completions.create(**ASK | long, stream=True))
        assert served_by(client, **long) == ["b"]


def test_replicas_take_turns_and_a_busy_one_is_passed_over(fleet):
    client, a, _ = fleet(["a", "b"], "cpu")
    assert served_by(client, 4) == ["a", "b", "a", "b"]
    a.acts.append(streaming(chunk("x"), stall))
    with client.sdk.completions.create(**ASK, stream=True):
        assert served_by(client, 3) == ["b"] * 3
    assert "pool" in [model.id for model in client.sdk.models.list()]
    assert client.sdk.models.retrieve("pool").owned_by == "routing"


@pytest.mark.parametrize(
    ("fault", "stream", "tries"),
    [
        (answering(500, {}), True, 3),
        (answering(429, {}), False, 1),
        (cut, False, 1),
        (streaming(cut), True, 3),
        (streaming(chunk("half"), cut), False, 3),
    ],
    ids=range(5),
)
def test_a_failure_falls_back_in_order_and_the_model_rests(fleet, fault, stream, tries):
    client, a, b = fleet("a", "b", "cpu", cooldown_seconds=600)
    a.usual = fault
    for _ in range(4):
        assert (text_of(client.chunks(**ASK)) if stream else client.text(**ASK)) == "Hello"
    assert (len(a.seen), len(b.seen)) == (tries, 4)
    b.acts.append(fault)
    assert served_by(client) == ["cpu"]


def test_a_request_that_fails_every_replica_puts_none_to_rest(fleet):
    client, a, b = fleet(["a", "b"], "cpu")
    for _ in range(3):
        a.acts.append(answering(500, {}))
        b.acts.append(answering(500, {}))
        assert served_by(client, 3) == ["cpu", "a", "b"]


def test_replicas_take_turns_behind_a_model_that_refuses(fleet):
    client, _, _ = fleet("cpu", ["a", "b"])
    assert served_by(client, 3, logit_bias={999: 1}) == ["a", "b", "a"]


def test_a_failed_model_is_tried_again_after_its_cooldown(fleet):
    client, a, _ = fleet("a", "cpu", cooldown_seconds=0.2)
    a.acts.append(cut)
    assert served_by(client) == ["cpu"]
    wait_until(lambda: served_by(client) == ["a"])


def test_health_checks_take_a_model_out_and_bring_it_back(fleet, caplog):
    client, a, _ = fleet("a", "cpu", health_seconds=0.02)
    a.listing = answering(503, {})
    wait_until(lambda: "a is down" in caplog.text)
    assert (served_by(client), a.seen) == (["cpu"], [])
    a.listing = listing("theirs")
    wait_until(lambda: "a is up again" in caplog.text)
    assert served_by(client) == ["a"]


def test_a_request_goes_to_a_model_that_can_honour_it(fleet):
    client, a, _ = fleet("a", "cpu")
    assert served_by(client, use_beam_search=True) == served_by(client, min_tokens=2) == ["cpu"]
    assert (served_by(client), len(a.seen)) == (["a"], 1)


def test_where_all_fail_an_error_worth_retrying_comes_before_a_refusal(fleet):
    client, a, b = fleet("a", "b")
    assert client.error(**ASK, min_tokens=2)["param"] == "min_tokens"
    for first, second in ((400, 500), (404, 503)):
        a.acts.append(answering(first, {}))
        b.acts.append(answering(second, {}))
        client.error(max(second, 502), **ASK)


def test_a_stream_that_has_begun_is_never_restarted(fleet):
    client, a, b = fleet("a", "b")
    a.acts.append(streaming(chunk("half"), cut))
    stream = client.sdk.completions.create(**ASK, stream=True)
    assert next(stream).choices[0].text == "half"
    with pytest.raises(openai.APIError, match="broke off"):
        next(stream)
    assert not b.seen


@pytest.mark.parametrize(
    ("tiers", "words"), [(["gpu"], "no model 'gpu'"), (["a", ["a"]], "twice"), ([], "at least 1")]
)
def test_a_wrong_route_stops_start_up(fleet, tiers, words):
    with pytest.raises(StartupError, match=rf"plugins\.routing\.routes\.pool: .*{words}"):
        fleet(*tiers)


@pytest.mark.slow
def test_with_a_replica_killed_under_load_only_streams_that_had_begun_fail(tmp_path, serve):
    (tmp_path / "replica.py").write_text(REPLICA)
    env = os.environ | {
        "GATEWAY_PLUGINS": json.dumps({"scripted": {"path": f"{tmp_path}/replica.py:backend"}})
    }
    request = ASK | {"max_tokens": 20, "temperature": 0}
    expected, outcomes = serve().text(**request | {"model": "fake"}), []

    def work(stream):
        with closing(Client(client.url)) as own:
            while len(outcomes) < 90:
                if not stream:
                    reply = own.reply(**request)
                    outcomes.append((reply["model"], reply["choices"][0]["text"]))
                    continue
                *frames, last = own.frames(**request)
                chunks = [json.loads(frame.removeprefix("data: ")) for frame in frames]
                if last == "data: [DONE]":
                    outcomes.append((chunks[0]["model"], text_of(chunks)))
                else:
                    assert "upstream_error" in last
                    assert chunks[0]["model"] == "a"
                    assert expected.startswith(text_of(chunks))

    with ExitStack() as stack:
        arguments = "fake", "--backend", "scripted"
        a, b = (stack.enter_context(gateway_process(*arguments, env=env)) for _ in range(2))
        models = {"a": remote(f"{a.url}/v1"), "b": remote(f"{b.url}/v1")}
        config = {"models": models, "plugins": {"routing": {"routes": {"pool": [["a", "b"]]}}}}
        client = stack.enter_context(running(config))
        pool = stack.enter_context(ThreadPoolExecutor(8))
        workers = [pool.submit(work, stream) for stream in (True, False) * 4]
        wait_until(lambda: len(outcomes) > 30 and client.gateway.models[0].load > 1)
        a.popen.kill()
        for worker in workers:
            worker.result()
    assert set(outcomes) == {("a", expected), ("b", expected)}


def test_a_route_cannot_take_a_models_alias(serve):
    with pytest.raises(StartupError, match="'routing' answers to 'all' already"):
        serve(model={"aliases": ["all"]}, plugins={"routing": {"routes": {"all": ["fake"]}}})
