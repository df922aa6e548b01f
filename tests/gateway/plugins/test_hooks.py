"""Every hook, used as an outsider's plugin would use it."""

from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

import numpy as np
import pytest
from pydantic import BaseModel

from gateway import (
    Backend,
    Delta,
    Fit,
    Generator,
    LogitsProcessor,
    RequestError,
    Usage,
    hookimpl,
)
from gateway.testing.scripted import ScriptedBackend, ScriptedRunner
from tests.support.plugins import plugin
from tests.support.server import error_in, running


class Spell(LogitsProcessor):
    """Insists on some text, and then lets the model go on."""

    def __init__(self, text):
        self.rest = list(text.encode())

    def apply(self, logits, branch):
        if self.rest:
            logits[np.arange(len(logits)) != self.rest[0]] = -np.inf

    def advance(self, token):
        self.rest = self.rest[1:]

    def forced(self):
        return self.rest


class Spelling:
    class Settings(BaseModel):
        longest: int = 99

    class Fields(BaseModel):
        spell: str = ""

    def __init__(self, settings):
        self.longest = settings.longest

    @hookimpl
    def gateway_request_fields(self):
        return self.Fields

    @hookimpl
    async def gateway_logits_processor(self, generation):
        text = generation.fields.get("spell", "")
        if len(text) > self.longest:
            raise RequestError("spell: too long.", param="spell")
        return Spell(text) if text else None


def test_a_plugin_has_its_own_field_section_and_processor(serve):
    client = serve(extra={"spelling": Spelling}, plugins={"spelling": {"longest": 5}})
    texts = client.texts(prompt="Go", spell="HELLO", n=3, seed=1)
    assert {text[:5] for text in texts} == {"HELLO"}
    assert len(set(texts)) == 3
    assert client.error(prompt="Go", spell="TOO LONG", stream=True)["param"] == "spell"
    assert client.error(prompt="Go", spell=5)["param"] == "spell"


def test_forced_tokens_take_one_pass_and_change_neither_logprobs_nor_later_draws(serve):
    request = {"prompt": "Go", "spell": "HELLO", "seed": 1, "max_tokens": 8, "logprobs": 1}
    jumping, stepping = (
        serve(extra={"spelling": Spelling}, model={"jump_forward": on}) for on in (True, False)
    )
    jumped = jumping.choice(**request)
    assert jumped == stepping.choice(**request)
    assert (len(jumping.runner.batches), len(stepping.runner.batches)) == (3, 8)
    assert jumped["logprobs"]["token_logprobs"][0] < -40


def appending(letter, **order):
    async def transform(events):
        async for event in events:
            yield replace(event, text=event.text + letter) if isinstance(event, Delta) else event

    return type("Plugin", (), {"gateway_transform": hookimpl(**order)(lambda self: transform)})


def test_plugins_run_in_alphabetical_order_unless_they_ask_to_be_first_or_last(serve):
    extra = {"c": appending("C"), "a": appending("A", trylast=True), "b": appending("B")}
    extra["z"] = appending("Z", tryfirst=True)
    assert serve(extra=extra).text(prompt="Go", max_tokens=0) == "ZBCA"


def test_a_plugin_chooses_the_model_and_adapts_the_request():
    router = plugin(
        gateway_choose_model=lambda generation, models: (
            models[1:] if generation.model == "any" else None
        ),
        gateway_prepare=lambda generation, model: replace(generation, prompt=model.name),
    )
    runners = {"a": ScriptedRunner(), "b": ScriptedRunner()}
    models = {name: {"source": name, "backend": "scripted"} for name in runners}
    with running(
        {"models": models}, {"scripted": ScriptedBackend(**runners), "r": router}
    ) as client:
        assert client.reply(model="any", prompt="Go", max_tokens=1)["model"] == "b"
        assert client.reply(prompt="Go", max_tokens=1)["model"] == "a"
    assert runners["b"].fed == list(b"b")


