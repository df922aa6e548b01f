"""/v1/chat/completions"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from gateway.api.body import RequestObject
from gateway.api.openai.image_parts import with_images
from gateway.api.openai.request import GenerationRequest, Json, Options
from gateway.errors import RequestError
from gateway.events import Delta
from gateway.generation import Chat, Generation
from gateway.media import Attachment
from gateway.messages import BREAKPOINT_KEYS, flatten
from gateway.text.turns import PART_FIELDS, modern_calls

TEXT_PARTS = ("text", "refusal")
USUAL_PART_KEYS = {"type", "text", *BREAKPOINT_KEYS}


def _check_parts(content: object) -> object:
    for index, part in enumerate(content) if isinstance(content, list) else ():
        if isinstance(part, Attachment):
            continue
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in TEXT_PARTS:
            raise ValueError(
                f"part {index} has the type {kind!r}, and only text, images and files are supported"
            )
        if not isinstance(part.get(kind), str):
            raise ValueError(f"part {index} needs a string as its '{kind}'")
    return content


def _text_of(thinking: object) -> object:
    if isinstance(_check_parts(thinking), list):
        return flatten([{"role": "assistant", "content": thinking}]).messages[0]["content"]
    return thinking


def _is_thought(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking"


class Message(RequestObject):
    """Other keys, such as `name` and `tool_calls`, go to the chat template as they are."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        str | list[Any],
        BeforeValidator(_check_parts, json_schema_input_type=str | list[dict[str, Any]]),
    ] = ""

    @model_validator(mode="before")
    @classmethod
    def _thinking_apart(cls, data: Any) -> Any:
        """Anthropic's and Mistral's clients send past thinking as a part of the content."""
        match data:
            case {"role": "assistant", "content": list(parts)}:
                if thoughts := [_text_of(it.get("thinking")) for it in parts if _is_thought(it)]:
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


class ChatOptions(Options):
    add_generation_prompt: bool | None = Field(
        None, description="Open the assistant's turn. On unless `continue_final_message` is."
    )
    continue_final_message: bool = Field(
        False, description="Leave the last message open, for the model to carry on."
    )
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the template.")

    def applied_to(self, generation: Generation) -> Generation:
        chat = generation.prompt
        assert isinstance(chat, Chat)
        continues = self.continue_final_message or chat.continue_final_message
        if continues and self.add_generation_prompt:
            raise RequestError(
                "continue_final_message and add_generation_prompt cannot both be true.",
                param="continue_final_message",
            )
        chat = replace(
            chat,
            add_generation_prompt=not continues and self.add_generation_prompt is not False,
            continue_final_message=continues,
            template_kwargs={**chat.template_kwargs, **self.chat_template_kwargs},
        )
        return super().applied_to(replace(generation, prompt=chat))


class ChatRequest(ChatOptions, GenerationRequest):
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

    @model_validator(mode="before")
    @classmethod
    def _with_images(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(data.get("messages"), list):
            return data
        return data | {"messages": [with_images(it, at) for at, it in enumerate(data["messages"])]}

    def generations(self, fields: Mapping[str, Any], **usual: Any) -> list[Generation]:
        messages = modern_calls([dict(message) for message in self.messages])
        return [self._completed(Generation.of_chat(messages), fields, usual)]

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
