"""Keys, limits, cancellation and metrics hold on every route that the server describes."""

import json
import re
import socket

import httpx
import pytest
from pydantic import BaseModel

from gateway import Endpoint, StartupError
from gateway.testing import ScriptedRunner
from tests.support.plugins import plugin
from tests.support.recordings import wav
from tests.support.server import RAW_HEAD, user, wait_until

MESSAGES = {"messages": user("Go")}
GENERATING = {
    "/v1/chat/completions": MESSAGES,
    "/v1/completions": {"prompt": "Go", "max_tokens": -1},
    "/v1/responses": {"input": "Go"},
    "/v1/messages": MESSAGES | {"max_tokens": 8000},
    "/api/chat": MESSAGES,
    "/api/generate": {"prompt": "Go"},
    "/generate": {"prompt": "Go", "max_tokens": 8000},
    "/chat": {"prompt": "Go", "max_tokens": 8000},
}
# The other routes that take a model's name.
READING = {
    "/v1/responses/input_tokens": {"input": "Go"},
    "/v1/messages/count_tokens": MESSAGES,
    "/v1/embeddings": {"input": "Go"},
    "/api/embed": {"input": "Go"},
    "/api/embeddings": {"prompt": "Go"},
    "/api/show": {},
    "/api/pull": {},
    "/v1/decisions": {"input": "Go", "questions": [{"type": "predicate", "instructions": "A?"}]},
    "/v1/watermark/detect": {"text": "Go"},
    "/infill": {"input_prefix": "a", "input_suffix": "b"},
    "/v1/rerank": {"query": "a", "documents": ["b"]},
    "/v2/rerank": {"query": "a", "documents": ["b"]},
    "/tokenize": {"prompt": "Go"},
    "/detokenize": {"tokens": [1]},
}
FORMS = ["/v1/audio/transcriptions", "/v1/audio/translations"]


def operations(client):
    for path, methods in client.server.app.openapi()["paths"].items():
        yield from ((method, path, operation) for method, operation in methods.items())


def message_in(response, status):
    """It must be in the shape of the route's dialect."""
    assert response.status_code == status, (response.url, response.text)
    path, body = response.url.path, response.json()
    if path.startswith("/api/"):
        assert isinstance(body["error"], str)
        return body["error"]
    assert body.get("type") == ("error" if path.startswith("/v1/messages") else None)
    assert ("param" in body["error"]) != ("type" in body)
    return body["error"]["message"]


def test_keys_limits_and_metrics(serve):
    keys = [
        "all",
        {"key": "other", "models": ["other"]},
        {"key": "spent", "requests_per_minute": 1},
    ]
    limits = {
        "limits": {"body_bytes": 500},
        "plugins": {"speech": {"max_bytes": 5000}, "batches": {"file_bytes": 5000}},
    }
    client = serve(others={"other": {}}, server={"api_keys": keys}, **limits)

    def ask(key, body=None, file=None):
        url = re.sub(r"\{\w+\}", "fake", path)
        if file is not None:
            options = {"data": body, "files": {"file": file}, "headers": {"x-api-key": key}}
            return httpx.post(client.url + url, **options)
        return client.http.request(method, url, json=body or {}, headers={"x-api-key": key})

    client.http.get("/ready", headers={"x-api-key": "spent"})
    with_models, paths = set(), set()
    for method, path, operation in operations(client):
        if path == "/health":
            continue
        assert "API key" in message_in(ask("wrong"), 401)
        assert "requests_per_minute" in message_in(ask("spent"), 429)
        if path == "/v1/files" and method == "post":
            assert "5000" in message_in(ask("all", {}, bytes(5000)), 413)
        elif path == "/v1/messages/batches" and method == "post":
            assert "requests" in message_in(
                ask("all", {"a": "b" * 500}), 400
            )  # It has its own limit.
        elif path in FORMS:
            assert "5000" in message_in(ask("all", {}, bytes(5000)), 413)
            assert "may not use" in message_in(ask("other", {"model": "fake"}, wav([0] * 99)), 403)
        elif content := operation.get("requestBody", {}).get("content"):
            assert "body_bytes" in message_in(ask("all", {"a": "b" * 500}), 413)
            if "model" in content["application/json"]["schema"]["properties"]:
                body = (GENERATING | READING)[path] | {"model": "fake"}
                assert "may not use" in message_in(ask("other", body), 403)
                with_models.add(path)
        elif method != "post":
            ask("all")
        else:
            continue
        paths.add(path)
    assert with_models == {*GENERATING, *READING}
    assert not client.runner.batches
    metrics = client.with_key("all").http.get("/metrics").text
    assert paths <= set(re.findall(r'route="(.*?)"', metrics.replace(":path", "")))


@pytest.mark.parametrize("path", GENERATING)
def test_a_disconnect_cancels_and_the_time_limit_ends_a_request(serve, path):
    outcomes = []
    observer = plugin(gateway_finished=lambda outcome: outcomes.append(outcome))
    client = serve(ScriptedRunner(delay=0.005), extra={"observer": observer})
    for stream in True, False:
        fed, content = len(client.runner.batches), json.dumps(GENERATING[path] | {"stream": stream})
        with socket.create_connection(("127.0.0.1", client.http.base_url.port)) as connection:
            head = RAW_HEAD.replace(b"/v1/completions", path.encode()) % len(content)
            connection.sendall(head + content.encode())
            wait_until(lambda fed=fed: len(client.runner.batches) > fed + 3)
        wait_until(lambda: outcomes)
        assert not outcomes.pop().is_complete

    client = serve(ScriptedRunner(delay=0.005), limits={"request_seconds": 0.1})
    response = client.http.post(path, json=GENERATING[path] | {"stream": False})
    assert "request_seconds" in message_in(response, 408)


def test_a_base_url_may_lack_v1(serve):
    client = serve(server={"api_keys": ["a"]})
    assert client.http.post("/messages", json={}).json()["error"]["type"] == "authentication_error"
    sdk = client.sdk.with_options(base_url=client.url, api_key="a")
    assert sdk.models.retrieve("fake").max_model_len == 8192
    assert sdk.chat.completions.create(model="fake", max_tokens=1, **MESSAGES).choices
    response = sdk.responses.create(model="fake", input="Go", max_output_tokens=1)
    assert sdk.responses.retrieve(response.id) == response
    assert message_in(client.with_key("a").http.get("/absent"), 404) == "Not Found: GET /absent"


def test_a_route_that_a_built_in_has_stops_start_up_until_that_is_off(serve):
    class Body(BaseModel):
        pass

    own = [Endpoint("/api/tags", Body, lambda exchange: exchange.send("mine"), method="GET")]
    for mine in (
        plugin(gateway_endpoints=lambda: own),
        plugin(gateway_routes=lambda app: app.get("/api/tags")(lambda: "mine")),
    ):
        with pytest.raises(StartupError, match=r"/api/tags.*turn a plugin off"):
            serve(extra={"mine": mine})
        client = serve(extra={"mine": mine}, plugins={"ollama": False})
        assert client.http.get("/api/tags").json() == "mine"
