"""What is detected, what is sent to each kind of server, and how its replies are read."""

import pytest

from gateway import StartupError
from tests.support.engines import in_front_of, serving
from tests.support.schemas import record, response_format
from tests.support.server import running, user
from tests.support.upstream import (
    DONE,
    USAGE,
    answering,
    chunk,
    listing,
    mock_upstream,
    streaming,
)


def sent(owner, request, **options):
    with mock_upstream(owner=owner) as mock, in_front_of(mock.url, **options) as client:
        client.reply(**request)
    [seen] = (each for each in mock.seen if each.path.startswith("/v1/"))
    return seen.body


@pytest.mark.parametrize(
    ("owner", "expected"),
    [
        ("vllm", {"temperature": 1, "top_k": -1, "repetition_penalty": 1}),
        ("sglang", {"top_p": 1, "top_k": -1, "repetition_penalty": None}),
        ("library", {"temperature": 1, "top_p": 1, "n": None}),
        ("llamacpp", {"temperature": 1, "top_k": 0, "min_p": 0, "repeat_penalty": 1}),
        ("tensorrt_llm", {"top_k": 0, "repetition_penalty": None}),
        ("someone", {"temperature": 1, "top_k": None}),
    ],
)
def test_a_url_is_enough_and_the_servers_own_defaults_are_overridden(owner, expected):
    body = sent(owner, {"prompt": "Go"})
    assert (body["model"], body["max_tokens"]) == ("theirs", 16)
    assert {name: body.get(name) for name in expected} == expected


def test_openai_is_sent_only_what_was_asked():
    request = {"messages": user("Hi"), **response_format({"type": "object"})}
    body = sent("openai", request | {"max_tokens": 9, "top_k": -1, "use_beam_search": False})
    assert body == request | {"model": "theirs", "max_completion_tokens": 9}


def test_trtllm_serve_is_sent_a_bare_schema_once_it_is_known_to_have_guides():
    request = {"prompt": "Go", **response_format({"type": "null"})}
    body = sent("tensorrt_llm", request, native=["response_format"])
    assert body["response_format"] == {"type": "json", "schema": {"type": "null"}}


def test_a_server_with_several_models_needs_one_named():
    with mock_upstream() as mock:
        mock.listing = listing("a", "b")
        with in_front_of(mock.url) as client:
            assert "`options.model`" in client.error(502, prompt="Go")["message"]
        mock.listing = answering(404, {})
        with in_front_of(mock.url, model="b", profile="generic") as client:
            assert client.text(prompt="Go") == "Hello"


def test_llama_servers_layout_and_usage_become_openais():
    entry = {"id": 5, "token": "é", "bytes": [195, 169], "logprob": -0.5}
    logprobs = {"content": [entry | {"top_logprobs": [entry]}]}
    ends = [chunk("é", "length", index=n, logprobs=logprobs) | {"usage": USAGE} for n in (1, 0)]
    with (
        mock_upstream(streaming(*ends, DONE), owner="llamacpp") as mock,
        in_front_of(mock.url) as client,
    ):
        reply = client.reply(prompt="Go", n=2, logprobs=1)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (3, 4)
    assert reply["choices"][1]["logprobs"]["top_logprobs"] == [{"é": -0.5}]


def test_a_server_that_comes_back_with_another_model_is_detected_again():
    with mock_upstream(answering(404, {})) as mock, in_front_of(mock.url) as client:
        mock.listing = listing("new")
        client.error(502, prompt="Go")
        client.reply(prompt="Go")
    assert [each.body["model"] for each in mock.seen] == ["theirs", "new"]


def test_llama_server_is_sent_only_the_schemas_that_it_enforces():
    chat = {"messages": user("Hi"), "seed": -2}
    body = sent("llamacpp", chat | {"response_format": {"type": "json_object"}})
    assert body["response_format"]["json_schema"] == {"schema": {"type": "object"}}
    assert 0 <= body["seed"] < 2**32 - 1
    with mock_upstream(owner="llamacpp") as mock, in_front_of(mock.url) as client:
        client.reply(**chat, **response_format(record(x={"type": "integer", "minimum": 1})))
        error = client.error(**chat, **response_format(record(x={"type": "number", "minimum": 1})))
        assert "would not enforce minimum" in error["message"]
        assert client.error(messages=[{"role": "assistant", "content": "I"}])["param"] == "messages"
    assert len(mock.seen) == 1


