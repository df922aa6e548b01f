"""`token_events`: a reply's tokens with their ids and bytes, which OpenAI's layouts leave out.

Two gateways of different releases speak this, so a version's shapes never change. A request that
names no version means 1, and a front leaves 1 out, since the first release would refuse the key.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field

from gateway import Delta, Event, Generation, Prompt, RequestObject, Token

FIELD, PROMPT_KEY = "token_events", "prompt_token_events"
READERS = frozenset({"return_token_ids", "prompt_logprobs"})
"""Fields that the front answers by itself, from the tokens."""
MOST_ALTERNATIVES = 128


class Wanted(RequestObject):
    version: Literal[1] = Field(1, description="Of the protocol. It decides the reply's shape.")
    logprobs: int | None = Field(None, ge=0, le=MOST_ALTERNATIVES)
    prompt: bool = False
    ids: bool = Field(False, description="Refuse a model that would give text without tokens.")


class Fields(BaseModel, strict=True):
    openai_only: ClassVar = ("token_events",)

    token_events: Wanted | None = Field(None, description="For a gateway in front of this one.")


class WireToken(BaseModel):
    id: int
    hex: str
    logprob: float | None = None
    visible: bool = True
    top: list["WireToken"] = []

    def token(self) -> Token:
        top = tuple(other.token() for other in self.top)
        return Token(self.id, bytes.fromhex(self.hex), self.logprob, top, self.visible)


def ask_for_tokens(generation: Generation) -> Generation | None:
    if not (wanted := generation.fields.get(FIELD)):
        return None
    counts = [count for count in (wanted.logprobs, generation.logprobs) if count is not None]
    return replace(
        generation,
        logprobs=max(counts, default=None),
        report_prompt=wanted.prompt or generation.report_prompt,
        report_ids=wanted.ids or generation.report_ids,
    )


async def write_tokens(events: AsyncIterator[Event]) -> AsyncGenerator[Event, None]:
    """The prompt's tokens ride on the first delta."""
    prompt = {}
    async for event in events:
        if isinstance(event, Prompt):
            prompt = {PROMPT_KEY: _written(event.tokens)}
        elif isinstance(event, Delta):
            event = replace(event, extra={**event.extra, **prompt, FIELD: _written(event.tokens)})
            prompt = {}
        yield event


def _written(tokens: Iterable[Token]) -> list[dict[str, Any]]:
    return [
        {"id": token.id, "hex": token.bytes.hex(), "logprob": token.logprob}
        | ({"top": _written(token.top)} if token.top else {})
        | ({} if token.visible else {"visible": False})
        for token in tokens
    ]
