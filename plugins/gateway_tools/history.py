"""Past calls and their results: as a template wants them, or as text where it has no tools."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from pydantic_core import from_json

from gateway import Markup, RequestError
from gateway_tools.fields import Offer
from gateway_tools.formats import ID_LENGTH, Call, Format

Message: TypeAlias = Mapping[str, Any]

INSTRUCTIONS = """You have access to the following tools:
{tools}

To use a tool, reply in exactly this format:
{example}
If no tool is needed, answer directly."""
# Without this, a small model makes its last call again.
AFTER_RESULTS = (
    "The tool has run. Now answer my question in plain words, unless you need another tool."
)
MALFORMED = "malformed_arguments"
EXAMPLE = Call("NAME", {"PARAMETER": "VALUE"}, "0" * ID_LENGTH)


def uses_tools(messages: Sequence[Message]) -> bool:
    return any(each["role"] == "tool" or "tool_calls" in each for each in messages)


def normalised(messages: Sequence[Message]) -> list[Message]:
    """Templates want arguments as an object, and take the mere key `tool_calls` for a call."""
    result: list[Message] = []
    for at, message in enumerate(map(dict, messages)):
        calls, path = message.pop("tool_calls", []), f"messages[{at}].tool_calls"
        if not isinstance(calls, list):
            raise RequestError(f"{path}: should be a list.", param=path)
        if calls := [_read_call(call, f"{path}[{index}]") for index, call in enumerate(calls)]:
            message["tool_calls"] = [{**call, "id": str(call.get("id", ""))} for call in calls]
        result.append(message)
    return result


def calls_as_text(messages: Sequence[Message], format: Format) -> list[Message]:
    turns: list[Message] = []
    for message in map(dict, messages):
        if calls := message.pop("tool_calls", None):
            made = [Call(**each["function"], id=_short_id(each["id"])) for each in calls]
            message["content"] = _joined(message["content"], "\n", ["", *format.spell(made)])
        turns.append(message)
    return turns


def results_as_text(messages: Sequence[Message]) -> list[Message]:
    """They become the user's turn, or join the next."""
    turns: list[Message] = []
    results: list[str] = []
    for message in map(dict, messages):
        if message["role"] == "tool":
            text = message["content"].replace("</tool_response", "<\\/tool_response")
            results.append(f"<tool_response>\n{text}\n</tool_response>")
            continue
        if message["role"] != "user":
            turns += _turn_of(results)
        elif results:
            message["content"] = "\n".join([*results, message["content"]])
        turns.append(message)
        results = []
    return turns + _turn_of(results)


def _turn_of(results: list[str]) -> list[Message]:
    return [{"role": "user", "content": "\n".join([*results, AFTER_RESULTS])}] if results else []


def with_instructions(messages: Sequence[Message], offer: Offer, format: Format) -> list[Message]:
    tools = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in offer.shown)
    before, after = INSTRUCTIONS.split("{example}")
    parts = [before.format(tools=tools), "".join(format.spell([EXAMPLE])), after]
    first, *rest = messages
    if first["role"] not in ("system", "developer"):
        first, rest = {"role": "system", "content": ""}, list(messages)
    return [{**first, "content": _joined(first["content"], "\n\n", parts)}, *rest]


def _joined(content: str, gap: str, parts: list[str]) -> Markup:
    """`parts` are as `Markup` takes them."""
    own = [*content.parts] if isinstance(content, Markup) else [content]
    own += [] if len(own) % 2 else [""]
    return Markup.of(*own[:-1], own[-1] + gap * bool(content) + parts[0], *parts[1:])


def _read_call(call: Any, path: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), "arguments": str() | dict() as arguments}}:
            return {**call, "function": {"name": name, "arguments": _as_object(arguments)}}
    raise RequestError(f"{path}: should have a function with a name and arguments.", param=path)


def _as_object(arguments: str | dict[str, Any]) -> dict[str, Any]:
    """A call may have been cut short. Many templates fail on text, which would end the chat."""
    if isinstance(arguments, dict):
        return arguments
    # Unlike `json`, this refuses half a surrogate pair, which no tokenizer can encode.
    with suppress(ValueError):
        if isinstance(parsed := from_json(arguments.strip() or "{}"), dict):
            return parsed
    return {MALFORMED: arguments}


def _short_id(id: str) -> str:
    if len(id) == ID_LENGTH and id.isalnum():
        return id
    return hashlib.sha256(id.encode()).hexdigest()[:ID_LENGTH]
