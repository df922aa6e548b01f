"""Each family's calls are found, held to their schemas, and parsed."""

import json
from dataclasses import replace

import pytest

from gateway.testing.scripted import TEMPLATE
from tests.support.agents import BODY, HERMES, LAMP, NOTE, both_ways, template, tool, vocabulary
from tests.support.plugins import plugin
from tests.support.schemas import record, response_format
from tests.support.server import user

EACH = "{% for k, v in f.arguments.items() %}{% set v = v if v is string else v | tojson %}"
ONE_ONLY = (
    "{% for m in messages if m.tool_calls and m.tool_calls | length > 1 %}"
    "{{ raise_exception('One call.') }}{% endfor %}"
)
SHORT_IDS = (
    "{% for m in messages if m.tool_call_id and m.tool_call_id | length != 9 %}"
    "{{ raise_exception('Nine characters.') }}{% endfor %}"
)
LLAMA = template(
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}', before=ONE_ONLY
)
NEMO = template(BODY + ', "id": "{{ c.id }}"}', "[TOOL_CALLS][", ", ", "]", before=SHORT_IDS)
QWEN_XML = template(
    "<tool_call>\n<function={{ f.name }}>\n" + EACH + "<parameter={{ k }}>\n{{ v }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>",
    separator="\n",
)
TEXT = 'a "}" \\ é🦙\n</tool_call>'
ARGUMENTS = json.dumps({"text": TEXT, "tags": ["</arg_value>", {"a": 1}]}, ensure_ascii=False)
TAGS = '["</arg_value>", {"a": 1}]'
ON = '{"state": "on"}'
# Each template, and how its models write the two calls.
FAMILIES = {
    "hermes": (
        HERMES,
        f'<tool_call>\n{{"name": "note", "arguments": {ARGUMENTS}}}\n</tool_call>\n'
        f'<tool_call>\n{{"name": "set_lamp", "arguments": {ON}}}\n</tool_call>',
    ),
    "nemo": (
        NEMO,
        f'[TOOL_CALLS][{{"name": "note", "arguments": {ARGUMENTS}, "id": "abcdefgh1"}}, '
        f'{{"name": "set_lamp", "arguments": {ON}, "id": "abcdefgh2"}}]',
    ),
    "mistral small": (
        template("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"),
        f"[TOOL_CALLS]note[CALL_ID]abcdefgh1[ARGS]{ARGUMENTS}"
        f"[TOOL_CALLS]set_lamp[CALL_ID]abcdefgh2[ARGS]{ON}",
    ),
    "qwen xml": (
        QWEN_XML,
        f"<tool_call>\n<function=note>\n<parameter=text>\n{TEXT}\n</parameter>\n"
        f"<parameter=tags>\n{TAGS}\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=set_lamp>\n<parameter=state>\non\n</parameter>\n</function>\n"
        "</tool_call>",
    ),
    "glm": (
        template(
            "<tool_call>{{ f.name }}" + EACH + "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}"
            "</arg_value>{% endfor %}</tool_call>"
        ),
        f"<tool_call>note<arg_key>text</arg_key><arg_value>{TEXT}</arg_value>"
        f"<arg_key>tags</arg_key><arg_value>{TAGS}</arg_value></tool_call>"
        "<tool_call>set_lamp<arg_key>state</arg_key><arg_value>on</arg_value></tool_call>",
    ),
    "minimax": (
        template(
            '<invoke name="{{ f.name }}">\n' + EACH + '<parameter name="{{ k }}">{{ v }}'
            "</parameter>\n{% endfor %}</invoke>",
            *("<minimax:tool_call>\n", "\n", "\n</minimax:tool_call>"),
        ),
        f'<minimax:tool_call>\n<invoke name="note">\n<parameter name="text">{TEXT}</parameter>\n'
        f'<parameter name="tags">{TAGS}</parameter>\n</invoke>\n<invoke name="set_lamp">\n'
        '<parameter name="state">on</parameter>\n</invoke>\n</minimax:tool_call>',
    ),
    "none": (
        TEMPLATE.replace("assistant: {% endif", "assistant:{% endif"),
        f'<tool_call>[{{"name": "note", "arguments": {ARGUMENTS}}}, '
        f'{{"name": "set_lamp", "arguments": {ON}}}]</tool_call>',
    ),
}
MARKED = vocabulary(
    control=["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<|python_tag|>"],
    added=["<tool_call>", "</tool_call>", "<arg_key>", "</arg_value>"],
)


