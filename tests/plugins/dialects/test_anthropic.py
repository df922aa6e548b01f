"""/v1/messages, through Anthropic's SDK and against its types."""

import json

import anthropic
import pytest
from anthropic import types
from pydantic import BaseModel, TypeAdapter

from tests.support.agents import HERMES, LAMP, THINKER
from tests.support.responses import CALL, EVERYTHING
from tests.support.server import user

PATH = "/v1/messages"
TOOL = {"name": "set_lamp", "input_schema": LAMP["function"]["parameters"]}
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
EVENT = TypeAdapter(types.RawMessageStreamEvent)
USUAL = {"model": "default", "max_tokens": 400, "messages": user("Go")}


def sdk(client, key="unused"):
    return anthropic.Anthropic(base_url=client.url, api_key=key, max_retries=0)


def gist(message):
    blocks = [it.model_dump(exclude={"id"}, exclude_none=True) for it in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


def both_ways(client, **body):
    """A message, which must be the same streamed. Every event must be of the SDK's types."""
    body = {**USUAL, "temperature": 0, **body}
    response = client.http.post(PATH, json=body)
    assert response.status_code == 200, response.text
    message = types.Message.model_validate(response.json(), strict=True)
    frames = client.http.post(PATH, json=body | {"stream": True}).text.split("\n\n")[:-1]
    for name, data in (frame.split("\ndata: ") for frame in frames):
        assert name == f"event: {EVENT.validate_json(data, strict=True).type}"
    with sdk(client).messages.stream(**USUAL, extra_body=body) as stream:
        assert gist(stream.get_final_message()) == gist(message)
    return message


def test_a_tool_loop_gives_the_prompt_that_a_chat_does(agent):
    client = agent("{{ messages | map(attribute='reasoning_content') | join }}" + THINKER)
    client.say(EVERYTHING)
    asked = {
        "system": [{"type": "text", "text": "Be kind.", "cache_control": {"type": "ephemeral"}}],
        "tools": [TOOL],
    }
    first = both_ways(client, **asked)
    call = {"type": "tool_use", "name": "set_lamp", "input": {"state": "on"}}
    call["caller"] = {"type": "direct"}
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "gateway1:"}
    assert gist(first)[:2] == ([thought, {"type": "text", "text": "Sure."}, call, call], "tool_use")
    results = [
        {"type": "tool_result", "tool_use_id": first.content[2].id, "content": "ok"},
        {
            "type": "tool_result",
            "tool_use_id": first.content[3].id,
            "is_error": True,
            "content": [{"type": "text", "text": "no"}],
        },
        {"type": "text", "text": "And?"},
    ]
    asked["messages"] = [
        *user("Go"),
        {"role": "assistant", "content": first.content},
        *user(results),
    ]
    counted = sdk(client).messages.count_tokens(model="default", **asked).input_tokens
    usage = sdk(client).messages.create(**USUAL | asked).usage
    assert usage.input_tokens + usage.cache_read_input_tokens == counted
    prompt = client.runner.prompt

    messages = [{"role": "system", "content": "Be kind."}, *user("Go")]
    messages.append(client.choice(messages=messages, tools=[LAMP], temperature=0)["message"])
    messages += [{"role": "tool", "content": it} for it in ("ok", "Error: no")] + user("And?")
    assert client.reply(messages=messages, tools=[LAMP])["usage"]["prompt_tokens"] == counted
    assert client.runner.prompt == prompt


def test_endings_and_a_continued_turn(agent):
    client = agent(HERMES)
    client.say("One, two. Three")
    assert gist(both_ways(client))[1:] == ("end_turn", None, 16)
    assert gist(both_ways(client, max_tokens=3))[1:] == ("max_tokens", None, 3)
    stopped = both_ways(client, stop_sequences=["x", "o. "])
    assert gist(stopped)[:3] == ([{"type": "text", "text": "One, tw"}], "stop_sequence", "o. ")
    client.say("One, two.", after=" ")
    begun = [*user("Go"), {"role": "assistant", "content": "One,"}]
    assert both_ways(client, messages=begun).content[0].text == " two."
    client.say(CALL)
    cut = both_ways(client, tools=[TOOL], max_tokens=CALL.index("on"))
    assert (cut.content[0].input, cut.stop_reason) == ({}, "max_tokens")


