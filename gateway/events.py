"""What a generation yields: a `Prompt` if asked for, `Delta`s or `Vectors`, and last a `Usage`."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import groupby
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gateway.errors import RequestError
from gateway.messages import ToolCall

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
    part: str | None = None
    """The name of the aside or the alternative that it belongs to."""
    notes: Mapping[str, Any] | None = field(default=None, kw_only=True, compare=False)
    """What logits processors have said of it."""


@dataclass(frozen=True, slots=True)
class Prompt:
    """The prompt as the model read it. Its first token has no logprob."""

    tokens: tuple[Token, ...]
    extra: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    """JSON to put beside `choices`: in a whole reply, or in a stream's next chunk."""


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
    parts: Mapping[str, str] = field(default_factory=dict)
    """More of the outline's aside and alternatives, by name. `text` has only the answer."""
    _: KW_ONLY
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    refusal: str = ""
    """What a remote model says in place of an answer."""
    stop_string: str | None = None
    """The one that ended the choice, if the backend says."""
    prompt_tokens: int = field(default=0, compare=False)
    """The prompt's length, on a choice's first delta, if the backend knows it by then."""

    @property
    def openai_extra(self) -> Mapping[str, Any]:
        """`extra`, with the reasoning, the calls and the refusal where OpenAI's chat has them."""
        if not (self.reasoning or self.tool_calls or self.refusal):
            return self.extra
        calls = [{"index": call.index, **call.as_openai()} for call in self.tool_calls]
        said = {"reasoning_content": self.reasoning, "tool_calls": calls, "refusal": self.refusal}
        return self.adding({"delta": {key: value for key, value in said.items() if value}}).extra

    def adding(self, extra: Mapping[str, Any]) -> "Delta":
        """A copy with this merged into its `extra`."""
        merged: dict[str, Any] = {}
        merge(merged, self.extra)
        merge(merged, extra)
        return replace(self, extra=merged)

    @staticmethod
    def join(deltas: Iterable["Delta"]) -> list["Delta"]:
        """One delta for each whole choice, in order."""
        return [_joined(list(own)) for _, own in groupby(sorted(deltas, key=_index), key=_index)]


def _joined(deltas: list[Delta]) -> Delta:
    extra, parts = dict[str, Any](), dict[str, Any]()
    for each in deltas:
        merge(extra, each.extra)
        merge(parts, each.parts)
    pieces = sorted((call for each in deltas for call in each.tool_calls), key=_index)
    calls = (list(own) for _, own in groupby(pieces, key=_index))
    return replace(
        deltas[-1],
        text="".join(each.text for each in deltas),
        tokens=tuple(token for each in deltas for token in each.tokens),
        extra=extra,
        parts=parts,
        reasoning="".join(each.reasoning for each in deltas),
        tool_calls=tuple(
            replace(own[0], arguments="".join(each.arguments for each in own)) for own in calls
        ),
        refusal="".join(each.refusal for each in deltas),
    )


@dataclass(frozen=True, slots=True, eq=False)
class Vectors:
    """The answer to `Texts`: a row for each."""

    rows: NDArray[np.float32]

    def normalized(self, dimensions: int | None = None) -> NDArray[np.float32]:
        """The first `dimensions` values of each row, scaled to the length 1."""
        if dimensions and dimensions > self.rows.shape[1]:
            message = f"dimensions: this model's vectors have {self.rows.shape[1]} values."
            raise RequestError(message, param="dimensions")
        rows = self.rows[:, :dimensions]
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        return np.ascontiguousarray(rows / np.maximum(lengths, 1e-12), "<f4")


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    _: KW_ONLY
    draft_tokens: int = 0
    """Those that a pass checked."""
    accepted_draft_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    """The tokens of a `prediction` that the reply lacks. `completion_tokens` leaves them out."""
    cache_tier: str | None = field(default=None, compare=False)
    """Where the cached tokens were: "kv_cache", "memory" or "disk". These are for the log."""
    queue_seconds: float = field(default=0, compare=False)
    diverged_at_token: int | None = field(default=None, compare=False)
    """Where the prompt left a cached conversation early, counted from 0."""
    diverged_in_message: int | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Progress:
    """Of a prefill, in llama-server's terms. It is no `Event`: plugins do not see it."""

    total: int
    cache: int
    processed: int
    """With those from the cache."""
    time_ms: int


Event: TypeAlias = Prompt | Delta | Vectors | Usage
Transform: TypeAlias = Callable[[AsyncIterator[Event]], AsyncGenerator[Event, None]]


def merge(whole: dict[str, Any], part: Mapping[str, Any]) -> None:
    """Strings and lists grow, objects merge, a null changes nothing, and the rest is replaced.

    In a list, an object with an `index` merges into the one that has it, as in OpenAI's SDK.
    """
    for key, value in part.items():
        held = whole.get(key)
        if isinstance(value, Mapping):
            whole[key] = held or {}
            merge(whole[key], value)
        elif isinstance(value, list):
            whole[key] = held or []
            _extend(whole[key], value)
        elif isinstance(value, str):
            whole[key] = (held or "") + value
        else:
            whole[key] = held if value is None else value


def _extend(whole: list[Any], items: list[Any]) -> None:
    if not items or not isinstance(items[0], Mapping) or "index" not in items[0]:
        whole += items
        return
    for item in items:
        same = (each for each in reversed(whole) if each.get("index") == item.get("index"))
        if (held := next(same, None)) is None:
            whole.append(held := {})
        merge(held, item)
