"""The bodies of Ollama's routes, and the generation that each means."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import AfterValidator, BaseModel, Field

from gateway import (
    Generation,
    Image,
    Message,
    ReplyFormat,
    RequestError,
    RequestObject,
    Sampling,
    Thinking,
    Tool,
    ToolCall,
    Toolset,
    omit,
    read_tool,
)
from gateway_ollama.options import PARAMS, RENAMED, Options

Json: TypeAlias = dict[str, Any]
Text: TypeAlias = Annotated[str, Field(min_length=1)]

MOST_CALLS, MOST_TOOLS = 1024, 2048
# A chat's fields that have another name here, or no meaning.
REFUSED = (
    "prompt",
    "messages",
    "max_completion_tokens",
    "stream_options",
    "continue_final_message",
)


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

    def take_options(self) -> Json:
        """As a chat's fields. As in Ollama, the same ones beside `options` are left out."""
        options = {name: it for name, it in self.options.as_fields().items() if it is not None}
        further = self.model_extra or {}
        for name in [*(options.keys() & further.keys()), *RENAMED]:
            if further.pop(name, None) is not None:
                omit(name)
        return options

    def _shared(self, model: str, params: dict[str, str]) -> Json:
        """The members of its generation that do not depend on the prompt."""
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs `logprobs: true`.", param="top_logprobs")
        format = ReplyFormat("json_object" if self.format == "json" else None)
        if isinstance(self.format, dict):
            format = ReplyFormat("json_schema", self.format)
        effort = ("high" if self.think else "none") if isinstance(self.think, bool) else self.think
        return {
            "model": model,
            "sampling": Sampling(n=1),
            "stream": self.stream,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "format": format,
            "thinking": Thinking(effort, param="think"),
            "params": PARAMS | params,
        }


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
    messages: list[Turn] = Field([], examples=[[{"role": "user", "content": "Hello!"}]])
    tools: list[Json] = Field([], max_length=MOST_TOOLS)

    def is_empty(self) -> bool:
        return not self.messages

    def generation(self, model: str) -> Generation:
        last = self.messages[-1]
        return Generation.of_chat(
            _read_messages(self.messages),
            continues=last.role == "assistant" and bool(last.content) and not last.tool_calls,
            tools=Toolset(
                tuple(_read_tool(it, f"tools[{at}]") for at, it in enumerate(self.tools))
            ),
            **self._shared(model, {"continue_final_message": "messages"}),
        )


class GenerateRequest(TextRequest):
    prompt: str = Field("", examples=["Hello!"])
    system: str = ""
    raw: bool = Field(False, description="Apply no chat template.")
    images: list[str] = []
    suffix: str = ""
    template: Annotated[str, _empty("apply it yourself, and send `raw: true`")] = ""
    context: Annotated[list[int], _empty("send the conversation to /api/chat instead")] = []

    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def take_options(self) -> Json:
        return super().take_options() | {"suffix": self.suffix or None}

    def generation(self, model: str) -> Generation:
        shared = self._shared(model, {"messages.*": "prompt"})
        if self.raw or self.suffix:
            for name in filter(partial(getattr, self), ("system", "think", "images")):
                message = f"{name}: a raw prompt, or one with a suffix, has no place for it."
                raise RequestError(message, param=name)
            return Generation(self.prompt, **shared)
        turns = {"system": self.system, "user": _content(self.prompt, self.images, "")}.items()
        messages = [Message(role, content) for role, content in turns if content]
        return Generation.of_chat(messages, tools=Toolset(), **shared)


class VectorRequest(ModelRequest):
    truncate: bool = True
    dimensions: int | None = Field(None, ge=1)


class EmbedRequest(VectorRequest):
    params: ClassVar[dict[str, str]] = {}

    input: str | list[Text] = Field("", examples=["Hello!"])

    def texts(self) -> tuple[str, ...]:
        return (self.input,) if self.input and isinstance(self.input, str) else tuple(self.input)


class OneEmbeddingRequest(VectorRequest):
    params: ClassVar = {"input": "prompt"}

    prompt: str = Field("", examples=["Hello!"])

    def texts(self) -> tuple[str, ...]:
        return (self.prompt,) if self.prompt else ()


def _read_tool(tool: Json, path: str) -> Tool:
    """Go's structs write a key that has no value as null, or as an empty text."""
    if (tool.get("type") or "function") != "function":
        raise RequestError(f"{path}.type: should be 'function'.", param=f"{path}.type")
    omit(*(f"tools.{key}" for key, it in tool.items() if it and key not in ("type", "function")))
    match function := tool.get("function"):
        case {"parameters": dict(schema)}:
            given = {key: value for key, value in schema.items() if value not in (None, "")}
            function = {**tool["function"], "parameters": given}
    return read_tool(function, f"{path}.function")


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
