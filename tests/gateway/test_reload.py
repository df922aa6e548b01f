"""A running server's configuration changes, over a real socket."""

import json
import os
import re
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from gateway import StartupError
from gateway.api.server import Server
from gateway.core import Core
from gateway.settings.sources import Sources
from gateway.testing.scripted import ScriptedBackend, ScriptedRunner, saying
from tests.support.plugins import SLOW_BACKEND
from tests.support.process import COMMAND, gateway_process, serving_process
from tests.support.server import Client, error_in, text_of, wait_until

ADMIN = {"key": "boss", "admin": True}
LONG = "ab" * 60
HANGS_UP = """
import os, signal
from gateway import hookimpl

os.kill(os.getpid(), signal.SIGHUP)

@hookimpl
def gateway_endpoints():
    return []
"""


def model(source, **settings):
    return {"source": source, "backend": "scripted", **settings}


@pytest.fixture
def start(tmp_path):
    """Each source says its own name, but for `slow`, which goes on, and `broken`."""
    path, loads = tmp_path / "gateway.yaml", []

    class Runners(dict):
        def __getitem__(self, source):
            loads.append(source)
            if source == "broken":
                time.sleep(0.3)
                raise StartupError("its file is cut short.")
            if source == "slow":
                return ScriptedRunner(saying(LONG), delay=0.01)
            return ScriptedRunner(saying(source))

    def start(**config):
        def write(**changes):
            usual = {"plugins": {"speculation": False}}
            path.write_text(json.dumps(usual | config | changes, indent=1))

        def read():
            return Sources({"config": str(path)})

        def reload(**changes):
            write(**changes)
            return client.http.post("/admin/reload")

        write()
        backend = ScriptedBackend()
        backend._runners = Runners()
        server = Server(gateway := Core(read().settings(), {"scripted": backend}), read)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        stack.enter_context(ThreadPoolExecutor()).submit(server.serve_on, listener)
        stack.callback(setattr, server, "should_exit", True)
        wait_until(lambda: gateway.state == "serving")
        client = stack.enter_context(
            closing(Client(f"http://127.0.0.1:{listener.getsockname()[1]}"))
        )
        client.gateway, client.reload, client.loads = gateway, reload, loads
        return client

    with ExitStack() as stack:
        yield start


def test_defaults_limits_routes_and_models_change_and_an_unchanged_model_keeps_its_cache(start):
    client = start(models={"a": model("one"), "b": model("two")})
    assert client.text(prompt=LONG, n=1) == "one"
    routing = {"speculation": False, "routing": {"routes": {"r": ["c"]}}}
    models = {"a": model("one", defaults={"max_tokens": 2}, aliases=["x"]), "c": model("three")}
    report = client.reload(models=models, limits={"n": 2}, plugins=routing).json()
    changed = ["limits.n", "models.a", "models.b", "models.c", "plugins.routing"]
    assert report == {"changed": changed, "needs_restart": [], "failed": {}}
    reply = client.reply(model="x", prompt=LONG)
    assert reply["choices"][0]["text"] == "on"
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= len(LONG) - 1
    assert (client.text(model="r", prompt="Q:"), client.loads) == ("three", ["one", "two", "three"])
    assert "limits.n" in client.error(prompt="Q:", n=3)["message"]
    assert client.error(404, model="b", prompt="Q:")["code"] == "model_not_found"
    assert 'gateway_loaded{backend="scripted",model="c"} 1' in client.http.get("/metrics").text
    client.reload()
    assert (client.text(prompt="Q:"), client.text(model="b", prompt="Q:")) == ("one", "two")
    client.error(404, model="r", prompt="Q:")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"limits": {"n": 0}}, r"gateway.yaml, line \d+: limits.n"),
        ({"models": {"a": model("two", defaults={"logit_bias": {"99999": 1}}, lazy=3)}}, "lazy"),
        ({"models": {"a": model("one", defaults={"logit_bias": {"99999": 1}})}}, "99999"),
        ({"plugins": {"routing": {"routes": {"r": ["nobody"]}}}}, "no model 'nobody'"),
        ({"server": {"api_keys": [ADMIN | {"models": ["nobody"]}]}}, "no model 'nobody'"),
        ({"server": {}}, "no key left"),
        ({"models": {"a": model("one", defaults={"contrast_model": "b"})}}, "no other model"),
    ],
)
def test_a_file_with_an_error_changes_nothing(start, change, words):
    routing = {"routing": {"routes": {"r": ["a"]}}}
    client = start(models={"a": model("one")}, server={"api_keys": [ADMIN]}, plugins=routing)
    before, others = client.gateway.settings, {"limits": {"n": 1}, "plugins": {}}
    error = error_in(client.with_key("boss").reload(**others | change), 400)
    assert re.search(words, error["message"]), error
    assert client.gateway.settings is before
    assert client.texts(model="r", prompt="Q:", n=2) == ["one", "one"]


