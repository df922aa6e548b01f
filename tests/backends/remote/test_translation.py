"""Fields that a server spells in its own way, or would drop. The values are from their sources."""

import json
import random
import re

import pytest

from tests.support.agents import LAMP
from tests.support.engines import in_front_of, serving
from tests.support.schemas import response_format
from tests.support.server import user
from tests.support.upstream import answering, mock_upstream

SCHEMA = {"type": "array", "maxItems": 2}
NAMED = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA, "strict": True}}
FORMATS = {"structured_outputs", "response_format", "regex", "ebnf"}
TOOLS = {"messages": user("Hi"), "tools": [LAMP]}


def bodies(owner, *requests, **options):
    with mock_upstream(owner=owner) as mock, in_front_of(mock.url, **options) as client:
        for request in requests:
            client.reply(**request if "messages" in request else {"prompt": "Go", **request})
    return [each.body for each in mock.seen if each.path.startswith("/v1/")]


@pytest.mark.parametrize(
    ("kind", "value", "for_sglang"),
    [
        ("json", SCHEMA, {"response_format": NAMED}),
        ("regex", "a+", {"regex": "a+"}),
        ("regex", "", {"regex": "()"}),
        ("choice", ["a.b", "c d"], {"regex": r"(a\.b|c d)"}),
        ("grammar", 'root ::= "a"', {"ebnf": 'root ::= "a"'}),
    ],
)
def test_both_spellings_of_a_format_reach_vllm_and_sglang(kind, value, for_sglang):
    new = {"structured_outputs": {kind: value}}
    for owner, expected in (("vllm", new), ("sglang", for_sglang)):
        for body in bodies(owner, {f"guided_{kind}": value}, new):
            assert {it: body[it] for it in body if it in FORMATS or "guided" in it} == expected


def test_sglang_gets_every_schema_as_a_strict_one():
    lax = {"type": "json_schema", "json_schema": {"schema": SCHEMA, "strict": False}}
    found = bodies("sglang", {"guided_json": json.dumps(SCHEMA)}, {"response_format": lax})
    assert [body["response_format"] for body in found] == [NAMED] * 2


def test_sglang_gets_a_schema_where_the_request_has_only_a_name():
    [body] = bodies("sglang", {"response_format": {"type": "json_schema", "json_schema": {}}})
    assert body["response_format"]["json_schema"]["schema"] == {"type": "object"}


def test_a_key_in_the_urls_query_reaches_no_log(caplog):
    caplog.set_level("INFO")
    with mock_upstream() as mock, in_front_of(f"{mock.url}?key=very-secret") as client:
        client.reply(prompt="Go")
    assert "HTTP Request" in caplog.text
    assert "very-secret" not in caplog.text


def test_choices_become_a_regex_that_matches_just_them():
    chance = random.Random(0)
    texts = list({"".join(chance.choices("a\\.^$|?*+(){}[]- \né", k=3)) for _ in range(400)})
    [body] = bodies("sglang", {"guided_choice": texts[:200]})
    assert [each for each in texts if re.fullmatch(body["regex"], each)] == texts[:200]


def test_a_field_listed_as_native_keeps_its_spelling():
    [body] = bodies("vllm", {"guided_regex": "a"}, native=["guided_regex"])
    assert (body["guided_regex"], body.get("structured_outputs")) == ("a", None)


@pytest.mark.parametrize(
    ("owner", "fields", "param"),
    [
        ("vllm", {"guided_regex": "a", **response_format(SCHEMA)}, "guided_regex"),
        ("sglang", {"guided_choice": ["a"], "guided_regex": "a"}, "guided_regex"),
        ("sglang", {"structured_outputs": {"regex": "a", "json": {}}}, "structured_outputs"),
        ("sglang", {"guided_grammar": ""}, "guided_grammar"),
        ("sglang", {"max_tokens": 0, "echo": True}, "max_tokens"),
        ("sglang", {"echo": True, "logprobs": 0}, "logprobs"),
        ("sglang", {"repetition_penalty": 1.1}, "repetition_penalty"),
        ("library", {"logit_bias": {"1": 1}}, "logit_bias"),
        ("library", {"n": 2}, "n"),
        ("library", TOOLS | {"tool_choice": "required"}, "tool_choice"),
        ("library", TOOLS | {"parallel_tool_calls": False}, "parallel_tool_calls"),
    ],
)
def test_what_a_server_would_drop_is_refused(owner, fields, param):
    with mock_upstream(owner=owner) as mock, in_front_of(mock.url) as client:
        request = fields if "messages" in fields else {"prompt": "Go", **fields}
        assert client.error(**request)["param"] == param
    assert not mock.seen


def test_ollama_is_offered_tools_unless_the_choice_is_none():
    auto, none = bodies("library", *(TOOLS | {"tool_choice": it} for it in ("auto", "none")))
    assert (auto["tools"], none.get("tools")) == ([LAMP], None)


def test_sglang_is_given_a_salt_for_each_cache_scope():
    first, second = bodies("sglang", {"cache_salt": "a"}, {"cache_salt": "b"})
    assert first["cache_salt"] != second["cache_salt"]


def test_beams_name_the_cause_where_completions_refuse_logprobs(toy):
    refusal = answering(400, {"object": "error", "message": "logprobs is not supported"})
    with (
        mock_upstream(usual=refusal, owner="tensorrt_llm") as mock,
        in_front_of(mock.url, tokenizer=str(toy())) as client,
    ):
        error = client.error(prompt="Go", use_beam_search=True, n=2, stream=True)
    assert error["param"] == "use_beam_search"
    assert "the server's completions refuse them" in error["message"]


@pytest.mark.parametrize("is_exempt", [False, True])
def test_a_proxy_needs_no_scheme_and_no_proxy_may_have_a_port(monkeypatch, is_exempt):
    with mock_upstream() as server, mock_upstream() as proxy, monkeypatch.context() as patch:
        patch.setenv("http_proxy", f"localhost:{proxy.server_port}")
        exempt = f"localhost:{server.server_port if is_exempt else proxy.server_port}"
        patch.setenv("no_proxy", f"127.0.0.1,{exempt}")
        with serving({"source": f"http://localhost:{server.server_port}/v1"}) as client:
            assert client.text(prompt="Go") == "Hello"
    assert (len(server.seen), len(proxy.seen)) == (is_exempt, not is_exempt)


def test_a_decoders_fields_are_passed_on_to_a_server_that_has_them():
    fields = {"bad_words": ["a"], "allowed_token_ids": [1]}
    assert fields.items() <= bodies("vllm", fields)[0].items()
    fields = {"dry_multiplier": 0.8, "dry_base": 2, "xtc_probability": 0.5, "typical_p": 0.9}
    [body] = bodies("llamacpp", fields)
    assert fields.items() <= body.items()
    assert " ".join(body["samplers"]) == "penalties dry temperature top_k top_p min_p typ_p xtc"
