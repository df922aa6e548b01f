"""Input items: as a chat's messages, and as they are stored."""

import hashlib
import json
import secrets
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, TypeAlias

from gateway import Image, Message, RequestError, ToolCall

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
MOST_ID_LENGTH = 128


@dataclass
class Turn:
    """An item, or several that make one message."""

    role: str
    pieces: list[str | Image] = field(default_factory=list)
    reasoning: str | None = None
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None


def read_input(instructions: str | None, earlier: list[Json], own: list[Json]) -> list[Message]:
    turns = [Turn("system", [instructions])] if instructions else []
    for at, item in enumerate([*earlier, *own], -len(earlier)):
        _add(turns, _read_item(item, f"input[{at}]" if at >= 0 else "previous_response_id"))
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


def _joined(pieces: list[str | Image]) -> str | list[Json | Image]:
    runs = groupby(pieces, lambda piece: isinstance(piece, str))
    parts: list[Json | Image] = []
    for is_text, run in runs:
        parts += (
            [{"type": "text", "text": "".join(map(str, run))}]
            if is_text
            else [it for it in run if isinstance(it, Image)]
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
            id = f"{ID_PREFIXES[kind]}_{digest[:32]}"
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


def _read_item(item: Json, path: str) -> Turn:
    def string(key: str) -> str:
        if not isinstance(value := item.get(key), str):
            raise refusal(f"{path}.{key}", "should be a string")
        return value

    match item.get("type") or "message":
        case "message":
            if string("role") not in ("user", "assistant", *INSTRUCTING):
                raise refusal(f"{path}.role", "should be user, assistant, system or developer")
            return Turn(item["role"], _pieces(item, "content", path, TEXT_KEYS))
        case "reasoning":
            key = "content" if item.get("content") else "summary"
            thoughts = _pieces(item, key, path, THOUGHT_KEYS) if item.get(key) else []
            return Turn("assistant", reasoning="".join(map(str, thoughts)))
        case "function_call" | "custom_tool_call" as kind:
            name, id = flat_name(item.get("namespace"), string("name")), string("call_id")
            if kind == "function_call":
                return Turn("assistant", calls=[ToolCall(id, name, string("arguments"))])
            return Turn("assistant", calls=[ToolCall.of(id, name, {CUSTOM_KEY: string("input")})])
        case "function_call_output" | "custom_tool_call_output":
            return Turn("tool", _pieces(item, "output", path, TEXT_KEYS), call_id=string("call_id"))
    raise refusal(f"{path}.type", f"should be {', '.join(ID_PREFIXES)} or item_reference")


def _pieces(item: Json, key: str, path: str, keys: dict[str, str]) -> list[str | Image]:
    if isinstance(parts := item.get(key), str):
        return [parts]
    if not isinstance(parts, list):
        raise refusal(f"{path}.{key}", "should be a string or a list of parts")
    pieces: list[str | Image] = []
    for at, part in enumerate(parts):
        if keys is TEXT_KEYS and isinstance(part, dict) and part.get("type") == "input_image":
            pieces.append(_image(part, f"{path}.{key}[{at}]"))
            continue
        text = part.get(keys.get(str(part.get("type")))) if isinstance(part, dict) else None
        if not isinstance(text, str):
            raise refusal(f"{path}.{key}[{at}]", f"should be {' or '.join(keys)}, or an image")
        pieces += ["\n", text] if pieces and isinstance(pieces[-1], str) else [text]
    return pieces


def _image(part: Json, path: str) -> Image:
    if not isinstance(url := part.get("image_url"), str):
        raise refusal(path, "it needs an `image_url`, since this server keeps no files")
    if (detail := part.get("detail") or "auto") not in ("auto", "low", "high", "original"):
        raise refusal(path, "its detail should be auto, low, high or original")
    return Image(url, path, "low" if detail == "low" else "auto")
