"""When a choice ends."""

from dataclasses import replace

import pytest

from gateway.testing.scripted import BOS, END, TOKENIZER, ScriptedRunner, saying
from tests.support.server import user


@pytest.mark.parametrize(
    ("fields", "text", "reason", "tokens"),
    [
        ({}, "one,two", "stop", 9),
        ({"max_tokens": 9}, "one,two", "stop", 9),
        ({"max_tokens": 3}, "one", "length", 3),
        ({"max_tokens": 0}, "", "length", 0),
        ({"stop": ","}, "one", "stop", 4),
        ({"stop": ["x", "y", "z", "q", "e,t"]}, "on", "stop", 6),
        ({"stop": "two!"}, "one,two", "stop", 9),
        ({"stop": "<s>"}, "one,", "stop", 5),
        ({"stop": "e,<s>t"}, "on", "stop", 6),
        ({"stop": ["<s>x", "<s>tw", "s>"]}, "one,", "stop", 7),
        ({"stop": "<s>x"}, "one,two", "stop", 9),
        ({"stop_token_ids": [ord("w")]}, "one,t", "stop", 7),
        ({"stop": ["o"], "min_tokens": 1}, "one,tw", "stop", 8),
        ({"ignore_eos": True, "max_tokens": 12}, "one,twoone", "length", 12),
        ({"ignore_eos": True, "stop_token_ids": [END]}, "one,two", "stop", 9),
    ],
)
def test_a_choice_ends_with_the_right_text_reason_and_count(serve, fields, text, reason, tokens):
    client = serve(ScriptedRunner(saying("one,", BOS, "two")))
    reply = client.reply(prompt="Go: ", **fields)
    [choice] = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text, reason)
    assert reply["usage"]["completion_tokens"] == tokens


def test_min_tokens_holds_off_the_end_tokens(serve):
    client = serve(ScriptedRunner(saying()))
    assert client.text(prompt="Go: ") == ""
    assert len(client.text(prompt="Go: ", min_tokens=5)) == 5
    forced = {"logit_bias": {"33": 100}, "stop_token_ids": [33]}
    assert len(client.text(prompt="Go: ", min_tokens=5, **forced)) == 5


def test_completions_stop_at_16_and_chat_at_the_end_of_the_context(serve):
    client = serve(ScriptedRunner(context_length=64))
    assert client.reply(prompt="Go")["usage"]["completion_tokens"] == 16
    for request in ({"messages": user("Go")}, {"prompt": "Go", "max_tokens": 100000}):
        reply = client.reply(**request)
        assert reply["usage"]["total_tokens"] == 64
        assert reply["choices"][0]["finish_reason"] == "length"


def test_a_prompt_that_fills_the_context_can_be_scored_but_not_continued(serve):
    client = serve(ScriptedRunner(context_length=64))
    assert len(client.text(prompt="x" * 63)) == 1
    assert client.text(prompt="x" * 64, max_tokens=0, echo=True, logprobs=0) == "x" * 64
    assert client.error(prompt="x" * 64)["code"] == "context_length_exceeded"
    assert client.error(prompt="x" * 65, max_tokens=0)["code"] == "context_length_exceeded"


def test_choices_that_cannot_all_fit_take_turns_and_lose_nothing(serve):
    request = {"prompt": "x" * 30, "n": 20, "max_tokens": 30, "seed": 0}
    tiny = serve(ScriptedRunner(context_length=64, tokens=64, sequences=3))
    assert tiny.texts(**request) == serve().texts(**request)


def test_without_a_template_a_chat_ends_where_the_users_turn_would_begin(serve):
    bare = replace(TOKENIZER, chat_template=None)
    client = serve(ScriptedRunner(saying(" Hello, User.\n\nUser: Hi"), tokenizer=bare))
    assert client.text(messages=user("Hi")) == " Hello, User."
