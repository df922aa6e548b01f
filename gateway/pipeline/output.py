"""What a pipeline returns: text that also knows how it was generated."""

from collections.abc import Iterable, Mapping
from typing import Any

from gateway.events import Delta
from gateway.messages import ToolCall


class Output(str):
    """A reply, or a streamed piece of one."""

    choice: int
    """Which of the `n` it is, or is part of."""
    token_ids: list[int]
    finish_reason: str | None
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    extra: Mapping[str, Any]
    """What plugins add, such as `logprobs` and `beam_score`."""
    choices: tuple["Output", ...] = ()
    """In a whole reply, all `n`. The reply itself is the first."""


def piece_of(delta: Delta) -> Output:
    output = Output(delta.text)
    output.choice, output.token_ids = delta.index, [token.id for token in delta.tokens]
    output.finish_reason, output.extra = delta.finish_reason, delta.openai_extra
    output.reasoning, output.tool_calls = delta.reasoning, delta.tool_calls
    return output


def whole_of(deltas: Iterable[Delta]) -> Output:
    choices = Delta.join(deltas)
    output = piece_of(choices[0])
    output.choices = tuple(map(piece_of, choices))
    return output
