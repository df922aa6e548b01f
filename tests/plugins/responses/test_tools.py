"""What Codex offers: namespaces, custom tools and hosted ones."""

import json
import logging
import re
from itertools import product

import lark
import pytest

from gateway_responses.grammars import Budget, lark_as_regex
from gateway_responses.tools import Toolbox
from tests.support.agents import HERMES, template
from tests.support.responses import PATH, SEARCH, TOOL, events, whole
from tests.support.server import error_in, user, wait_until

EDITS = r"""
start: "BEGIN" LF edit+ "END" LF?
edit: "@ " /(.+)/ LF line* -> file
line: ("+" | "-") /(.*)/ LF
%import common.LF
"""
EDIT = 'BEGIN\n@ a "b"\\c.txt\n+\té 🦙\n-\nEND'
XML = template(
    "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    separator="\n",
)


def custom(definition=None, syntax="lark"):
    format = {"type": "grammar", "syntax": syntax, "definition": definition}
    return {"type": "custom", "name": "edit", **({"format": format} if definition else {})}


def json_call(name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def xml_call(name, input):
    parameter = f"<parameter=input>\n{input}\n</parameter>"
    return f"<tool_call>\n<function={name}>\n{parameter}\n</function>\n</tool_call>"


def test_a_function_in_a_namespace_is_called_and_recalled(agent):
    client = agent(HERMES)
    client.say(call := json_call("home__set_lamp", state="on"))
    tools = [
        TOOL,
        {"type": "namespace", "name": "home", "description": "Indoors.", "tools": [TOOL]},
    ]
    for choice in "auto", {"type": "function", "name": "set_lamp", "namespace": "home"}:
        response = client.http.post(
            PATH, json={"input": "Go", "tools": tools, "tool_choice": choice}
        )
        [item] = response.json()["output"]
        assert (item["namespace"], item["name"]) == ("home", "set_lamp")
    result = {"type": "function_call_output", "call_id": item["call_id"], "output": "ok"}
    whole(client, tools=tools, input=[*user("Go"), item, result], client_metadata={"a": "b"})
    assert call in client.runner.prompt
    assert "Indoors." in client.runner.prompt


def test_a_hosted_tool_is_left_out_and_reported(agent, caplog):
    caplog.set_level(logging.INFO, "gateway.requests")
    client = agent(HERMES)
    client.say("Hi")
    body = {"input": "Go", "tools": [SEARCH, TOOL, {"type": "mcp"}], "stream": True}
    assert client.http.post(PATH, json=body).headers["x-gateway-omitted"] == "web_search,mcp"
    assert "set_lamp" in client.runner.prompt
    assert "web_search" not in client.runner.prompt
    wait_until(lambda: 'omitted="web_search,mcp"' in caplog.text)


@pytest.mark.parametrize(
    ("source", "call"), [(HERMES, json_call), (XML, xml_call)], ids=["json", "xml"]
)
def test_a_custom_tool_takes_free_text_or_is_held_to_its_grammar(agent, source, call):
    client = agent(source)
    client.say(call("edit", input=EDIT))
    for tool in custom(), custom(EDITS):
        found = events(client, tools=[tool])
        [item] = found[-1]["response"]["output"]
        assert (item["type"], item["input"]) == ("custom_tool_call", EDIT)
        pieces = [each["delta"] for each in found if "delta" in each]
        assert "".join(pieces) == EDIT not in pieces
    assert "must follow this lark grammar" in client.runner.prompt
    assert "pattern" not in client.runner.prompt
    result = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "ok"}
    whole(client, tools=[tool], input=[*user("Go"), item, result])
    assert call("edit", input=EDIT) in client.runner.prompt

    client.say(call("edit", input="yes, or no"), otherwise=b'"}>\n')
    choice = {"type": "custom", "name": "edit"}
    for tool in custom('start: "yes" | "no"'), custom("yes|no", "regex"):
        [item] = whole(client, tools=[tool], tool_choice=choice)["output"]
        assert item["input"] == "yes"


@pytest.mark.parametrize(
    ("definition", "letters"),
    [
        ('start: item ("," item)*\n?item: "a" | "(" start ")"', "a,()"),
        ('start: start "-" A | A\nA: "a".."b"', "ab-"),
        ('start: ["x"i] "."~2..3 B?\nB: ("]" | "\\\\")+', "X.]\\"),
        ('start: "a" INT+ |\n%import common (INT, WS)\n%ignore WS', "a1 \n"),
        ('start: T "\\x41"\n%import common.ESCAPED_STRING -> T', '"\\A'),
    ],
)
def test_a_grammars_regex_takes_the_texts_that_lark_does(definition, letters):
    def parses(text):
        try:
            return bool(parser.parse(text))
        except lark.UnexpectedInput:
            return False

    parser, regex = lark.Lark(definition), re.compile(lark_as_regex(definition, Budget()))
    texts = ["".join(each) for size in range(6) for each in product(letters, repeat=size)]
    taken = list(filter(parses, texts))
    assert list(filter(regex.fullmatch, texts)) == taken
    assert len(taken) > 3


DOUBLING = "start: a0\n" + "".join(f"a{n}: a{n + 1} a{n + 1}\n" for n in range(60)) + 'a60: ""|"a"'


@pytest.mark.parametrize(
    ("tool", "param", "words"),
    [
        (custom("start: missing"), "tools[1].format.definition", "missing"),
        (custom("start: ("), "tools[1].format.definition", "line 1"),
        (custom('other: "a"'), "tools[1].format.definition", "no rule 'start'"),
        (custom("start: start"), "tools[1].format.definition", "no text that ends"),
        (custom("start: A\n%import .secret.A"), "tools[1].format.definition", "only from `common`"),
        (custom(DOUBLING), "tools[1].format.definition", "too large"),
        (custom("(?<=a)b", "regex"), "tools[1].format", "look"),
        (custom(r'start: "\ud800"'), "tools[1].format.definition", "bad escape"),
        (custom(f'start.{"9" * 5000}: "a"'), "tools[1].format.definition", "digits"),
        ({"type": "namespace", "name": "a" * 999, "tools": [TOOL]}, "tools[1].name", "128"),
        (custom("a", "ebnf"), "tools[1].format", "syntax"),
        (
            {"type": "namespace", "name": "a", "tools": [{**TOOL, "strict": 1}]},
            "tools[1].tools[0].strict",
            "boolean",
        ),
    ],
)
def test_a_bad_tool_is_named(agent, tool, param, words):
    response = agent(HERMES).http.post(PATH, json={"input": "Go", "tools": [SEARCH, tool]})
    error = error_in(response, 400)
    assert error["param"] == param
    assert words in error["message"]


def test_the_work_for_a_requests_tools_is_bounded(agent):
    client = agent(HERMES)
    costly = "start: a0\n" + "".join(f"a{n}: a{n + 1} a{n + 1}\n" for n in range(11)) + "a11:"
    tools = [custom(costly) | {"name": f"t{n}"} for n in range(60)]
    error = error_in(client.http.post(PATH, json={"input": "Go", "tools": tools}), 400)
    assert "too large together" in error["message"]
    assert int(re.search(r"\d+", error["param"])[0]) < 12

    namespace = {"type": "namespace", "name": "n"}
    box = Toolbox([namespace | {"tools": [TOOL | {"name": f"t{n}"} for n in range(100)]}])
    choice = box.choosing({"type": "allowed_tools", "mode": "auto", "tools": [namespace] * 2000})
    assert len(choice.allowed) == 100
