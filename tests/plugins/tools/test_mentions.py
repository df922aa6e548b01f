"""A call begins only where the format begins one and names a tool. All else stays text."""

import json
import random
from contextlib import contextmanager

import pytest

from gateway.testing.scripted import ScriptedBackend
from gateway_tools.unique_keys import UniqueKeys
from tests.support.agents import HERMES, LAMP, OPENER, template, tool, vocabulary
from tests.support.calls import Reciter, recite
from tests.support.schemas import record
from tests.support.server import running

CODER = template(
    "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    separator="\n",
)
LLAMA = template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
FALLBACK = None
ON = [("set_lamp", {"state": "on"})]
ARGUMENTS = ', "arguments": {"state": "on"}}'


@contextmanager
def reciting(source, *, has_token=True):
    runner = Reciter(vocabulary(added=["<tool_call>", "</tool_call>", "</think>"] * has_token))
    models = {"m": {"source": "runner", "backend": "scripted", "chat_template": source}}
    with running({"models": models}, {"scripted": ScriptedBackend(runner=runner)}) as client:
        yield lambda text, tools=(LAMP,): recite(client, runner, text, tools=list(tools))


@pytest.mark.parametrize("has_token", [True, False])
@pytest.mark.parametrize("source", [CODER, HERMES, FALLBACK], ids=["coder", "hermes", "fallback"])
def test_a_tag_that_is_only_mentioned_stays_text(source, has_token):
    with reciting(source, has_token=has_token) as say:
        for text in [
            "Qwen writes `<tool_call>` before a call. That is all.",
            "<tool_call> is a tag.",
            "It is:\n\n<tool_call>\n\nand then <tool_call><tool_call>",
            '<tool_call>\n{"name": "set_oven", "arguments": {}}\n</tool_call>',
            '<tool_call>[{"name": "set_lamps", "arguments": {}}]</tool_call>',
            "<tool_call>\n<function=set_lamp_too>\n</function>\n</tool_call>",
            "<tool_call>" + " " * 100 + "Far.",
        ]:
            assert say(text) == ("", text, [], "stop")


def test_json_with_a_name_is_an_answer_unless_it_is_a_call():
    with reciting(LLAMA) as say:
        for text in ('{"name": "Ann", "age": 3}', '{"name": "set_lamp", "age": 3}', '{"name": "'):
            assert say(text) == ("", text, [], "stop")
        for key in ("parameters", "arguments"):
            said = f'{{"name": "set_lamp", "{key}": {{"state": "on"}}}}'
            assert say(said) == ("", "", ON, "tool_calls")


@pytest.mark.parametrize(
    "head", ['\n{"name": "set_lamp"', ' {"name":"set_lamp"', '\n[\n  {\n    "name": "set_lamp"']
)
@pytest.mark.parametrize(
    ("source", "end"), [(HERMES, "\n</tool_call>"), (FALLBACK, "]</tool_call>")]
)
def test_a_call_after_a_mention_counts_however_its_head_is_spaced(source, end, head):
    with reciting(source) as say:
        said = f"I use `<tool_call>`.\n\n<tool_call>{head}{ARGUMENTS}{end}"
        assert say(said) == ("", "I use `<tool_call>`.", ON, "tool_calls")


def test_a_name_may_begin_another():
    with reciting(HERMES) as say:
        for name in ("set", "set_lamp", "set:all"):
            said = f'<tool_call>\n{{"name": "{name}", "arguments": {{}}}}\n</tool_call>'
            tools = map(tool, ("set", "set_lamp", "set:all"))
            assert say(said, tools) == ("", "", [(name, {})], "tool_calls")


def test_thinking_goes_on_after_a_call_of_no_tool():
    thought = 'Not\n<tool_call>\n{"name": "set_oven"}, then.'
    with reciting(OPENER) as say:
        assert say(f"{thought}</think>No.") == (thought, "No.", [], "stop")


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "additionalProperties": True},
        {"type": "object", "properties": {key: {} for key in ["a", "b", *map(str, range(70))]}},
    ],
)
def test_a_repeated_key_comes_once(schema):
    runner = Reciter()
    models = {"m": {"source": "runner", "backend": "scripted", "chat_template": HERMES}}
    said = '<tool_call>\n{"name": "f", "arguments": {"a": 1, "a": 2, "b": 3}}\n</tool_call>'
    request = {"messages": [{"role": "user", "content": "Go"}], "tools": [tool("f", schema)]}
    with running({"models": models}, {"scripted": ScriptedBackend(runner=runner)}) as client:
        runner.say(said, client.http.post("/tokenize", json=request).json()["tokens"])
        [call] = client.choice(**request, temperature=0)["message"]["tool_calls"]
    assert call["function"]["arguments"] == '{"a": 1, "b": 3}'


