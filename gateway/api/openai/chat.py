"""/v1/chat/completions"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, ModelWrapValidatorHandler, model_validator

from gateway.api.body import RequestObject
from gateway.api.openai.image_parts import Mark, set_images_apart
from gateway.api.openai.request import GenerationRequest, Json
from gateway.errors import RequestError
from gateway.events import Delta
from gateway.generation import Chat, Generation
from gateway.images import Image
from gateway.text.turns import PART_FIELDS, modern_calls

TEXT_PARTS = ("text", "refusal")
BREAKPOINT_KEYS = ("prompt_cache_breakpoint", "cache_control")
USUAL_PART_KEYS = {"type", "text", *BREAKPOINT_KEYS}


def _join_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    texts, gap = list[str](), ""
    for index, part in enumerate(content):
        if isinstance(part, Mark):
            texts.append(str(part))
            gap = ""
            continue
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in TEXT_PARTS:
            raise ValueError(
                f"part {index} has the type {kind!r}, and only text and images are supported"
            )
        if not isinstance(part.get(kind), str):
            raise ValueError(f"part {index} needs a string as its '{kind}'")
        texts += gap, part[kind]
        gap = "\n"
    return "".join(texts)


def _marked_texts(messages: list[Any]) -> Iterator[str]:
    """Those of the parts after which the client wants a checkpoint."""
    for message in messages:
        for part in content if isinstance(content := message.get("content"), list) else ():
            is_marked = isinstance(part, dict) and any(map(part.get, BREAKPOINT_KEYS))
            if is_marked and isinstance(text := part.get("text"), str) and text:
                yield text


def _is_thought(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking"


class Message(RequestObject):
    """Other keys, such as `name` and `tool_calls`, go to the chat template as they are."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        str, BeforeValidator(_join_parts, json_schema_input_type=str | list[dict[str, Any]])
    ] = ""

    @model_validator(mode="before")
    @classmethod
    def _thinking_apart(cls, data: Any) -> Any:
        """Anthropic's and Mistral's clients send past thinking as a part of the content."""
        match data:
            case {"role": "assistant", "content": list(parts)}:
                if thoughts := [_join_parts(it.get("thinking")) for it in parts if _is_thought(it)]:
                    if not all(isinstance(each, str) for each in thoughts):
                        raise ValueError(
                            "a part of the type 'thinking' needs text as its 'thinking'"
                        )
                    thought = "\n".join(map(str, thoughts))
                    said = [part for part in parts if not _is_thought(part)]
                    return {**data, "reasoning_content": thought, "content": said}
        return data

    @model_validator(mode="before")
    @classmethod
    def _keep_part_fields(cls, data: Any) -> Any:
        match data:
            case {"content": list(parts)}:
                texts = (it for it in parts if isinstance(it, dict) and it.get("type") == "text")
                fields = {k: v for it in texts for k, v in it.items() if k not in USUAL_PART_KEYS}
                return {**data, PART_FIELDS: fields} if any(fields.values()) else data
        return data

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = self.model_fields_set
        if "audio" in given:
            raise ValueError("audio is not supported")
        if "content" not in given:
            if self.role != "assistant":
                raise ValueError("content is required")
            self.content = str(getattr(self, "refusal", ""))
        return self


class ChatRequest(GenerationRequest):
    dialect = "chat"
    path = "/v1/chat/completions"
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    whole_reply_fields = {"service_tier": "default", "metadata": None, "moderation": None}

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello!"}]}]}
    )

    messages: list[Message] = Field(min_length=1)
    add_generation_prompt: bool | None = Field(
        None, description="Open the assistant's turn. On unless `continue_final_message` is."
    )
    continue_final_message: bool = Field(
        False, description="Leave the last message open, for the model to carry on."
    )
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the template.")

    _images: dict[str, Image] = {}
    _marked: tuple[str, ...] = ()

    @model_validator(mode="wrap")
    @classmethod
    def _with_images_apart(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(data, dict) or not isinstance(data.get("messages"), list):
            return handler(data)
        messages, images = set_images_apart(data["messages"])
        request = handler(data | {"messages": messages})
        request._images, request._marked = images, tuple(_marked_texts(messages))
        return request

    def generations(self, fields: Mapping[str, Any], **usual: Any) -> list[Generation]:
        return [replace(it, images=self._images) for it in super().generations(fields, **usual)]

    def prompts(self) -> list[Chat]:
        continues = self.continue_final_message
        if continues and self.add_generation_prompt:
            raise RequestError(
                "continue_final_message and add_generation_prompt cannot both be true.",
                param="continue_final_message",
            )
        opens = not continues and self.add_generation_prompt is not False
        messages = tuple(modern_calls([message.model_dump() for message in self.messages]))
        variables = self.chat_template_kwargs
        return [Chat(messages, opens, continues, variables, cache_breakpoints=self._marked)]

    def choice_opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def choice_content(self, delta: Delta) -> Json:
        return {"delta": {"content": delta.text} if delta.text else {}}

    def whole_choice(self, choice: Json) -> Json:
        message = {"refusal": None, "annotations": [], **choice.pop("delta")}
        if message.get("tool_calls") or message.get("function_call"):
            message["content"] = message["content"] or None
        for call in message.get("tool_calls") or ():
            call.pop("index", None)
        return {**choice, "message": message}