def test_tool_choice_formats_and_a_chats_further_fields(agent):
    class Answer(BaseModel):
        done: bool

    def kinds(**choice):
        return [it.type for it in both_ways(client, tools=[TOOL], tool_choice=choice).content]

    client = agent(HERMES)
    client.say(f"{CALL}\n{CALL}")
    assert kinds(type="auto") == ["tool_use"] * 2
    assert kinds(type="auto", disable_parallel_tool_use=True) == ["tool_use"]
    assert kinds(type="none") == ["text"]
    client.say("No.", otherwise=b'"}n\n')
    assert kinds(type="any") == kinds(type="tool", name="set_lamp") == ["tool_use"]
    assert both_ways(client, guided_choice=["Yes"], use_beam_search=True).content[0].text == "Yes"
    client.say("No.", otherwise=b"{t")
    assert sdk(client).messages.parse(**USUAL, output_format=Answer).parsed_output.done


def test_thinking_is_allowed_limited_or_turned_off(agent):
    def thought(**thinking):
        return getattr(both_ways(client, thinking=thinking).content[0], "thinking", None)

    client = agent(THINKER)
    client.say("<think>Let me see.</think>Yes")
    assert thought(type="adaptive") == "Let me see."
    assert thought(type="enabled", budget_tokens=3) == "Let"
    assert thought(type="adaptive", display="omitted") == ""
    client.say("Yes", after="<think>\n\n</think>\n\n")
    assert thought(type="disabled") is None
    assert client.runner.prompt == "user: Go<end>"


def test_claude_codes_requests_share_a_prefix_on_a_model_that_does_not_think(agent):
    client = agent(HERMES, server={"api_keys": ["secret"]})
    client.say("Yes")
    for turn in range(2):
        line = f"x-anthropic-billing-header: cc_version=2.1; cch={turn};"
        response = sdk(client, "secret").beta.messages.with_raw_response.create(
            **USUAL | {"stream": True},
            system=[{"type": "text", "text": it} for it in (line, "You are an agent.")],
            tools=[TOOL, SEARCH],
            thinking={"type": "adaptive"},
            output_config={"effort": "high"},
            metadata={"user_id": "a"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        )
        start, *_, delta, _ = response.parse()
    assert response.headers["x-gateway-omitted"] == "web_search,context_management,thinking"
    assert "system: You are an agent.<end>" in client.runner.prompt
    assert delta.usage.input_tokens == 1
    assert start.message.usage.input_tokens == delta.usage.cache_read_input_tokens + 1
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        sdk(client, "wrong").messages.create(**USUAL)
    bearer = anthropic.Anthropic(base_url=client.url, api_key=None, auth_token="secret")
    assert [each.id for each in bearer.models.list()] == ["fake"]


def test_a_failure_in_mid_stream_raises(agent):
    client = agent(HERMES)
    client.say("Hello")
    script = client.runner.script
    client.runner.script = lambda tokens: script(tokens) if tokens[-1] != ord("l") else 1 / 0
    with pytest.raises(anthropic.APIStatusError, match=r"backend failed.*api_error"):
        list(sdk(client).messages.create(**USUAL, stream=True))


PDF = {"type": "document", "source": {"type": "base64", "data": "JVBERg=="}}
UNIQUE = {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}}
BAD = [
    ({"max_tokens": None}, "max_tokens: this is required"),
    ({"messages": user([PDF])}, "messages[0].content[0]: the PDF is damaged"),
    ({"messages": user([{"type": "text", "text": 1}])}, "messages[0].content[0].text: should"),
    ({"messages": user([{"type": "thinking"}])}, "messages[0]: a thinking block belongs"),
    ({"messages": user("a" * 9000)}, "prompt is too long"),
    ({"system": [PDF]}, "system[0]: the PDF is damaged"),
    ({"tools": [SEARCH, TOOL | {"name": ""}]}, "tools[1].name: "),
    ({"tools": [TOOL | {"input_schema": {"type": "array"}}]}, "tools[0].input_schema: "),
    ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "tool_choice: it demands"),
    ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "b"}}, "tool_choice: there is no"),
    ({"output_config": {"format": UNIQUE}}, "output_config.format.schema: "),
    ({"stop_sequences": [""]}, "stop_sequences[0]: "),
    ({"temperature": 9}, "temperature: "),
    ({"stop": ["a"]}, "Unknown field 'stop'. Use 'stop_sequences'."),
    ({"n": 2}, "Unknown field 'n'"),
]


def test_bad_input_gets_anthropics_error_with_the_field(serve):
    client = serve()
    for fields, start in BAD:
        response = client.http.post(PATH, content=json.dumps(USUAL | fields))
        error = types.ErrorResponse.model_validate(response.json(), strict=True).error
        assert (response.status_code, error.type) == (400, "invalid_request_error")
        assert error.message.startswith(start)
