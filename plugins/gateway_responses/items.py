"""Input items: as a chat's messages, and as they are stored."""

import hashlib
import json
import secrets
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, TypeAlias

from gateway import (
    Attachment,
    Image,
    Message,
    RequestError,
    ToolCall,
    omit,
    plain_part,
    unpack_reasoning,
    unread_note,
)

Json: TypeAlias = dict[str, Any]

INSTRUCTING = ("system", "developer")
TEXT_KEYS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}
THOUGHT_KEYS = {"reasoning_text": "text", "summary_text": "text"}
CUSTOM_KEY = "input"
"""To the model, a custom tool is a function with this one argument."""
ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
}
ITEM_KEYS = {
    *("type", "id", "status", "role", "content", "summary", "encrypted_content"),
    *("call_id", "name", "namespace", "arguments", "input", "output"),
}
PART_KEYS = {"type", "text", "refusal", "annotations", "logprobs", "image_url", "detail", "file_id"}
# The tools that OpenAI defines and the client runs. Their calls and outputs are history.
CLIENTS_CALLS = {
    f"{it}_call" for it in ("shell", "local_shell", "apply_patch", "computer", "tool_search")
}
CLIENTS_OUTPUTS = {"tool_search_output", *(f"{it}_output" for it in CLIENTS_CALLS)}
LABELS = {"type", "id", "call_id", "status", "caller", "execution"}
NO_VIDEO = "no model here reads a video"
REFUSED_ITEMS = {
    "compaction": "only OpenAI can read it. Send the conversation, or a summary of it",
    "compaction_trigger": "this server compacts nothing. Ask the model for a summary",
    **{f"video_{it}_call{end}": NO_VIDEO for it in ("read", "metadata") for end in ("", "_output")},
}
# `configuration` applies these.
CONFIGURING = ("additional_tools", "configuration_update")
MOST_ID_LENGTH = 128


@dataclass
class Turn:
    """An item, or several that make one message."""

    role: str
    pieces: list[str | Attachment] = field(default_factory=list)
    reasoning: str | None = None
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None


def read_input(instructions: str | None, earlier: list[Json], own: list[Json]) -> list[Message]:
    turns = [Turn("system", [instructions])] if instructions else []
    for path, item in with_paths(earlier, own):
        if turn := _read_item(item, path):
            _add(turns, turn)
    return [
        Message(
            it.role,
            _joined(it.pieces),
            reasoning=it.reasoning or "",
            tool_calls=it.calls,
            tool_call_id=it.call_id,
        )
        for it in turns
    ]


def with_paths(earlier: list[Json], own: list[Json]) -> Iterator[tuple[str, Json]]:
    yield from (("previous_response_id", item) for item in earlier)
    yield from ((f"input[{at}]", item) for at, item in enumerate(own))


def _joined(pieces: list[str | Attachment]) -> str | list[Json | Attachment]:
    runs = groupby(pieces, lambda piece: isinstance(piece, str))
    parts: list[Json | Attachment] = []
    for is_text, run in runs:
        parts += (
            [{"type": "text", "text": "".join(map(str, run))}]
            if is_text
            else [it for it in run if isinstance(it, Attachment)]
        )
    return parts or ""


def as_listed(items: list[Json]) -> Iterator[Json]:
    """Items that `read_input` has taken, each with a type, a status and an id of its own."""
    ids, repeats = set[str](), Counter[str]()
    for item in items:
        kind, id = item.get("type") or "message", item.get("id")
        while not isinstance(id, str) or len(id) > MOST_ID_LENGTH or id in ids:
            # From its content, so that a history which is sent again is not stored again.
            repeats[text := json.dumps(item)] += 1
            digest = hashlib.sha256(f"{repeats[text]} {text}".encode()).hexdigest()
            id = f"{ID_PREFIXES.get(kind, 'item')}_{digest[:32]}"
        ids.add(id)
        listed = {**item, "type": kind, "id": id, "status": item.get("status") or "completed"}
        if kind == "message" and isinstance(text := item["content"], str):
            own = {"type": "output_text", "annotations": []} if item["role"] == "assistant" else {}
            listed["content"] = [{"type": "input_text", "text": text, **own}]
        yield listed


def new_id(kind: str) -> str:
    return f"{ID_PREFIXES[kind]}_{secrets.token_hex(16)}"


def flat_name(namespace: object, name: str) -> str:
    """A chat has no namespaces, and OpenAI's takes no dot in a name."""
    return f"{namespace}__{name}" if namespace else name


def refusal(param: str, problem: str, code: str | None = None) -> RequestError:
    return RequestError(f"{param}: {problem}.", param=param, code=code)


def _add(turns: list[Turn], new: Turn) -> None:
    """A turn's thinking, text and calls are several items, and one message."""
    new.pieces = list(filter(None, new.pieces))  # They are joined once, at the end.
    last = turns[-1] if turns else Turn("")
    goes_on = new.calls or not (last.pieces or new.reasoning is not None)
    if last.role == new.role == "assistant" and goes_on:
        last.pieces += new.pieces
        last.calls += new.calls
    elif len(turns) == 1 and last.role in INSTRUCTING and new.role in INSTRUCTING:
        last.pieces += ["\n\n", *new.pieces]  # Many templates take only one.
    else:
        turns.append(new)


