"""What is accepted, what is refused, and how."""

import json

import openai
import pytest

from gateway import StartupError
from gateway.testing.scripted import ScriptedBackend, ScriptedRunner
from tests.support import replies
from tests.support.server import CHAT, COMPLETIONS, error_in, running, user

BOTH = [{"prompt": "Go"}, {"messages": user("Go")}]


@pytest.mark.parametrize("prompt", BOTH)
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": "0.5"}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"top_p": 1.1}, "top_p"),
        ({"top_k": -2}, "top_k"),
        ({"n": 0}, "n"),
        ({"n": True}, "n"),
        ({"n": 3, "best_of": 2}, "best_of"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"max_completion_tokens": 1.5}, "max_completion_tokens"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"stop": ["a", ""]}, "stop[1]"),
        ({"stop": 5}, "stop"),
        ({"stop_token_ids": [-1]}, "stop_token_ids"),
        ({"logit_bias": {"cat": 1}}, "logit_bias.cat"),
        ({"logit_bias": {"1": 101}}, "logit_bias.1"),
        ({"logit_bias": {str(2**70): 1}}, "logit_bias"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"stream": True, "stream_options": {"usage": True}}, "stream_options.usage"),
        ({"stream": True, "temperature": 3}, "temperature"),
        ({"echo": "yes"}, "echo"),
        ({"logprobs": 21}, "logprobs"),
        ({"suffix": "the end"}, "suffix"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"colour": "red"}, "colour"),
    ],
)
def test_a_bad_field_is_named(fake, prompt, fields, param):
    error = fake.error(**prompt, **fields)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert param in error["message"]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[1], []]}, "prompt"),
        ({"prompt": [1, 259]}, "prompt"),
        ({"prompt": [[1], [2**40]], "stream": True}, "prompt"),
        ({"prompt": ["a", 1]}, "prompt[1]"),
        ({"prompt": {"text": "a"}}, "prompt"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hi"]}, "messages[0]"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user\nx", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "contents": "Hi"}]}, "messages[0]"),
        ({"messages": [{"role": "user", "tool_calls": []}]}, "messages[0]"),
        ({"prompt": "Go", "min_tokens": 1, "stop_token_ids": list(range(259))}, "min_tokens"),
        ({"messages": user(5)}, "messages[0].content"),
        ({"messages": user([{"type": "image_url", "image_url": {}}])}, "messages[0].content[0]"),
        ({"messages": user([{"type": "text"}])}, "messages[0].content"),
        ({"messages": user("Hi"), "top_logprobs": 2}, "top_logprobs"),
        (
            {"messages": user("Hi"), "chat_template_kwargs": {"messages": []}},
            "chat_template_kwargs",
        ),
        (
            {"messages": user("Hi"), "add_generation_prompt": True, "continue_final_message": True},
            "continue_final_message",
        ),
    ],
)
def test_a_bad_prompt_is_named(fake, body, param):
    assert fake.error(**body)["param"] == param


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    "raw",
    [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"top_p": NaN}', b"[" * 100000],
    ids=range(7),
)
def test_a_broken_body_is_a_400(fake, path, raw):
    assert "json" in error_in(fake.http.post(path, content=raw), 400)["message"].lower()


def test_unknown_routes_and_methods_get_the_same_envelope(fake):
    assert "/v1/nothing" in error_in(fake.http.get("/v1/nothing"), 404)["message"]
    assert "GET" in error_in(fake.http.get(CHAT), 405)["message"]


def test_a_misspelt_field_gets_a_suggestion(fake):
    assert "'temperature'" in fake.error(prompt="Go", temprature=1)["message"]


@pytest.mark.parametrize("prompt", BOTH)
def test_nulls_bookkeeping_and_features_that_are_not_asked_for_change_nothing(fake, prompt):
    request = {**prompt, "seed": 1, "max_tokens": 8}
    nulls = dict.fromkeys(["temperature", "stop", "n", "logprobs", "stream", "model", "colour"])
    bookkeeping = {"user": "u", "metadata": {"a": "b"}, "store": False, "service_tier": "auto"}
    idle = {"use_beam_search": False, "echo": False, "tools": [], "suffix": "", "logprobs": False}
    idle["response_format"] = {"type": "text", "json_schema": None}
    for fields in (nulls, bookkeeping, idle):
        assert fake.choice(**request, **fields) == fake.choice(**request)


def test_unknown_fields_can_be_ignored_but_features_cannot(serve):
    client = serve(server={"unknown_fields": "ignore"})
    assert client.text(prompt="Go", colour="red")
    assert client.error(prompt="Go", suffix="x")["param"] == "suffix"