def test_what_needs_a_restart_is_named_each_time(start):
    client = start(models={"a": model("one")})
    for _ in range(2):
        changes = {
            "server": {"port": 1},
            "prompt_cache": {"disk": False},
            "plugins": {"speculation": False, "echo": False},
        }
        named = ["server.port", "prompt_cache.disk", "plugins.echo"]
        assert client.reload(**changes).json() == {
            "changed": [],
            "needs_restart": named,
            "failed": {},
        }
    assert client.text(prompt="Q:", echo=True) == "Q:one"


@pytest.mark.parametrize(("source", "later"), [("new", "new"), ("broken", LONG), (None, "other")])
def test_no_request_is_lost_as_a_model_changes_fails_to_or_goes(start, source, later):
    client = start(models={"a": model("slow"), "b": model("other")})
    models = ({"a": model(source)} if source else {}) | {"b": model("other")}
    first, before = client.gateway.models[0], client.gateway.settings
    with ThreadPoolExecutor() as threads:
        running = threads.submit(client.chunks, prompt="Q:", max_tokens=200)
        wait_until(lambda: any(it.tokens for it in first.leases))
        report = threads.submit(client.reload, models=models)
        wait_until(lambda: client.gateway.settings is not before)
        assert client.text(prompt="Q:", max_tokens=200) == later
    assert text_of(running.result()) == LONG
    failed = {"a": "The model 'a' cannot load: its file is cut short."}
    assert report.result().json()["failed"] == (failed if source == "broken" else {})
    assert first.state == ("loaded" if source else "unloaded")


def test_a_slow_failure_does_not_undo_the_reload_that_mends_it(start):
    client = start(models={"a": model("one")})
    with ThreadPoolExecutor() as threads:
        threads.submit(client.reload, models={"a": model("broken")})
        wait_until(lambda: "broken" in client.loads)
        assert client.reload(models={"a": model("two")}).json()["failed"] == {}
    assert client.text(prompt="Q:") == "two"


def test_a_model_goes_back_though_a_key_names_the_adapter_that_failed(start):
    client = start(models={"a": model("one")}, server={"api_keys": [ADMIN]}).with_key("boss")
    keys = {"api_keys": [ADMIN, {"key": "new", "models": ["tuned"]}]}
    report = client.reload(models={"a": model("one", adapters={"tuned": "x"})}, server=keys).json()
    assert (list(report["failed"]), client.text(prompt="Q:")) == (["a"], "one")
    client.with_key("new").error(403, model="a", prompt="Q:")


def test_keys_come_and_go_at_once_and_those_that_stay_keep_their_counts(start):
    client = start(models={"a": model("slow")})
    slow = {"key": "slow", "requests_per_minute": 1}
    client.reload(server={"api_keys": [ADMIN, slow, "gone"]})
    client.error(401, prompt="Q:")
    client.with_key("slow").text(prompt="Q:", max_tokens=1)
    error_in(client.with_key("gone").http.post("/admin/reload"), 403)
    with closing(Client(client.url).with_key("gone")) as other, ThreadPoolExecutor() as threads:
        running = threads.submit(other.frames, prompt="Q:", max_tokens=8000, ignore_eos=True)
        wait_until(lambda: any(it.tokens for it in client.gateway.models[0].leases))
        client.with_key("boss").reload(server={"api_keys": [slow, ADMIN]})
        assert "This key has been revoked." in running.result()[-1]
        other.error(401, prompt="Q:")
    client.with_key("slow").error(429, prompt="Q:")


