"""In front of Ollama, whose OpenAI routes would cut a prompt in silence."""

import json

from tests.support.engines import in_front_of
from tests.support.server import error_in, user
from tests.support.upstream import answering, listing, mock_upstream

TOO_LONG = answering(400, {"error": "the input length exceeds the context length"})
COUNTED = answering(200, {"prompt_eval_count": 4000})
LOADED = answering(200, {"models": [{"name": "theirs:latest", "context_length": 4096}]})


def ollama(*acts):
    return mock_upstream(*acts, owner="library")


def test_a_prompt_that_it_would_cut_is_refused():
    with ollama(*[TOO_LONG] * 3) as mock, in_front_of(mock.url) as client:
        errors = [client.error(messages=user("Hi")), client.error(prompt="Go")]
        errors += [error_in(client.http.post("/v1/embeddings", json={"input": "Go"}), 400)]
    assert all("exceeds the context" in error["message"] for error in errors)
    assert [it.path for it in mock.seen] == ["/api/chat", "/api/generate", "/api/embed"]
    assert {it.body["truncate"] for it in mock.seen} == {False}


def test_past_thinking_arrives_and_a_reply_ends_with_the_context():
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    said = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]}
    messages = [*user("Hi"), said, {"role": "tool", "tool_call_id": "c", "content": "ok"}]
    with ollama(COUNTED) as mock, in_front_of(mock.url) as client:
        mock.listing = lambda it: (LOADED if it.path == "/api/ps" else listing("theirs"))(it)
        client.reply(messages=messages, max_tokens=500)
    check, real = (it.body for it in mock.seen)
    assert (real["messages"][1]["reasoning"], real["max_tokens"]) == ("Hm.", 96)
    _, said, result = check["messages"]
    assert (said["thinking"], result["tool_name"]) == ("Hm.", "f")
    assert json.dumps(said["tool_calls"][0]["function"]["arguments"]) == '{"a": 1}'


def test_a_proxy_that_has_only_openais_routes_still_serves():
    with ollama(answering(404, {})) as mock, in_front_of(mock.url) as client:
        assert client.text(prompt="Go") == "Hello"
