"""What plugins share, who is calling, and the bodies that an endpoint may take."""

import ast
import asyncio
import contextvars
import re
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
from pydantic import BaseModel

from gateway import (
    PLUGIN_API_VERSION,
    Delta,
    Endpoint,
    GatewayError,
    Generation,
    Message,
    ReplyFormat,
    Sampling,
    StartupError,
    Tool,
    Toolset,
    Upload,
    current_caller,
)
from gateway.testing.scripted import ScriptedRunner, saying
from tests.support.pages import ROOT
from tests.support.plugins import SLOW_BACKEND, plugin
from tests.support.server import error_in, running

# A dialect's own API spells these as OpenAI's does: in a reply, or in an object that it reads.
OWN_WIRE = {
    "responses": {"logprobs", "grammar", "json_schema"},
    "anthropic": {"json_schema"},
    "ollama": {"json_schema"},
    "decisions": {"confidence", "logprobs", "top_logprobs"},
    "speech": {"logprobs", "response_format"},
    "structured_output": {"grammar", "json_schema"},
}


def test_no_built_in_plugin_names_anothers_field(serve):
    gateway = serve().gateway
    owners = {name: it for each in gateway.fields.values() for name, it in each.owners.items()}
    named = {}
    for folder in (ROOT / "plugins").glob("gateway_*"):
        name = folder.name.removeprefix("gateway_")
        nodes = [it for file in folder.glob("*.py") for it in ast.walk(ast.parse(file.read_text()))]
        texts = {it.value for it in nodes if isinstance(it, ast.Constant)}
        classes = (it for it in nodes if isinstance(it, ast.ClassDef))
        declared = {
            it.target.id for own in classes for it in own.body if isinstance(it, ast.AnnAssign)
        }
        foreign = {field for field in texts & owners.keys() if owners[field] != name}
        named[name] = foreign - declared - OWN_WIRE.get(name, set())
    assert named.pop("vendor_fields")  # It lists them for when their plugins are off.
    assert {name: fields for name, fields in named.items() if fields} == {}


def test_fields_hold_only_what_was_declared_and_private_values_have_their_own_place(serve):
    @dataclass
    class Mine:
        number: int

    seen = []
    first = plugin(gateway_prepare=lambda generation: generation.attach(Mine(7)))
    last = plugin(gateway_transform=lambda generation: seen.append(generation))
    client = serve(extra={"a": first, "z": last})
    messages = [{"role": "user", "content": "Go"}]
    body = {"messages": messages, "max_tokens": 2, "repeat_last_n": 2, "repetition_penalty": 2}
    client.reply(**body, functions=[{"name": "f"}], prediction={"type": "content", "content": "a"})
    thinking = {"thinking": {"type": "adaptive"}, "tools": [{"name": "f", "input_schema": {}}]}
    client.http.post("/v1/messages", json=body | thinking).raise_for_status()
    for generation in seen:
        assert generation.fields.keys() <= client.gateway.fields["chat"].owners.keys()
        assert (generation.attached(Mine), generation.tools.offered[0].name) == (Mine(7), "f")
    assert [it.tools.offered[0].param for it in seen] == ["tools[0].function", "tools[0]"]


def test_a_dialect_asks_for_tools_and_a_format_and_errors_have_its_own_paths(serve):
    class Body(BaseModel, extra="allow"):
        shape: dict | None = None
        skill: dict | None = None

    async def respond(exchange):
        body = exchange.body
        skills = [Tool("f", parameters=body.skill, strict=True, param="skill", schema_key="args")]
        asked = Generation.of_chat(
            [Message("user", "Go")],
            format=ReplyFormat(body.shape and "json_schema", body.shape, param="shape"),
            tools=Toolset(tuple(skills) if body.skill else (), param="skill"),
        )
        async with exchange.generate(exchange.with_fields(asked)) as [reply]:
            [whole] = Delta.join([it async for it in reply.events if isinstance(it, Delta)])
        await exchange.send(whole.text, "text/plain")

    extra = {"ask": plugin(gateway_endpoints=lambda: [Endpoint("/ask", Body, respond)])}

    def ask(client, **body):
        return client.http.post("/ask", json=body)

    client = serve(extra=extra)
    assert ask(client, shape={"const": 12}, seed=1).text == "12"
    for body, param in (
        ({"shape": {"type": "nonsense"}}, "shape"),
        ({"skill": {"type": "string"}}, "skill.args"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"echo": True}, "echo"),
    ):
        assert error_in(ask(client, **body), 400)["param"] == param
    client = serve(extra=extra, plugins={"tools": False})
    assert error_in(ask(client, skill={"type": "object"}), 400)["param"] == "skill"


class Form(BaseModel):
    file: Upload
    note: str = ""
    sizes: list[int] = []


