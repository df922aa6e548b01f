"""Tokens by key, model and day, and budgets."""

import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime

import openai
import pytest

from gateway import StartupError, state_directory
from gateway.cli import main
from gateway.testing.scripted import ScriptedBackend, ScriptedRunner
from tests.support.server import error_in, running, wait_until

KEYS = [
    {"key": "boss", "name": "admin", "admin": True},
    {"key": "a", "name": "team-a", "tokens_per_day": 20},
    {"key": "b", "name": "team-b"},
]
ASKED = {"prompt": "Hello", "max_tokens": 7}


def server():
    models = {name: {"source": name, "backend": "scripted"} for name in ("one", "two")}
    backend = ScriptedBackend(one=ScriptedRunner(), two=ScriptedRunner())
    return running({"models": models, "server": {"api_keys": KEYS}}, {"scripted": backend})


def test_usage_and_budgets_outlast_a_restart_and_end_with_the_day(monkeypatch, capsys):
    with server() as client:
        used = client.with_key("a").reply(model="one", **ASKED)["usage"]
        client.with_key("b").reply(model="two", **ASKED)
    with server() as client:
        client.with_key("a").reply(model="one", **ASKED)
        with pytest.raises(openai.RateLimitError) as caught:
            client.sdk.with_options(api_key="a", max_retries=2).completions.create(
                model="two", **ASKED
            )
        assert caught.value.code == caught.value.type == "insufficient_quota"
        assert caught.value.response.request.headers["x-stainless-retry-count"] == "0"

        own = client.http.get("/v1/usage").json()
        [row] = own["data"]
        assert (row["day"], row["key"], row["model"]) == (
            str(datetime.now(UTC).date()),
            "team-a",
            "one",
        )
        assert (row["prompt_tokens"], row["completion_tokens"]) == (2 * used["prompt_tokens"], 14)
        assert (own["tokens_today"], own["tokens_per_day"]) == (2 * used["total_tokens"], 20)
        error_in(client.http.get("/admin/usage"), 403)
        for key, names in [("a", ["team-a"]), ("boss", ["team-a", "team-b"])]:
            monkeypatch.setenv("GATEWAY_KEY", key)
            assert main(["usage", client.url]) == 0
            assert [it for it in capsys.readouterr().out.split() if it.startswith("team")] == names

        monkeypatch.setattr("gateway.usage.today", lambda: date(2099, 1, 1))
        client.reply(model="one", **ASKED)


def test_a_cancelled_request_counts(serve):
    client = serve(ScriptedRunner(delay=0.005))
    with client.unread(prompt="Hello", max_tokens=5000):
        wait_until(lambda: len(client.runner.batches) > 10)
    wait_until(lambda: client.http.get("/v1/usage").json()["data"])
    [row] = client.http.get("/v1/usage").json()["data"]
    assert row["prompt_tokens"] >= 5
    assert 5 <= row["completion_tokens"] < 5000


def test_a_file_that_cannot_be_used_stops_only_a_server_with_budgets(serve):
    state_directory().mkdir(parents=True)
    with closing(sqlite3.connect(state_directory() / "usage.db")) as db:
        db.execute("CREATE TABLE mine (a)")
    assert serve().text(**ASKED)
    with pytest.raises(StartupError, match="tokens_per_day needs"), server():
        pass
