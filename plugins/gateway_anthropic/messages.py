"""Anthropic's messages and their blocks, and the chat's messages that they mean."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from gateway import Image, Message, RequestObject, ToolCall

Json: TypeAlias = dict[str, Any]

# Claude Code begins its system prompt with this. It changes, so no prefix would ever be reused.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class Cacheable(RequestObject):
    cache_control: Json | None = Field(None, description="Every prefix is cached, marked or not.")


class Text(Cacheable):
    type: Literal["text"]
    text: str
    citations: list[Any] = []

    def as_part(self) -> Json:
        return {"type": "text", "text": self.text, "cache_control": self.cache_control}


class Source(RequestObject):
    type: Literal["base64", "url"]
    media_type: str = Field("", description="The file itself says.")
    data: str = ""
    url: str = ""


class Picture(Cacheable):
    type: Literal["image"]
    source: Source
    _path: str = ""

    def as_part(self) -> Image:
        source = self.source
        if source.data if source.type == "url" else source.url:
            raise Image(param=self._path).refusal("its source has a field of the other type")
        return Image(source.url or f"data:;base64,{source.data}", self._path)


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _tag(block: object) -> str:
    """In brackets, since an error's path must not take it for the block's key of that name."""
    return f"<{block.get('type') if isinstance(block, dict) else getattr(block, 'type', None)}>"


def _by_type(listed: str) -> Discriminator:
    message = f"only {listed} blocks are supported here"
    return Discriminator(_tag, custom_error_type="block", custom_error_message=message)


def _only_text(block: object) -> object:
    if _tag(block) != "<text>":
        raise ValueError("only text blocks are supported here")
    return block


Texts: TypeAlias = Annotated[
    list[Annotated[Text, BeforeValidator(_only_text)]],
    BeforeValidator(_as_blocks, json_schema_input_type=str | list[Text]),
]


class Thinking(RequestObject):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""
    data: str = Field("", description="Redacted thinking, which only Anthropic's models can read.")


class ToolUse(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json
    caller: Json | None = None


class ToolResult(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        list[
            Annotated[
                Annotated[Text, Tag("<text>")] | Annotated[Picture, Tag("<image>")],
                _by_type("text and image"),
            ]
        ],
        BeforeValidator(_as_blocks, json_schema_input_type=str | list[Json]),
    ] = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def as_message(self) -> Message:
        parts = _parts(self.content, "Error: " * (self.is_error or self.status == "failed"))
        return Message("tool", parts, tool_call_id=self.tool_use_id)


Block: TypeAlias = Annotated[
    Annotated[Text, Tag("<text>")]
    | Annotated[Picture, Tag("<image>")]
    | Annotated[Thinking, Tag("<thinking>")]
    | Annotated[Thinking, Tag("<redacted_thinking>")]
    | Annotated[ToolUse, Tag("<tool_use>")]
    | Annotated[ToolResult, Tag("<tool_result>")],
    _by_type("text, image, thinking, tool_use and tool_result"),
]


class Turn(RequestObject):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Block], BeforeValidator(_as_blocks, json_schema_input_type=str | list[Json])
    ]

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        for block in self.content:
            role = "user" if isinstance(block, ToolResult | Picture) else "assistant"
            if not isinstance(block, Text) and self.role != role:
                raise ValueError(f"a {block.type} block belongs in a message of the {role}")
        return self


def read_messages(system: Sequence[Text], messages: Sequence[Turn]) -> Iterator[Message]:
    for at, message in enumerate(messages):
        _note_paths(message.content, f"messages[{at}]")
    if system and BILLING_LINE.match(system[0].text):
        first = system[0].model_copy(update={"text": BILLING_LINE.sub("", system[0].text)})
        system = [*[first] * bool(first.text), *system[1:]]
    if _joined(system):
        yield Message("system", _parts(system))
    # As at Anthropic, consecutive messages of one role are one turn.
    for role, turn in groupby(messages, lambda message: message.role):
        blocks = [block for message in turn for block in message.content]
        if role == "assistant":
            yield _assistants(blocks)
            continue
        for is_result, run in groupby(blocks, lambda block: isinstance(block, ToolResult)):
            if not is_result:
                yield Message(role, _parts(list(run)))
            else:
                yield from (each.as_message() for each in run if isinstance(each, ToolResult))


def _assistants(blocks: Sequence[Block]) -> Message:
    thoughts = (it.thinking for it in blocks if isinstance(it, Thinking) and it.thinking)
    calls = [ToolCall.of(it.id, it.name, it.input) for it in blocks if isinstance(it, ToolUse)]
    return Message("assistant", _joined(blocks), reasoning="\n".join(thoughts), tool_calls=calls)


def _note_paths(blocks: Sequence[Block], path: str) -> None:
    for at, block in enumerate(blocks):
        if isinstance(block, Picture):
            block._path = f"{path}.content[{at}]"
        elif isinstance(block, ToolResult):
            _note_paths(block.content, f"{path}.content[{at}]")


def _parts(blocks: Sequence[Block], opening: str = "") -> str | list[Json | Image]:
    is_marked = not opening and any(isinstance(it, Text) and it.cache_control for it in blocks)
    if not is_marked and not any(isinstance(block, Picture) for block in blocks):
        return opening + _joined(blocks)
    parts: list[Json | Image] = [{"type": "text", "text": opening}] if opening else []
    return parts + [block.as_part() for block in blocks if isinstance(block, Text | Picture)]


def _joined(blocks: Sequence[Block]) -> str:
    return "\n".join(block.text for block in blocks if isinstance(block, Text))
