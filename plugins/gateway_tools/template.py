"""What a model's chat template does with tools, learnt by rendering it."""

import re
from dataclasses import dataclass, replace
from typing import Any, Self

from gateway import Chat, Model, RequestError
from gateway_tools.families import KNOWN
from gateway_tools.formats import Call, Format

CALLS = [Call("probe_tool", {"key": value, "more": "c"}, f"probe000{value}") for value in "ab"]
DESCRIPTION, RESULT = "probe description", "probe result"
USER = {"role": "user", "content": "Go"}
PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "Any."} for key in ("key", "more")},
    "required": ["key"],
}
FUNCTION = {"name": CALLS[0].name, "description": DESCRIPTION, "parameters": PARAMETERS}
# How the gateway writes a call that the template has no place for.
AS_TEXT = 'probe_tool({"key": "a", "more": "c"})'


@dataclass(frozen=True)
class Template:
    format: Format | None
    shows_tools: bool
    shows_calls: bool
    """The past ones."""
    shows_calls_alone: bool
    """Even where no tools are offered."""

    @classmethod
    def of(cls, model: Model) -> Self:
        def render(calls: list[Call], *, tools: bool = True) -> str:
            offered = {"tools": [{"type": "function", "function": FUNCTION}]} if tools else {}
            try:
                return model.render(Chat(_history(calls), template_kwargs=offered))
            except RequestError:
                return ""

        def shows_calls(prompt: str) -> bool:
            return CALLS[0].name in prompt.partition(USER["content"])[2] and AS_TEXT not in prompt

        one, alone = render(CALLS[:1]), render(CALLS[:1], tools=False)
        if format := next((each for each in KNOWN if _is_written(each, one)), None):
            format = replace(format, separator=_separator(format, render(CALLS)))
        elif not shows_calls(one):
            text = model.chat_template + one
            format = next((each for each in KNOWN if each.hint and each.hint in text), None)
        return cls(format, DESCRIPTION in one, shows_calls(one), shows_calls(alone))


def can_show(tools: list[dict[str, Any]], model: Model) -> bool:
    """A template may fail on a valid schema, as Hermes's does on `anyOf`."""
    try:
        model.render(Chat((USER,), template_kwargs={"tools": tools}))
    except RequestError:
        return False
    return True


def _is_written(format: Format, prompt: str) -> bool:
    opening, closing = re.escape(format.openings[0]), re.escape(format.closing)
    return re.search(opening + _regex(format, CALLS[0]) + closing, prompt) is not None


def _separator(format: Format, prompt: str) -> str | None:
    first, second = (_regex(format, call) for call in CALLS)
    found = re.search(f"{first}(.*?){second}", prompt, re.DOTALL)
    return found[1] if found and RESULT not in found[1] else None


def _regex(format: Format, call: Call) -> str:
    arguments = re.escape(spelt := format.spell_arguments(call.arguments))
    if not format.parameter:  # Templates differ in their spaces, and in Python's quotes.
        pieces = re.findall(r"\w+|\S", spelt)
        arguments = r"\s*".join("['\"]" if it == "'" else re.escape(it) for it in pieces)
    variants = (format.regex(it, name=call.name, arguments=arguments) for it in format.calls)
    return f"(?:{'|'.join(variants)})"


def _history(calls: list[Call]) -> tuple[dict[str, Any], ...]:
    made = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for name, arguments, id in calls
    ]
    results = [{"role": "tool", "tool_call_id": call.id, "content": RESULT} for call in calls]
    return USER, {"role": "assistant", "content": "", "tool_calls": made}, *results
