"""Every pair of decoding features, on every engine. They must agree, and keep their promises."""

import json
from contextlib import ExitStack
from itertools import combinations

import jsonschema
import numpy as np
import pytest

from gateway.testing.scripted import END, PIECES, ScriptedRunner, babble
from tests.support.agents import tool, vocabulary
from tests.support.engines import standing_in
from tests.support.pages import examples
from tests.support.reference import Reference
from tests.support.schemas import record, response_format
from tests.support.server import BACKENDS, float32, running, text_of, user

ENGINES = [*BACKENDS, "tensorrt_llm"]
SCHEMA = record(a={"enum": ["x", "yy"]})
PRINTABLE = {token: -100 for token in range(259) if not 32 <= token < 127 and token != 10}
USUAL = {"messages": user("Go"), "seed": 3, "max_tokens": 12, "logit_bias": PRINTABLE | {END: 0}}
ALLOWED = [10, END, *(token for token in range(32, 127) if token not in b"ABCDEFGHIJ0123")]
NEW = {
    "guidance": {"guidance_scale": 2, "negative_prompt": "Stop"},
    "contrast": {"contrast_model": "small"},
    "bad_words": {"bad_words": ["x", *"KLMNOPQRSTUV", "Z~"]},
    "dry": {"dry_multiplier": 3, "dry_allowed_length": 1},
    "ngrams": {"no_repeat_ngram_size": 1},
    "xtc": {"xtc_probability": 0.7, "xtc_threshold": 0.02},
    "sigma": {"top_n_sigma": 0.02},
    "typical": {"typical_p": 0.5},
    "allowed": {"allowed_token_ids": ALLOWED},
    "healing": {"token_healing": True},
}
OLD = {
    "n": {"n": 2},
    "stream": {"stream": True},
    "stop": {"stop": list("abcdefgh")},
    "logprobs": {"logprobs": True},
    "schema": response_format(SCHEMA),
    "tools": {"tools": [tool("f")], "tool_choice": "required", "parallel_tool_calls": False},
    "beams": {"use_beam_search": True, "best_of": 2},
    "drafts": {"draft_model": "small"},
}
FIELDS = NEW | OLD
MEANINGLESS = {
    ("xtc", "beams"): ("xtc_probability", "use_beam_search"),
    ("typical", "beams"): ("typical_p", "use_beam_search"),
    ("healing", "schema"): ("token_healing", "response_format"),
    ("healing", "tools"): ("token_healing", "tools"),
}
PAIRS = [pair for pair in combinations(FIELDS, 2) if pair[0] in NEW]
# Bytes need no healing, so its pairs have a vocabulary of their own.
HEALED = [
    name
    for name in FIELDS
    if name != "healing" and not any({name, "healing"} == {*it} for it in MEANINGLESS)
]
PAIRS = [pair for pair in PAIRS if "healing" not in pair or pair in MEANINGLESS]


@pytest.fixture(scope="module")
def client(toy):
    models = {name: float32(toy(), name) for name in ENGINES}
    models["small"] = float32(toy("qwen3"), "llama_cpp") | {"lazy": True}
    with ExitStack() as stack:
        stack.enter_context(standing_in())
        client = stack.enter_context(running({"models": models}))
        client.reference = Reference(toy())
        yield client


def outcome(client, body):
    """For each choice, its text and its calls."""
    if body.get("stream"):
        return [(text_of(client.chunks(**body)), [])]
    messages = (each["message"] for each in client.reply(**body)["choices"])
    return [
        (it["content"] or "", [c["function"] for c in it.get("tool_calls", ())]) for it in messages
    ]


@pytest.mark.parametrize("pair", PAIRS, ids="+".join)
def test_a_pair_means_the_same_on_every_engine(client, pair):
    body = (
        USUAL | FIELDS[pair[0]] | FIELDS[pair[1]] | ({"max_tokens": 90} if "tools" in pair else {})
    )
    if pair in (("ngrams", "schema"), ("ngrams", "tools")):
        body["no_repeat_ngram_size"] = 40  # A format has to repeat some of the prompt.
    if pair in MEANINGLESS:
        for engine in ENGINES:
            message = client.error(**body, model=engine)["message"]
            assert all(name in message for name in MEANINGLESS[pair])
        return
    # Drafts and streaming change nothing. TensorRT-LLM checks no drafts.
    plain = {name: it for name, it in body.items() if name not in ("draft_model", "stream")}
    expected = outcome(client, plain | {"model": "torch"})
    for engine in ENGINES if body != plain else set(ENGINES) - {"torch"}:
        own = plain if "drafts" in pair and engine == "tensorrt_llm" else body
        assert outcome(client, own | {"model": engine}) == expected, engine
    for text, calls in expected:
        assert not any(each in text for each in (*body.get("bad_words", ()), *body.get("stop", ())))
        assert set(text.encode()) <= set(body.get("allowed_token_ids", range(256)))
        assert calls == ([{"name": "f", "arguments": "{}"}] if "tools" in pair else [])
        if "schema" in pair:
            jsonschema.validate(json.loads(text), SCHEMA)
    if "logprobs" in pair:
        entries = client.choice(**body, model="llama_cpp")["logprobs"]["content"]
        ids = client.reference.chat_ids(body["messages"]) + [it["bytes"][0] for it in entries]
        own = client.reference.scores(ids)[-len(entries) :]
        assert [it["logprob"] for it in entries] == pytest.approx(own, abs=0.01)


@pytest.mark.parametrize("name", HEALED)
def test_healing_finishes_a_word_beside_each_other_feature(serve, name):
    tokenizer, word = vocabulary(words=["on"]), len(PIECES)

    def script(tokens):
        logits = np.append(babble(tokens), np.float32(-50))
        logits[word] += 100 * (tokens == [*b"Go "])
        return logits

    client = serve(ScriptedRunner(script, tokenizer=tokenizer), others={"small": {"lazy": True}})
    client.runners["small"].tokenizer = tokenizer
    own = {"logprobs": {"logprobs": 1}, "allowed": {"allowed_token_ids": [*ALLOWED, word]}}
    body = {"model": "fake", "prompt": "Go o", "seed": 3, "max_tokens": 5} | (FIELDS | own)[name]

    def texts(**more):
        return (
            [text_of(client.chunks(**body | more))]
            if name == "stream"
            else client.texts(**body | more)
        )

    assert {text[:1] for text in texts(token_healing=True)} == {"n"}
    assert {text[:1] for text in texts()} != {"n"}


@pytest.mark.parametrize("name", sorted(NEW.keys() - {"healing"}))
def test_the_fields_of_the_pairs_do_change_a_reply(client, name):
    body = USUAL | {"model": "torch", "max_tokens": 40}
    assert client.text(**body, **NEW[name]) != client.text(**body)


def test_the_readmes_five_features_give_the_same_choices_on_both_engines(both, capsys):
    [code] = (each for each in examples("README.md", "python") if "guidance_scale" in each)
    printed = []
    for backend in BACKENDS:
        exec(code.replace('"default"', repr(backend)), {"client": both.sdk})
        printed.append(capsys.readouterr().out.splitlines())
    assert printed[0] == printed[1]
    assert len(printed[0]) == 2
    assert all(json.loads(line)["city"] and "Paris" not in line for line in printed[0])
