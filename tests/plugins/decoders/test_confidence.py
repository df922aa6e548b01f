"""A value's probability is how often sampled replies have it."""

import json
import zlib
from collections import Counter

import numpy as np
import pytest

from gateway.testing import ScriptedRunner
from tests.support.agents import HERMES, LAMP, template, vocabulary
from tests.support.schemas import record
from tests.support.server import user

TOKENIZER = vocabulary(words=["pos", "itive", '"neg', "true", '"}'])
XML = template(
    "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)


def noise(tokens):
    """It depends on the text alone, as a trained model nearly does."""
    text = b"".join(TOKENIZER.pieces[it] for it in tokens)
    return (
        np.random.default_rng(zlib.crc32(text))
        .normal(0, 0.7, len(TOKENIZER.pieces))
        .astype(np.float32)
    )


@pytest.fixture
def client(serve):
    return serve(
        ScriptedRunner(noise, tokenizer=TOKENIZER, sequences=64, batch_logits=64, batch_tokens=256)
    )


def sampled(client, schema, rounds=4):
    body = {"prompt": "Go", "guided_json": schema, "confidence": True, "n": 128, "max_tokens": 40}
    replies = (client.post(body | {"seed": it}).raise_for_status().json() for it in range(rounds))
    return [choice for reply in replies for choice in reply["choices"]]


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": ["positive", "negative", "other"]},
        {"type": ["boolean", "null"]},
        {"enum": [1, 12, 2]},
        {"type": "integer", "minimum": 8, "maximum": 11},
    ],
    ids=str,
)
def test_probabilities_are_the_frequencies_of_samples(client, schema):
    choices = sampled(client, record(**{"a/b": schema}))
    values = [json.loads(it["text"])["a/b"] for it in choices]
    shares = {value: count / len(values) for value, count in Counter(values).items()}
    assert len(shares) > 2
    # Only `"neg` leaves a doubt, since it is not known what would have followed a bare quote.
    doubted = {
        it
        for it, own in zip(values, choices, strict=True)
        if "at_most" in own["confidence"]["/a~1b"]
    }
    assert doubted <= {"negative"}
    for value, choice in zip(values, choices, strict=True):
        found = choice["confidence"]["/a~1b"]
        least, most = found["probability"], found.get("at_most", found["probability"])
        assert least - 0.07 < shares[value] < most + 0.07
        assert len(found.get("options", ())) == (0 if "minimum" in schema else 2)
        for other in found.get("options", ()):
            if other["probability"] is None:
                assert shares[other["value"]] < other["at_most"] + 0.07
            else:
                assert other["probability"] == pytest.approx(shares[other["value"]], abs=0.07)


def test_it_is_the_same_streamed_and_comes_with_beams_but_not_for_a_cut_value(client):
    item = {"$ref": "#/$defs/a"}
    schema = record(list={"type": "array", "items": item, "minItems": 2, "maxItems": 2})
    body = {"prompt": "Go", "guided_json": schema | {"$defs": {"a": {"enum": ["x", "y"]}}}}
    body |= {"confidence": True, "seed": 1, "max_tokens": 40}
    whole = client.post(body).json()["choices"][0]["confidence"]
    last = json.loads(client.frames(**body)[-2].removeprefix("data: "))["choices"][0]
    assert (last["confidence"], [*whole]) == (whole, ["/list/0", "/list/1"])
    beams = client.post(body | {"use_beam_search": True, "n": 4}).json()["choices"]
    joint = [np.prod([it["probability"] for it in beam["confidence"].values()]) for beam in beams]
    assert sum(joint) == pytest.approx(1, abs=0.01)
    assert client.post(body | {"max_tokens": 12}).json()["choices"][0]["confidence"] == {}
    assert client.error(prompt="Go", confidence=True)["param"] == "confidence"


@pytest.mark.parametrize("source", [HERMES, XML], ids=["json", "xml"])
def test_a_calls_arguments_have_it_in_any_format(serve, source):
    client = serve(
        ScriptedRunner(noise, tokenizer=TOKENIZER, sequences=32, batch_logits=32),
        model={"chat_template": source},
    )
    body = {"messages": user("Go"), "tools": [LAMP], "tool_choice": "required", "confidence": True}
    choices = client.post(body | {"parallel_tool_calls": False, "n": 128, "seed": 1}).json()[
        "choices"
    ]
    is_on, chances = [], []
    for choice in choices:
        is_on.append("on" in choice["message"]["tool_calls"][0]["function"]["arguments"])
        [(pointer, found)] = choice["confidence"].items()
        [other] = found["options"]
        assert (pointer, other["value"]) == ("/tool_calls/0/state", "off" if is_on[-1] else "on")
        chances.append((found if is_on[-1] else other)["probability"])
    assert np.mean(chances) == pytest.approx(np.mean(is_on), abs=0.1)
