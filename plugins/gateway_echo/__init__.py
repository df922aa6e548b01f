"""`echo`: puts the prompt in front of every choice."""

from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace
from functools import partial

from pydantic import BaseModel, Field

from gateway import (
    Chat,
    Delta,
    Embeddings,
    Event,
    Generation,
    Prompt,
    RequestError,
    Transform,
    hookimpl,
)


class EchoFields(BaseModel, strict=True):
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
    return replace(generation, report_prompt=True)


@hookimpl
def gateway_transform(generation: Generation) -> Transform | None:
    if not generation.fields.get("echo"):
        return None
    chat = generation.prompt
    if not isinstance(chat, Chat):
        return partial(_echo_prompt, generation)
    last = chat.messages[-1]
    reply_role = "assistant" if chat.add_generation_prompt else last["role"]
    if last["role"] == reply_role and last["content"]:
        return partial(_echo_message, last["content"], generation.sampling.n)
    return None


async def _echo_prompt(
    generation: Generation, events: AsyncIterator[Event]
) -> AsyncGenerator[Event, None]:
    async for event in events:
        yield event
        if isinstance(event, Prompt):
            text = generation.prompt
            if not isinstance(text, str):
                text = b"".join(token.bytes for token in event.tokens).decode(errors="replace")
            for index in range(generation.sampling.n):
                yield Delta(index, text, event.tokens)


async def _echo_message(
    text: str, choices: int, events: AsyncIterator[Event]
) -> AsyncGenerator[Event, None]:
    for index in range(choices):
        yield Delta(index, text)
    async for event in events:
        yield event