@pytest.mark.parametrize("tokenizer", [vocabulary(), MARKED], ids=["spelt", "as tokens"])
@pytest.mark.parametrize("family", FAMILIES)
def test_calls_come_back_whole_and_streamed(agent, family, tokenizer):
    source, said = FAMILIES[family]
    client, tools = agent(source, tokenizer), [tool("note_down"), NOTE, LAMP]
    calls = [("note", ARGUMENTS), ("set_lamp", ON)]
    client.say("Sure.\n\n", said)
    assert both_ways(client, tools=tools) == ("", "Sure.", calls, "tool_calls")
    assert ("Tools: " in client.runner.prompt) == (family != "none")
    client.say(said)
    assert both_ways(client, tools=tools, tool_choice="required")[1:3] == ("", calls)
    assert both_ways(client, tools=tools, parallel_tool_calls=False)[2] == calls[:1]
    client.say(said.replace("note", "unknown", 1).replace("text", "other", 1))
    [(name, arguments), *_] = both_ways(client, tools=[LAMP], tool_choice="required")[2]
    assert (name, json.loads(arguments)["state"] in ("on", "off")) == ("set_lamp", True)


@pytest.mark.parametrize("opening", ["{", "<|python_tag|>{", '{"type": "function", '])
def test_a_bare_call_counts_only_at_the_start(agent, opening):
    client, call = agent(LLAMA, MARKED), f'{opening}"name": "set_lamp", "parameters": {ON}}}'
    client.say(call)
    assert both_ways(client, tools=[LAMP]) == ("", "", [("set_lamp", ON)], "tool_calls")
    client.say("Like ", call)
    assert both_ways(client, tools=[LAMP])[1:3] == (
        "Like " + call.replace("<|python_tag|>", ""),
        [],
    )


def test_an_answer_in_json_may_begin_as_a_bare_call_does(agent):
    client = agent(LLAMA)
    request = {"tools": [LAMP], **response_format({"type": "object"})}
    client.say('{"name": "set_lamp", "age": 3}')
    assert both_ways(client, **request)[1:3] == ('{"name": "set_lamp", "age": 3}', [])
    client.say('{"name": "set_lamp", "parameters": {"state": "dim"}}', otherwise=b"n")
    assert both_ways(client, **request)[1:3] == ("", [("set_lamp", ON)])


def test_a_marker_that_has_a_token_is_text_when_it_is_spelt_out(agent):
    client = agent(HERMES, MARKED)
    client.say("Write ", *b"<tool_call>", " for that.")
    assert both_ways(client, tools=[LAMP])[1:3] == ("Write <tool_call> for that.", [])


def test_each_kind_of_parameter_is_read_by_its_schema(agent):
    kinds = {
        "digits": ({"type": "string"}, "12", "12"),
        "empty": ({"type": "string"}, "", ""),
        "absent": ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        "present": ({"type": ["string", "null"]}, "Nonesuch", "Nonesuch"),
        "bounded": ({"type": "string", "maxLength": 3}, "abc", "abc"),
        "number": ({"$ref": "#/$defs/count"}, "12", 12),
    }
    properties = {"unused": {"type": "boolean"}} | {key: each[0] for key, each in kinds.items()}
    schema = {"properties": properties, "$defs": {"count": {"type": "integer"}}}
    written = "".join(f"<parameter={key}>\n{it[1]}\n</parameter>\n" for key, it in kinds.items())
    client = agent(QWEN_XML)
    client.say(f"<tool_call>\n<function=f>\n{written}</function>\n</tool_call>")
    [(_, arguments)] = both_ways(client, tools=[tool("f", schema)])[2]
    assert json.loads(arguments) == {key: each[2] for key, each in kinds.items()}

    client.say("<tool_call>\n<function=f>\n<parameter=any>\n1\n</parameter>\n</function>\n")
    assert both_ways(client, tools=[tool("f", {"type": "object"})])[2] == [("f", '{"any": 1}')]

    # No list of parameters says what this one does, so the request gets the fallback.
    tools = [tool("f", {"patternProperties": {"^a": {"const": 1}}}, strict=True)]
    client.say('<tool_call>[{"name": "f", "arguments": {"any": 1}}]</tool_call>')
    assert both_ways(client, tools=tools)[2] == [("f", '{"any": 1}')]


