"""`logprobs` and `top_logprobs`: asks for the tokens' scores, and lays them out as OpenAI does."""

from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from pydantic import BaseModel, Field, field_validator

from gateway import Delta, Event, Generation, RequestError, Transform, hookimpl
from gateway_logprobs.layouts import chat_layout, completion_layout

MOST_ALTERNATIVES = 20


class ChatFields(BaseModel, strict=True):
    openai_only: ClassVar = ("logprobs", "top_logprobs")

    logprobs: bool = Field(False, description="Report each token's logprob.")
    top_logprobs: int = Field(
        0, ge=0, le=MOST_ALTERNATIVES, description="And this many of the likeliest tokens."
    )

    @staticmethod
    def defaults_for(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Mapping[str, Any]:
        return defaults if {**defaults, **given}.get("logprobs") else {}


class CompletionFields(BaseModel, strict=True):
    openai_only: ClassVar = ("logprobs",)

    logprobs: int | None = Field(
        None,
        ge=0,
        le=MOST_ALTERNATIVES,
        description="Report each token's logprob, and this many of the likeliest tokens.",
    )

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_off(cls, value: object) -> object:
        return None if value is False else value


@hookimpl
def gateway_request_fields(dialect: str) -> type[BaseModel] | None:
    models: dict[str, type[BaseModel]] = {"chat": ChatFields, "completions": CompletionFields}
    return models.get(dialect)


@hookimpl
def gateway_prepare(generation: Generation) -> Generation | None:
    alternatives = _alternatives(generation)
    if alternatives is None:
        return None
    return replace(generation, logprobs=max(alternatives, generation.logprobs or 0))


# Last, so that the tokens that other plugins add are laid out too.
@hookimpl(trylast=True)
def gateway_transform(generation: Generation) -> Transform | None:
    alternatives = _alternatives(generation)
    return None if alternatives is None else partial(_lay_out, generation.dialect, alternatives)


def _alternatives(generation: Generation) -> int | None:
    """How many alternatives to report with each token, or None for no logprobs at all."""
    fields = generation.fields
    if generation.dialect != "chat":
        return fields.get("logprobs")
    if fields.get("top_logprobs") and not fields.get("logprobs"):
        raise RequestError("top_logprobs needs `logprobs: true`.", param="top_logprobs")
    return fields.get("top_logprobs", 0) if fields.get("logprobs") else None


async def _lay_out(
    dialect: str, alternatives: int, events: AsyncIterator[Event]
) -> AsyncGenerator[Event, None]:
    lengths: dict[int, int] = defaultdict(int)
    async for event in events:
        if isinstance(event, Delta):
            if dialect == "chat":
                layout = chat_layout(event, alternatives)
            else:
                layout = completion_layout(event, alternatives, lengths[event.index])
            lengths[event.index] += len(event.text)
            event = replace(event, extra={**event.extra, "logprobs": layout})
        yield event
