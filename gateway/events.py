"""What a generation yields: a `Prompt` if asked for, `Delta`s, and last a `Usage`."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Any, TypeAlias

_index = attrgetter("index")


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

    @staticmethod
    def join(deltas: Iterable["Delta"]) -> list["Delta"]:
        """One delta for each whole choice, in order."""
        joined = []
        for index, group in groupby(sorted(deltas, key=_index), key=_index):
            parts, extra = list(group), dict[str, Any]()
            for part in parts:
                merge(extra, part.extra)
            text = "".join(part.text for part in parts)
            tokens = tuple(token for part in parts for token in part.tokens)
            joined.append(Delta(index, text, tokens, parts[-1].finish_reason, extra))
        return joined


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0


Event: TypeAlias = Prompt | Delta | Usage
Transform: TypeAlias = Callable[[AsyncIterator[Event]], AsyncGenerator[Event, None]]


def merge(whole: dict[str, Any], part: Mapping[str, Any]) -> None:
    """Strings and lists grow, objects merge, a null changes nothing, and the rest is replaced."""
    for key, value in part.items():
        held = whole.get(key)
        if isinstance(value, Mapping):
            whole[key] = held or {}
            merge(whole[key], value)
        elif isinstance(value, list):
            whole[key] = held or []
            whole[key] += value
        elif isinstance(value, str):
            whole[key] = (held or "") + value
        else:
            whole[key] = held if value is None else value
