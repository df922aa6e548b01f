"""What a model's chat template does with tools, learnt by rendering it."""

from dataclasses import dataclass
from typing import Any, Self

from gateway import Chat, Model, RequestError
from gateway_tools.formats import KNOWN, Call, ToolFormat

CALLS = [Call("probe_tool", {"key": value}, f"probe000{value}") for value in "ab"]
DESCRIPTION, RESULT, INSTRUCTION = "probe description", "probe result", "probe instruction"
USER = {"role": "user", "content": "Go"}
PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
FUNCTION = {"name": CALLS[0].name, "description": DESCRIPTION, "parameters": PARAMETERS}


@dataclass(frozen=True)
class Template:
    shows_tools: bool
    format: ToolFormat | None
    shows_calls: bool
    """Past calls and their results, even where no tools are offered."""
    shows_system: bool
    needs_short_ids: bool

    @classmethod
    def of(cls, model: Model) -> Self:
        def render(*messages: dict[str, Any], tools: bool) -> str:
            offered = {"tools": [{"type": "function", "function": FUNCTION}]} if tools else {}
            try:
                return model.render(Chat(messages, template_kwargs=offered))
            except RequestError:
                return ""

        one, two = (render(*_history(CALLS[:count]), tools=True) for count in (1, 2))
        bare = render(*_history(CALLS[:1]), tools=False)
        long = render(*_history([CALLS[0]._replace(id="call_with_a_long_id")]), tools=True)
        written = (each for each in KNOWN if each.spell(CALLS[:1]) in one)
        if format := next(written, None):
            first, second = map(format.spell_one, CALLS)
            separator, found, _ = two.partition(first)[2].partition(second)
            format = format.model_copy(update={"separator": separator if found else None})
        return cls(
            shows_tools=DESCRIPTION in one and RESULT in one,
            format=format,
            shows_calls=CALLS[0].name in bare and RESULT in bare,
            shows_system=INSTRUCTION
            in render({"role": "system", "content": INSTRUCTION}, USER, tools=False),
            needs_short_ids=bool(one and not long),
        )


def can_show(tools: list[dict[str, Any]], model: Model) -> bool:
    """A template may fail on a valid schema, as Hermes's does on `anyOf`."""
    try:
        model.render(Chat((USER,), template_kwargs={"tools": tools}))
    except RequestError:
        return False
    return True


def _history(calls: list[Call]) -> list[dict[str, Any]]:
    made = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for name, arguments, id in calls
    ]
    results = [{"role": "tool", "tool_call_id": call.id, "content": RESULT} for call in calls]
    return [USER, {"role": "assistant", "content": "", "tool_calls": made}, *results]
