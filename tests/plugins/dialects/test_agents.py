"""What keeps an agent's session going, in each API: new fields, odd results, thinking, overflow."""

import json
import re
from copy import deepcopy

import anthropic
import pytest

from gateway.testing import ScriptedRunner, saying
from tests.plugins.dialects.test_anthropic import PDF, USUAL, both_ways, sdk
from tests.plugins.dialects.test_anthropic import TOOL as ANTHROPICS_TOOL
from tests.support import responses
from tests.support.agents import HERMES, LAMP, THINKER
from tests.support.responses import CALL
from tests.support.seeing import Seeing, data_url, image_part, letters
from tests.support.server import user

CHAT, MESSAGES, RESPONSES, OLLAMA = (
    "/v1/chat/completions",
    "/v1/messages",
    "/v1/responses",
    "/api/chat",
)
SHOWS_THINKING = "{{ messages | map(attribute='reasoning_content') | join }}" + THINKER
INSTRUCTION = {"role": "system", "content": "Be.", "output_config": {}}
NOTE = "which cannot be shown to you"
# The schemas and arguments within these are the client's own.
FREE = {"parameters", "input_schema", "arguments", "input", "cache_control"}


def after_a_call(path, *parts):
    """A body whose last message is a tool's result."""
    function = {"name": "set_lamp", "arguments": "{}"}
    if path == MESSAGES:
        call = {"type": "tool_use", "id": "a", "name": "set_lamp", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": parts}
        messages = [*user("Go"), {"role": "assistant", "content": [call]}, *user([result])]
        return {"messages": messages, "tools": [ANTHROPICS_TOOL], "max_tokens": 2}
    if path == RESPONSES:
        call = {"type": "function_call", "call_id": "a", **function}
        result = {"type": "function_call_output", "call_id": "a", "output": parts}
        items = [*user("Go"), call, result]
        return {"input": items, "tools": [responses.TOOL], "max_output_tokens": 2}
    if path == OLLAMA:
        call = {"role": "assistant", "tool_calls": [{"function": function | {"arguments": {}}}]}
        messages = [*user("Go"), call, {"role": "tool", "content": "ok"}]
        return {"messages": messages, "tools": [LAMP], "options": {"num_predict": 2}}
    call = {
        "role": "assistant",
        "tool_calls": [{"id": "a", "type": "function", "function": function}],
    }
    messages = [*user("Go"), call, {"role": "tool", "tool_call_id": "a", "content": parts}]
    return {"messages": messages, "tools": [LAMP], "max_tokens": 2}


def objects_in(value):
    if isinstance(value, dict):
        yield value
        value = [it for key, it in value.items() if key not in FREE or isinstance(it, list)]
    for each in value if isinstance(value, list) else ():
        yield from objects_in(each)


def omitted(response):
    assert response.status_code == 200, response.text
    return response.headers.get("x-gateway-omitted", "").split(",")


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES, OLLAMA])
def test_a_new_key_in_any_object_is_left_out_and_named(agent, path):
    client, kind = agent(HERMES), "input_text" if path == RESPONSES else "text"
    body = json.loads(json.dumps(after_a_call(path, {"type": kind, "text": "ok"})))
    client.http.post(path, json=body)
    prompt, count = client.runner.prompt, len([*objects_in(body)])
    assert count > 5
    for at in range(count):
        changed = deepcopy(body)
        (place := [*objects_in(changed)][at])["novel"] = {"a": 1}
        assert "novel" in omitted(client.http.post(path, json=changed))[-1], place
        assert client.runner.prompt == prompt


def test_a_chat_still_refuses_a_new_key(serve):
    assert serve().error(messages=user("Go"), novel=1)["code"] == "unknown_parameter"


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (MESSAGES, {"thinking": {"type": "adaptive", "display": "updates"}}, "display"),
        (MESSAGES, {"safeguards": [{"type": "a"}]}, "safeguards"),
        (MESSAGES, {"messages": [*user("Go"), INSTRUCTION]}, "output_config"),
        (MESSAGES, {"messages": user([{"type": "fallback"}]) + user("Go")}, "fallback"),
        (RESPONSES, {"text": {"verbosity": "low"}}, "verbosity"),
        (RESPONSES, {"reasoning": {"summary": "detailed"}}, "summary"),
        (RESPONSES, {"reasoning": {"effort": "high"}}, "effort"),
        (RESPONSES, {"reasoning": {"effort": "huge"}}, "effort"),
        (RESPONSES, {"include": ["novel"]}, "novel"),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (RESPONSES, {"tools": [{"type": "novel"}]}, "novel"),
        (RESPONSES, {"input": [{"type": "novel", "id": "a"}, *user("Go")]}, "novel"),
        (OLLAMA, {"num_predict": 5}, "num_predict"),
        (OLLAMA, {"options": {"max_tokens": 5}}, "max_tokens"),
        (OLLAMA, {"think": True}, "think"),
    ],
)  # fmt: skip
def test_hints_and_new_kinds_are_left_out_and_named(agent, path, fields, name):
    usual = {MESSAGES: USUAL, RESPONSES: {"input": "Go"}, OLLAMA: {"messages": user("Go")}}[path]
    client = agent(HERMES)
    assert name in ",".join(omitted(client.http.post(path, json=usual | fields)))
    assert "user: Go" in client.runner.prompt