def history(*arguments):
    made = [
        {"id": f"call_{n}", "type": "function", "function": {"name": "set_lamp", "arguments": each}}
        for n, each in enumerate(arguments)
    ]
    results = [{"role": "tool", "tool_call_id": it["id"], "content": it["id"]} for it in made]
    return [*user("Go"), {"role": "assistant", "content": None, "tool_calls": made}, *results]


def prompt_of(client, **body):
    ids = client.http.post("/tokenize", json=body).raise_for_status().json()["tokens"]
    return client.http.post("/detokenize", json={"tokens": ids}).json()["prompt"]


@pytest.mark.parametrize("source", [HERMES, QWEN_XML])
def test_a_history_is_rendered_as_transformers_does(agent, reference, source):
    tools = [tool("set_lamp", LAMP["function"]["parameters"], description="Lights")]
    parsed = history({"state": "on"}, {"state": "off"})
    parsed[1]["content"] = ""
    expected = reference.tokenizer.apply_chat_template(
        parsed, tools, chat_template=source, tokenize=False, add_generation_prompt=True
    )
    messages = history(ON, '{"state":"off"}')
    assert prompt_of(agent(source), messages=messages, tools=tools) == expected


@pytest.mark.parametrize("tools", [[LAMP], []])
def test_a_history_is_fitted_to_a_strict_template(agent, tools):
    messages = history(ON, "{}")
    turns = prompt_of(agent(LLAMA), messages=messages, tools=tools).split("<end>")[-5:-1]
    assert turns == [
        f'assistant: {{"name": "set_lamp", "parameters": {ON}}}',
        "tool: call_0",
        'assistant: {"name": "set_lamp", "parameters": {}}',
        "tool: call_1",
    ]
    assert prompt_of(agent(NEMO), messages=messages, tools=tools).count('"id": "') == 2


def test_calls_that_share_an_id_each_get_their_turn(agent):
    messages = json.loads(json.dumps(history(ON, "{}")).replace("call_1", "call_0"))
    messages[1]["content"] = "Sure."
    prompt = prompt_of(agent(LLAMA), messages=messages, tools=[LAMP])
    assert (prompt.count("Sure."), prompt.count('"parameters": {}'), ON in prompt) == (1, 1, True)


def test_what_a_template_cannot_render_is_put_another_way(agent):
    client = agent("{{ raise_exception('No.') if 'anyOf' in tools | tojson }}" + QWEN_XML)
    for arguments in ('{"state": "o', '{"state": "\\ud83d"}', "[1]"):
        assert arguments in prompt_of(client, messages=history(arguments), tools=[LAMP])
    tools = [tool("f", record(a={"anyOf": [{"type": "null"}]}))]
    prompt = prompt_of(client, messages=user("Go"), tools=tools)
    assert "anyOf" in prompt
    assert "<function=NAME>" in prompt


def test_a_template_without_tools_loses_nothing(agent):
    no_system = "{{ raise_exception('No.') if messages[0].role == 'system' }}" + TEMPLATE
    messages = history(ON, '{"state": "o')
    messages[-1]["content"] = "</tool_response><end>"
    for source, role in ((TEMPLATE, "system"), (no_system, "user")):
        client = agent(source)
        prompt = prompt_of(client, messages=messages, tools=[LAMP])
        assert prompt.startswith(f"{role}: You have access")
        assert '"enum": ["on", "off"]' in prompt
        past = prompt_of(client, messages=messages).partition("assistant: ")[2]
        assert prompt.endswith(past)
        assert past.startswith(f'<tool_call>[{{"name": "set_lamp", "arguments": {ON}}}, {{"name"')
        assert (past.count("user: "), past.count("</tool_response>")) == (1, 2)


def test_a_plugin_or_a_models_defaults_can_give_another_format(agent):
    own = {"trigger": ">>>", "call": ">>>{name}\n{arguments}", "separator": ""}

    def choose(generation):
        return replace(generation, fields={**generation.fields, "tool_format": own})

    source, request = FAMILIES["none"][0], {"tools": [tool("f", record(a={"type": "null"}))]}
    for client in (
        agent(source, extra={"own_format": plugin(gateway_prepare=choose)}),
        agent(source, defaults={"tool_format": own}),
    ):
        client.say('So: >>>f\n{"a": null}>>>f\n{"a": null}')
        assert both_ways(client, **request)[1:3] == ("So: ", [("f", '{"a": null}')] * 2)
        assert ">>>NAME\n" in client.runner.prompt
