"""A chat's messages and tool calls, whichever API they came from."""

import json
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from gateway.media import Attachment, Document, Image

BREAKPOINT_KEYS = ("prompt_cache_breakpoint", "cache_control")


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call, or in a delta more of one. Only its first piece has the `id` and the `name`."""

    id: str = ""
    name: str = ""
    arguments: str = ""
    """A JSON object, as text."""
    index: int = 0
    """Which of a choice's calls it is."""

    @classmethod
    def of(cls, id: str, name: str, arguments: Mapping[str, Any]) -> Self:
        return cls(id, name, json.dumps(arguments, ensure_ascii=False))

    def as_openai(self) -> dict[str, Any]:
        if not (self.id or self.name):
            return {"function": {"arguments": self.arguments}}
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


class Message(dict[str, Any]):
    """It is a dict in OpenAI's form, since chat templates and remote servers take that."""

    def __init__(
        self,
        role: str,
        content: str | Sequence[Mapping[str, Any] | Attachment] = "",
        *,
        reasoning: str = "",
        tool_calls: Sequence[ToolCall] = (),
        tool_call_id: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(role=role, content=content)
        optional = {
            "reasoning_content": reasoning or None,
            "tool_calls": [call.as_openai() for call in tool_calls] or None,
            "tool_call_id": tool_call_id,
            "name": name,
        }
        self.update({key: value for key, value in optional.items() if value is not None})


class Flattened(NamedTuple):
    messages: tuple[dict[str, Any], ...]
    images: dict[str, Image]
    documents: dict[str, Document]
    marked_texts: tuple[str, ...]
    """Those of the parts after which the client wants a checkpoint."""


def flatten(messages: Iterable[Mapping[str, Any]]) -> Flattened:
    """Makes one text of each message's parts, with a mark in the place of each attachment."""
    flat, images, documents, marked = [], {}, {}, []
    for at, message in enumerate(messages):
        if isinstance(message["content"], str):
            flat.append(dict(message))
            continue
        texts, gap = list[str](), ""
        for index, part in enumerate(message["content"]):
            if isinstance(part, Attachment):
                mark = new_mark()
                param = part.param or f"messages[{at}].content[{index}]"
                is_result = part.is_result or message["role"] in ("tool", "function")
                if isinstance(part, Image):
                    images[mark] = replace(part, param=param, is_result=is_result)
                else:
                    documents[mark] = replace(part, param=param, is_result=is_result)
                texts.append(mark)
                gap = ""
                continue
            texts += gap, part[part["type"]]
            gap = "\n"
            if part.get("text") and any(map(part.get, BREAKPOINT_KEYS)):
                marked.append(part["text"])
        flat.append({**message, "content": "".join(texts)})
    return Flattened(tuple(flat), images, documents, tuple(marked))


def new_mark() -> str:
    """Digits come through any template unchanged, and nobody can guess these."""
    return f"{secrets.randbits(128):040}"