def picture(path, url):
    if path == MESSAGES:
        return {"type": "image", "source": {"type": "base64", "data": url.partition(",")[2]}}
    return image_part(url) if path == CHAT else {"type": "input_image", "image_url": url}


@pytest.mark.parametrize(
    ("path", "file"),
    [
        (CHAT, {"type": "file", "file": {"file_data": "JVBERg=="}}),
        (MESSAGES, PDF),
        (RESPONSES, {"type": "input_file", "file_data": "JVBERg=="}),
    ],
)
def test_what_a_model_cannot_read_in_a_result_becomes_a_note(agent, serve, path, file):
    whole = picture(path, data_url(letters("abc")))
    broken = picture(path, data_url(letters("abc")[:45]))
    blind, seeing = agent(HERMES), serve(Seeing(), model={"chat_template": HERMES})
    for part in file, {"type": "novel"}, whole, broken:
        assert omitted(blind.http.post(path, json=after_a_call(path, part))) != [""]
        assert NOTE in blind.runner.prompt
    assert omitted(seeing.http.post(path, json=after_a_call(path, broken, whole))) == ["image"]
    assert re.search(rf"{NOTE}.*\[aaabbbccc]", seeing.runner.last_read(), re.DOTALL)


def test_a_late_tool_is_shown_where_it_is_loaded_and_can_be_called(agent):
    client = agent(HERMES)
    search = {"name": "search", "input_schema": {"type": "object"}}
    tools = [search, ANTHROPICS_TOOL | {"defer_loading": True}]
    both_ways(client, tools=[search])
    before = client.runner.prompt
    client.say(CALL)
    body = after_a_call(MESSAGES, {"type": "tool_reference", "tool_name": "set_lamp"})
    [call] = both_ways(client, messages=body["messages"], tools=tools).content
    assert (call.name, call.input) == ("set_lamp", {"state": "on"})
    assert client.runner.prompt.startswith(before)
    assert '"enum": ["on", "off"]' in client.runner.prompt.removeprefix(before)


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_is_signed_and_comes_back_to_the_model(agent, display):
    client = agent(SHOWS_THINKING)
    client.say("<think>Hm, 東京.</think>Yes")
    blocks = both_ways(client, thinking={"type": "adaptive", "display": display}).content
    assert blocks[0].signature
    history = [*user("Go"), {"role": "assistant", "content": blocks}, *user("On")]
    sdk(client).messages.create(**USUAL | {"messages": history})
    assert client.runner.prompt.startswith("Hm, 東京.user: Go")


def test_thinking_comes_back_in_a_responses_encrypted_content_and_in_a_chat(agent):
    client = agent(SHOWS_THINKING)
    client.say("<think>Hm.</think>Yes")
    thought, answer = responses.whole(client, include=["reasoning.encrypted_content"])["output"]
    del thought["content"]
    responses.whole(client, input=[*user("Go"), thought, answer, *user("On")])
    assert client.runner.prompt.startswith("Hm.user: Go")
    cut_off = {"role": "assistant", "reasoning_content": "Well"}
    client.reply(messages=[*user("Go"), cut_off, *user("On")], max_tokens=1)
    assert client.runner.prompt.startswith("Welluser: Go")


def test_an_overflow_is_told_in_each_apis_own_words(agent):
    client, messages = agent(HERMES), user("a" * 9000)
    tokens = 9000 + len("user: ") + 1 + len("assistant:")
    error = client.error(messages=messages)
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith(
        "This model's maximum context length is 8192 tokens. "
        f"However, your messages resulted in {tokens} tokens"
    )
    with pytest.raises(anthropic.BadRequestError, match=f"too long: {tokens} tokens > 8192 max"):
        sdk(client).messages.create(**USUAL | {"messages": messages}, stream=True)
    refusal = client.http.post(OLLAMA, json={"messages": messages}).json()["error"]
    assert refusal.startswith("the input length exceeds the context length")
    # OpenAI sends this code too, though its SDK's type does not list it.
    stream = client.http.post(RESPONSES, json={"input": messages, "stream": True})
    first, *_, last = map(json.loads, re.findall("data: (.*)", stream.text))
    assert (first["type"], last["type"]) == ("response.created", "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"


def test_a_long_prefill_sends_each_apis_own_events(serve):
    runner = ScriptedRunner(saying("Hi"), delay=0.05, batch_tokens=16)
    client = serve(runner, server={"keep_alive_seconds": 0.01})
    kinds = [it["type"] for it in responses.events(client, input="a" * 50)]
    assert kinds[: kinds.index("response.output_item.added")].count("response.in_progress") > 2
    text = client.http.post(
        MESSAGES, json=USUAL | {"messages": user("b" * 50), "stream": True}
    ).text
    assert 'event: ping\ndata: {"type":"ping"}' in text
