"""`tool_choice`, `strict`, and tools together with the other features."""

import json

import jsonschema
import pytest

from gateway_structured_output.loosening import loosen
from tests.support.agents import HERMES, LAMP, both_ways, gist, streamed, tool
from tests.support.engines import in_front_of, on_tensorrt, serving, way
from tests.support.schemas import record, response_format
from tests.support.server import BACKENDS, float32, user

ON = '{"state": "on"}'
CALL = f'<tool_call>\n{{"name": "set_lamp", "arguments": {ON}}}\n</tool_call>'
DONE = response_format(record(done={"type": "boolean"}))
PING = tool("ping")


def named(name):
    return {"type": "function", "function": {"name": name}}


def test_the_choice_is_enforced(agent):
    client = agent(HERMES)

    def ask(choice):
        return both_ways(client, tools=[LAMP, PING], tool_choice=choice)[1:]

    def allowing(mode):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [named("ping")]}}

    client.say("Good evening!", otherwise=b"p")
    assert ask("auto") == ask(allowing("auto")) == ("Good evening!", [], "stop")
    assert ask("required") == ask(allowing("required")) == ("", [("ping", "{}")], "tool_calls")
    client.say(CALL, "\n", CALL)
    assert ask(named("set_lamp")) == ("", [("set_lamp", ON)], "tool_calls")
    assert ask(allowing("auto")) == (f"{CALL}\n{CALL}", [], "stop")
    assert ask(allowing("required"))[1] == [("ping", "{}")]
    assert ask("none") == (f"{CALL}\n{CALL}", [], "stop")
    assert "set_lamp" not in client.runner.prompt


def test_each_delta_has_an_index_and_only_the_first_has_the_id_and_name(agent):
    client = agent(HERMES)
    client.say(CALL, "\n", CALL)
    request = {"messages": user("Go"), "tools": [LAMP], "temperature": 0}
    deltas = [chunk["choices"][0]["delta"] for chunk in client.chunks(**request)]
    pieces = [piece for delta in deltas for piece in delta.get("tool_calls", ())]
    ids = set()
    for index in (0, 1):
        first, *rest = (piece for piece in pieces if piece["index"] == index)
        assert (first["type"], first["function"]["name"]) == ("function", "set_lamp")
        assert {(*piece, *piece["function"]) for piece in rest} == {
            ("index", "function", "arguments")
        }
        ids.add(first["id"])
    assert len(ids) == 2
    message = client.choice(**request)["message"]
    assert message["content"] is None
    assert message["tool_calls"][0].keys() == {"id", "type", "function"}


def test_with_a_format_the_reply_is_a_call_or_a_valid_answer(agent):
    client = agent(HERMES)
    client.say(CALL)
    assert both_ways(client, tools=[LAMP], **DONE)[1:3] == ("", [("set_lamp", ON)])
    client.say("It is on.", otherwise=b"{t")
    assert both_ways(client, tools=[LAMP], **DONE)[1:] == ('{"done": true}', [], "stop")
    client.say('{"a": "<tool_call>"}')
    answer = both_ways(client, tools=[LAMP], response_format={"type": "json_object"})
    assert answer[1:3] == ('{"a": "<tool_call>"}', [])


def test_on_the_fallback_a_format_does_not_turn_prose_into_a_call(agent):
    client = agent(HERMES.replace("{{ tools | tojson }}", ""))
    client.say("It is on.", otherwise=b"<{t")
    assert both_ways(client, tools=[LAMP], **DONE)[1:] == ('{"done": true}', [], "stop")
    client.say(CALL)
    assert both_ways(client, tools=[LAMP], **DONE)[2] == [("set_lamp", ON)]


def test_a_stop_string_ends_the_text_and_never_a_call(agent):
    client = agent(HERMES)
    client.say("So:", CALL)
    assert both_ways(client, tools=[LAMP], stop=["\n", "on", ":!"])[1:3] == (
        "So:",
        [("set_lamp", ON)],
    )
    assert both_ways(client, tools=[LAMP], stop=":")[1:] == ("So", [], "stop")


def test_a_call_that_is_cut_short_says_so(agent):
    client = agent(HERMES)
    client.say(CALL)
    cut = both_ways(client, tools=[LAMP], max_tokens=CALL.index('on"'))
    assert cut == ("", "", [("set_lamp", '{"state": "')], "length")
    assert both_ways(client, tools=[LAMP], max_tokens=4)[1:] == ("<too", [], "length")
    assert both_ways(client, tools=[LAMP], max_tokens=4, tool_choice="required")[1:3] == ("", [])


