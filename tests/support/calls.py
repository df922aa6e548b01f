"""Has a model write the very calls that its chat template renders, and reads them back."""

import json
import re

import numpy as np

from gateway.testing.scripted import END, TOKENIZER, ScriptedRunner
from tests.support.agents import both_ways, tool, vocabulary
from tests.support.lazy import chat_templates

QUESTION, RESULT = "Please go on.", "It is done."
TEXT, COUNT = {"type": "string"}, {"type": "integer"}
# Each argument's schema, and a value.
ARGUMENTS = {
    "path": (TEXT, "C:/a b/é🦙 <i> & {x}, y: 1"),
    "digits": (TEXT, "12"),
    "offset": (COUNT | {"minimum": 0}, 40),
    "ratio": ({"type": "number"}, -0.25),
    "force": ({"type": "boolean"}, True),
    "mode": (TEXT | {"enum": ["read", "read all"]}, "read all"),
    "code": (TEXT | {"pattern": "^[A-Z]{3}$"}, "OSL"),
    "title": (TEXT | {"minLength": 2, "maxLength": 20}, "A title"),
    "story": (TEXT | {"minLength": 3, "maxLength": 50_000}, "Once upon"),
    "essay": (TEXT | {"minLength": 100, "maxLength": 4096}, "So on. " * 20 + "End."),
    "route": (TEXT | {"pattern": "^$|^/api(/|$)"}, "/api/v1"),
    "file": (TEXT | {"pattern": r"(^|/)[a-z]+\.py$"}, "src/a.py"),
    "link": (TEXT | {"format": "uri"}, "postgres://u:p@my_host:5432/db"),
    "maybe": ({"anyOf": [{"anyOf": [{"not": {}}, TEXT]}, {"type": "null"}], "maxLength": 9}, "123"),
    "any": ({}, "[WIP] fix"),
    "day": (TEXT | {"format": "date"}, "2024-02-29"),
    "note": ({"type": ["string", "null"]}, None),
    "size": ({"type": ["string", "integer"]}, 7),
    "tags": ({"type": "array", "items": TEXT}, ["a", "b c"]),
    "none": ({"type": "array", "items": TEXT}, []),
    "rows": (
        {"type": "array", "items": {"type": "object", "properties": {"n": COUNT, "on": {}}}},
        [{"on": False, "n": 1}, {"n": 2}],
    ),
    "extra": ({"type": "object"}, {"k": "v", "list": [1.5, "x"]}),
    "headers": ({"type": "object"}, {"Content-Type": "a/b", "two words": 1, "é.x": ["y"], "$0": 2}),
    "-i": ({"type": "boolean"}, False),
    "file.name": (TEXT, "a"),
    "empty": (TEXT, ""),
    "large": ({"type": "number"}, 1e-07),
}
ESCAPED = 'One "two"\n\tit\'s \\ three'
MARKER = re.compile(
    r"""\]<\]minimax\[>\[|｜DSML｜|<[|｜][^\s<>{}'+]+>|<\w+\|>|\[[A-Z_]{4,}\]|</?(?:tool_call|think)>"""
)


def tools_for(keys):
    properties = {key: ARGUMENTS[key][0] | {"description": "It."} for key in keys}
    schema = {"type": "object", "properties": properties, "required": [keys[0]]}
    empty = {"type": "object", "properties": {}}
    return [tool("read_file", schema, description="Reads."), tool("read", empty, description="No.")]


def vocabulary_for(source):
    """Whatever looks like a marker has a token, as in a real model."""
    found = sorted(set(MARKER.findall(source)), key=lambda it: (-len(it), it))
    added = [each for each in found if each.endswith(("tool_call>", "think>")) and "|" not in each]
    return vocabulary(control=[each for each in found if each not in added], added=added)


class Reciter(ScriptedRunner):
    """After any prompt it wants its text, and ends at once where a mask forbids that."""

    def __init__(self, tokenizer=TOKENIZER):
        super().__init__(
            self._logits, tokenizer=tokenizer, batch_tokens=2**15, context_length=2**15
        )

    def say(self, text, prompt):
        self._ids = [*prompt, *self.tokenizer.encode(text, control=True), END]

    def _logits(self, tokens):
        logits = np.zeros(len(self.tokenizer.pieces), np.float32)
        logits[END] = 50
        if list(tokens) == self._ids[: len(tokens)]:
            logits[self._ids[len(tokens)]] = 100
        return logits


def recite(client, runner, text, **request):
    """The gist of the reply in which the model wants to write `text`."""
    request = {"messages": [{"role": "user", "content": QUESTION}], **request}
    shown = {key: request[key] for key in request if key != "response_format"}
    runner.say(text, client.http.post("/tokenize", json=shown).raise_for_status().json()["tokens"])
    thought, content, calls, reason = both_ways(client, **request, max_tokens=1000)
    read = json.loads if reason == "tool_calls" else str
    return thought, content, [(name, read(it)) for name, it in calls], reason


def rendered(source, calls, tools, thought="", text=""):
    """What transformers puts between the question and the first result, and the prompt's part."""
    made = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": name, "arguments": given}}
        for n, (name, given) in enumerate(calls)
    ]
    question = {"role": "user", "content": QUESTION}
    turn = {"role": "assistant", "content": text, "reasoning_content": thought}
    turn |= {"tool_calls": made} if made else {}
    if thought and ".thinking" in source:
        turn["thinking"] = thought
    if made and "<|channel|>" in source:  # gpt-oss's template takes no text beside that.
        turn["content"] = ""
    results = [{"role": "tool", "tool_call_id": it["id"], "content": RESULT} for it in made]
    [text], _ = chat_templates.render_jinja_template(
        [[question, turn, *results]], tools, chat_template=source, **TOKENIZER.template_variables
    )
    return text.rpartition(QUESTION)[2].partition(RESULT)[0]
