import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import Body, Request

from gateway.testing.scripted import ScriptedBackend, ScriptedRunner, encode
from gateway_common.encoder_pool import LONG_TEXT, EncoderPool
from tests.support.agents import tool
from tests.support.plugins import plugin
from tests.support.server import CHAT, COMPLETIONS, error_in, running, user, wait_until

LIMITS = {"body_bytes": 2000, "prompt_embeds_bytes": 4000, "json_depth": 8, "batch_size": 4}
LIMITS |= {"messages": 3, "n": 3, "stop_strings": 2, "stop_length": 5, "schema_bytes": 100}


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def schema(size):
    return {"type": "object", "title": "a" * (size - len('{"type":"object","title":""}'))}


def padded(size, **fields):
    body = {"prompt": "Go", "max_tokens": 1, **fields}
    return body | {"user": "a" * (size - len(json.dumps(body | {"user": ""})))}


def with_rows(size):
    head = '{"max_tokens": 1, "prompt_embeds": [[1, 1'
    return head + "]]}".rjust(size - len(head))


def add_route(app):
    @app.post("/mine")
    def mine(body: dict = Body()):  # noqa: B008
        return {}


@pytest.fixture(scope="module")
def client():
    config = {"models": {"m": {"source": "m", "backend": "scripted"}}, "limits": LIMITS}
    plugins = {
        "scripted": ScriptedBackend(m=ScriptedRunner()),
        "mine": plugin(gateway_routes=add_route),
    }
    with running(config, plugins) as client:
        yield client


@pytest.mark.parametrize(
    ("limit", "path", "make"),
    [
        ("body_bytes", COMPLETIONS, padded),
        ("body_bytes", "/mine", padded),
        ("prompt_embeds_bytes", COMPLETIONS, with_rows),
        ("json_depth", COMPLETIONS, lambda depth: {"prompt": "Go", "metadata": nested(depth - 1)}),
        ("batch_size", COMPLETIONS, lambda count: {"prompt": ["Go"] * count}),
        ("batch_size", COMPLETIONS, lambda count: {"prompt": [[1], [2]], "n": (count + 1) // 2}),
        ("messages", CHAT, lambda count: {"messages": user("Go") * count, "max_tokens": 1}),
        ("messages", "/tokenize", lambda count: {"messages": user("Go") * count}),
        ("n", COMPLETIONS, lambda count: {"prompt": "Go", "n": count}),
        ("n", "/generate", lambda count: {"prompt": "Go", "best_of": count, "max_tokens": 1}),
        ("stop_strings", COMPLETIONS, lambda count: {"prompt": "Go", "stop": ["1"] * count}),
        ("stop_length", COMPLETIONS, lambda size: {"prompt": "Go", "stop": "1" * size}),
        ("schema_bytes", COMPLETIONS, lambda size: {"prompt": "Go", "guided_json": schema(size)}),
        (
            "schema_bytes",
            CHAT,
            lambda size: {
                "messages": user("Go"),
                "tools": [tool("f", schema(size - 2))],
                "max_tokens": 1,
            },
        ),
    ],
)
def test_a_request_at_a_limit_passes_and_one_past_it_is_told_which(client, limit, path, make):
    bodies = (make(LIMITS[limit] + more) for more in (0, 1))
    at, past = (each if isinstance(each, str) else json.dumps(each) for each in bodies)
    assert client.http.post(path, content=at).status_code == 200
    for content in (past, iter([past[:5].encode(), past[5:].encode()])):
        error = error_in(
            client.http.post(path, content=content),
            413 if limit[0] in "bp" and "bytes" in limit else 400,
        )
        assert (error["code"], f"limits.{limit}" in error["message"]) == ("limit_exceeded", True)


def test_far_past_a_limit_nothing_breaks(client):
    deep = '{"prompt": "Go", "metadata": %s}' % ("[" * 900 + "]" * 900)
    assert "json_depth" in error_in(client.http.post(COMPLETIONS, content=deep), 400)["message"]
    assert answer_to_half_a_request(client, 10**12).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("rows", [None, [[1, 1]], "AAAA", [[]] * 500])
def test_naming_prompt_embeds_makes_no_room_for_anything_else(client, rows):
    assert "limits.body_bytes" in client.error(413, **padded(3000, prompt_embeds=rows))["message"]


def test_a_route_is_given_no_more_than_the_limit_of_a_body_that_is_refused(serve):
    seen = []

    def add_upload(app):
        @app.post("/upload")
        async def upload(request: Request):
            async for block in request.stream():
                seen.append(len(block))

    def blocks():
        for _ in range(20):
            yield b"a" * 500
            time.sleep(0.002)

    client = serve(extra={"upload": plugin(gateway_routes=add_upload)}, limits={"body_bytes": 1000})
    error_in(client.http.post("/upload", content=blocks()), 413)
    assert sum(seen) <= 1000


def test_a_route_without_embeddings_refuses_a_large_body_before_it_is_sent(client):
    assert answer_to_half_a_request(client, 3000, CHAT).startswith(b"HTTP/1.1 413")


def answer_to_half_a_request(client, length, path=COMPLETIONS):
    with socket.create_connection(("127.0.0.1", client.http.base_url.port), 20) as connection:
        connection.sendall(
            b"POST %b HTTP/1.1\r\nHost: localhost\r\n"
            b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n{"
            % (path.encode(), length)
        )
        return connection.recv(100)


def test_a_request_that_takes_too_long_is_ended_wherever_it_is(serve):
    client = serve(ScriptedRunner(delay=0.005), limits={"request_seconds": 0.1})
    assert "limits.request_seconds" in client.error(408, prompt="Go", max_tokens=8000)["message"]
    assert "limits.request_seconds" in client.frames(prompt="Go", max_tokens=8000)[-1]
    assert answer_to_half_a_request(client, 100).startswith(b"HTTP/1.1 408")
    wait_until(lambda: not client.gateway.models[0].generator.gauges()["running"])


def test_a_text_that_cannot_fit_is_not_tokenised(serve):
    client = serve(ScriptedRunner(context_length=100))
    for prompt in ({"prompt": "a" * 701}, {"messages": user("a" * 701)}):
        error = client.error(**prompt)
        assert error["code"] == "context_length_exceeded"
        assert " characters, " in error["message"]
    client.reply(prompt="<think>" * 99)
    client.reply(messages=user("<s>" * 25), max_tokens=1)


def test_a_long_text_does_not_keep_the_tokenizer_from_short_ones():
    begun, release = threading.Event(), threading.Event()

    def slow(text, *, control):
        begun.set()
        release.wait(20)
        return [len(text)]

    encoder = EncoderPool(encode, lambda: slow)
    with ThreadPoolExecutor() as pool:
        long = pool.submit(encoder, "a" * (LONG_TEXT + 1), control=False)
        begun.wait()
        assert (encoder("a", control=False), long.done()) == ([97], False)
        release.set()
    assert long.result() == [LONG_TEXT + 1]
