"""Past calls and their results: as a template wants them, or as text where it has no tools."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from pydantic_core import from_json

from gateway import RequestError
from gateway_tools.fields import Offer
from gateway_tools.formats import ID_LENGTH, Call, ToolFormat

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


def normalised(messages: Sequence[Message], *, short_ids: bool) -> list[Message]:
    """Templates want arguments as an object, and take the mere key `tool_calls` for a call."""
    rename = _short_id if short_ids else str
    result: list[Message] = []
    for at, message in enumerate(map(dict, messages)):
        calls, path = message.pop("tool_calls", []), f"messages[{at}].tool_calls"
        if not isinstance(calls, list):
            raise RequestError(f"{path}: should be a list.", param=path)
        if calls := [_read_call(call, f"{path}[{index}]") for index, call in enumerate(calls)]:
            message["tool_calls"] = [{**call, "id": rename(call.get("id", ""))} for call in calls]
        if "tool_call_id" in message:
            message["tool_call_id"] = rename(message["tool_call_id"])
        result.append(message)
    return result


def one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Each of several calls gets a turn of its own, just before its result."""
    waiting: list[Message] = []
    for message in messages:
        if message["role"] != "tool":
            yield from waiting
            waiting = []
        elif waiting:
            # Some clients give every call the same id, or none. Their results are in order.
            id = message.get("tool_call_id")
            own = (at for at, turn in enumerate(waiting) if turn["tool_calls"][0]["id"] == id)
            content = waiting[0]["content"]
            waiting[0] = {**waiting[0], "content": ""}
            yield {**waiting.pop(next(own, 0)), "content": content}
        if len(calls := message.get("tool_calls", ())) > 1:
            waiting = [{**message, "content": "", "tool_calls": [call]} for call in calls]
            waiting[0] = {**message, "tool_calls": calls[:1]}
        else:
            yield message
    yield from waiting


def as_text(messages: Sequence[Message], format: ToolFormat) -> list[Message]:
    """Results become the user's turn, and join the next, since some templates insist on turns."""
    turns: list[Message] = []
    results: list[str] = []
    for message in map(dict, messages):
        if calls := message.pop("tool_calls", None):
            made = [Call(**each["function"], id=each["id"]) for each in calls]
            message["content"] = f"{message['content']}\n{format.spell(made)}".lstrip("\n")
        if message["role"] == "tool":
            text = message["content"].replace("</tool_response", "<\\/tool_response")
            results.append(f"<tool_response>\n{text}\n</tool_response>")
            continue
        if message["role"] == "user":
            message["content"] = "\n".join([*results, message["content"]])
        else:
            turns += _turn_of(results)
        turns.append(message)
        results = []
    return turns + _turn_of(results)


def _turn_of(results: list[str]) -> list[Message]:
    return [{"role": "user", "content": "\n".join([*results, AFTER_RESULTS])}] if results else []


def with_instructions(
    messages: Sequence[Message], offer: Offer, format: ToolFormat, *, as_system: bool
) -> list[Message]:
    tools = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in offer.shown)
    text = INSTRUCTIONS.format(tools=tools, example=format.spell([EXAMPLE]))
    first, *rest = messages
    if first["role"] in ("system", "developer"):
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
    if as_system:
        return [{"role": "system", "content": text}, *messages]
    return [{**first, "content": f"{text}\n\n{first['content']}"}, *rest]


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


def _short_id(id: object) -> str:
    if isinstance(id, str) and len(id) == ID_LENGTH and id.isalnum():
        return id
    return hashlib.sha256(str(id).encode()).hexdigest()[:ID_LENGTH]