def test_reasoning_is_passed_on():
    message = {"role": "assistant", "content": "4", "reasoning_content": "2 and 2"}
    reply = {"choices": [{"message": message, "finish_reason": "stop"}]}
    with mock_upstream(answering(200, reply)) as mock, in_front_of(mock.url) as client:
        found = client.choice(messages=user("Sum"))["message"]
    assert found == message | {"refusal": None, "annotations": []}
    assert mock.seen[0].path == "/v1/chat/completions"


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({"source": "ftp://127.0.0.1/v1"}, "source: should be a base URL"),
        ({"source": "http://me:secret@127.0.0.1/v1"}, "Use `options.api_key`"),
        ({"context_length": 9}, "context_length: set this on the remote server"),
        ({"options": {"api_key": "secret\nx: y"}}, "printable"),
        ({"options": {"profile": "vlm"}}, "profile"),
    ],
)
def test_a_wrong_setting_stops_start_up(model, words):
    with (
        mock_upstream() as mock,
        pytest.raises(StartupError, match=words) as caught,
        serving({"source": mock.url, "backend": "remote"} | model),
    ):
        pass
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("owner", ["someone", "openai", "llamacpp"])
def test_a_format_is_refused_in_completions_where_only_chats_have_it(owner):
    request = {"prompt": "Go", "response_format": {"type": "json_object"}}
    with mock_upstream(owner=owner) as mock, in_front_of(mock.url) as client:
        assert client.error(**request)["param"] == "response_format"
    assert "response_format" in sent(owner, request, native=["response_format"])


def test_ids_that_the_last_server_of_a_chain_lacks_are_refused():
    with (
        mock_upstream() as mock,
        in_front_of(mock.url) as middle,
        in_front_of(f"{middle.url}/v1") as client,
    ):
        response = client.http.post("/generate", json={"prompt_token_ids": [1, 2]})
    assert response.status_code == 400
    assert "does not report the ids" in response.text


def test_embeddings_follow_a_server_to_its_new_model():
    with mock_upstream(usual=answering(404, {})) as mock, in_front_of(mock.url) as client:
        mock.listing = listing("new")
        for _ in range(2):
            client.http.post("/v1/embeddings", json={"input": "Go"})
    assert [each.body["model"] for each in mock.seen] == ["theirs", "new"]


@pytest.mark.parametrize(
    ("server", "reuses"),
    [
        ({"api_keys": ["a", "b"]}, False),
        ({"api_keys": ["a"]}, True),
        ({"api_keys": ["a", "b"], "share_cache": True}, True),
    ],
)
def test_llama_server_reuses_no_prefix_that_may_be_another_keys(server, reuses):
    with (
        mock_upstream(owner="llamacpp") as mock,
        running({"models": {"m": {"source": mock.url}}, "server": server}) as client,
    ):
        client.with_key("a").reply(prompt="Go")
    assert mock.seen[0].body.get("cache_prompt", True) == reuses


@pytest.mark.parametrize("owner", ["llamacpp", "library", "openai", "tensorrt_llm", "someone"])
def test_a_salt_that_cannot_be_applied_is_refused(owner):
    request = {"prompt": "Go", "cache_salt": "mine"}
    with mock_upstream(owner=owner) as mock, in_front_of(mock.url) as client:
        assert (client.error(**request)["param"], mock.seen) == ("cache_salt", [])
    assert sent(owner, request, native=["cache_salt"])["cache_salt"]


@pytest.mark.parametrize("owner", ["openai", "vllm"])
def test_only_a_server_that_saves_prompts_is_told_not_to(owner):
    body = sent(owner, {"messages": user("Hi"), "prompt_cache_retention": "in_memory"})
    assert ("prompt_cache_retention" in body) == (owner == "openai")
