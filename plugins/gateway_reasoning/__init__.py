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
    RequestError,
    Transform,
    UnsupportedError,
    Usage,
    hookimpl,
)
from gateway_reasoning.markers import Markers, find_markers, thinking_after

PART = "reasoning"
Effort: TypeAlias = Literal["minimal", "low", "medium", "high", "xhigh", "max"]
Marker: TypeAlias = Annotated[str, Field(min_length=1)]
BUDGETS: dict[Effort, int] = {"minimal": 128, "low": 1024, "medium": 4096}


class Fields(BaseModel, strict=True):
    reasoning_effort: Literal["none"] | Effort | None = Field(
        None, description="How long the model may think. `none` turns thinking off."
    )
    reasoning_markers: list[Marker] | None = Field(
        None,
        min_length=2,
        max_length=2,
        description="What opens and closes the thinking. By default, the chat template says.",
    )


class Reasoning:
    class Settings(BaseModel):
        budgets: dict[Effort, Annotated[int, Field(ge=1)]] = {}

    def __init__(self, settings: Settings) -> None:
        self._budgets = BUDGETS | settings.budgets

    @hookimpl
    def gateway_request_fields(self, route: str) -> type[BaseModel] | None:
        return Fields if route == "chat" else None

    # Last, since it renders the chat that the other plugins have made.
    @hookimpl(trylast=True)
    async def gateway_prepare(self, generation: Generation, model: Model) -> Generation | None:
        chat, fields = generation.prompt, Fields.model_validate(generation.fields)
        effort, given = fields.reasoning_effort, fields.reasoning_markers
        if not isinstance(chat, Chat):
            return None
        if not generation.renders_here or not model.tokenizer:
            for name in fields.model_dump(exclude_none=True):
                raise UnsupportedError(name, "the server would not apply it")
            return None
        template = model.chat_template
        markers = Markers(*given) if given else find_markers(template)
        takes_effort = "reasoning_effort" in template
        if effort not in (None, "none") and not (markers or takes_effort):
            problem = (
                f"the model '{model.name}' is not known to think. Leave it out, or send 'none'"
            )
            raise RequestError(f"reasoning_effort: {problem}.", param="reasoning_effort")

        if effort:
            level = {"reasoning_effort": effort} if takes_effort and effort != "none" else {}
            switches = {"enable_thinking": effort != "none", **level}
            chat = replace(chat, template_kwargs={**chat.template_kwargs, **switches})
        outline = generation.outline
        if markers and (state := await asyncio.to_thread(thinking_after, chat, markers, model)):
            limit = None if takes_effort or effort in (None, "none") else self._budgets.get(effort)
            limit = 0 if chat.template_kwargs.get("enable_thinking") is False else limit
            outline = replace(outline, aside=Aside(PART, *markers, state == "open", limit))
        return replace(generation, prompt=chat, outline=outline)

    @hookimpl
    def gateway_transform(self, generation: Generation) -> Transform | None:
        aside = generation.outline.aside
        return _report_thinking if aside and aside.name == PART else None


async def _report_thinking(events: AsyncIterator[Event]) -> AsyncGenerator[Event, None]:
    tokens = 0
    async for event in events:
        if isinstance(event, Delta):
            tokens += sum(token.part == PART for token in event.tokens)
            if text := event.parts.get(PART):
                event = event.adding({"delta": {"reasoning_content": text}})
        elif isinstance(event, Usage):
            event = replace(event, reasoning_tokens=tokens)
        yield event