@pytest.mark.slow
def test_sighup_reloads_in_mid_stream_and_reaches_an_isolated_model(tmp_path):
    def write(**defaults):
        own = {"source": "m", "backend": "slow", "isolate": True, "defaults": defaults}
        path.write_text(json.dumps({"models": {"m": own}, "plugins": SLOW_BACKEND}))

    path = tmp_path / "gateway.yaml"
    write(stop=["a", "b", "c"], max_tokens=2)
    with gateway_process(str(path)) as process, closing(Client(process.url)) as client:
        asked = {"prompt": "Q:", "max_tokens": 40, "ignore_eos": True, "stop": [], "stream": True}
        with client.http.stream("POST", "/v1/completions", json=asked) as response:
            next(lines := response.iter_lines())
            write()
            process.popen.send_signal(signal.SIGHUP)
            assert "data: [DONE]" in list(lines)
        wait_until(lambda: "Changed: models.m" in process.log.read_text())
        assert client.reply(prompt="Q:", ignore_eos=True)["usage"]["completion_tokens"] == 16
        path.write_text("models: [")
        process.popen.send_signal(signal.SIGHUP)
        wait_until(lambda: "was not reloaded" in process.log.read_text())
        assert process.log.read_text().count("runs in the process") == 1


@pytest.mark.slow
def test_closing_its_terminal_still_stops_it(tmp_path):
    config = {"models": {"m": {"source": "m", "backend": "slow"}}, "plugins": SLOW_BACKEND}
    (path := tmp_path / "gateway.yaml").write_text(json.dumps(config))
    window, terminal = os.openpty()
    with subprocess.Popen([*COMMAND, str(path), "--port", "0"], stderr=terminal) as server:
        os.close(terminal)
        try:
            with os.fdopen(window, "rb", buffering=0) as lines:
                next(line for line in lines if b"Serving at" in line)
            server.send_signal(signal.SIGHUP)
            server.wait(30)
        finally:
            server.kill()


def test_a_reload_notices_that_a_models_file_was_replaced(start, tmp_path):
    (path := tmp_path / "a.gguf").write_text("old")
    client = start(models={"a": model(str(path))})
    assert (client.reload().json()["changed"], len(client.loads)) == ([], 1)
    before = path.stat()
    path.write_text("new")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # As `cp -p` may leave it.
    assert (client.reload().json()["changed"], len(client.loads)) == (["models.a"], 2)


def test_a_request_of_many_prompts_outlasts_its_models_name(start):
    client = start(models={"a": model("slow")})
    question = {"type": "predicate", "instructions": "Is it?"}
    questions = [question | {"instructions": f"Is it {n}?"} for n in range(100)]
    with ThreadPoolExecutor() as threads:
        body = {"model": "a", "input": "Go", "questions": questions}
        decision = threads.submit(client.http.post, "/v1/decisions", json=body)
        body = {"model": "a", "prompt": list(map(str, range(100))), "max_tokens": 2}
        completion = threads.submit(client.post, body)
        old = client.gateway.models[0]
        wait_until(lambda: len({it.request_id for it in old.lifecycle.users()}) == 2)
        assert client.reload(models={"b": model("two")}).status_code == 200
        assert len(decision.result().raise_for_status().json()["answers"]) == 100
        assert len(completion.result().raise_for_status().json()["choices"]) == 100
    assert 'model="a"' not in client.http.get("/metrics").text


def test_a_reload_waits_for_the_load_that_an_earlier_one_began(start):
    client = start(models={"a": model("one")})
    with ThreadPoolExecutor() as threads:
        threads.submit(client.reload, models={"a": model("one"), "b": model("broken")})
        wait_until(lambda: "broken" in client.loads)
        client.http.post("/admin/reload").raise_for_status()
        assert client.gateway.models[1].state != "loading"


@pytest.mark.slow
def test_a_hangup_before_the_server_is_up_does_not_end_it(tmp_path):
    (plugin := tmp_path / "early.py").write_text(HANGS_UP)
    plugins = SLOW_BACKEND | {"early": {"path": str(plugin)}}
    config = {"models": {"m": {"source": "m", "backend": "slow"}}, "plugins": plugins}
    with serving_process(config) as client:
        wait_until(lambda: "Reloaded the configuration" in client.process.log.read_text())
