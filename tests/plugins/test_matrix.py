"""Every decoding feature with every other, on every kind of engine, judged by transformers."""

import json
from functools import cache
from itertools import product
from typing import NamedTuple

import jsonschema
import pytest

from gateway.testing.scripted import END
from tests.support.engines import on_remote, on_tensorrt, serving
from tests.support.gguf_files import as_gguf
from tests.support.reference import Reference
from tests.support.schemas import record, response_format
from tests.support.server import float32

PROMPT, STOP, LONGEST = "Go on", "!", 26
SCHEMA = record(a={"enum": ["x", "yy", "z!z"]}, b={"type": "integer", "minimum": 1, "maximum": 99})
ENGINES = {
    "llama_cpp": ("llama", lambda folder: serving(float32(folder, "llama_cpp"))),
    "torch": ("llama", lambda folder: serving(float32(folder, "torch"))),
    "recurrent llama_cpp": ("mamba", lambda folder: serving({"source": str(as_gguf(folder))})),
    "recurrent torch": ("rwkv", lambda folder: serving(float32(folder, "torch"))),
    "tensorrt_llm": ("llama", on_tensorrt),
    "remote": ("llama", lambda folder: on_remote(float32(folder, "llama_cpp"))),
}


class Case(NamedTuple):
    beam_search: bool
    structured_output: bool
    stop: bool
    logprobs: bool
    echo: bool

    def __str__(self):
        return "+".join(name for name in self._fields if getattr(self, name)) or "plain"

    def request(self):
        # Printable bytes only, so that the text shows every token.
        bias = {token: -100 for token in range(259) if not 32 <= token < 127} | {END: 1, 33: 3}
        request = {"prompt": PROMPT, "n": 2, "seed": 3, "max_tokens": LONGEST, "logit_bias": bias}
        for name in self._fields:
            request |= FIELDS[name] if getattr(self, name) else {}
        return request


FIELDS = {
    "beam_search": {"use_beam_search": True},
    "structured_output": response_format(SCHEMA),
    "stop": {"stop": STOP},
    "logprobs": {"logprobs": 2},
    "echo": {"echo": True},
}
CASES = [Case(*flags) for flags in product((False, True), repeat=5)]


@pytest.fixture(scope="module", params=ENGINES)
def client(request, toy):
    architecture, start = ENGINES[request.param]
    with start(toy(architecture)) as client:
        client.reference = Reference(toy(architecture))
        yield client


def streamed(client, request):
    choices = {}
    for [part] in (chunk["choices"] for chunk in client.chunks(**request)):
        choice = choices.setdefault(part["index"], {"text": "", "logprobs": None})
        assert not choice.get("finish_reason")
        choice |= part | {"text": choice["text"] + part["text"], "logprobs": choice["logprobs"]}
        if part["logprobs"]:
            held = choice["logprobs"] or {}
            choice["logprobs"] = {k: held.get(k, []) + v for k, v in part["logprobs"].items()}
    return [choices[index] for index in sorted(choices)]


@cache
def bare_texts(client, case):
    return client.texts(**case.request())


def check(client, case, stream):
    request = case.request()
    choices = streamed(client, request) if stream else client.reply(**request)["choices"]
    texts = [choice["text"].removeprefix(PROMPT * case.echo) for choice in choices]
    assert [choice["text"] for choice in choices] == [PROMPT * case.echo + text for text in texts]
    # Reporting changes nothing of what is generated.
    assert texts == bare_texts(client, case._replace(logprobs=False, echo=False))
    assert len(texts) == 2
    for choice, text in zip(choices, texts, strict=True):
        assert not (case.stop and STOP in text)
        assert choice["finish_reason"] == "stop" or len(text) == LONGEST
        if case.structured_output and not (case.stop and text == '{"a": "z'):
            jsonschema.validate(json.loads(text), SCHEMA)
        assert bool(choice["logprobs"]) == case.logprobs
        if case.logprobs:
            check_logprobs(client.reference, case, choice)
    if case.beam_search:
        assert choices[0]["beam_score"] >= choices[1]["beam_score"]


def check_logprobs(reference, case, choice):
    names, found = choice["logprobs"]["tokens"], choice["logprobs"]["token_logprobs"]
    assert "".join(names) in [choice["text"] + end for end in ("", "<end>", STOP)]
    ids = [END if name == "<end>" else ord(name) for name in names]
    ids = ids if case.echo else [*PROMPT.encode(), *ids]
    assert found == pytest.approx([None, *reference.scores(ids)][-len(names) :], abs=0.01)
    if case.beam_search:
        generated = ids[len(PROMPT) :]
        bias = sum(case.request()["logit_bias"].get(token, 0) for token in generated)
        mean = (sum(found[-len(generated) :]) + bias) / len(generated)
        assert choice["beam_score"] == pytest.approx(mean, abs=1e-3)


def is_streamed(case):
    """Any four of the features then meet both whole and streamed."""
    return sum(case) % 2 == 1


@pytest.mark.parametrize("case", CASES, ids=str)
def test_features_combine(client, case):
    check(client, case, is_streamed(case))


@pytest.mark.parametrize("plugin", [name for name in FIELDS if name != "stop"])
def test_without_one_plugin_its_fields_are_refused_and_the_rest_works(toy, plugin):
    with serving(float32(toy(), "llama_cpp"), plugins={plugin: False}) as client:
        client.reference = Reference(toy())
        for case, stream in zip(CASES, map(is_streamed, CASES), strict=True):
            if getattr(case, plugin):
                assert client.error(**case.request(), stream=stream)["param"] in FIELDS[plugin]
            else:
                check(client, case, stream)
