"""The bodies of Ollama's routes, and the chat or the completion that each means."""

import json
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import AfterValidator, BaseModel, Field

from gateway import Image, RequestError, RequestObject
from gateway_ollama.options import Options

Json: TypeAlias = dict[str, Any]
Text: TypeAlias = Annotated[str, Field(min_length=1)]

MOST_CALLS = 1024
# A chat's fields that have another name here, or whose results a reply has no place for.
REFUSED = (
    *("prompt", "prompt_embeds", "messages", "max_completion_tokens", "stream_options", "echo"),
    *("functions", "function_call", "prompt_logprobs", "return_token_ids", "token_events"),
)
SPELLINGS = {r"response_format.*": "format", r"reasoning_effort": "think"}


def _empty(reason: str) -> AfterValidator:
    def check(value: object) -> object:
        if value:
            raise ValueError(reason)
        return value

    return AfterValidator(check)


def _content(text: str, images: list[str], path: str) -> str | list[Json | Image]:
    """As in Ollama, the images come first."""
    parts = [Image(f"data:;base64,{it}", f"{path}images[{at}]") for at, it in enumerate(images)]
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
        return dict.fromkeys(REFUSED) | self.options.as_fields() | own


class Function(RequestObject):
    name: str
    arguments: Json = {}
    index: int | None = None


class Call(RequestObject):
    function: Function
    id: str = ""
    type: Literal["function"] = "function"


class Message(RequestObject):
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

    messages: list[Message] = Field([], examples=[[{"role": "user", "content": "Hello!"}]])
    tools: list[Json] = []

    def is_empty(self) -> bool:
        return not self.messages

    def translated(self) -> Json:
        last = self.messages[-1]
        continues = last.role == "assistant" and bool(last.content) and not last.tool_calls
        return super().translated() | {
            "messages": _read_messages(self.messages),
            "tools": [{"type": "function", **tool} for tool in self.tools] or None,
            "continue_final_message": continues or None,
        }


class GenerateRequest(TextRequest):
    spellings: ClassVar = SPELLINGS | {r"messages.*": "prompt"}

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
        return shared | {"messages": [{"role": role, "content": it} for role, it in turns if it]}


class VectorRequest(ModelRequest):
    truncate: bool = True
    dimensions: int | None = Field(None, ge=1)


class EmbedRequest(VectorRequest):
    spellings: ClassVar[dict[str, str]] = {}

    input: Text | Annotated[list[Text], Field(min_length=1)] = Field(examples=["Hello!"])

    def texts(self) -> tuple[str, ...]:
        return (self.input,) if isinstance(self.input, str) else tuple(self.input)


class OneEmbeddingRequest(VectorRequest):
    spellings: ClassVar = {"input": "prompt"}

    prompt: Text = Field(examples=["Hello!"])

    def texts(self) -> tuple[str, ...]:
        return (self.prompt,)


def _read_messages(messages: list[Message]) -> list[Json]:
    """Ollama's calls need no ids. A result then answers the first open call to its tool."""
    read: list[Json] = []
    open_calls: dict[str, str] = {}  # From an id to its tool's name.
    for at, message in enumerate(messages):
        turn: Json = {
            "role": message.role,
            "content": _content(message.content, message.images, f"messages[{at}]."),
        }
        if message.thinking:
            turn["reasoning_content"] = message.thinking
        if message.tool_calls:
            calls = [_call(it, f"call_{at}_{n}") for n, it in enumerate(message.tool_calls)]
            open_calls = {each["id"]: each["function"]["name"] for each in calls}
            turn["tool_calls"] = calls
        if message.role == "tool":
            named = message.tool_name or message.name
            fitting = (id for id, name in open_calls.items() if named in ("", name))
            turn["tool_call_id"] = id = message.tool_call_id or next(fitting, f"call_{at}")
            turn |= {"name": named} if named else {}
            open_calls.pop(id, None)
        read.append(turn)
    return read


def _call(call: Call, id: str) -> Json:
    arguments = json.dumps(call.function.arguments, ensure_ascii=False)
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id or id, "type": "function", "function": function}