def test_logprobs_are_those_of_the_content(agent):
    client = agent(HERMES)
    client.say("Hi<\n", CALL)
    choice = client.choice(messages=user("Go"), tools=[LAMP], temperature=0, logprobs=True)
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == ["H", "i", "<"]


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(agent):
    client = agent(HERMES)
    tags = {"type": "array", "uniqueItems": True, "items": {"enum": ["a"]}}
    client.say('<tool_call>\n{"name": "f", "arguments": {"tags": ["b"]}}', otherwise=b'a"]}')
    assert both_ways(client, tools=[LAMP, tool("f", record(tags=tags))])[2] == [
        ("f", '{"tags": ["a"]}')
    ]
    error = client.error(
        messages=user("Go"), tools=[LAMP, tool("f", record(tags=tags), strict=True)]
    )
    assert error["param"] == "tools[1].function.parameters"
    assert "uniqueItems" in error["message"]


def test_a_loosened_schema_allows_all_that_it_did():
    schema = {
        "properties": {"a": {"oneOf": [{"type": "null"}]}, "b": {"$ref": "#/properties/a/oneOf/0"}},
        "patternProperties": {"^x": {}},
        "additionalProperties": False,
    }
    jsonschema.validate({"b": None, "x": 1}, loosen(schema))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [LAMP], "tool_choice": named("other")}, "tool_choice"),
        ({"tool_choice": named("a b")}, "tool_choice.function.name"),
        (
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": [named("a")]}}},
            "tool_choice.allowed_tools.mode",
        ),
        ({"tools": [LAMP, LAMP]}, "tools[1].function.name"),
        ({"tools": [tool('a"b')]}, "tools[0].function.name"),
        ({"tools": [{"type": "custom", "function": {"name": "a"}}]}, "tools[0].type"),
        ({"tools": [tool("f", {"type": "string"})]}, "tools[0].function.parameters"),
        (
            {"tools": [tool("f", {"properties": {"a": {"type": "str"}}}, strict=True)]},
            "tools[0].function.parameters",
        ),
        ({"tools": [LAMP], "chat_template_kwargs": {"tools": []}}, "chat_template_kwargs"),
        ({"tools": [LAMP], "tool_format": {"call": "{name}"}}, "tool_format"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0]"),
    ],
)
def test_bad_tools_are_refused_by_name(fake, fields, param):
    assert fake.error(**{"messages": user("Go"), **fields})["param"] == param


def test_tools_need_a_plugin_that_enforces_formats(agent):
    for off in ("structured_output", "tools"):
        client = agent(HERMES, plugins={off: False})
        assert client.error(messages=user("Go"), tools=[LAMP])["param"] == "tools"
        client.say("Hi")
        assert both_ways(client, tools=[], tool_choice="auto")[1] == "Hi"


def require_valid_calls(client, **fields):
    request = {"messages": user("Go"), "tools": [LAMP, PING], "seed": 1, "n": 2, **fields}
    request |= {"tool_choice": "required", "parallel_tool_calls": False}
    choices = list(map(gist, client.reply(**request)["choices"]))
    assert choices == list(map(gist, streamed(client, **request)["choices"]))
    assert len(choices) == 2
    for _, content, [(name, arguments)], reason in choices:
        assert (content, reason) == ("", "tool_calls")
        schema = {"set_lamp": LAMP["function"]["parameters"], "ping": {"const": {}}}[name]
        jsonschema.validate(json.loads(arguments), schema)
    return choices


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_random_model_makes_valid_calls_sampled_searched_and_through_a_gateway(toy, backend):
    with serving(float32(toy(), backend)) as client, in_front_of(f"{client.url}/v1") as front:
        assert require_valid_calls(front) == require_valid_calls(client)
        first, second = require_valid_calls(client, use_beam_search=True)
        assert first != second


def test_tensorrt_makes_a_call_in_one_request(toy):
    with on_tensorrt(toy()) as client:
        request = {"messages": user("Go"), "tools": [PING], "tool_choice": named("ping")}
        response = client.post(request)
        assert (way(response), len(client.llm.requests)) == ("native", 1)
        assert gist(response.json()["choices"][0]) == ("", "", [("ping", "{}")], "tool_calls")


def test_smollm2_makes_a_call_and_ends(smol):
    request = {"messages": user("Good evening!"), "tools": [LAMP], "tool_choice": "required"}
    choice = smol.choice(**request, max_tokens=64, temperature=0)
    assert gist(choice) == ("", "", [("set_lamp", ON)], "tool_calls")
