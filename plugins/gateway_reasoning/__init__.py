"""Moves a model's thinking to `reasoning_content`, and sets how much of it there may be."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace
from typing import Annotated, Literal, TypeAlias

from pydantic import BaseModel, Field

from gateway import (
    Aside,
    Chat,
    Delta,
    Event,
    Generation,
    Model,
    Thinking,
    Transform,
    UnsupportedError,
    Usage,
    hookimpl,
    omit,
)
from gateway_reasoning.efforts import closes_unasked, reads, stands, switches, takes
from gateway_reasoning.markers import Markers, find_markers, thinking_after

PART, EFFORT = "reasoning", "reasoning_effort"
Effort: TypeAlias = Literal["minimal", "low", "medium", "high", "xhigh", "max"]
Marker: TypeAlias = Annotated[str, Field(min_length=1)]
BUDGETS: dict[Effort, int] = {"minimal": 128, "low": 1024, "medium": 4096}


class Fields(BaseModel, strict=True):
    reasoning_effort: Literal["none", Effort] | None = Field(
        None, description="How long the model may think. `none` turns thinking off."
    )
    reasoning_markers: list[Marker] | None = Field(
        None,
        min_length=2,
        max_length=2,
        description="What opens and closes the thinking. By default, the chat template says.",
    )

    @staticmethod
    def from_thinking(thinking: Thinking) -> dict[str, str | None]:
        """A remote server would refuse an effort that its model cannot take."""
        return {EFFORT: None if thinking.is_optional else thinking.effort}


class Reasoning:
    class Settings(BaseModel):
        budgets: dict[Effort, Annotated[int, Field(ge=1)]] = {}

    def __init__(self, settings: Settings) -> None:
        self._budgets: dict[str, int] = dict((BUDGETS | settings.budgets).items())
        self._markers: dict[Model, Markers | None] = {}

    @hookimpl
    def gateway_request_fields(self, dialect: str) -> type[BaseModel] | None:
        return Fields if dialect == "chat" else None

    # Last, since it renders the chat that the other plugins have made.
    @hookimpl(trylast=True)
    async def gateway_prepare(
        self, generation: Generation, model: Model, renders_here: bool
    ) -> Generation | None:
        chat, fields = generation.prompt, Fields.model_validate(generation.fields)
        effort: str | None = fields.reasoning_effort
        given = fields.reasoning_markers
        if not isinstance(chat, Chat):
            return None
        thinking = generation.thinking or Thinking(param=EFFORT)
        may_omit = generation.omits_hints or thinking.is_optional
        if thinking.is_optional:
            effort = thinking.effort
        if not renders_here or not model.tokenizer:
            if effort and may_omit:
                omit(thinking.param)
                fields.reasoning_effort = None
            for name in fields.model_dump(exclude_none=True):
                raise UnsupportedError(
                    thinking.param if name == EFFORT else name, "the server would not apply it"
                )
            return None
        markers = Markers(given[0], given[1]) if given else self._markers_of(model)
        if effort and may_omit and not takes(effort, model, can_close=bool(markers)):
            omit(thinking.param)
            effort = None
        limit = None
        if effort and stands(effort, chat, model, thinking.param):
            chat = replace(
                chat, template_kwargs={**chat.template_kwargs, **switches(effort, model)}
            )
            if not reads(effort, model, thinking.param, can_close=bool(markers)):
                limit = self._budgets.get(effort)
        limit = min(filter(None, (limit, thinking.most_tokens)), default=None)
        if markers and closes_unasked(markers, model):
            chat = replace(chat, template_kwargs={"enable_thinking": True, **chat.template_kwargs})
        if chat.template_kwargs.get("enable_thinking") is False:
            limit = 0
        outline = generation.outline
        if markers and (state := await asyncio.to_thread(thinking_after, chat, markers, model)):
            aside = Aside(PART, markers.opening, markers.closing, state == "open", limit)
            outline = replace(outline, aside=aside)
        if markers:
            headers = markers.headers if outline.may_answer else ()
            outline = replace(outline, frames=(*outline.frames, *markers.frames, *headers))
        return replace(generation, prompt=chat, outline=outline)

    @hookimpl
    def gateway_model_lifespan(self, model: Model) -> None:
        self._markers.pop(model, None)  # Its files may have changed since it was last loaded.

    @hookimpl
    def gateway_transform(self, generation: Generation) -> Transform | None:
        aside = generation.outline.aside
        return _report_thinking if aside and aside.name == PART else None

    def _markers_of(self, model: Model) -> Markers | None:
        if model not in self._markers:
            self._markers[model] = find_markers(model)
        return self._markers[model]


async def _report_thinking(events: AsyncIterator[Event]) -> AsyncGenerator[Event, None]:
    tokens = 0
    async for event in events:
        if isinstance(event, Delta):
            tokens += sum(token.part == PART for token in event.tokens)
            if text := event.parts.get(PART):
                event = replace(event, reasoning=text)
        elif isinstance(event, Usage):
            event = replace(event, reasoning_tokens=tokens)
        yield event
