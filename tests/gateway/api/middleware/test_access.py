"""Keys, and what keeps other sites out where there are none."""

import json
import logging
import re
import socket
from contextlib import ExitStack

import pytest
from starlette.responses import PlainTextResponse

from gateway import StartupError
from gateway.testing.scripted import ScriptedBackend, ScriptedRunner
from gateway.testing.serving import make_gateway
from tests.support.engines import standing_in
from tests.support.plugins import plugin
from tests.support.server import (
    COMPLETIONS,
    error_in,
    float32,
    running,
    starting,
    wait_until,
)
from tests.support.upstream import USAGE, answering, chunk, mock_upstream

GO = {"prompt": "Go", "max_tokens": 1}
ENDLESS = {"prompt": "Go", "max_tokens": 8000}


def keyed(serve, *keys, **config):
    return serve(server={"api_keys": list(keys), **config.pop("server", {})}, **config)


def add_routes(app):
    app.get("/mine")(lambda: "mine")
    app.mount("/mounted", PlainTextResponse("mounted"))
    app.add_middleware(lambda app: lambda scope, *rest: answer_early(app, scope)(scope, *rest))


def answer_early(app, scope):
    return PlainTextResponse("early") if scope.get("path") == "/early" else app


def test_without_a_key_only_health_and_the_playgrounds_files_answer(serve):
    client = keyed(serve, "secret", extra={"mine": plugin(gateway_routes=add_routes)})
    routes = [(each.path, getattr(each, "methods", None)) for each in client.server.app.routes]
    opened = set()
    for path, methods in [*routes, ("/early", None), ("/playground/../v1/models", None)]:
        for method in {*(methods or ()), "GET", "POST", "OPTIONS"}:
            url = re.sub(r"{.*?}", "fake", path)
            if client.http.request(method, url, json={}).status_code != 401:
                assert method in ("GET", "HEAD")
                opened.add(path)
    assert {"/metrics", "/ready", "/mine", "/mounted", "/tokenize"} < dict(routes).keys() - opened
    assert {path for path in opened if not path.startswith("/playground/")} == {"/", "/health"}
    assert client.with_key("secret").http.get("/early").text == "early"


def test_a_key_sees_and_uses_only_its_models(serve):
    keys = {"key": "a", "models": ["other"]}, {"key": "b", "models": ["pool"]}
    routing = {"routing": {"routes": {"pool": ["fake", "other"]}}}
    client = keyed(serve, *keys, others={"other": {}}, model={"aliases": ["also"]}, plugins=routing)
    client.with_key("a")
    assert [each["id"] for each in client.http.get("/v1/models").json()["data"]] == ["other"]
    assert client.reply(**GO)["model"] == "other"
    assert client.error(404, model="none", **GO)["message"].endswith("has: other.")
    for name in ("fake", "also", "pool"):
        assert client.error(403, model=name, **GO)["code"] == "model_not_allowed"
        error_in(client.http.post("/tokenize", json={"model": name, "prompt": "a"}), 403)
    error_in(client.http.get("/v1/models/fake"), 403)
    assert client.with_key("b").reply(model="pool", **GO)["model"] == "fake"
    client.error(403, model="fake", **GO)


def test_requests_a_minute_are_counted_for_each_key(serve, monkeypatch):
    client = keyed(serve, {"key": "a", "requests_per_minute": 2}, "b").with_key("a")
    *_, refused = (client.post(GO) for _ in range(3))
    assert "requests_per_minute" in error_in(refused, 429)["message"]
    assert 50 < int(refused.headers["retry-after"]) <= 60
    client.with_key("b").reply(**GO)
    monkeypatch.setattr("gateway.api.middleware.auth.MINUTE", 0)
    client.with_key("a").reply(**GO)


def test_a_concurrent_place_is_freed_however_its_request_ends(serve):
    limited = {"key": "a", "concurrent_requests": 1}
    client = keyed(serve, limited, runner=ScriptedRunner(delay=0.002)).with_key("a")
    with client.http.stream("POST", COMPLETIONS, json=ENDLESS | {"stream": True}):
        refused = client.post(GO)
        assert "concurrent_requests" in error_in(refused, 429)["message"]
        assert refused.headers["retry-after"] == "1"
    wait_until(lambda: client.post(GO).is_success)
    for _ in range(10):
        client.error(prompt=[999])
        client.reply(**GO)


