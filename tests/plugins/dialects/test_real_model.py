"""Each dialect's own client takes SmolLM2 through a tool loop, and reuses the first prompt."""

import anthropic
import ollama

from tests.support.server import user

QUESTION = user("What is the weather in Paris?")
RESULT = "It is 18 degrees and sunny in Paris."
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather in a city."}


def test_anthropics_sdk(smol):
    create = anthropic.Anthropic(base_url=smol.url, api_key="unused").messages.create
    asked = {"model": smol.model, "max_tokens": 30, "tools": [WEATHER | {"input_schema": CITY}]}
    asked["extra_body"] = {"temperature": 0}
    first = create(messages=QUESTION, tool_choice={"type": "tool", "name": "get_weather"}, **asked)
    [call] = first.content
    assert (call.name, call.input) == ("get_weather", {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    messages = [*QUESTION, {"role": "assistant", "content": first.content}, *user([result])]
    second = create(messages=messages, **asked)
    assert "18" in second.content[0].text
    first_prompt = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens > 0.9 * first_prompt


def test_ollamas_client(smol):
    api, tools = ollama.Client(smol.url), [{"function": WEATHER | {"parameters": CITY}}]
    asked = {"model": smol.model, "tools": tools, "options": {"temperature": 0, "num_predict": 30}}
    order = user("Call get_weather for Paris.")  # This API has no way to force a call.
    said = api.chat(messages=order, **asked).message
    [call] = said.tool_calls
    assert (call.function.name, call.function.arguments) == ("get_weather", {"city": "Paris"})
    result = {"role": "tool", "tool_name": "get_weather", "content": RESULT}
    lines = api.chat(messages=[*order, said, result], stream=True, **asked)
    assert "18" in "".join(line.message.content for line in lines)
