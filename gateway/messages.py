"""A chat's messages and tool calls, whichever API they came from."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from gateway.images import Image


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
        content: str | Sequence[Mapping[str, Any] | Image] = "",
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
