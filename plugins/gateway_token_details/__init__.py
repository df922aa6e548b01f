"""vLLM's fields for what a reply's text leaves out: ids, the prompt's scores, and hidden tokens."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from pydantic import BaseModel, Field

from gateway import (
    Delta,
    Embeddings,
    Event,
    Generation,
    Model,
    Prompt,
    RequestError,
    Token,
    Transform,
    hookimpl,
)
from gateway_token_details.hidden_text import HiddenText

MOST_SCORES = 2**18


class Fields(BaseModel, strict=True):
    openai_only: ClassVar = ("return_token_ids", "prompt_logprobs")

    return_token_ids: bool = Field(False, description="Add `token_ids` and `prompt_token_ids`.")
    prompt_logprobs: int | None = Field(
        None, ge=0, le=20, description="Score the prompt, with this many of the likeliest tokens."
    )
    skip_special_tokens: bool = Field(True, description="False spells control tokens out.")
    include_stop_str_in_output: bool = Field(False, description="Keep what ended the reply.")


@hookimpl
def gateway_request_fields() -> type[BaseModel]:
    return Fields


@hookimpl
def gateway_prepare(generation: Generation) -> Generation | None:
    fields = Fields.model_validate(generation.fields)
    if not fields.model_dump(exclude_defaults=True):
        return None
    has_ids = not isinstance(generation.prompt, Embeddings)
    if is_scored := fields.prompt_logprobs is not None:
        if not has_ids:
            message = "prompt_logprobs: embeddings have no tokens to score."
            raise RequestError(message, param="prompt_logprobs")
        most = max(fields.prompt_logprobs or 0, generation.logprobs or 0)
        generation = replace(generation, logprobs=most)
    wanted = generation.report_prompt or is_scored or (fields.return_token_ids and has_ids)
    return replace(generation, report_ids=True, report_prompt=wanted)


# First, so that it meets the model's own tokens, and not those that `echo` adds.
@hookimpl(tryfirst=True)
def gateway_transform(generation: Generation, model: Model) -> Transform | None:
    fields = Fields.model_validate(generation.fields)
    if not (asked := fields.model_dump(exclude_defaults=True)):
        return None
    hidden = None
    for name in asked.keys() & {"skip_special_tokens", "include_stop_str_in_output"}:
        hidden = HiddenText(
            model.require_tokenizer(name),
            generation.outline,
            shows_control=not fields.skip_special_tokens,
            shows_stop=fields.include_stop_str_in_output,
        )
    return partial(_report, fields, hidden, generation)


async def _report(
    fields: Fields, hidden: HiddenText | None, generation: Generation, events: AsyncIterator[Event]
) -> AsyncGenerator[Event, None]:
    """As in vLLM, a chat has the prompt's part once, and a completion has it in each choice."""
    is_chat, about_prompt = generation.dialect == "chat", dict[str, Any]()
    begun: set[int] = set()
    async for event in events:
        if isinstance(event, Prompt):
            _require_few(fields, len(event.tokens) * (1 if is_chat else generation.sampling.n))
            about_prompt = await asyncio.to_thread(_about_prompt, fields, event.tokens)
            if is_chat:
                event, about_prompt = replace(event, extra={**event.extra, **about_prompt}), {}
        elif isinstance(event, Delta):
            event = hidden.restore(event) if hidden else event
            extra = {**event.extra, **({} if event.index in begun else about_prompt)}
            begun.add(event.index)
            if fields.return_token_ids:
                extra["token_ids"] = [token.id for token in event.tokens]
            event = replace(event, extra=extra)
        yield event


def _require_few(fields: Fields, tokens: int) -> None:
    if fields.prompt_logprobs is not None and tokens * (fields.prompt_logprobs + 1) > MOST_SCORES:
        message = f"prompt_logprobs: a prompt's choices may have {MOST_SCORES} scores together."
        raise RequestError(message, param="prompt_logprobs", code="limit_exceeded")


def _about_prompt(fields: Fields, tokens: tuple[Token, ...]) -> dict[str, Any]:
    about: dict[str, Any] = {}
    if fields.return_token_ids:
        about["prompt_token_ids"] = [token.id for token in tokens]
    if (count := fields.prompt_logprobs) is not None:
        about["prompt_logprobs"] = [None, *(_scores(token, count) for token in tokens[1:])]
    return about


def _scores(token: Token, count: int) -> dict[str, Any]:
    ranks = {other.id: rank for rank, other in enumerate(token.top, 1)}
    return {
        str(each.id): {
            "logprob": each.logprob,
            "rank": ranks.get(each.id),
            "decoded_token": each.bytes.decode(errors="replace"),
        }
        for each in (token, *token.top[:count])
    }
