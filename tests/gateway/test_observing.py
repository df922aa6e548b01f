"""What the log, `gateway ps` and the metrics say of a running server."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.cli import main
from gateway.cli.agents import KEY_VARIABLE
from gateway.testing.scripted import ScriptedRunner, saying
from tests.support.server import float32, running, user, wait_until


@pytest.fixture
def logged(caplog):
    """Sends a request, and gives the fields of its line."""
    caplog.set_level(logging.INFO, "gateway.requests")

    def send(client, **body):
        id = client.post({"max_tokens": 2, **body}).headers["x-request-id"]

        def lines():
            return [
                it for it in caplog.records if id in it.message and it.name == "gateway.requests"
            ]

        wait_until(lines)
        return lines()[0].log_fields

    return send


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": it} for at, it in enumerate(texts)]


def test_the_log_says_where_a_prompt_left_its_own_conversation(serve, logged):
    client = serve(ScriptedRunner(saying("ok")), server={"api_keys": ["a", "b"]}).with_key("a")
    turns = ["first " * 20, "fine", "the time is 12:00 " + "x" * 100, "ok"]
    first = logged(client, messages=chat(*turns[:3]))
    assert (first["cached_tokens"], "cache_tier" in first) == (0, False)
    second = logged(client, messages=chat(*turns, "more"))
    assert (second["cache_tier"], "diverged_at_token" in second) == ("kv_cache", False)
    turns[2] = turns[2].replace("12:00", "12:01")
    assert "diverged_at_token" not in logged(client.with_key("b"), messages=chat(*turns, "more"))
    line = logged(client.with_key("a"), messages=chat(*turns, "more"))
    ids = client.http.post("/tokenize", json={"messages": chat(*turns, "more")}).json()["tokens"]
    at = bytes(min(id, 255) for id in ids).index(b"12:01") + 4
    assert (line["diverged_at_token"], line["diverged_in_message"]) == (at, 2)
    assert not re.search("first |time is", str(line))


def test_the_log_tells_a_wait_from_a_slow_prefill(serve, logged):
    client = serve(ScriptedRunner(delay=0.01), model={"deterministic": True})
    with ThreadPoolExecutor() as threads:
        ahead = threads.submit(logged, client, prompt="Go", max_tokens=80, ignore_eos=True)
        wait_until(lambda: client.runner.batches)
        behind = logged(client, prompt="Next")
    assert ahead.result()["queue_seconds"] < behind["queue_seconds"] < behind["first_token_seconds"]
    assert ahead.result()["first_token_seconds"] < ahead.result()["seconds"] - 0.7


@pytest.mark.slow
def test_the_tier_and_the_memory_of_a_real_model(toy, logged, capsys):
    from transformers import AutoConfig

    settings = float32(toy(), "llama_cpp", max_sequences=1, cache_tokens=512, kv_cache_type="f16")
    long = "Tell me. " * 30
    with running({"models": {"m": settings | {"context_length": 512}}}) as client:
        logged(client, prompt=long)
        assert logged(client, prompt="Other. " * 30)["cached_tokens"] < 2
        assert logged(client, prompt=long + "Go")["cache_tier"] == "memory"
        client.http.post("/admin/models/m/unload")
        assert logged(client, prompt=long + "Go on")["cache_tier"] == "disk"
        [state] = client.http.get("/admin/models").json()["data"]
        shape = client.gateway.models[0].generator.architecture
        metrics = client.http.get("/metrics").text
        assert main(["ps", client.url]) == 0
    gauges, config = state["gauges"], AutoConfig.from_pretrained(toy())
    expected = 512 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 2 * 2
    assert gauges["cache_capacity_bytes"] == pytest.approx(expected, rel=0.1)
    assert 0 < gauges["cache_bytes"] < gauges["cache_capacity_bytes"]
    assert gauges["saved_disk_bytes"] > 0 < gauges["weight_bytes"] == shape["weight_bytes"]
    assert 0.4 < state["hit_rate"] < 0.6
    assert all(f"gateway_{name}{{" in metrics for name in gauges)
    assert re.search(rf"m +loaded .* of .* 512 +{state['hit_rate']:.0%}", capsys.readouterr().out)


def test_ps_shows_an_admin_the_running_requests(serve, capsys, monkeypatch):
    keys = [{"key": "boss", "admin": True}, {"key": "k", "name": "team"}]
    client = serve(ScriptedRunner(delay=0.01), server={"api_keys": keys}).with_key("k")
    asked = {"messages": user("Go"), "ignore_eos": True, "stream": True}
    headers = {"x-request-id": "mine"}
    with client.http.stream("POST", "/v1/chat/completions", json=asked, headers=headers):
        wait_until(lambda: any(it.tokens for it in client.gateway.models[0].leases))
        for key, status in (("wrong", 2), ("k", 2), ("boss", 0)):
            monkeypatch.setenv(KEY_VARIABLE, key)
            assert main(["ps", f"{client.url}/v1"]) == status
    printed = capsys.readouterr()
    assert re.search(r"\nmine +fake +team +[\d.]+ +[1-9]", printed.out)
    assert "valid key" in printed.err
    assert "admin: true" in printed.err
    wait_until(lambda: not client.gateway.models[0].load)
