"""Clients that do not send, or do not read."""

import json
import resource
import socket
from contextlib import ExitStack, suppress

import pytest

from gateway.testing import ScriptedRunner
from gateway.utils.flow import MOST_UNREAD
from tests.support.plugins import MISBEHAVING, SLOW_BACKEND
from tests.support.process import serving_process
from tests.support.server import RAW_HEAD, read_reply, text_of, wait_until, wait_until_still

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"
LONG = {"prompt": "Go", "fault": "pad", "seed": 1}


def connect(client):
    return socket.create_connection(("127.0.0.1", client.http.base_url.port), 20)


def connections(client):
    return len(client.server.server_state.connections)


@pytest.mark.parametrize(
    "opening",
    [b"", HEALTH + b"\r\n" + HEALTH, HEALTH + b"Content-Length: 99999\r\n\r\n"],
    ids=["first", "second", "body after the reply"],
)
@pytest.mark.parametrize("trickles", [False, True])
def test_a_connection_without_complete_headers_is_closed(serve, opening, trickles):
    client = serve(limits={"header_seconds": 0.2})
    with connect(client) as connection:
        connection.sendall(opening or HEALTH * trickles)
        wait_until(lambda: connections(client))

        def is_closed():
            with suppress(OSError):
                connection.sendall(b"a" * trickles)
            return not connections(client)

        wait_until(is_closed)


def test_a_connection_may_rest_between_requests_and_a_reply_may_take_long(serve):
    client = serve(ScriptedRunner(delay=0.01), limits={"header_seconds": 0.2})
    with client.unread(prompt="Go", max_tokens=1, keep_alive=True) as connection:
        read_reply(connection)
        assert len(client.text(prompt="Go", max_tokens=100)) == 100
        connection.sendall(HEALTH + b"\r\n")
        assert read_reply(connection) == b'{"status":"ok"}'


def test_headers_and_pipelines_have_a_limit(serve):
    client = serve()
    assert client.http.get("/health", headers={"a": "b" * 65_000}).is_success
    assert "limits.header_bytes" in client.http.get("/health", headers={"a": "b" * 65_536}).text
    chunked = HEALTH + b"Transfer-Encoding: chunked\r\n\r\n0\r\nA: "
    for start, more in ((HEALTH + b"A: ", b"b"), (chunked, b"b"), (b"", HEALTH + b"\r\n")):
        with connect(client) as connection, pytest.raises(ConnectionError):
            connection.sendall(start + more * (2**25 // len(more)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "sent", [b"", RAW_HEAD.replace(b"Host", b"Authorization: Bearer k\r\nHost") % 9]
)
def test_more_silent_connections_than_files_lock_nobody_out(sent):
    config = {"models": {"m": {"source": "m", "backend": "slow"}}, "plugins": SLOW_BACKEND}
    config |= {"server": {"api_keys": ["k"]}, "limits": {"header_seconds": 3600}}

    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    with serving_process(config, preexec_fn=few_files) as client, ExitStack() as stack:
        body = {"prompt": "Go", "max_tokens": 100, "stream": True}
        with client.with_key("k").http.stream("POST", "/v1/completions", json=body) as stream:
            for _ in range(400):
                stack.enter_context(connect(client)).sendall(sent)
            client.reply(prompt="Go")
            assert stream.read().endswith(b"[DONE]\n\n")
        assert "ulimit -n" in client.process.log.read_text()


@pytest.mark.parametrize("prompts", [1, 2])
@pytest.mark.slow
def test_generation_pauses_for_a_client_that_does_not_read_and_gives_way_to_others(serve, prompts):
    client = serve(ScriptedRunner(sequences=prompts), plugins=MISBEHAVING)
    body = LONG | {"prompt": ["Go"] * prompts, "max_tokens": 2500}
    with client.unread(**body, stream=True) as connection:
        wait_until(lambda: client.runner.batches)
        assert wait_until_still(lambda: len(client.runner.batches)) < 4 * MOST_UNREAD
        assert len(client.text(prompt="Another", max_tokens=3)) == 3
        frames = read_reply(connection).split(b"\n\n")
    chunks = [json.loads(frame[6:]) for frame in frames if frame.startswith(b"data: {")]
    assert text_of(chunks) == client.text(prompt="Go", seed=1, max_tokens=2500)


@pytest.mark.parametrize("stream", [False, True])
def test_the_time_limit_ends_a_reply_that_is_never_read(serve, stream, monkeypatch):
    monkeypatch.setattr("gateway.api.protocol.GRACE_SECONDS", 0)
    client = serve(limits={"request_seconds": 2}, plugins=MISBEHAVING)
    with client.unread(**LONG, max_tokens=8000 if stream else 400, stream=stream) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: not connections(client) and not client.server.server_state.tasks)
    assert client.gateway.models[0].load == 0


@pytest.mark.parametrize(
    ("tokens", "stream", "ending"),
    [(400, False, b"}}"), (500, True, b"[DONE]\n\n"), (8000, True, b'"shutting_down"}}\n\n')],
    ids=["whole", "finished stream", "paused stream"],
)
def test_an_unread_reply_does_not_keep_another_model_out(
    serve, monkeypatch, tokens, stream, ending
):
    monkeypatch.setattr("gateway.models.lifecycle.UNREAD_SECONDS", 0.5 if stream else 3600)
    monkeypatch.setattr("gateway.models.pool.return_memory", lambda: None)
    lazy = {"lazy": True}
    client = serve(
        model=lazy, others={"other": lazy}, server={"max_lazy_models": 1}, plugins=MISBEHAVING
    )
    with client.unread(**LONG, max_tokens=tokens, stream=stream) as connection:
        wait_until(lambda: client.runner.batches)
        wait_until_still(lambda: len(client.runner.batches))
        client.reply(prompt="Go", model="other")
        assert client.runner.closed
        assert read_reply(connection).endswith(ending)
