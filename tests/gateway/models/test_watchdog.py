"""A step that never ends, in the server's own process."""

import asyncio
import gc
import os
import re
import signal
import socket

import httpx
import pytest

from gateway import Backend, Logits, Stepper
from gateway.testing.scripted import TOKENIZER, babble
from tests.support import slow_backend
from tests.support.plugins import MISBEHAVING, SLOW_BACKEND, plugin
from tests.support.process import serving_process
from tests.support.server import COMPLETIONS, running, wait_until

GO = {"prompt": "Go", "max_tokens": 4}


def load_stepped(settings, _):
    async def read(tokens, count, scope):
        await asyncio.sleep(0)
        return [Logits(babble(tokens))]

    return Stepper(TOKENIZER, settings, 100, read)


STEPPED = plugin(gateway_backend=lambda: Backend("stepped", slow_backend.Options, load_stepped))


def config(backend="slow", *, server=(), **model):
    models = {"m": {"source": "m", "backend": backend, **model}}
    return {"models": models, "plugins": SLOW_BACKEND | MISBEHAVING, "server": dict(server)}


@pytest.fixture(autouse=True)
def _no_collection(monkeypatch):
    """A collection of the test process's large heap would pass for a hang."""
    monkeypatch.setattr("gateway.models.pool.return_memory", lambda: None)
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("backend", ["slow", "stepped"])
@pytest.mark.parametrize("fault", ["spin", "sleep"])
def test_a_hung_processor_fails_the_model_until_its_thread_returns(
    backend, fault, tmp_path, caplog
):
    os.mkfifo(pipe := tmp_path / "pipe")
    with running(config(backend, watchdog_seconds=0.5), {"stepped": STEPPED}) as client:
        [model] = client.gateway.models
        error = client.error(503, **GO, fault=fault, until=str(pipe))
        assert error["message"].startswith("The plugin 'misbehaving' has hung the model 'm'.")
        assert re.search(r'has hung.*misbehaving.py", line \d+, in apply', caplog.text, re.S)
        assert (model.state, client.http.get("/ready").status_code) == ("failed", 503)
        if fault == "sleep":
            assert client.error(503, **GO) == error
            assert client.http.post("/admin/models/m/unload").json()["state"] == "failed"
            pipe.write_text("")
        wait_until(lambda: client.post(GO).is_success)
        assert client.http.get("/ready").is_success


def test_a_model_that_is_busy_for_long_is_not_hung():
    with running(config(watchdog_seconds=0.5)) as client:
        assert len(client.text(prompt="Go", max_tokens=100)) == 100


def test_an_unload_does_not_wait_for_the_watchdog(monkeypatch):
    monkeypatch.setattr("gateway.models.pool.LEAVING_SECONDS", 0.1)
    with running(config(server={"drain_seconds": 0})) as client:
        with client.unread(**GO, fault="spin", stream=True) as connection:
            wait_until(lambda: connection.recv(4096, socket.MSG_PEEK).count(b"data:") == 2)
            assert client.http.post("/admin/models/m/unload").json()["state"] == "failed"
        wait_until(lambda: client.post(GO).is_success)


HASTY = """
import gateway.api.server

@gateway.hookimpl
def gateway_lifespan():
    gateway.api.server.EXIT_SECONDS = 1
"""


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "status"), [("sleep", 0), ("loop", 1)])
def test_sigterm_ends_a_hung_server_and_logs_where_it_was(fault, status, tmp_path):
    settings = config(server={"drain_seconds": 0})
    if fault == "loop":  # Only the last resort ends it, which usually comes much later.
        (path := tmp_path / "hasty.py").write_text(HASTY)
        settings["plugins"] = settings["plugins"] | {"hasty": {"path": str(path)}}
    with serving_process(settings) as client:
        with client.unread(**GO, fault=fault), pytest.raises(httpx.ReadTimeout):
            client.http.post(COMPLETIONS, json={"prompt": "Go", "max_tokens": 100}, timeout=0.5)
        client.process.popen.send_signal(signal.SIGTERM)
        assert client.process.popen.wait(60) == status
        assert "misbehaving.py" in client.process.log.read_text()


@pytest.mark.slow
def test_a_native_crash_logs_its_stack():
    with serving_process(config()) as client, client.unread(**GO, fault="crash"):
        assert client.process.popen.wait(60) == -signal.SIGSEGV
        assert re.search(r'misbehaving.py", line \d+ in apply', client.process.log.read_text())
