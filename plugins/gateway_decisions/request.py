"""The body of `/v1/decisions`, and its input as a chat's messages."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BaseModel, Discriminator, Field, Tag, field_validator, model_validator

from gateway import Image, Message, RequestObject, ToolCall

Json: TypeAlias = dict[str, Any]
Part: TypeAlias = Json | Image
MOST_QUESTIONS, MOST_OPTIONS = 400, 255
Short: TypeAlias = Annotated[str, Field(max_length=4096)]
NEEDED_KEYS = {"input_image": "image_url", "input_json": "data", "refusal": "refusal"}


class InputPart(RequestObject):
    type: Literal["input_text", "output_text", "refusal", "input_image", "input_json"]
    text: str = ""
    refusal: str = ""
    data: Json | list[Json] = {}
    image_url: str = ""
    detail: Literal["low", "high", "auto", "original"] = "auto"
    prompt_cache_breakpoint: Json | None = Field(None, description="The input's end always is.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        needed = NEEDED_KEYS.get(self.type, "text")
        if self.model_fields_set & {"text", *NEEDED_KEYS.values()} != {needed}:
            raise ValueError(f"a part of the type {self.type} has `{needed}`, and no other content")
        return self


Content: TypeAlias = str | list[InputPart]


def parts_of(content: Content, path: str) -> Iterator[Part]:
    if isinstance(content, str):
        yield {"type": "text", "text": content}
        return
    for at, part in enumerate(content):
        if part.type == "input_image":
            yield Image(part.image_url, f"{path}[{at}]", "low" if part.detail == "low" else "auto")
        else:
            data = json.dumps(part.data, ensure_ascii=False) if part.type == "input_json" else ""
            yield {"type": "text", "text": part.text or part.refusal or data}


class Turn(RequestObject):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Content
    phase: str | None = None


class Item(RequestObject):
    call_id: str
    id: str | None = None
    status: str | None = None


class Call(Item):
    type: Literal["function_call", "custom_tool_call"]
    name: str
    namespace: str | None = None
    arguments: str | None = None
    input: str = ""


class Result(Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    output: Content


class Option(RequestObject):
    value: Short | bool
    description: Short = ""


class Level(RequestObject):
    label: Short
    description: Short = ""


class Asked(RequestObject):
    instructions: (
        Annotated[str, Field(min_length=1)] | Annotated[list[InputPart], Field(min_length=1)]
    )
    name: Short | None = None


class Predicate(Asked):
    type: Literal["predicate"]


class Choice(Asked):
    type: Literal["choice"]
    choices: list[Option] = Field(min_length=2, max_length=MOST_OPTIONS)

    @field_validator("choices")
    @classmethod
    def _are_distinct(cls, choices: list[Option]) -> list[Option]:
        values = [each.value for each in choices]
        for value in (it for at, it in enumerate(values) if it in values[:at]):
            raise ValueError(f"{json.dumps(value)} is listed twice")
        return choices


class Score(Asked):
    type: Literal["score"]
    levels: list[Level] = Field(min_length=2, max_length=MOST_OPTIONS)


Question: TypeAlias = Predicate | Choice | Score


def _kind_of(item: Any) -> str:
    kind = item.get("type", "message") if isinstance(item, dict) else None
    return (
        "result"
        if str(kind).endswith("_output")
        else "call"
        if str(kind).endswith("_call")
        else "turn"
    )


InputItem: TypeAlias = Annotated[
    Annotated[Turn, Tag("turn")] | Annotated[Call, Tag("call")] | Annotated[Result, Tag("result")],
    Discriminator(_kind_of),
]


class DecisionRequest(BaseModel, strict=True):
    model: str = "default"
    input: str | list[InputItem] = Field(examples=["My parcel has not come."])
    questions: list[Annotated[Question, Discriminator("type")]] = Field(
        min_length=1,
        max_length=MOST_QUESTIONS,
        examples=[[{"type": "predicate", "instructions": "Is it a complaint?"}]],
    )
    cache_salt: Short | None = None

    def messages(self) -> list[Message]:
        """The last is the user's, for a question to go on from."""
        items = (
            [Turn(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )
        messages: list[Message] = []
        for at, item in enumerate(items):
            if isinstance(item, Turn):
                messages.append(
                    Message(item.role, [*parts_of(item.content, f"input[{at}].content")])
                )
            elif isinstance(item, Result):
                parts = [*parts_of(item.output, f"input[{at}].output")]
                messages.append(Message("tool", parts, tool_call_id=item.call_id))
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append(Message("assistant"))
                name = "__".join(filter(None, (item.namespace, item.name)))
                arguments = item.arguments or json.dumps(
                    {"input": item.input} if item.input else {}
                )
                call = ToolCall(item.call_id, name, arguments).as_openai()
                messages[-1].setdefault("tool_calls", []).append(call)
        is_users = bool(messages) and messages[-1]["role"] == "user"
        return messages if is_users else [*messages, Message("user", [])]