def test_managing_models_needs_an_admin(serve):
    client = keyed(serve, "user", {"key": "boss", "admin": True})
    for method, path in (("GET", ""), ("POST", "/fake/unload"), ("POST", "/fake/load")):
        error_in(client.with_key("user").http.request(method, f"/admin/models{path}"), 403)
        assert client.with_key("boss").http.request(method, f"/admin/models{path}").is_success


def cached(client, key, prompt="A secret plan", **fields):
    usage = client.with_key(key).reply(prompt=prompt, max_tokens=1, **fields)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("can_trim", [True, False])
def test_the_prefix_cache_is_shared_only_where_that_is_asked_for(serve, can_trim):
    client = keyed(serve, "a", "b", runner=ScriptedRunner(can_trim=can_trim, can_save=not can_trim))
    assert [cached(client, key) for key in "abab"] == [0, 0, 12, 12]
    assert [cached(client, key, cache_salt="s") for key in "aab"] == [0, 12, 0]
    client = keyed(serve, "a", "b", server={"share_cache": True})
    assert [cached(client, key) for key in "ab"] == [0, 12]


def test_keys_stay_apart_in_other_engines_caches(serve, toy):
    server = {"api_keys": ["a", "b"]}
    with running({"models": {"m": {"source": f"{serve().url}/v1"}}, "server": server}) as front:
        assert [cached(front, key) for key in "abb"] == [0, 0, 12]
    counted = chunk("", "stop") | {"usage": USAGE | {"prompt_tokens_details": {"cached_tokens": 2}}}
    with (
        mock_upstream(usual=answering(200, counted)) as upstream,
        running({"models": {"m": {"source": upstream.url}}, "server": server}) as front,
    ):
        assert cached(front, "a") == 0
    models = {"m": float32(toy(), "tensorrt_llm")}
    with standing_in(), running({"models": models, "server": server}) as client:
        first, second, third = (cached(client, key, "A secret plan" * 9) for key in "abb")
        assert first == second == 0 < third


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1"}, 200),
        ({"host": "[::1]:1", "origin": "http://[::1]:1"}, 200),
        ({"host": "gateway.example"}, 200),
        ({"origin": "https://friend.example"}, 200),
        ({"content-type": "Application/JSON; charset=utf-8"}, 200),
        ({"host": "other.example", "origin": "http://other.example"}, 403),
        ({"host": "localhost.other.example"}, 403),
        ({"host": "[nonsense"}, 403),
        ({"origin": "https://other.example"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
        ({"content-type": "text/plain"}, 415),
        ({"content-type": "application/x-www-form-urlencoded"}, 415),
        ({"content-type": ""}, 415),
    ],
)
def test_another_sites_page_cannot_drive_a_server_with_no_keys(open_server, headers, status):
    response = open_server.http.post(COMPLETIONS, content=json.dumps(GO), headers=headers)
    assert response.status_code == status
    allowed = response.headers.get("access-control-allow-origin")
    assert allowed == ("https://friend.example" if "friend" in str(headers) else None)


@pytest.fixture(scope="module")
def open_server():
    server = {"allowed_hosts": ["gateway.example"], "cors_origins": ["https://friend.example"]}
    config = {"models": {"m": {"source": "m", "backend": "scripted"}}, "server": server}
    with running(config, {"scripted": ScriptedBackend(m=ScriptedRunner())}) as client:
        yield client


def test_cors_is_off_unless_configured_and_a_preflight_needs_no_key(serve):
    asking = {"origin": "https://friend.example", "access-control-request-method": "POST"}
    asking["access-control-request-headers"] = "authorization"
    assert (
        "access-control-allow-origin"
        not in serve().http.options(COMPLETIONS, headers=asking).headers
    )
    client = keyed(serve, "a", server={"cors_origins": [asking["origin"]]})
    assert client.http.options(COMPLETIONS, headers=asking).status_code == 200


