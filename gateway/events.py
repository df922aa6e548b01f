"""What a generation yields: a `Prompt` if asked for, `Delta`s, and last a `Usage`."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    bytes: bytes
    logprob: float | None = None
    """The model's own, before bias, constraints and temperature. None where not scored."""
    top: tuple["Token", ...] = ()
    """The likeliest tokens at this position, best first."""
    visible: bool = True
    """False for a token that adds nothing to the text: a control token, or part of a stop."""


@dataclass(frozen=True, slots=True)
class Prompt:
    """The prompt as the model read it. Its first token has no logprob."""

    tokens: tuple[Token, ...]


@dataclass(frozen=True, slots=True)
class Delta:
    """More of one choice: some text, and the tokens that it came from."""

    index: int = 0
    text: str = ""
    tokens: tuple[Token, ...] = ()
    finish_reason: str | None = None
    """Set on the choice's last delta, and only there."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """JSON to merge into the streamed choice. A whole reply joins its strings and lists."""


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0


Event: TypeAlias = Prompt | Delta | Usage
Transform: TypeAlias = Callable[[AsyncIterator[Event]], AsyncGenerator[Event, None]]
