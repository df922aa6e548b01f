"""Calls and thinking as each family writes them. `python -m checks.templates` has the real ones."""

import pytest

from gateway.testing.scripted import ScriptedBackend
from tests.support.agents import HERMES, HERMES_CALL, LAMP, template, tool, vocabulary
from tests.support.calls import Reciter, recite, vocabulary_for
from tests.support.schemas import record, response_format
from tests.support.server import running, user
from tests.support.templates.calls import check

EACH = "{% for k, v in f.arguments.items() %}"
VALUE = "{{ v if v is string else v | tojson }}"
JSON = "{{ f.arguments | tojson }}"
GEMMA = """{% macro spell(v) %}{% if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{{ '{' }}{% for k in v | sort %}{{ ',' if not loop.first }}{{ k }}:
{{- spell(v[k]) }}{% endfor %}}
{%- elif v is iterable %}[{% for it in v %}{{ ',' if not loop.first }}{{ spell(it) }}{% endfor %}]
{%- else %}{{ 'None' if v is none else v | tojson }}{% endif %}{% endmacro %}"""
XML = """{% macro spell(v) %}{% if v is mapping %}{% for k in v if v[k] is not none -%}
@<{{ k }}>{{ spell(v[k]) }}@</{{ k }}>{% endfor %}
{%- elif v is string %}{{ v }}
{%- elif v is iterable %}{% for it in v %}@<item>{{ spell(it) }}@</item>{% endfor %}
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}"""
HARMONY = template(
    " to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + JSON,
    separator="<|end|><|start|>assistant",
    before="{# <|channel|>analysis<|message|> <|constrain|> #}",
)
FAMILIES = {
    "gpt-oss": HARMONY,
    "gemma 4": template(
        "<|tool_call>call:{{ f.name }}{{ spell(f.arguments) }}<tool_call|>", before=GEMMA
    ),
    "deepseek v3.1": template(
        "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>" + JSON + "<｜tool▁call▁end｜>",
        *("<｜tool▁calls▁begin｜>", "", "<｜tool▁calls▁end｜>"),
    ),
    "deepseek v4": template(
        '<｜DSML｜invoke name="{{ f.name }}">\n' + EACH + '<｜DSML｜parameter name="{{ k }}" '
        'string="{{ (v is string) | tojson }}">' + VALUE + "</｜DSML｜parameter>\n{% endfor %}"
        "</｜DSML｜invoke>",
        *("<｜DSML｜tool_calls>\n", "\n", "\n</｜DSML｜tool_calls>"),
    ),
    "kimi k2": template(
        "<|tool_call_begin|>functions.{{ f.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
        + JSON
        + "<|tool_call_end|>",
        *("<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>"),
    ),
    "seed-oss": template(
        "<seed:tool_call>\n<function={{ f.name }}>\n" + EACH + "<parameter={{ k }}>{{ v }}"
        "</parameter>\n{% endfor %}</function>\n</seed:tool_call>",
        separator="\n",
    ),
    "minimax m3": template(
        '@<invoke name="{{ f.name }}">{{ spell(f.arguments) }}@</invoke>\n',
        *("@<tool_call>\n", "", "@</tool_call>"),
        before=XML,
    ).replace("@", "]<]minimax[>["),
    "cohere": template(
        '{"tool_call_id": "{{ loop.index0 }}", "tool_name": "{{ f.name }}", "parameters": '
        + JSON
        + "}",
        *("<|START_ACTION|>[\n    ", ",\n    ", "\n]<|END_ACTION|>"),
    ),
    "lfm": template(
        "{{ f.name }}("
        + EACH
        + "{{ ', ' if not loop.first }}{{ k }}={{ '%r' % (v,) }}{% endfor %})",
        *("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
    ),
}
ON = [("set_lamp", {"state": "on"})]
CALL = '<tool_call>\n{"name": "set_lamp", "arguments": {"state": "on"}}\n</tool_call>'


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_the_calls_that_a_template_renders_are_admitted_and_read_back(family):
    kind, verdicts = check(FAMILIES[family])
    assert kind == "native"
    assert [case for case, verdict in verdicts if verdict != "equal"] == []


@pytest.fixture
def reciting(serve):
    def start(source, tokenizer=None):
        runner = Reciter(tokenizer or vocabulary_for(source))
        client = serve(runner, model={"chat_template": source})
        client.recite = lambda text, **request: recite(client, runner, text, **request)
        client.prompt = lambda **body: runner.tokenizer.decode(client.ids(**body))
        client.ids = lambda **body: client.http.post("/tokenize", json=body).json()["tokens"]
        return client

    return start


def test_harmonys_channels_are_thinking_content_and_calls(reciting):
    client, then = reciting(HARMONY), "<|end|><|start|>assistant"
    thought = f"<|channel|>analysis<|message|>Hm.{then}"
    for header in (
        "<|channel|>commentary to=functions.set_lamp <|constrain|>json",
        "<|channel|>commentary to=functions.set_lamp",
        " to=functions.set_lamp<|channel|>commentary<|constrain|>json",
    ):
        call = f'{header}<|message|>{{"state":"on"}}'
        for choice in ("auto", "required"):
            found = client.recite(thought + call, tools=[LAMP], tool_choice=choice)
            assert found == ("Hm.", "", ON, "tool_calls")
        plan = f"<|channel|>commentary<|message|>At once.{then}"
        assert client.recite(thought + plan + call, tools=[LAMP])[:3] == ("Hm.", "At once.", ON)
        assert client.recite(call, tools=[LAMP])[:3] == ("", "", ON)
    done = response_format(record(done={"type": "boolean"}))
    for header in ("final", "final <|constrain|>json"):
        for fields in ({}, done, {"tools": [LAMP], **done}):
            text = f'{thought}<|channel|>{header}<|message|>{{"done": true}}'
            assert client.recite(text, **fields) == ("Hm.", '{"done": true}', [], "stop")


# The start of a reply, the thinking's two ends, the answer's start, and the end of a message.
THINKERS = {
    "qwen": ("assistant\n", "<think>\n", "\n</think>\n\n", "", "<end>"),
    "mistral": ("", "[THINK]", "[/THINK]", "", "<end>"),
    "seed": ("assistant\n", "<seed:think>", "</seed:think>", "", "<end>"),
    "gemma": ("model\n", "<|channel>thought\n", "\n<channel|>", "", "<end>"),
    "cohere": ("", "<|START_THINKING|>", "<|END_THINKING|>", "<|START_RESPONSE|>", "<end>"),
    "gpt-oss": (
        *("<|start|>assistant", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        *("<|channel|>final<|message|>", "<|end|>"),
    ),
    "solar": (
        *("<|begin|>assistant", "<|think|>", "<|end|><|begin|>assistant"),
        *("<|content|>", "<|end|>"),
    ),
    "muse": (
        *("<|start|>assistant", " to=self<|message|>", "<|eom|><|start|>assistant"),
        *(" to=user<|message|>", "<|eom|>"),
    ),
}


@pytest.mark.parametrize("family", THINKERS)
def test_thinking_and_the_answer_come_apart_however_a_prompt_ends(reciting, family):
    start, opening, closing, header, end = THINKERS[family]
    source = (
        f"{{% for m in messages %}}{{% if m.role == 'assistant' %}}{start}"
        f"{{% if m.reasoning_content %}}{opening}{{{{ m.reasoning_content }}}}{closing}"
        f"{{% endif %}}{header}{{% endif %}}{{{{ m.content }}}}{end}{{% endfor %}}"
        f"{{{{ {start!r} if add_generation_prompt }}}}"
    )
    found = reciting(source).recite(f"{opening}A sum.{closing}{header}Four.")
    assert found == ("A sum.", "Four.", [], "stop")


def test_kimis_thinking_may_be_opened_by_its_template(reciting):
    opening = "<|open|>think<|sep|>"
    client = reciting(template(HERMES_CALL, generation=opening, before="{# <|close|> #}"))
    text = "Hm.<|close|>think<|sep|><|open|>response<|sep|>Yes.<|close|>response<|sep|>"
    assert client.recite(text + "<|close|>message<|sep|>") == ("Hm.", "Yes.", [], "stop")


def test_a_whole_call_ends_the_thinking_and_a_mention_of_the_tag_does_not(reciting):
    client = reciting(template(HERMES_CALL, generation="{{ '<think>\n' }}"))
    for choice in ("auto", "required"):
        found = client.recite(f"Use <tool_call> here.\n{CALL}", tools=[LAMP], tool_choice=choice)
        assert found == ("Use <tool_call> here.", "", ON, "tool_calls")


def test_a_template_that_shows_tools_and_no_past_calls_gets_them_in_its_format(reciting):
    source = template("").replace("Tools:", "Call within <tool_call></tool_call> tags. Tools:")
    client = reciting(source, vocabulary(control=["<tool_call>", "</tool_call>"]))
    assert client.recite(f"{CALL}\n{CALL}", tools=[LAMP])[2] == ON * 2
    assert client.recite(CALL.replace("\n", ""), tools=[LAMP])[2] == ON
    function = {"name": "set_lamp", "arguments": '{"state": "<end></tool_call>"}'}
    turn = {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}
    messages = [*user("Go"), turn, {"role": "tool", "tool_call_id": "a", "content": "Lit"}]
    past = CALL.replace('"on"', '"<end></tool_call>"')
    assert f"assistant: {past}<end>tool: Lit" in client.prompt(messages=messages, tools=[LAMP])
    # One of each is the template's, and one the past call's own. Its argument's stay text.
    closing = client.runner.tokenizer.markers["</tool_call>"]
    assert client.ids(messages=messages, tools=[LAMP]).count(closing) == 2


@pytest.mark.parametrize("source", [HERMES, FAMILIES["seed-oss"]], ids=["json", "parameters"])
def test_a_tool_that_is_not_strict_never_sinks_the_request(reciting, source):
    odd = {
        "a": ({"type": "string", "required": True, "maxLength": 20.0}, "x"),
        "b": ({"type": "float", "minimum": "0"}, 1.5),
        "c": ({"type": "string", "pattern": "(?<=a)b", "format": "regex"}, "x"),
        "d": ({"type": "integer", "minimum": 2, "maximum": 1}, 3),
        "e": ({"$ref": "other.json"}, 4),
        "f": ({"type": "array", "items": "string", "minItems": -1, "not": 3}, ["x"]),
        "g": ({"type": "thing", "enum": []}, 5),
        "h": ("string", "x"),
        "i": ({"$ref": "#/properties/i"}, 6),
    }
    properties = {key: schema for key, (schema, _) in odd.items()}
    arguments = {key: value for key, (_, value) in odd.items()}
    written = "".join(f"<parameter={key}>{it}</parameter>\n" for key, it in arguments.items())
    text = f"<seed:tool_call>\n<function=f>\n{written}</function>\n</seed:tool_call>"
    if source is HERMES:
        text = f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'.replace(
            "'", '"'
        )
    client = reciting(source)
    found = client.recite(text, tools=[tool("f", {"properties": properties, "required": "a"})])
    assert found[2] == [("f", arguments)]
    for key in "bcdefg":
        tools = [tool("f", {"properties": {key: properties[key]}}, strict=True)]
        assert client.error(messages=user("Go"), tools=tools)["param"].endswith("parameters")


def test_as_many_tools_and_properties_as_the_limits_allow_can_be_called():
    keys = [f"p{number}" for number in range(600)]
    wide = tool("wide", {"properties": {key: {"type": "integer"} for key in keys}})
    tools = [wide, *(tool(f"t{number}", record(a={"const": number})) for number in range(2047))]
    source = HERMES.replace("tools | tojson", "tools[0].function.description")
    runner = Reciter()
    models = {"m": {"source": "runner", "backend": "scripted", "chat_template": source}}
    with running({"models": models}, {"scripted": ScriptedBackend(runner=runner)}) as client:
        text = '<tool_call>\n{"name": "wide", "arguments": {"p599": 1, "p0": 2}}\n</tool_call>'
        assert recite(client, runner, text, tools=tools)[2] == [("wide", {"p599": 1, "p0": 2})]


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {}, "required": ["z"], "additionalProperties": False},
        record(a=False),
        record(a={"const": "x", "enum": ["y"]}),
        record(a={"type": "array", "items": False, "minItems": 1}),
    ],
    ids=str,
)
def test_a_strict_tool_that_no_call_fits_is_refused(reciting, schema):
    error = reciting(FAMILIES["seed-oss"]).error(
        messages=user("Go"), tools=[tool("f", schema, strict=True)]
    )
    assert error["param"] == "tools[0].function.parameters"


def test_the_parts_of_an_all_of_keep_their_types_without_quotes(reciting):
    parts = [{"properties": {key: {"type": "string"}}} for key in "ab"]
    text = "<seed:tool_call>\n<function=f>\n<parameter=b>12</parameter>\n</function>\n"
    found = reciting(FAMILIES["seed-oss"]).recite(
        text + "</seed:tool_call>", tools=[tool("f", {"allOf": parts})]
    )
    assert found[2] == [("f", {"b": "12"})]


def test_a_format_of_ones_own_may_run_into_the_name_and_have_other_braces(reciting):
    own = {"trigger": "TOOL", "openings": ["TOOL:"], "call": "{name} {type}{arguments}"}
    text = 'TOOL:set_lamp {type}{"state": "on"}'
    assert reciting(HERMES).recite(text, tools=[LAMP], tool_format=own)[2] == ON
