"""A dialect and a decoder that use only the documented API, tested over a socket."""

import json
import zlib
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
from pydantic import BaseModel

from gateway import Backend, hookimpl
from gateway.testing import ScriptedRunner, babble, saying, serve

HERE = Path(__file__).parent
PLUGINS = {"talk": {"path": f"{HERE}/dialect.py"}, "average": {"path": f"{HERE}/decoder.py"}}

TEMPLATE = (
    "{% for tool in tools or [] %}(offer {{ tool | tojson }}){% endfor %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.tool_call_id %}(for {{ m.tool_call_id }}){% endif %}{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}"
    "<function={{ call.function.name }}>{{ call.function.arguments | tojson }}</function>"
    "{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
DEFAULTS = {
    "reasoning_markers": ["<think>", "</think>"],
    "tool_format": {
        "trigger": "<function=",
        "call": "<function={name}>{arguments}</function>",
        "separator": "",
    },
}
SPEECH = (
    "<think>Two cities.</think>Un café?"
    '<function=weather>{"city": "Oslo"}</function><function=weather>{"city": "Rome"}</function>'
)
CALLS = [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "about": "Looks outside.", "takes": CITY}
HELLO = {"speaker": "human", "text": "Hello"}

LETTERS = np.arange(ord("a"), ord("z") + 1)
PROMPT = "Once"


class NoOptions(BaseModel):
    pass


@contextmanager
def serving(scripts, **settings):
    """Serves a model for each script. The first is the default."""

    class Scripts:
        @hookimpl
        def gateway_backend(self):
            return Backend(
                "scripts", NoOptions, load=lambda model, _: ScriptedRunner(scripts[model.source])
            )

    models = {name: {"source": name, "backend": "scripts", **settings} for name in scripts}
    config = {"plugins": PLUGINS, "models": models}
    with (
        serve(ScriptedRunner(babble), plugins={"scripts": Scripts}, config=config) as url,
        httpx.Client(base_url=url.removesuffix("/v1"), trust_env=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def contexts():
    return []


@pytest.fixture(scope="module")
def talk(contexts):
    speak = saying(SPEECH)

    def script(ids):
        contexts.append(list(ids))
        return speak(ids)

    with serving({"main": script}, chat_template=TEMPLATE, defaults=DEFAULTS) as client:
        yield lambda **body: client.post(
            "/talk", json={"turns": [HELLO], "tools": [WEATHER]} | body
        )


def calls_in(reply):
    return [(call["tool"], call["arguments"]) for call in reply["calls"]]


def test_a_reply_has_thinking_text_and_whole_calls(talk):
    reply = talk().json()
    assert (reply["thinking"], reply["text"]) == ("Two cities.", "Un café?")
    assert calls_in(reply) == CALLS
    assert len({call["ref"] for call in reply["calls"]}) == 2
    assert reply["ended"] == "tool_calls"


def test_a_live_reply_comes_in_lines(talk):
    response = talk(live=True)
    assert "ndjson" in response.headers["content-type"]
    *pieces, last = map(json.loads, response.text.splitlines())
    assert len(pieces) > 2
    assert "".join(piece["thinking"] for piece in pieces) == "Two cities."
    assert "".join(piece["text"] for piece in pieces) == "Un café?"
    assert calls_in(last) == CALLS


def test_a_call_that_is_cut_short_is_left_out(talk):
    reply = talk(limit=SPEECH.index("Rome")).json()
    assert calls_in(reply) == CALLS[:1]
    assert reply["ended"] == "length"


def test_the_history_and_the_tools_reach_the_model(talk, contexts):
    call = {"ref": "r1", "tool": "weather", "arguments": {"city": "Bern"}}
    turns = [
        HELLO,
        {"speaker": "bot", "thinking": "Check.", "text": "Wait.", "calls": [call]},
        {"speaker": "tool", "result_of": "r1", "text": "Snow"},
    ]
    assert talk(turns=turns, limit=1).status_code == 200
    pieces = ScriptedRunner(babble).tokenizer.pieces
    prompt = b"".join(pieces[id] for id in contexts[-1]).decode()
    assert "Looks outside." in prompt
    assert prompt.endswith(
        "[user]Hello<end>[assistant]<think>Check.</think>Wait."
        '<function=weather>{"city": "Bern"}</function><end>[tool](for r1)Snow<end>[assistant]'
    )


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(
    ("body", "status", "where"),
    [
        ({"turns": []}, 400, "turns"),
        ({"turns": [{"speaker": "cat"}]}, 400, "turns[0].speaker"),
        ({"turns": [HELLO | {"text": "x" * 9000}]}, 400, "turns"),
        ({"tools": [WEATHER, WEATHER]}, 400, "tools[1].name"),
        ({"tools": [WEATHER | {"takes": {"type": "string"}}]}, 400, "tools[0].takes"),
        ({"limit": -5}, 400, "limit"),
        ({"model": "nobody"}, 404, "model"),
    ],
)
def test_errors_use_the_dialects_shape_and_names(talk, body, status, where, live):
    response = talk(**body, live=live)
    assert response.status_code == status
    [(key, trouble)] = response.json().items()
    assert (key, trouble["where"]) == ("trouble", where)
    assert trouble["why"]
    assert not any(name in trouble["why"] for name in ("messages", "function", "max_tokens"))


def scores(salt, ids):
    """Each letter's logit, which depends on the whole context."""
    seed = zlib.crc32(repr((salt, [int(id) for id in ids])).encode())
    return np.random.default_rng(seed).normal(size=len(LETTERS))


def scoring(salt):
    def script(ids):
        row = np.full_like(babble(ids), -100)
        row[LETTERS] = scores(salt, ids)
        return row

    return script


def greedy(*salts, bias=0):
    ids = list(PROMPT.encode())
    for _ in range(12):
        mean = np.mean([scores(salt, ids) for salt in salts], axis=0)
        ids.append(int(LETTERS[np.argmax(mean + bias)]))
    return bytes(ids[len(PROMPT) :]).decode()


@pytest.fixture(scope="module")
def pair():
    # This template makes a chat's prompt the same as a completion's.
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    with serving({"one": scoring(1), "two": scoring(2)}, chat_template=template) as client:
        yield client


def complete(client, **fields):
    body = {"model": "one", "prompt": PROMPT, "temperature": 0, "max_tokens": 12} | fields
    response = client.post("/v1/completions", json=body)
    assert response.status_code == 200, response.text
    return [choice["text"] for choice in response.json()["choices"]]


def test_each_model_is_unchanged_without_the_field(pair):
    assert complete(pair) == complete(pair, average_with=False) == [greedy(1)]
    assert complete(pair, model="two") == [greedy(2)]


def test_the_reply_follows_the_mean(pair):
    assert greedy(1, 2) not in (greedy(1), greedy(2))
    assert complete(pair, average_with="two") == [greedy(1, 2)]
    assert complete(pair, model="two", average_with="one") == [greedy(1, 2)]


def test_every_choice_follows_the_mean(pair):
    assert complete(pair, average_with="two", n=3, temperature=1, top_k=1) == [greedy(1, 2)] * 3


def test_a_bias_applies_in_full_to_the_mean(pair):
    bias = np.where(np.isin(LETTERS, list(b"aeiou")), 0.8, 0)
    expected = greedy(1, 2, bias=bias)
    assert expected != greedy(1, 2, bias=bias / 2)  # What a sum, or an earlier bias, would give.
    logit_bias = {str(id): 0.8 for id in b"aeiou"}
    assert complete(pair, average_with="two", logit_bias=logit_bias) == [expected]


def test_the_dialect_takes_the_decoders_field(pair):
    turns = [{"speaker": "human", "text": PROMPT}]
    body = {"turns": turns, "limit": 12, "temperature": 0, "average_with": "two"}
    assert pair.post("/talk", json=body).json()["text"] == greedy(1, 2)


@pytest.mark.parametrize("name", ["nobody", "one", True])
def test_only_another_models_name_is_accepted(pair, name):
    body = {"model": "one", "prompt": PROMPT, "average_with": name}
    response = pair.post("/v1/completions", json=body)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == "average_with"
