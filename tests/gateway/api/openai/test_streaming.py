"""Streams, and what happens when a client or a backend misbehaves."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import pytest

from gateway import hookimpl
from gateway.testing.scripted import ScriptedRunner, babble
from tests.support import agents, replies
from tests.support.server import (
    BACKENDS,
    RAW_HEAD,
    error_in,
    float32,
    running,
    text_of,
    user,
    wait_until,
)

PROMPTS = [{"prompt": "Go"}, {"prompt": ["Go", "On"]}, {"messages": user("Go")}]
ENDLESS = {"prompt": "Go", "max_tokens": 8000}


def connect(client, body, receive_buffer=None):
    """Sends a request on a bare socket, and reads nothing."""
    connection = socket.socket()
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", urlsplit(client.url).port))
    data = json.dumps(body).encode()
    connection.sendall(RAW_HEAD % len(data) + data)
    return connection


class Observer:
    """Also adds the kind of middleware that hides disconnects from other servers."""

    def __init__(self):
        self.started, self.ended = [], []

    @hookimpl
    def gateway_routes(self, app):
        app.middleware("http")(lambda request, call_next: call_next(request))

    @hookimpl
    def gateway_prepare(self, generation):
        self.started.append(generation.prompt)

    @hookimpl
    def gateway_finished(self, generation, outcome):
        self.ended.append((generation.prompt, outcome.usage, outcome.error))


@pytest.mark.parametrize("prompt", PROMPTS)
def test_a_stream_joins_to_the_whole_reply(fake, prompt):
    request = {**prompt, "n": 3, "seed": 1, "max_tokens": 30, "stop": ["ab", "q"]}
    chunks = fake.chunks(**request)
    texts = fake.texts(**request)
    assert [text_of(chunks, index) for index in range(len(texts))] == texts
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    for index, whole in enumerate(fake.reply(**request)["choices"]):
        *earlier, last = (choice["finish_reason"] for choice in choices if choice["index"] == index)
        assert (any(earlier), last) == (False, whole["finish_reason"])
    assert len({chunk["id"] for chunk in chunks}) == 1


def test_the_sdks_stream_helper_rebuilds_the_reply(fake):
    request = {"model": "fake", "messages": user("Go"), "n": 2, "seed": 1, "max_tokens": 9}
    with fake.sdk.chat.completions.stream(**request, logprobs=True) as stream:
        for _ in stream:
            pass
        rebuilt = stream.current_completion_snapshot.choices
    whole = fake.sdk.chat.completions.create(**request, logprobs=True).choices
    for streamed, choice in zip(rebuilt, whole, strict=True):
        assert (streamed.message.role, streamed.message.content) == (
            "assistant",
            choice.message.content,
        )
        assert streamed.logprobs.content == choice.logprobs.content


@pytest.mark.parametrize("prompt", PROMPTS)
def test_usage_comes_last_in_a_chunk_of_its_own_and_only_when_asked_for(fake, prompt):
    request = {**prompt, "max_tokens": 5, "temperature": 0}
    assert all(chunk["choices"] and "usage" not in chunk for chunk in fake.chunks(**request))
    *chunks, last = fake.chunks(**request, stream_options={"include_usage": True})
    assert all(chunk["choices"] and chunk["usage"] is None for chunk in chunks)
    assert last["choices"] == []
    assert last["usage"] == fake.reply(**request)["usage"]


def test_a_long_prefill_is_filled_with_keep_alives(serve):
    client = serve(ScriptedRunner(delay=0.05), server={"keep_alive_seconds": 0.02})
    assert client.frames(prompt="x" * 200, max_tokens=1)[:2] == [": keep-alive"] * 2
    stream = client.sdk.completions.create(model="fake", prompt="y" * 99, max_tokens=2, stream=True)
    assert [len(chunk.choices[0].text) for chunk in stream] == [1, 1, 0]


def failing_after(length):
    def script(tokens):
        if tokens[0] == ord("!") and len(tokens) > length:
            raise MemoryError("/a/private/path")
        return babble(tokens)

    return script


@pytest.mark.parametrize("prompt", ["!", ["Go", "!"]])
def test_a_failure_in_mid_stream_is_an_error_frame_and_harms_no_later_request(serve, prompt):
    client = serve(ScriptedRunner(failing_after(2)))
    request = {"model": "fake", "prompt": prompt, "max_tokens": 2000}
    *chunks, last = [
        replies.parse(frame[6:], replies.CompletionChunk) for frame in client.frames(**request)
    ]
    assert chunks
    assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)
    assert last["error"]["type"] == "server_error"
    assert "private" not in last["error"]["message"]
    with pytest.raises(openai.APIError, match="backend failed with MemoryError"):
        list(client.sdk.completions.create(**request, stream=True))
    assert client.error(500, **request) == last["error"]
    assert len(client.text(prompt="Go")) == 16


@pytest.mark.parametrize("error", [OSError, SystemExit])
def test_the_engine_recovers_from_a_failure_outside_a_batch(serve, error):
    class Unforkable(ScriptedRunner):
        def fork(self, source, target):
            raise error

    client = serve(Unforkable())
    assert error.__name__ in client.error(500, prompt="Go", n=2)["message"]
    assert len(client.text(prompt="On")) == 16


@pytest.mark.parametrize("middleware", [False, True])
@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"prompt": ["A", "B"], "logprobs": 1}])
def test_a_disconnect_stops_the_work_and_frees_its_place(serve, fields, middleware, caplog):
    runner = ScriptedRunner(delay=0.01, sequences=1)
    client = serve(runner, extra={"observer": Observer()} if middleware else {})
    with connect(client, ENDLESS | fields):
        wait_until(lambda: len(runner.batches) > 3)
    # With one sequence, this can run only once the other has gone.
    assert len(client.text(prompt="Next", max_tokens=2)) == 2
    assert runner.fed[-5:-1] == list(b"Next")
    assert len(runner.batches) < 100
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_disconnect_frees_a_real_models_only_sequence(toy, backend):
    observer = Observer()
    model = float32(toy(), backend, max_sequences=1)
    with running({"models": {"toy": model}}, {"observer": observer}) as client:
        with connect(client, ENDLESS | {"n": 128, "ignore_eos": True, "stream": True}) as endless:
            assert endless.recv(12) == b"HTTP/1.1 200"
        assert client.reply(prompt="Next", ignore_eos=True)["usage"]["completion_tokens"] == 16
        assert observer.ended[0] == ("Go", None, None)


def test_a_request_that_disconnects_in_the_queue_never_runs(serve):
    runner, observer = ScriptedRunner(delay=0.01, sequences=1), Observer()
    client = serve(runner, extra={"observer": observer})
    with connect(client, ENDLESS):
        wait_until(lambda: runner.batches)
        with connect(client, {"prompt": "###", "stream": True}) as queued:
            assert queued.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: observer.ended)
        assert observer.ended == [("###", None, None)]
    client.text(prompt="Next", max_tokens=1)
    assert ord("#") not in runner.fed


def test_a_full_queue_answers_429_and_counts_a_batch_as_one_request(serve):
    client = serve(ScriptedRunner(delay=0.002, sequences=1), model={"max_requests": 2})
    assert len(client.texts(prompt=["a"] * 5, max_tokens=1)) == 5
    streamed = ENDLESS | {"stream": True}
    with connect(client, streamed) as first, connect(client, streamed) as second:
        assert first.recv(12) == second.recv(12) == b"HTTP/1.1 200"
        response = client.http.post("/v1/completions", json=streamed)
        assert error_in(response, 429)["code"] == "queue_full"
        assert response.headers["retry-after"] == "1"
    wait_until(lambda: client.http.post("/v1/completions", json={"prompt": "a"}).is_success)


@pytest.mark.slow
def test_a_reader_that_has_stalled_holds_up_nobody(serve):
    observer = Observer()
    client = serve(ScriptedRunner(sequences=1), extra={"observer": observer})
    # Far more than the sockets can buffer.
    flood = {"prompt": "Go", "n": 128, "max_tokens": 80, "logprobs": 20, "stream": True}
    with connect(client, flood, receive_buffer=1024):
        wait_until(lambda: client.runner.batches)
        assert len(client.text(prompt="Next")) == 16
        assert len(client.runner.batches) < 128 * 79  # It was paused, and gave way.
        assert [prompt for prompt, _, _ in observer.ended if prompt == "Go"] == []


def test_the_server_answers_while_the_engine_is_stuck(serve):
    release = threading.Event()
    client = serve(ScriptedRunner(lambda tokens: release.wait() and babble(tokens)))
    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(client.text, prompt="Go")
        try:
            wait_until(lambda: client.runner.batches)
            assert client.http.get("/health").json() == {"status": "ok"}
        finally:
            release.set()
    assert len(stuck.result()) == 16


def test_a_server_that_stops_tells_the_requests_that_outlast_its_patience(serve):
    client = serve(ScriptedRunner(delay=0.01), server={"drain_seconds": 0.1})
    with ThreadPoolExecutor(2) as pool:
        frames, error = (
            pool.submit(client.frames, **ENDLESS),
            pool.submit(client.error, 503, **ENDLESS),
        )
        wait_until(lambda: any(len(batch) == 2 for batch in client.runner.batches))
        client.server.should_exit = True
    assert json.loads(frames.result()[-1][6:])["error"] == error.result()
    assert error.result()["code"] == "shutting_down"


def test_choices_open_in_order_although_the_first_is_held_back(serve):
    request = {"messages": user("Go"), "n": 4, "seed": 2, "max_tokens": 4}
    request["stop"] = [f"{letter}!" for letter in "abcdefghijklm"]
    client = serve()
    found = [each["message"]["content"] for each in agents.streamed(client, **request)["choices"]]
    assert found == client.texts(**request)