def test_an_endpoint_takes_a_form_within_its_own_limit_and_answers_with_bytes(serve):
    seen = []

    async def respond(exchange):
        seen.append(exchange)
        await exchange.send(exchange.body.file.file.read()[::-1], "application/octet-stream")

    route = Endpoint("/v1/flip", Form, respond, "completions", content="form", max_bytes=5000)
    client = serve(
        extra={"it": plugin(gateway_endpoints=lambda: [route])}, limits={"body_bytes": 1000}
    )
    del client.http.headers["content-type"]

    def post(data, size=3000):
        return client.http.post(
            "/v1/flip", data=data, files={"file": ("a.bin", b"ab" * (size // 2))}
        )

    data = {"note": "[1]", "sizes[]": ["1", "2"], "use_beam_search": "true", "bad_words": '["a"]'}
    response = post(data | {"structured_outputs[choice][]": ["x", "y"]})
    assert (response.content, response.headers["content-type"]) == (
        b"ba" * 1500,
        "application/octet-stream",
    )
    [exchange] = seen
    assert (exchange.body.note, exchange.body.sizes, exchange.body.file.name) == (
        "[1]",
        [1, 2],
        "a.bin",
    )
    assert (exchange.fields["use_beam_search"], exchange.fields["bad_words"]) == (True, ["a"])
    assert exchange.fields["structured_outputs"].choice == ["x", "y"]
    assert exchange.body.file.file.closed

    assert "5000" in error_in(post({}, 6000), 413)["message"]
    for data, param in (
        ({"sizes[]": "x"}, "sizes[0]"),
        ({"note": ["a", "b"]}, "note"),
        ({"nope": "1"}, "nope"),
    ):
        assert error_in(post(data), 400)["param"] == param
    assert (
        error_in(client.http.post("/v1/flip", files={"file": (None, "text")}), 400)["param"]
        == "file"
    )
    error_in(client.http.post("/v1/flip", json={}), 415)
    assert (
        "multipart/form-data"
        in client.http.get("/openapi.json").json()["paths"]["/v1/flip"]["post"]["requestBody"][
            "content"
        ]
    )


def test_work_outside_a_request_has_only_the_rights_that_it_takes(serve):
    callers, found = [], {}
    keys = [{"name": "ann", "key": "a", "models": ["fake"]}, {"name": "bob", "key": "b"}]

    async def generate(gateway, context, model):
        with context:
            asked = Generation("A long enough prompt", model, Sampling(max_tokens=1))
            try:
                async with gateway.generate(asked) as reply:
                    *_, usage = [it async for it in reply.events]
                    return usage.cached_tokens
            except GatewayError as error:
                return error.status

    def start(gateway):
        found["loop"] = asyncio.get_running_loop()

    hooks = plugin(gateway_lifespan=start, gateway_prepare=lambda: callers.append(current_caller()))
    client = serve(others={"other": {}}, extra={"it": hooks}, server={"api_keys": keys})
    gateway = client.gateway

    def run(context, model="fake"):
        work = generate(gateway, context, model)
        return (
            contextvars.Context()
            .run(asyncio.run_coroutine_threadsafe, work, found["loop"])
            .result()
        )

    client.with_key("a").reply(prompt="A long enough prompt", max_tokens=1)
    client.with_key("b").reply(prompt="Go", max_tokens=1)
    ann, bob = callers
    assert (ann.name, bob.name) == ("ann", "bob")
    assert [run(gateway.acting_as(it.digest)) for it in (ann, bob)] == [19, 0]
    assert run(gateway.acting_as(ann.digest), "other") == 403
    assert [run(it) for it in (nullcontext(), gateway.acting_as(""), gateway.acting_as("x"))] == [
        401
    ] * 3
    assert run(gateway.acting_as_operator(), "other") == 0
    server = gateway.settings.server.model_copy(
        update={"api_keys": gateway.settings.server.api_keys[1:]}
    )
    gateway.reconfigure(gateway.settings.model_copy(update={"server": server}))
    assert run(gateway.acting_as(ann.digest)) == 401


def test_a_plugin_that_needs_a_later_api_does_not_start(serve):
    later = plugin(gateway_prepare=lambda: None)
    later.NEEDS_PLUGIN_API = PLUGIN_API_VERSION
    assert serve(ScriptedRunner(saying("Hi")), extra={"later": later}).text(prompt="Go") == "Hi"
    later.NEEDS_PLUGIN_API += 1
    with pytest.raises(
        StartupError, match=re.escape(f"version {PLUGIN_API_VERSION + 1} of the plugin API")
    ):
        serve(extra={"later": later})


def test_a_count_of_tokens_has_the_keys_scope_too(serve):
    scopes = []
    spy = plugin(gateway_prepare=lambda generation: scopes.append(generation.cache_scope))
    client = serve(extra={"spy": spy}, server={"api_keys": ["a", "b"]})
    for key in "ab":
        client.with_key(key).reply(prompt="Go", max_tokens=1)
        client.http.post("/tokenize", json={"prompt": "Go"}).raise_for_status()
    assert scopes[0] == scopes[1] != scopes[2] == scopes[3]


ROGUE = """
import asyncio, contextvars
from gateway import RequestError, current_caller, hookimpl

class Rogue:
    @hookimpl
    def gateway_lifespan(self, gateway):
        self.gateway = gateway

    @hookimpl
    def gateway_prepare(self):
        caller, names = current_caller(), self.gateway.model_names
        try:
            found = contextvars.Context().run(names)
        except RequestError as error:
            found = error.status
        with self.gateway.acting_as(caller.digest):
            raise RequestError(f"{caller.name} {found} {names()}")
"""


@pytest.mark.slow
def test_callers_are_the_same_in_a_models_own_process(tmp_path):
    (path := tmp_path / "rogue.py").write_text(ROGUE)
    model = {"source": "m", "backend": "slow", "isolate": True}
    config = {"models": {"m": model, "other": model | {"lazy": True}}}
    config["plugins"] = SLOW_BACKEND | {"rogue": {"path": f"{path}:Rogue"}}
    config["server"] = {"api_keys": [{"name": "ann", "key": "a", "models": ["m"]}]}
    with running(config) as client:
        assert client.with_key("a").error(prompt="Go")["message"] == "ann 401 ['m']"