@pytest.mark.parametrize("seed", range(60))
def test_any_json_in_any_pieces_keeps_each_keys_first_value(seed):
    chance, texts = random.Random(seed), ["a", "b", '"', "\\", "{,}", "é]"]

    def value(depth):
        inner = [value(depth - 1) for _ in range(chance.randrange(5) if depth else 0)]
        keys = (json.dumps(chance.choice(texts), ensure_ascii=chance.random() < 0.5) for _ in inner)
        members = ", ".join(f"{key}: {each}" for key, each in zip(keys, inner, strict=True))
        others = [f"[{', '.join(inner)}]", json.dumps(chance.choice([1, None, *texts]))]
        return chance.choice([f"{{{members}}}", *others * (depth < 3)])

    def first_of(pairs):
        return [pair for at, pair in enumerate(pairs) if pair[0] not in dict(pairs[:at])]

    text, keys, size = value(3), UniqueKeys(), chance.randint(1, 7)
    found = "".join(keys.feed(text[at : at + size]) for at in range(0, len(text), size))
    assert json.loads(found, object_pairs_hook=list) == json.loads(text, object_pairs_hook=first_of)


DELETE = tool("delete_file", record(path={"type": "string"}))
SPELLINGS = {
    "hermes": (HERMES, '<tool_call>\n{"name": "%s", "arguments": {"path": "%s"}}\n</tool_call>'),
    "coder": (
        CODER,
        "<tool_call>\n<function=%s>\n<parameter=path>\n%s\n</parameter>\n</function>\n</tool_call>",
    ),
}
OLD = [("delete_file", {"path": "old.txt"})]


@pytest.mark.parametrize("has_token", [True, False])
@pytest.mark.parametrize(("source", "spelt"), SPELLINGS.values(), ids=SPELLINGS)
def test_a_later_call_of_no_tool_is_text_and_is_not_forced_into_another(source, spelt, has_token):
    real, invented = spelt % ("delete_file", "old.txt"), spelt % ("read_file", "thesis.txt")
    with reciting(source, has_token=has_token) as say:
        _, text, calls, reason = say(f"{real}\n{invented}", [DELETE])
        assert (text, calls, reason) == ('\nread_file {"path": "thesis.txt"}', OLD, "tool_calls")
        assert say(f"{real}\n{invented}\n{real}", [DELETE])[2] == OLD * 2


@pytest.mark.parametrize("has_token", [True, False])
@pytest.mark.parametrize(("source", "spelt"), SPELLINGS.values(), ids=SPELLINGS)
def test_a_quoted_call_is_text_unless_the_reply_ends_with_it(source, spelt, has_token):
    call = spelt % ("delete_file", "old.txt")
    with reciting(source, has_token=has_token) as say:
        for quoted in (f"```xml\n{call}\n```", f"~~~\n{call}\n~~~", f"`{call}`", f"``{call}``"):
            text = f"It would be:\n{quoted}\nI will not do that."
            assert say(text, [DELETE]) == ("", text, [], "stop")
            assert say(f"{text}\n{call}", [DELETE]) == ("", text, OLD, "tool_calls")
            assert say(f"Now:\n{quoted}\n", [DELETE])[2:] == (OLD, "tool_calls")
        for before in ("Run `ls`.", "```\nls\n```", "A stray ` stays on its line.", "It is ~5."):
            assert say(f"{before}\n{call}", [DELETE]) == ("", before, OLD, "tool_calls")


@pytest.mark.parametrize("has_token", [True, False])
def test_a_call_in_the_thinking_counts_only_if_the_turn_ends_with_it(has_token):
    call = SPELLINGS["hermes"][1] % ("delete_file", "old.txt")
    with reciting(OPENER, has_token=has_token) as say:
        thought = f"I could write {call} but that is unsafe."
        assert say(f"{thought}</think>No.", [DELETE]) == (thought, "No.", [], "stop")
        assert say(f"Or {call}</think>No.", [DELETE]) == (f"Or {call}", "No.", [], "stop")
        assert say(f"{thought}</think>{call}", [DELETE]) == (thought, "", OLD, "tool_calls")
        # Byte by byte, "\n<" begins a second call.
        for ending in ("", "\n", "</think>\n\n", "\n</think>" if has_token else " "):
            assert say(f"So:\n{call}{ending}", [DELETE]) == ("So:", "", OLD, "tool_calls")
        assert say(f"So:\n{call}\n{call}", [DELETE])[2] == OLD * 2


def test_qwen_may_leave_out_the_opening_tag():
    call = (SPELLINGS["coder"][1] % ("delete_file", "old.txt")).removeprefix("<tool_call>\n")
    with reciting(CODER) as say:
        assert say(f"At once.\n\n{call}", [DELETE]) == ("", "At once.", OLD, "tool_calls")
        assert say("Write <function=f> there.") == ("", "Write <function=f> there.", [], "stop")