def test_lifespans_routes_and_observers():
    log = []

    class Watcher:
        @hookimpl
        @asynccontextmanager
        async def gateway_lifespan(self, gateway):
            log.append(f"serving {len(gateway.models)}")
            yield
            log.append("stopping")

        @hookimpl
        @contextmanager
        def gateway_model_lifespan(self, model):
            log.append(f"loaded {model.name}, {len(model.tokenizer.pieces)} tokens")
            yield
            log.append("unloading")

        @hookimpl
        def gateway_routes(self, app):
            @app.get("/double")
            def double(number: int):
                return 2 * number

        @hookimpl
        def gateway_finished(self, outcome):
            log.append(outcome.usage or outcome.error.param)

    plugins = {"scripted": ScriptedBackend(a=ScriptedRunner()), "watcher": Watcher}
    plugins["broken"] = plugin(gateway_finished=lambda: 1 / 0)
    with running({"models": {"a": {"source": "a", "backend": "scripted"}}}, plugins) as client:
        assert client.http.get("/double?number=4").json() == 8
        assert error_in(client.http.get("/double?number=x"), 400)["param"] == "number"
        client.reply(prompt="Go")
        client.error(prompt=[999])
    assert log == [
        "serving 1",
        "loaded a, 259 tokens",
        Usage(2, 16, 0),
        "prompt",
        "unloading",
        "stopping",
    ]


def test_a_backend_may_schedule_for_itself():
    class Parrot(Generator):
        @asynccontextmanager
        async def generate(self, generation, decoding):
            async def events():
                yield Delta(0, generation.prompt.upper(), finish_reason="stop")
                yield Usage(1, 1)

            yield events()

        def close(self):
            pass

    class Options(BaseModel):
        pass

    backend = Backend("parrot", Options, lambda *_: Parrot(), lambda _: Fit(1, "it is a URL"))
    config = {"models": {"polly": {"source": "parrot://"}}}
    with running(config, {"parrot": plugin(gateway_backend=lambda: backend)}) as client:
        assert client.text(prompt="hello") == "HELLO"


def fail(*_):
    raise ZeroDivisionError


def panic(*_):
    raise BaseException


async def failing_transform(events):
    async for _ in events:
        yield fail()


def searching(steps, width=1):
    def run(self, root, logits, emit):
        yield steps(root, emit)

    return type("Search", (), {"width": width, "run": run})()


def processor(method, function=fail):
    return type("Processor", (LogitsProcessor,), {method: function})()


def filling(value):
    return processor("apply", lambda self, logits, branch: logits.fill(value))


@pytest.mark.parametrize(
    ("hook", "answer"),
    [
        ("gateway_choose_model", fail),
        ("gateway_prepare", fail),
        ("gateway_transform", lambda: failing_transform),
        *[
            ("gateway_logits_processor", lambda method=method: processor(method))
            for method in ("apply", "advance", "forced", "fork")
        ],
        ("gateway_search", lambda: searching(fail)),
        ("gateway_search", lambda: searching(panic)),
        ("gateway_search", lambda: searching(lambda root, _: [])),
        ("gateway_search", lambda: searching(lambda root, _: [root.fork() for _ in range(99)])),
        ("gateway_search", lambda: searching(lambda root, _: ["no branch"])),
        ("gateway_search", lambda: searching(lambda root, _: [root])),
        ("gateway_search", lambda: searching(lambda root, emit: emit(Delta(0)) or [root])),
        ("gateway_search", lambda: searching(lambda root, emit: emit(Delta(1)))),
        ("gateway_logits_processor", lambda: filling(np.nan)),
        ("gateway_logits_processor", lambda: processor("forced", lambda self: [9999])),
        ("gateway_logits_processor", lambda: processor("forced", lambda self: [1.5])),
    ],
)
def test_a_faulty_plugin_fails_its_own_request_by_name_and_no_other(serve, hook, answer):
    faulty = plugin(**{hook: lambda generation: answer() if generation.prompt == "!" else None})
    client = serve(ScriptedRunner(delay=0.002), extra={"faulty": faulty})
    bystander = {"prompt": "Go", "max_tokens": 60, "stream": True}
    with client.http.stream("POST", "/v1/completions", json=bystander) as stream:
        assert "The plugin 'faulty' " in client.error(500, prompt="!")["message"]
        assert stream.read().endswith(b"[DONE]\n\n")


def test_a_search_cannot_step_a_branch_of_another_request(serve):
    roots = []

    def run(self, root, logits, emit):
        roots.append(root)
        yield [roots[0]]
        emit(Delta(0, finish_reason="stop"))

    search = type("Search", (), {"width": 1, "run": run})
    client = serve(extra={"mixing": plugin(gateway_search=lambda: search())})
    client.reply(prompt="One")
    assert "The plugin 'mixing' " in client.error(500, prompt="Two")["message"]


def test_a_processor_that_leaves_no_token_is_named(serve):
    client = serve(extra={"strict": plugin(gateway_logits_processor=lambda: filling(-np.inf))})
    assert "The plugin 'strict' forbids every token" in client.error(prompt="Go")["message"]
