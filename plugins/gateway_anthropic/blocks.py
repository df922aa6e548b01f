"""Anthropic's content blocks. One of a type that is not here is an `Other`."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, BeforeValidator, Discriminator, Field, Tag

from gateway import Hint, Image, RequestObject

Json: TypeAlias = dict[str, Any]


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _tag(block: object) -> str:
    """In brackets, since an error's path must not take it for the block's key of that name."""
    kind = block.get("type") if isinstance(block, dict) else getattr(block, "type", None)
    return f"<{kind}>" if kind in KNOWN else "<other>"


KNOWN = (
    *("text", "image", "document", "search_result", "tool_reference"),
    *("thinking", "tool_use", "tool_result", "compaction", "tool_addition", "tool_removal"),
)
TEXT_OR_BLOCKS = BeforeValidator(_as_blocks, json_schema_input_type=str | list[Json])


class Cacheable(RequestObject):
    cache_control: Json | None = Field(None, description="Every prefix is cached, marked or not.")


class Text(Cacheable):
    type: Literal["text"]
    text: str
    citations: list[Any] = []


class Source(RequestObject):
    type: str
    media_type: str = Field("", description="The file itself says.")
    data: str = ""
    url: str = ""
    file_id: str = ""
    content: "Content" = []


class Picture(Cacheable):
    type: Literal["image"]
    source: Source

    def as_image(self, path: str) -> Image:
        source = self.source
        return Image(f"data:;base64,{source.data}" if source.type == "base64" else source.url, path)


class Document(Cacheable):
    type: Literal["document"]
    source: Source
    title: str = ""
    context: str = ""


class SearchResult(Cacheable):
    type: Literal["search_result"]
    source: str
    title: str
    content: "Content"


class ToolReference(Cacheable):
    type: Literal["tool_reference"]
    tool_name: str


class Thinking(RequestObject):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUse(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json
    caller: Json | None = None


class ToolResult(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: "Content" = []
    is_error: bool = False
    status: Annotated[Literal["completed", "failed"], Hint] = "completed"


class ToolChange(Cacheable):
    type: Literal["tool_addition", "tool_removal"]
    tool: Json


class Compaction(Cacheable):
    type: Literal["compaction"]
    content: str | None = Field(None, description="A summary. Without one, the block is idle.")
    encrypted_content: str = ""
    signature: str = ""
    tool_changes: list[ToolChange] = []


class Other(BaseModel, strict=True, extra="allow"):
    type: str


Block: TypeAlias = Annotated[
    Annotated[Text, Tag("<text>")]
    | Annotated[Picture, Tag("<image>")]
    | Annotated[Document, Tag("<document>")]
    | Annotated[SearchResult, Tag("<search_result>")]
    | Annotated[ToolReference, Tag("<tool_reference>")]
    | Annotated[Thinking, Tag("<thinking>")]
    | Annotated[ToolUse, Tag("<tool_use>")]
    | Annotated[ToolResult, Tag("<tool_result>")]
    | Annotated[Compaction, Tag("<compaction>")]
    | Annotated[ToolChange, Tag("<tool_addition>")]
    | Annotated[ToolChange, Tag("<tool_removal>")]
    | Annotated[Other, Tag("<other>")],
    Discriminator(_tag),
]
Content: TypeAlias = Annotated[list[Block], TEXT_OR_BLOCKS]