def test_beyond_loopback_with_no_key_it_warns_and_nobody_is_an_admin(caplog):
    """It is told that it is open to the network, and given a socket that is not."""
    config = {
        "models": {"m": {"source": "m", "backend": "scripted"}},
        "server": {"host": "0.0.0.0"},
    }
    with starting(
        make_gateway(config, {"scripted": ScriptedBackend(m=ScriptedRunner())})
    ) as client:
        error_in(client.http.post("/admin/models/m/unload"), 403)
    assert "NO API KEY IS SET" in caplog.text


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        (["same", "same"], "the same key"),
        (["line\n"], "printable ASCII"),
        ([{"key": "a", "models": ["n"]}], r"api_keys\[0\].models: there is no model 'n'"),
        ([{"key": "a", "admn": True}], "admn: unknown key"),
    ],
)
def test_a_wrong_key_stops_start_up(keys, problem):
    with pytest.raises(StartupError, match=problem):
        make_gateway({"models": {"m": {"source": "x"}}, "server": {"api_keys": keys}}, {})


@pytest.mark.parametrize(
    "server",
    [
        {"allowed_hosts": ["a.example:80"]},
        {"allowed_hosts": ["*"]},
        {"cors_origins": ["http://*.a"]},
    ],
)
def test_a_name_that_could_never_match_stops_start_up(server):
    with pytest.raises(StartupError, match=r"\[0\]: should be"):
        make_gateway({"models": {"m": {"source": "x"}}, "server": server}, {})


@pytest.mark.parametrize("log_prompts", [False, True])
def test_a_request_has_one_line_in_the_log_with_no_secret(serve, caplog, log_prompts):
    client = keyed(serve, {"key": "sk-right", "name": "ann"}, server={"log_prompts": log_prompts})
    caplog.set_level(logging.INFO, "gateway")
    caplog.clear()
    mine = {"x-request-id": "mine-1"}
    body = {"prompt": "private\nwords", "max_tokens": 2}
    assert client.with_key("sk-right").http.post(COMPLETIONS, json=body, headers=mine).is_success
    refused = client.with_key("sk-wrong").http.get(
        "/a%0Ab?sk-right", headers={"x-request-id": "a b"}
    )

    def lines():
        return [each.message for each in caplog.records if each.name == "gateway.requests"]

    wait_until(lambda: len(lines()) == 2)
    varying = r" seconds=\S+|(?<=_seconds)=\S+| prompts=.*\]"
    first, second = (re.sub(varying, "", line) for line in lines())
    assert first == (
        "request_id=mine-1 method=POST route=/v1/completions status=200 key=ann model=fake "
        "path=scripted/native prompt_tokens=13 completion_tokens=2 cached_tokens=0 "
        "queue_seconds first_token_seconds"
    )
    id = refused.headers["x-request-id"]
    assert second == f'request_id={id} method=GET route="/a\\nb" status=401 error=invalid_api_key'
    assert "sk-" not in caplog.text
    assert ("private\\nwords" in caplog.text) == ("private" in caplog.text) == log_prompts


@pytest.mark.parametrize(
    "headers",
    [
        {"x-forwarded-for": "203.0.113.9"},
        {"forwarded": "for=203.0.113.9"},
        {"x-real-ip": "127.0.0.1"},
        {"via": "1.1 proxy"},
        {"host": "gateway.example"},
        {"host": "203.0.113.1"},
    ],
)
def test_nobody_is_an_admin_through_a_proxy(serve, headers):
    client = serve(server={"allowed_hosts": ["gateway.example"]})
    for method, path in ("GET", ""), ("POST", "/fake/unload"), ("POST", "/fake/load"):
        error_in(client.http.request(method, f"/admin/models{path}", headers=headers), 403)
        assert client.http.request(method, f"/admin/models{path}").is_success
    assert client.http.post(COMPLETIONS, json={"prompt": "Go"}, headers=headers).is_success


def test_nor_through_nginx_with_no_settings(serve):
    with socket.create_connection(("127.0.0.1", serve().http.base_url.port)) as connection:
        connection.sendall(b"GET /admin/models HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 403"


def test_a_key_that_fills_the_queue_locks_no_other_out(serve):
    runner, keys = ScriptedRunner(delay=0.002, sequences=4), {"api_keys": ["a", "b"]}
    client = serve(runner, server=keys, model={"max_requests": 4})
    body = {"prompt": "Go", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with ExitStack() as streams:
        statuses = [
            streams.enter_context(
                client.with_key(key).http.stream("POST", COMPLETIONS, json=body)
            ).status_code
            for key in "aaaaabbba"
        ]
    assert statuses == [200, 200, 200, 200, 429, 200, 200, 429, 429]
