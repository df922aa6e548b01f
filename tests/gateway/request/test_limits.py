import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from fastapi import Body, Request

from gateway.testing.scripted import PIECES, TOKENIZER, ScriptedBackend, ScriptedRunner, encode
from gateway_common.encoder_pool import LONG_TEXT, EncoderPool
from tests.support.agents import tool
from tests.support.plugins import plugin
from tests.support.server import CHAT, COMPLETIONS, error_in, running, user, wait_until

LIMITS = {"body_bytes": 2000, "prompt_embeds_bytes": 4000, "json_depth": 8, "batch_size": 4}
LIMITS |= {"stop_token_ids": 3, "logit_bias": 2, "json_values": 400}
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
        (
            "stop_token_ids",
            COMPLETIONS,
            lambda count: {"prompt": "a", "stop_token_ids": [1] * count},
        ),
        (
            "logit_bias",
            COMPLETIONS,
            lambda count: {"prompt": "Go", "logit_bias": dict.fromkeys(range(count), 1)},
        ),
        ("json_values", COMPLETIONS, lambda count: {"prompt": [1] * (count - 19)}),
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


@pytest.mark.parametrize(
    ("change", "limit"), [({"n": 500}, "n"), ({"stop": ["a"] * 65}, "stop_strings")]
)
def test_a_limit_holds_after_the_plugins_too(serve, change, limit):
    def raising(generation):
        return replace(generation, sampling=generation.sampling.model_copy(update=change))

    client = serve(extra={"greedy": plugin(gateway_prepare=raising)})
    error = client.error(prompt="Go")
    assert error["message"].startswith("The plugin 'greedy' took the request past a limit.")
    assert (f"limits.{limit} " in error["message"], client.runner.batches) == (True, [])


def test_a_batch_is_held_to_its_size_with_the_models_own_n(serve):
    client = serve(model={"defaults": {"n": 3}}, limits={"batch_size": 5})
    assert "limits.batch_size" in client.error(prompt=["a", "b"])["message"]


def test_far_past_a_limit_nothing_breaks(serve):
    client = serve()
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
    sizes = []

    def counting(text, *, control):
        sizes.append(len(text))
        return encode(text, control=control)

    # By its length alone, a text could fit if it were all this token.
    tokenizer = replace(TOKENIZER, encode=counting, pieces=[*PIECES[:-1], b"<think>".ljust(250)])
    client = serve(ScriptedRunner(tokenizer=tokenizer, context_length=4000, tokens=4000))
    for size, most in ((10**6 + 1, 0), (10**6 - 100, 2**16)):
        for prompt in ({"prompt": "a" * size}, {"messages": user("a" * size)}):
            sizes.clear()
            error = client.error(**prompt)
            assert error["code"] == "context_length_exceeded"
            assert "maximum context length is 4000 tokens" in error["message"]
            assert sum(sizes) <= most
    client = serve(ScriptedRunner(context_length=10_000, tokens=10_000, batch_tokens=10_000))
    client.reply(prompt="<think>" * 9999)
    client.reply(messages=user("<s>" * 2500), max_tokens=1)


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