def test_all_four_prompt_forms_mean_the_same(fake):
    request = {"seed": 1, "n": 2}
    first, second = fake.texts(prompt="Go", **request), fake.texts(prompt="On", **request)
    assert fake.texts(prompt=list(b"Go"), **request) == first != second
    assert fake.texts(prompt=["Go", "On"], **request) == first + second
    assert fake.texts(prompt=[list(b"Go"), list(b"On")], **request) == first + second


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, "a\nb.>"),
        ({"add_generation_prompt": False}, "a\nb."),
        ({"continue_final_message": True}, "a\nb"),
        ({"chat_template_kwargs": {"mark": "!"}}, "a\nb!>"),
    ],
)
def test_chat_fields_reach_the_template(serve, tmp_path, fields, prompt):
    file = tmp_path / "chat.jinja"
    file.write_text("{{ messages[0].content }}{{ mark }}{{ '>' if add_generation_prompt }}")
    defaults = {"chat_template_kwargs": {"mark": "."}}
    client = serve(model={"chat_template": str(file), "defaults": defaults})
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    client.reply(messages=user(parts), max_tokens=1, **fields)
    assert bytes(client.runner.fed).decode() == prompt


def test_a_template_that_rejects_the_messages_gives_a_400(serve):
    client = serve(model={"chat_template": "{{ raise_exception('Roles must alternate') }}"})
    assert "Roles must alternate" in client.error(messages=user("Hi"), stream=True)["message"]


def test_defaults_fill_in_only_what_a_request_leaves_out(serve):
    plain = serve()
    client = serve(model={"defaults": {"temperature": 0, "max_tokens": 3, "n": 2, "echo": True}})
    greedy = plain.text(prompt="Go", temperature=0, max_tokens=3, echo=True)
    assert client.texts(prompt=["Go", "Go"], max_tokens=None) == [greedy] * 4
    given = {"temperature": 1, "max_completion_tokens": 5, "n": 1, "echo": False, "seed": 1}
    assert client.texts(prompt="Go", **given) == plain.texts(prompt="Go", **given)


def test_a_default_gives_way_to_the_request(serve):
    client = serve(model={"defaults": {"best_of": 2, "min_tokens": 20}})
    assert [len(text) for text in client.texts(prompt="Go", n=3, max_tokens=4)] == [4] * 3


@pytest.mark.parametrize("defaults", [{"best_of": 2, "n": 3}, {"logit_bias": {999: 1}}])
def test_defaults_that_no_request_could_meet_stop_start_up(serve, defaults):
    with pytest.raises(StartupError, match=rf"models\.fake\.defaults\.{next(iter(defaults))}"):
        serve(model={"defaults": defaults})


def test_a_refusal_in_the_history_is_its_messages_text(serve):
    client = serve()
    client.reply(messages=[{"role": "assistant", "content": None, "refusal": "No."}], max_tokens=1)
    assert bytes(client.runner.fed[:14]) == b"assistant: No."


def test_models_answer_to_their_names_and_aliases():
    models = {
        "org/first": {"source": "a", "backend": "scripted"},
        "second": {"source": "b", "backend": "scripted", "aliases": ["other"]},
    }
    backend = ScriptedBackend(a=ScriptedRunner(), b=ScriptedRunner())
    with running({"models": models}, {"scripted": backend}) as client:
        listed = replies.parse(client.http.get("/v1/models").text, replies.ModelList)
        assert [model["id"] for model in listed["data"]] == ["org/first", "second"]
        for name, real in {
            "org/first": "org/first",
            "default": "org/first",
            "other": "second",
        }.items():
            assert client.reply(model=name, prompt="Go")["model"] == real
            assert client.sdk.models.retrieve(name).id == real
        error = client.error(404, model="third", prompt="Go", stream=True)
        assert error["code"] == "model_not_found"
        assert "org/first, second" in error["message"]
        assert error_in(client.http.get("/v1/models/third"), 404) == error


def test_a_star_answers_to_any_name(serve):
    assert serve(model={"aliases": ["*"]}).reply(model="gpt-4o", prompt="Go")["model"] == "fake"


def test_keys_guard_every_route_but_health(serve):
    client = serve(server={"api_keys": ["first", "second"]})
    assert client.http.get("/health").is_success
    for path in ("/v1/models", "/openapi.json", CHAT):
        assert error_in(client.http.get(path), 401)["code"] == "invalid_api_key"
    with pytest.raises(openai.AuthenticationError):
        client.sdk.models.list()
    assert client.sdk.with_options(api_key="second").models.list().data


def test_docs_show_the_fields_of_the_plugins_that_are_on(fake, serve):
    def fields(client, path):
        description = client.http.get("/openapi.json").json()
        for reference in json.dumps(description).split('"$ref": "#/')[1:]:
            target = description
            for key in reference.partition('"')[0].split("/"):
                target = target[key.replace("~1", "/")]
        body = description["paths"][path]["post"]["requestBody"]
        return body["content"]["application/json"]["schema"]["properties"]

    assert "openapi.json" in fake.http.get("/docs").text
    assert fields(fake, CHAT).keys() >= {"messages", "top_k", "echo", "logprobs", "top_logprobs"}
    assert "top_logprobs" not in fields(fake, COMPLETIONS)
    assert "echo" not in fields(serve(plugins={"echo": False}), CHAT)
