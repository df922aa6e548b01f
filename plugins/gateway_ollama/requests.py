"""The bodies of Ollama's routes, and the chat or the completion that each means."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import AfterValidator, BaseModel, Field

from gateway import Image, Message, RequestError, RequestObject, ToolCall, omit
from gateway_ollama.options import RENAMED, Options

Json: TypeAlias = dict[str, Any]
Text: TypeAlias = Annotated[str, Field(min_length=1)]

MOST_CALLS = 1024
# A chat's fields that have another name here, or whose results a reply has no place for.
REFUSED = (
    *("prompt", "prompt_embeds", "messages", "max_completion_tokens", "stream_options", "echo"),
    *("functions", "function_call", "prompt_logprobs", "return_token_ids", "token_events"),
)
SPELLINGS = {"response_format.*": "format", "reasoning_effort": "think"}


def _empty(reason: str) -> AfterValidator:
    def check(value: object) -> object:
        if value:
            raise ValueError(reason)
        return value

    return AfterValidator(check)


def _content(text: str, images: list[str], path: str) -> str | list[Json | Image]:
    """As in Ollama, the images come first."""
    parts = [
        Image(it if it.startswith("data:") else f"data:;base64,{it}", f"{path}images[{at}]")
        for at, it in enumerate(images)
    ]
    return [*parts, {"type": "text", "text": text}] if parts else text


class ModelRequest(BaseModel, strict=True):
    model: str = "default"
    options: Options = Options()
    keep_alive: float | str | None = Field(None, description="The operator decides this.")

    def omitted(self) -> list[str]:
        return [*self.options.omitted(), *["keep_alive"] * (self.keep_alive is not None)]


class TextRequest(ModelRequest, extra="allow"):
    """Further fields, such as `use_beam_search`, mean what they do in a chat."""

    stream: bool = True
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = Field(None, description="Or a level, as for `reasoning_effort`.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    def translated(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs `logprobs: true`.", param="top_logprobs")
        format: Json | None = {"type": "json_object"} if self.format == "json" else None
        if isinstance(self.format, dict):
            format = {
                "type": "json_schema",
                "json_schema": {"name": "reply", "schema": self.format},
            }
        effort = ("high" if self.think else "none") if isinstance(self.think, bool) else self.think
        own = {"stream": self.stream, "response_format": format, "reasoning_effort": effort, "n": 1}
        options = {name: it for name, it in self.options.as_fields().items() if it is not None}
        further = self.model_extra or {}
        for name in [*(options.keys() & further.keys()), *RENAMED]:
            if further.pop(name, None) is not None:  # Ollama reads only `options`.
                omit(name)
        return dict.fromkeys(REFUSED) | options | own


class Function(RequestObject):
    name: str
    arguments: Json = {}
    index: int | None = None


class Call(RequestObject):
    function: Function
    id: str = ""
    type: Literal["function"] = "function"


class Turn(RequestObject):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    thinking: str = ""
    images: list[str] = []
    tool_calls: list[Call] = Field([], max_length=MOST_CALLS)
    tool_name: str = ""
    name: str = Field("", description="As `tool_name`.")
    tool_call_id: str = ""


class ChatRequest(TextRequest):
    spellings: ClassVar = SPELLINGS | {"continue_final_message": "messages"}

    messages: list[Turn] = Field([], examples=[[{"role": "user", "content": "Hello!"}]])
    tools: list[Json] = []

    def is_empty(self) -> bool:
        return not self.messages

    def translated(self) -> Json:
        last = self.messages[-1]
        continues = last.role == "assistant" and bool(last.content) and not last.tool_calls
        return super().translated() | {
            "messages": list(_read_messages(self.messages)),
            "tools": list(map(_read_tool, self.tools)) or None,
            "continue_final_message": continues or None,
        }


class GenerateRequest(TextRequest):
    spellings: ClassVar = SPELLINGS | {"messages.*": "prompt"}

    prompt: str = Field("", examples=["Hello!"])
    system: str = ""
    raw: bool = Field(False, description="Apply no chat template.")
    images: list[str] = []
    suffix: str = ""
    template: Annotated[str, _empty("apply it yourself, and send `raw: true`")] = ""
    context: Annotated[list[int], _empty("send the conversation to /api/chat instead")] = []

    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def translated(self) -> Json:
        shared = super().translated() | {"tools": None}
        if self.raw or self.suffix:
            for name in filter(partial(getattr, self), ("system", "think", "images")):
                message = f"{name}: a raw prompt, or one with a suffix, has no place for it."
                raise RequestError(message, param=name)
            return shared | {"prompt": self.prompt, "suffix": self.suffix or None}
        turns = {"system": self.system, "user": _content(self.prompt, self.images, "")}.items()
        return shared | {"messages": [Message(role, it) for role, it in turns if it]}


class VectorRequest(ModelRequest):
    truncate: bool = True
    dimensions: int | None = Field(None, ge=1)


class EmbedRequest(VectorRequest):
    spellings: ClassVar[dict[str, str]] = {}

    input: str | list[Text] = Field("", examples=["Hello!"])

    def texts(self) -> tuple[str, ...]:
        return (self.input,) if self.input and isinstance(self.input, str) else tuple(self.input)


class OneEmbeddingRequest(VectorRequest):
    spellings: ClassVar = {"input": "prompt"}

    prompt: str = Field("", examples=["Hello!"])

    def texts(self) -> tuple[str, ...]:
        return (self.prompt,) if self.prompt else ()


def _read_tool(tool: Json) -> Json:
    """Go's structs write a key that has no value as null, or as an empty text."""
    match tool:
        case {"function": {"parameters": dict(schema)} as function}:
            given = {key: value for key, value in schema.items() if value not in (None, "")}
            tool = tool | {"function": {**function, "parameters": given}}
    return tool | {"type": tool.get("type") or "function"}


def _read_messages(turns: list[Turn]) -> Iterator[Message]:
    """Ollama's calls need no ids. A result then answers the first open call to its tool."""
    open_calls: dict[str, str] = {}  # From an id to its tool's name.
    for at, turn in enumerate(turns):
        content = _content(turn.content, turn.images, f"messages[{at}].")
        if turn.role == "tool":
            named = turn.tool_name or turn.name or None
            fitting = (id for id, name in open_calls.items() if named in (None, name))
            open_calls.pop(id := turn.tool_call_id or next(fitting, f"call_{at}"), None)
            yield Message("tool", content, tool_call_id=id, name=named)
            continue
        calls = [
            ToolCall.of(it.id or f"call_{at}_{n}", it.function.name, it.function.arguments)
            for n, it in enumerate(turn.tool_calls)
        ]
        open_calls = {call.id: call.name for call in calls} or open_calls
        yield Message(turn.role, content, reasoning=turn.thinking, tool_calls=calls)
