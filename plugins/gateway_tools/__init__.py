"""`tools`: shows them to the model, holds its calls to their schemas, and reports the calls."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass, field, replace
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
from gateway_tools import history, legacy
from gateway_tools.families import FALLBACK
from gateway_tools.fields import Fields, Offer, read_offer, read_toolset
from gateway_tools.formats import Format, ToolFormat
from gateway_tools.grammar import constraint_for, read_arguments
from gateway_tools.parser import CallParser
from gateway_tools.template import Template, can_show

PART = "tool_calls"


@dataclass(frozen=True)
class Calls(Alternative):
    parser: Callable[[], CallParser] = field(kw_only=True, repr=False, compare=False)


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
    async def gateway_prepare(
        self, generation: Generation, model: Model, renders_here: bool
    ) -> Generation | None:
        chat, fields = generation.prompt, Fields.model_validate(generation.fields)
        if not isinstance(chat, Chat):
            return None
        tools = read_toolset(fields, generation.tools)
        offer = read_offer(tools)
        if not renders_here or not model.tokenizer:
            if offer or fields.tool_format:
                raise UnsupportedError("tools" if offer else "tool_format", "it would not apply it")
            return None
        if not offer and not history.uses_tools(chat.messages):
            return None
        # A long history, or many tools, would hold up the event loop.
        return await asyncio.to_thread(
            self._adapt, replace(generation, tools=tools), offer, fields.tool_format, model
        )

    def _adapt(
        self, generation: Generation, offer: Offer | None, chosen: ToolFormat | None, model: Model
    ) -> Generation:
        chat, template = generation.prompt, self._template(model)
        assert isinstance(chat, Chat)
        chat = replace(chat, messages=tuple(history.normalised(chat.messages)))
        format = chosen.format() if chosen else template.format
        if not offer:
            shows_calls = template.shows_calls_alone
            return replace(generation, prompt=_recalling(chat, format, shows_calls=shows_calls))
        if not format or not (shapes := read_arguments(offer, format)):
            template = Template(None, shows_tools=False, shows_calls=False, shows_calls_alone=False)
            format, shapes = FALLBACK, read_arguments(offer, FALLBACK) or {}
        elif template.shows_tools and not can_show(offer.shown, model):
            template = replace(template, shows_tools=False)
        outline, tokenizer = generation.outline, model.require_tokenizer("tools")
        is_rigid = generation.compares_branches  # They would fill up with one call's spellings.
        spelt = format
        if is_rigid and format.trigger:
            spelt = replace(format, variants=(), options=format.options[:1])
        is_free = not (offer.is_required or outline.answer)
        calls = Calls(
            PART,
            constraint_for(
                offer, shapes, spelt, tokenizer, is_rigid=is_rigid, may_answer_freely=is_free
            ),
            _triggers(spelt, offer, outline),
            at_start=not format.trigger,
            has_preface=template.shows_tools,
            ends_aside=tuple(spelt.starts()) if format.trigger else (),
            heads=_heads(spelt, offer),
            placeholder="" if template.shows_tools else history.EXAMPLE.name,
            parser=partial(CallParser, format, shapes),
        )
        outline = replace(outline, alternatives=(*outline.alternatives, calls))
        return replace(
            generation,
            prompt=_offering(chat, offer, format, template),
            outline=replace(outline, may_answer=False) if offer.is_required else outline,
        )

    @hookimpl
    def gateway_transform(self, generation: Generation) -> Transform | None:
        calls = (each for each in generation.outline.alternatives if isinstance(each, Calls))
        report = next((partial(_report_calls, each) for each in calls), None)
        if generation.params.get("tools") != "functions":
            return report
        return lambda events: legacy.report_function_call(report(events) if report else events)

    def _template(self, model: Model) -> Template:
        if model not in self._templates:
            self._templates[model] = Template.of(model)
        return self._templates[model]


def _offering(chat: Chat, offer: Offer, format: Format, template: Template) -> Chat:
    if "tools" in chat.template_kwargs:
        message = "chat_template_kwargs: 'tools' is a field of the request itself."
        raise RequestError(message, param="chat_template_kwargs")
    if template.shows_tools:
        chat = _recalling(chat, format, shows_calls=template.shows_calls)
        return replace(chat, template_kwargs={**chat.template_kwargs, "tools": offer.shown})
    if format is template.format:
        messages = _recalling(chat, format, shows_calls=template.shows_calls_alone).messages
    else:
        messages = tuple(history.results_as_text(history.calls_as_text(chat.messages, format)))
    return replace(chat, messages=tuple(history.with_instructions(messages, offer, format)))


def _recalling(chat: Chat, format: Format | None, *, shows_calls: bool) -> Chat:
    if shows_calls:
        return chat
    messages = history.calls_as_text(chat.messages, format or FALLBACK)
    return replace(chat, messages=tuple(messages if format else history.results_as_text(messages)))


def _triggers(format: Format, offer: Offer, outline: Outline) -> tuple[str, ...]:
    if format.trigger:
        untagged = (start for start in format.starts() if not start.startswith(format.trigger))
        return format.trigger, *untagged
    # An answer in JSON may begin as a bare call does, so only a tool's name tells them apart.
    if outline.answer or format.needs_name:
        return tuple(start for it in offer.callable for start in format.starts(it.name))
    return tuple(format.starts())


def _heads(format: Format, offer: Offer) -> dict[str, str]:
    """A model may only mention its tag, so a call begins once it names a tool on offer."""
    each_tools = (format.heads(function.name) for function in offer.callable)
    return {head: usual for heads in each_tools for head, usual in heads.items()}


async def _report_calls(calls: Calls, events: AsyncIterator[Event]) -> AsyncGenerator[Event, None]:
    parsers = defaultdict[int, CallParser](calls.parser)
    async for event in events:
        if isinstance(event, Delta):
            parser = parsers[event.index]
            if PART in event.parts:
                pieces, text = parser.feed(event.parts[PART])
                event = replace(event, tool_calls=pieces, text=event.text + text)
            if event.finish_reason == "stop" and parser.is_whole:
                event = replace(event, finish_reason="tool_calls")
        yield event
