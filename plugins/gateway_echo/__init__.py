"""`echo`: puts the prompt in front of every choice."""

from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace
from functools import partial
from typing import ClassVar

from pydantic import BaseModel, Field

from gateway import (
    Chat,
    Delta,
    Embeddings,
    Event,
    Generation,
    Prompt,
    RequestError,
    Token,
    Transform,
    hookimpl,
)


class EchoFields(BaseModel, strict=True):
    openai_only: ClassVar = ("echo",)

    echo: bool = Field(
        False,
        description="Begin each choice with the prompt; in a chat, with the last message, if the "
        "reply continues that message's role.",
    )


@hookimpl
def gateway_request_fields() -> type[BaseModel]:
    return EchoFields


@hookimpl
def gateway_prepare(generation: Generation) -> Generation | None:
    if not generation.fields.get("echo") or isinstance(generation.prompt, Chat):
        return None
    if isinstance(generation.prompt, Embeddings):
        raise RequestError("echo: embeddings have no text to repeat.", param="echo")
    if field := generation.prompt_made_by:
        raise RequestError(f"{field}: it needs a prompt of text, and no echo.", param=field)
    return replace(generation, report_prompt=True)


@hookimpl
def gateway_transform(generation: Generation) -> Transform | None:
    if not generation.fields.get("echo"):
        return None
    prompt = generation.prompt
    if not isinstance(prompt, Chat):
        return partial(_echo, prompt if isinstance(prompt, str) else None, True)
    last = prompt.messages[-1]
    reply_role = "assistant" if prompt.add_generation_prompt else last["role"]
    if last["role"] != reply_role or not (text := last["content"]):
        return None
    for mark in generation.images:
        text = text.replace(mark, "")
    return partial(_echo, text, False)


async def _echo(
    text: str | None, is_whole_prompt: bool, events: AsyncIterator[Event]
) -> AsyncGenerator[Event, None]:
    """Waits for each choice to begin, since a search may find fewer than were asked for."""
    tokens: tuple[Token, ...] = ()
    begun: set[int] = set()
    async for event in events:
        if isinstance(event, Prompt) and is_whole_prompt:
            tokens = event.tokens
        elif isinstance(event, Delta) and event.index not in begun:
            begun.add(event.index)
            if text is None:
                text = b"".join(token.bytes for token in tokens).decode(errors="replace")
            yield Delta(event.index, text, tokens)
        yield event