def _read_item(item: Json, path: str) -> Turn | None:
    def string(key: str) -> str:
        if not isinstance(value := item.get(key), str):
            raise refusal(f"{path}.{key}", "should be a string")
        return value

    if not isinstance(kind := item.get("type") or "message", str):
        raise refusal(f"{path}.type", "should be a string")
    if kind in ID_PREFIXES:
        omit(*(f"input.{key}" for key, value in item.items() if value and key not in ITEM_KEYS))
    match kind:
        case "message":
            if string("role") not in ("user", "assistant", *INSTRUCTING):
                raise refusal(f"{path}.role", "should be user, assistant, system or developer")
            return Turn(item["role"], _pieces(item, "content", path, TEXT_KEYS))
        case "reasoning":
            if packed := unpack_reasoning(str(item.get("encrypted_content"))):
                return Turn("assistant", reasoning=packed)
            key = "content" if item.get("content") else "summary"
            thoughts = _pieces(item, key, path, THOUGHT_KEYS) if item.get(key) else []
            return Turn("assistant", reasoning="".join(map(str, thoughts)))
        case "function_call" | "custom_tool_call":
            name, id = flat_name(item.get("namespace"), string("name")), string("call_id")
            if kind == "function_call":
                return Turn("assistant", calls=[ToolCall(id, name, string("arguments"))])
            return Turn("assistant", calls=[ToolCall.of(id, name, {CUSTOM_KEY: string("input")})])
        case "function_call_output" | "custom_tool_call_output":
            return Turn("tool", _pieces(item, "output", path, TEXT_KEYS), call_id=string("call_id"))
        case "current_time_reminder":
            return Turn("system", [f"The time is now {string('current_time')}."])
    if kind in REFUSED_ITEMS:
        raise refusal(path, f"{kind}: {REFUSED_ITEMS[kind]}", "unsupported_parameter")
    if kind in CLIENTS_CALLS | CLIENTS_OUTPUTS:
        return _read_built_in(item, path)
    if "role" in item and "content" in item:
        return _read_item(item | {"type": "message"}, path)
    if kind not in CONFIGURING:
        omit(kind)
    return None


def _read_built_in(item: Json, path: str) -> Turn:
    """As a function's call or result, whose JSON is the item's."""
    id = str(item.get("call_id") or item.get("id") or "call")
    own = {key: value for key, value in item.items() if key not in LABELS and value is not None}
    if item["type"] in CLIENTS_CALLS:
        return Turn("assistant", calls=[ToolCall.of(id, item["type"].removesuffix("_call"), own)])
    match own.get("output", own):
        case str(text):
            return Turn("tool", [text], call_id=id)
        case {"type": "computer_screenshot"} as screenshot:
            return Turn("tool", _pieces({"output": [screenshot]}, "output", path, {}), call_id=id)
    return Turn("tool", [json.dumps(own or item.get("status"), ensure_ascii=False)], call_id=id)


def _pieces(item: Json, key: str, path: str, keys: dict[str, str]) -> list[str | Attachment]:
    if isinstance(parts := item.get(key), str):
        return [parts]
    if not isinstance(parts, list):
        raise refusal(f"{path}.{key}", "should be a string or a list of parts")
    pieces: list[str | Attachment] = []
    for at, part in enumerate(parts):
        kind, place = part.get("type") if isinstance(part, dict) else None, f"{path}.{key}[{at}]"
        if not isinstance(kind, str):
            raise refusal(place, "should be an object with a type")
        if kind in keys or kind == "input_image":
            omit(*(f"{key}.{name}" for name in part if part[name] and name not in PART_KEYS))
        if kind in keys:
            if not isinstance(text := part.get(keys[kind]), str):
                raise refusal(f"{place}.{keys[kind]}", "should be a string")
        elif (
            kind == "input_image"
            and keys is TEXT_KEYS
            and (part.get("image_url") or not (key == "output" or part.get("file_id")))
        ):
            pieces.append(_image(part, place))
            continue
        elif isinstance(text := plain_part(part, place), Attachment) and keys is not THOUGHT_KEYS:
            pieces.append(text)
            continue
        elif not isinstance(text, str):
            if key != "output":
                problem = f"no model here reads a part of the type '{kind[:64]}'. Send its text"
                raise refusal(place, problem, "unsupported_parameter")
            text = unread_note(kind)
        pieces += ["\n", text] if pieces and isinstance(pieces[-1], str) else [text]
    return pieces


def _image(part: Json, path: str) -> Image:
    if not isinstance(url := part.get("image_url"), str):
        raise refusal(path, "it needs an `image_url` or a `file_id`")
    return Image(url, path, "low" if part.get("detail") == "low" else "auto")
