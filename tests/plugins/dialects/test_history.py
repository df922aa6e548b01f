"""What a client says reaches the model or gets a 400, in whichever API's form it comes."""

import pytest

from gateway.testing import ScriptedRunner
from tests.plugins.dialects.test_anthropic import TOOL as LAMP_FOR_CLAUDE
from tests.plugins.dialects.test_anthropic import USUAL, sdk
from tests.support.agents import HERMES
from tests.support.responses import CALL, TOOL, whole
from tests.support.schemas import record
from tests.support.seeing import Seeing, data_url, letters
from tests.support.server import user

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ONE = record(a={"const": 1})


def ask(client, path, turns, **body):
    own = {"input": turns} if path == RESPONSES else USUAL | {"messages": turns}
    return client.http.post(path, json=own | {"temperature": 0} | body)


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_another_apis_text_and_images_are_read_and_any_other_part_is_refused(serve, path):
    client, url = serve(Seeing(), model={"defaults": {"max_tokens": 1}}), data_url(letters("a"))
    parts = [
        {"type": "text", "text": "One"},
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "input_text", "text": "Two"},
        {"type": "input_image", "image_url": url},
    ]
    ask(client, path, user(parts)).raise_for_status()
    assert "".join(client.runner.last_read().split()).startswith("user:One[aaa]Two[aaa]")
    for kind in ("container_upload", "hologram"):
        refused = ask(client, path, user([parts[0], {"type": kind, "file_id": "a"}]))
        assert (refused.status_code, kind in refused.text) == (400, True)


def test_results_in_mcps_form_and_of_the_shell_are_history(agent):
    client = agent(HERMES)
    output = {"stdout": "a.txt", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}
    items = [
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {
            "type": "function_call_output",
            "call_id": "1",
            "output": [{"type": "text", "text": "Sunny"}],
        },
        {"type": "shell_call", "call_id": "2", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "2", "output": [output]},
    ]
    ask(client, RESPONSES, [*user("Go"), *items]).raise_for_status()
    assert "tool: Sunny<end>" in client.runner.prompt
    assert '"name": "shell", "arguments": {"action": {"commands": ["ls"]}}' in client.runner.prompt
    assert '"stdout": "a.txt"' in client.runner.prompt


def test_a_summary_is_read_and_a_thread_is_refused(agent):
    client = agent(HERMES)
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": "She is Ann."}]}
    ask(client, MESSAGES, [*user("Go"), summary, *user("Who?")]).raise_for_status()
    assert "assistant: She is Ann.<end>user: Who?" in client.runner.prompt
    refused = ask(client, MESSAGES, user("Who?"), thread={"type": "continue"})
    assert (refused.status_code, "thread" in refused.text) == (400, True)


def test_tools_are_added_and_withdrawn_in_messages(agent):
    client = agent(HERMES)
    client.say(CALL)
    reference = {"type": "tool_reference", "name": "set_lamp"}
    definition = {"type": "tool_definition", "definition": LAMP_FOR_CLAUDE}

    def reason(*changes, **body):
        blocks = [{"type": f"tool_{kind}", "tool": tool} for kind, tool in changes]
        turns = [*user("Go"), {"role": "system", "content": blocks}]
        return ask(client, MESSAGES, turns, **body).raise_for_status().json()["stop_reason"]

    assert reason(("addition", definition)) == "tool_use"
    assert reason(("removal", reference), tools=[LAMP_FOR_CLAUDE]) == "end_turn"
    assert "set_lamp" not in client.runner.prompt
    back = ("removal", reference), ("addition", reference)
    assert reason(*back, tools=[LAMP_FOR_CLAUDE]) == "tool_use"


def test_tools_are_added_and_withdrawn_in_responses(agent):
    client = agent(HERMES)
    client.say(CALL)
    reference = {"type": "function", "name": "set_lamp"}

    def calls(*items, **body):
        output = whole(client, input=[*user("Go"), *items], **body)["output"]
        return output[-1]["type"] == "function_call"

    def update(**tools):
        return {"type": "configuration_update", "tools": tools}

    assert calls({"type": "additional_tools", "role": "developer", "tools": [TOOL]})
    assert calls({"type": "tool_search_output", "call_id": "1", "tools": [TOOL]})
    assert calls(update(add=[{"definition": TOOL}]))
    assert not calls(update(remove=[reference]), tools=[TOOL])
    assert not calls(update(replace=[]), tools=[TOOL])
    assert calls(update(remove=[reference]), update(add=[{"reference": reference}]), tools=[TOOL])
    assert ask(client, RESPONSES, [*user("Go"), update(remove=[reference])]).status_code == 400


def test_a_schema_is_enforced_wherever_it_stands(serve):
    client = serve()
    flat = {"type": "json_schema", "name": "a", "schema": ONE}
    nested = {"type": "json_schema", "json_schema": {"name": "a", "schema": ONE}}
    update = {"type": "configuration_update", "text": {"format": flat}}
    for body in ({"text": {"format": nested}}, {"input": [*user("Go"), update]}):
        [message] = whole(client, max_output_tokens=60, **body)["output"]
        assert "".join(message["content"][0]["text"].split()) == '{"a":1}'
    own = {"type": "json_schema", "schema": ONE}
    [block] = ask(client, MESSAGES, user("Go"), output_format=own).json()["content"]
    assert "".join(block["text"].split()) == '{"a":1}'


def test_anthropics_client_lists_models_and_learns_that_the_context_is_full(serve):
    claude = sdk(serve(ScriptedRunner(context_length=64)))
    [model] = claude.models.list()
    assert (model.type, model.display_name, model.max_input_tokens) == ("model", "fake", 64)
    assert model.created_at.year >= 2025
    assert claude.messages.create(**USUAL).stop_reason == "model_context_window_exceeded"
    assert claude.messages.create(**USUAL | {"max_tokens": 3}).stop_reason == "max_tokens"


def test_a_template_gets_the_further_keys_of_a_text_part(serve):
    template = (
        "{% for m in messages %}{% if m.content is string %}{{ raise_exception('A list!') }}"
        "{% endif %}{% set part = m.content[0] %}"
        "{{ part.source_lang_code }}>{{ part.target_lang_code }}: {{ part.text }}{% endfor %}"
    )
    part = {"type": "text", "source_lang_code": "cs", "target_lang_code": "de", "text": "Ahoj"}
    for source, expected in ((template, "cs>de: Ahoj"), (None, "user: Ahoj<end>assistant: ")):
        client = serve(model={"chat_template": source})
        ids = client.http.post("/tokenize", json={"messages": user([part])}).json()["tokens"]
        assert client.runner.tokenizer.decode(ids) == expected
