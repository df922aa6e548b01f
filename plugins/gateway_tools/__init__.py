"""`tools`: shows them to the model, holds its calls to their schemas, and reports the calls."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace
from functools import partial

from pydantic import BaseModel

from gateway import (
    Alternative,
    Chat,
    Delta,
    Event,
    Generation,
    Model,
    Outline,
    RequestError,
    Transform,
    UnsupportedError,
    hookimpl,
)
from gateway_tools import history
from gateway_tools.fields import Fields, Offer, read_offer
from gateway_tools.formats import FALLBACK, ToolFormat
from gateway_tools.grammar import Grammar, can_write
from gateway_tools.parser import CallParser
from gateway_tools.template import Template, can_show

PART = "tool_calls"


class Tools:
    def __init__(self) -> None:
        self._templates: dict[Model, Template] = {}

    @hookimpl
    def gateway_request_fields(self, dialect: str) -> type[BaseModel] | None:
        return Fields if dialect == "chat" else None

    @hookimpl
    def gateway_model_lifespan(self, model: Model) -> None:
        self._templates.pop(model, None)  # Its files may have changed since it was last loaded.

    @hookimpl
    async def gateway_prepare(self, generation: Generation, model: Model) -> Generation | None:
        chat, fields = generation.prompt, Fields.model_validate(generation.fields)
        if not isinstance(chat, Chat):
            return None
        offer = read_offer(fields)
        if not generation.renders_here or not model.tokenizer:
            if offer or fields.tool_format:
                raise UnsupportedError("tools" if offer else "tool_format", "it would not apply it")
            return None
        if not offer and not history.uses_tools(chat.messages):
            return None
        # A long history, or many tools, would hold up the event loop.
        return await asyncio.to_thread(self._adapt, generation, offer, fields.tool_format, model)

    def _adapt(
        self, generation: Generation, offer: Offer | None, chosen: ToolFormat | None, model: Model
    ) -> Generation:
        chat, template = generation.prompt, self._template(model)
        assert isinstance(chat, Chat)
        if not offer:
            return replace(generation, prompt=_recalling(chat, template))
        tokenizer = model.require_tokenizer("tools")
        format = chosen or template.format
        if not format or not can_write(format, offer, tokenizer):
            format, template = FALLBACK, replace(template, shows_tools=False)
        elif template.shows_tools and not can_show(offer.shown, model):
            template = replace(template, shows_tools=False)
        constraint = Grammar(format, tokenizer).constraint(offer)
        outline = generation.outline
        calls = Alternative(
            PART,
            constraint,
            _triggers(format, offer, outline),
            at_start=not format.trigger,
            has_preface=template.shows_tools,
        )
        outline = replace(outline, alternatives=(*outline.alternatives, calls))
        return replace(
            generation,
            prompt=_offering(chat, offer, format, template),
            outline=replace(outline, may_answer=False) if offer.is_required else outline,
            fields={**generation.fields, "tool_format": format},
        )

    @hookimpl
    def gateway_transform(self, generation: Generation) -> Transform | None:
        if not any(each.name == PART for each in generation.outline.alternatives):
            return None
        return partial(_report_calls, Fields.model_validate(generation.fields))

    def _template(self, model: Model) -> Template:
        if model not in self._templates:
            self._templates[model] = Template.of(model)
        return self._templates[model]


def _offering(chat: Chat, offer: Offer, format: ToolFormat, template: Template) -> Chat:
    if "tools" in chat.template_kwargs:
        message = "chat_template_kwargs: 'tools' is a field of the request itself."
        raise RequestError(message, param="chat_template_kwargs")
    if template.shows_tools:
        chat = _recalling(chat, replace(template, shows_calls=True))
        return replace(chat, template_kwargs={**chat.template_kwargs, "tools": offer.shown})
    messages = history.as_text(history.normalised(chat.messages, short_ids=True), format)
    messages = history.with_instructions(messages, offer, format, as_system=template.shows_system)
    return replace(chat, messages=tuple(messages))


def _recalling(chat: Chat, template: Template) -> Chat:
    messages = history.normalised(chat.messages, short_ids=template.needs_short_ids)
    if not template.shows_calls:
        messages = history.as_text(messages, FALLBACK)
    elif template.format and template.format.separator is None:
        messages = list(history.one_call_a_turn(messages))
    return replace(chat, messages=tuple(messages))


def _triggers(format: ToolFormat, offer: Offer, outline: Outline) -> tuple[str, ...]:
    if format.trigger:
        return (format.trigger,)
    if not outline.answer:
        return tuple(format.starts())
    # An answer in JSON may begin as a bare call does, so only a tool's name tells them apart.
    return tuple(start for each in offer.callable.values() for start in format.starts(each.name))


async def _report_calls(
    fields: Fields, events: AsyncIterator[Event]
) -> AsyncGenerator[Event, None]:
    functions = [tool.function for tool in fields.tools]
    parsers = defaultdict[int, CallParser](
        partial(CallParser, fields.tool_format or FALLBACK, functions)
    )
    async for event in events:
        if isinstance(event, Delta):
            parser = parsers[event.index]
            if PART in event.parts and (calls := parser.feed(event.parts[PART])):
                event = event.adding({"delta": {"tool_calls": calls}})
            if event.finish_reason == "stop" and parser.is_whole:
                event = replace(event, finish_reason="tool_calls")
        yield event
