"""/v1/responses, against the OpenAI SDK and its types."""

from itertools import groupby

import openai
import pytest
from pydantic import BaseModel

from tests.support.agents import LAMP, THINKER
from tests.support.responses import EVERYTHING, PATH, SEARCH, TOOL, events, whole
from tests.support.server import error_in, user


def without_ids(items):
    return [{key: item[key] for key in item.keys() - {"id", "call_id"}} for item in items]


def test_the_events_come_in_order_and_add_up_to_the_whole_response(agent):
    client = agent(THINKER)
    client.say(EVERYTHING)
    found, response = events(client, tools=[TOOL]), whole(client, tools=[TOOL])

    def text(name):
        return ["content_part.added", f"{name}.delta", f"{name}.done", "content_part.done"]

    call = ["function_call_arguments.delta", "function_call_arguments.done"]
    steps = [
        step
        for own in (text("reasoning_text"), text("output_text"), call, call)
        for step in ("output_item.added", *own, "output_item.done")
    ]
    kinds = [kind for kind, _ in groupby(each["type"].removeprefix("response.") for each in found)]
    assert kinds == ["created", "in_progress", *steps, "completed"]
    output = found[-1]["response"]["output"]
    assert without_ids(output) == without_ids(response["output"])
    assert [each["item"] for each in found if each["type"].endswith("item.done")] == output
    joined = [
        "".join(each.get("delta", "") for each in found if each.get("item_id") == item["id"])
        for item in output
    ]
    assert joined == ["Hm.", "Sure.", *['{"state": "on"}'] * 2]
    assert joined == [item.get("arguments") or item["content"][0]["text"] for item in output]
    assert response["usage"]["output_tokens_details"] == {
        "reasoning_tokens": 1 + len("Hm.</think>")
    }


def test_a_tool_loop_in_the_sdk_gives_the_prompt_that_a_chat_does(agent):
    client = agent("{{ messages | map(attribute='reasoning_content') | join }}" + THINKER)
    client.say(EVERYTHING)
    asked = {"model": "default", "instructions": "Be kind.", "tools": [TOOL], "temperature": 0}
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "And brief."}]},
        *user("Go"),
    ]
    with client.sdk.responses.stream(input=items, **asked) as stream:
        first = stream.get_final_response()
    assert first.output_text == "Sure."
    items += [each.model_dump(warnings=False) for each in first.output]
    items += [
        {"type": "function_call_output", "call_id": each.call_id, "output": "ok"}
        for each in first.output[2:]
    ]
    client.sdk.responses.create(input=items, **asked)
    prompt = client.runner.prompt

    messages = [{"role": "system", "content": "Be kind.\n\nAnd brief."}, *user("Go")]
    messages.append(client.choice(messages=messages, tools=[LAMP], temperature=0)["message"])
    client.choice(
        messages=messages + [{"role": "tool", "content": "ok"}] * 2, tools=[LAMP], max_tokens=1
    )
    assert prompt == client.runner.prompt
    assert prompt.startswith("Hm.")


def test_a_typed_answer_with_logprobs(agent):
    class Answer(BaseModel):
        done: bool

    client = agent(THINKER)
    client.say("Yes.", otherwise=b"{t")
    response = client.sdk.responses.parse(
        model="default", input="Go", text_format=Answer, top_logprobs=2, temperature=0
    )
    assert response.output_parsed == Answer(done=True)
    scores = response.output[0].content[0].logprobs
    assert "".join(each.token for each in scores) == response.output_text
    assert {len(each.top_logprobs) for each in scores} == {2}
    found = events(client, include=["message.output_text.logprobs"])
    assert [it["token"] for each in found if "delta" in each for it in each["logprobs"]] == [
        *"Yes."
    ]


def test_limits_efforts_choices_and_a_chats_further_fields_apply(agent):
    client = agent(THINKER, plugins={"reasoning": {"budgets": {"low": 1}}})
    client.say(EVERYTHING, otherwise=b"n")
    *_, item, last = events(client, max_output_tokens=3)
    assert (last["type"], item["item"]["status"]) == ("response.incomplete", "incomplete")
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    choice = {"type": "function", "name": "set_lamp"}
    thought, call = whole(client, reasoning={"effort": "low"}, tools=[TOOL], tool_choice=choice)[
        "output"
    ]
    assert (thought["content"][0]["text"], call["name"]) == ("H", "set_lamp")
    assert whole(client, guided_choice=["No"])["output"][-1]["content"][0]["text"] == "No"
    assert whole(client, max_output_tokens=0)["output"][0]["content"][0]["text"] == ""


def test_a_failure_in_mid_stream_never_looks_like_success(agent):
    client = agent(THINKER)
    client.say("Hello")
    script = client.runner.script
    client.runner.script = lambda tokens: script(tokens) if tokens[-1] != ord("l") else 1 / 0
    *_, error, last = events(client)
    assert (error["type"], last["response"]["status"]) == ("error", "failed")
    with pytest.raises(openai.APIError, match="backend failed"):
        list(client.sdk.responses.create(model="default", input="Go", temperature=0, stream=True))


IMAGE = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
UNIQUE = {"type": "json_schema", "name": "a", "schema": {"type": "array", "uniqueItems": True}}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "not stored"),
        ({"tools": [SEARCH, {**TOOL, "name": ""}]}, "tools[1].name", "tools[1].name"),
        ({"tools": [SEARCH], "tool_choice": SEARCH}, "tool_choice", "hosted tool"),
        ({"tools": [SEARCH], "tool_choice": "required"}, "tool_choice", "hosted tool"),
        ({"conversation": "conv_1"}, "conversation", "previous_response_id"),
        ({"background": True}, "background", "Use `stream`"),
        ({"input": [IMAGE]}, "input[0].content[0]", "not a whole PNG"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].id", "not stored"),
        ({"input": [{"type": "function_call"}]}, "input[0].name", "string"),
        ({"input": []}, "input", "input"),
        ({"input": "a" * 9000}, "input", "no room"),
        ({"tools": [{**TOOL, "name": ""}]}, "tools[0].name", "tools[0].name"),
        ({"text": {"format": UNIQUE}}, "text.format.schema", "uniqueItems"),
        ({"max_tokens": 5}, "max_tokens", "max_output_tokens"),
        ({"messages": user("Go")}, "messages", "Use 'input'"),
    ],
)
def test_what_is_not_offered_is_refused_with_what_to_do(fake, fields, param, words):
    error = error_in(fake.http.post(PATH, json={"input": "Go", **fields}), 400)
    assert error["param"] == param
    assert words in error["message"]
