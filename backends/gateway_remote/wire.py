"""The shapes of a reply and its chunks, as loosely as servers differ."""

from contextlib import suppress
from typing import Any

from pydantic import BaseModel, Field

from gateway import Token, Usage
from gateway_remote.token_events import WireToken

UNKNOWN_ID = -1
LOWEST_LOGPROB = -9999.0


class Entry(BaseModel):
    """Of the chat layout, which llama-server has in completions too."""

    id: int = UNKNOWN_ID
    token: str
    bytes: list[int] | None = None
    logprob: float | None
    top_logprobs: list["Entry"] | None = None

    def read(self) -> Token:
        spelling = self.token.encode() if self.bytes is None else bytes(self.bytes)
        top = tuple(other.read() for other in self.top_logprobs or ())
        return Token(self.id, spelling, _finite(self.logprob), top, visible=bool(spelling))


class Logprobs(BaseModel):
    content: list[Entry] | None = None
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def read(self) -> tuple[Token, ...]:
        if self.content:
            return tuple(entry.read() for entry in self.content)
        tops = self.top_logprobs or [None] * len(self.tokens)
        return tuple(
            _named(name, logprob, top or {})
            for name, logprob, top in zip(self.tokens, self.token_logprobs, tops, strict=True)
        )


class Function(BaseModel):
    name: str | None = None
    arguments: str | None = None


class WireCall(BaseModel):
    index: int | None = None
    id: str | None = None
    function: Function = Function()


class Message(BaseModel, extra="allow"):
    role: str | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[WireCall] | None = None


class Choice(BaseModel, extra="allow"):
    index: int = 0
    text: str | None = None
    delta: Message | None = None
    message: Message | None = None
    logprobs: dict[str, Any] | None = None
    finish_reason: str | None = None
    token_events: list[WireToken] | None = None
    prompt_token_events: list[WireToken] | None = None


class PromptDetails(BaseModel):
    cached_tokens: int | None = None


class CompletionDetails(BaseModel):
    reasoning_tokens: int | None = None
    accepted_prediction_tokens: int | None = None
    rejected_prediction_tokens: int | None = None


class Counts(BaseModel):
    prompt_tokens: int = 0
    completion_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None
    completion_tokens_details: CompletionDetails | None = None

    def read(self, earlier: int = 0) -> Usage:
        cached = self.prompt_tokens_details and self.prompt_tokens_details.cached_tokens
        details = self.completion_tokens_details or CompletionDetails()
        rejected = details.rejected_prediction_tokens or 0
        return Usage(
            self.prompt_tokens,
            earlier + (self.completion_tokens or 0) - rejected,
            cached or 0,
            details.reasoning_tokens or 0,
            accepted_prediction_tokens=details.accepted_prediction_tokens or 0,
            rejected_prediction_tokens=rejected,
        )


class Chunk(BaseModel):
    """Or a whole reply."""

    choices: list[Choice] = Field(default_factory=list)
    usage: Counts | None = None
    error: Any = None


def _named(name: str, logprob: float | None, top: dict[str, float | None]) -> Token:
    others = [_named(other, score, {}) for other, score in top.items()]
    others.sort(key=lambda token: -(token.logprob or 0))
    id, spelling = UNKNOWN_ID, name.encode()
    with suppress(ValueError):
        if name.startswith("token_id:"):
            id, spelling = int(name.removeprefix("token_id:")), b""
        elif name.startswith("bytes:\\x"):
            spelling = bytes.fromhex(name.removeprefix("bytes:").replace("\\x", ""))
    return Token(id, spelling, _finite(logprob), tuple(others))


def _finite(logprob: float | None) -> float:
    """Servers write minus infinity as null, or as it is."""
    return logprob if logprob is not None and logprob > LOWEST_LOGPROB else LOWEST_LOGPROB
