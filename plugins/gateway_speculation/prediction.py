"""OpenAI's `prediction`: a text that much of the reply is expected to repeat."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Literal

from gateway import Delta, Event, RequestObject, Usage

LONGEST_MATCH, MOST_CANDIDATES = 16, 16


class Part(RequestObject):
    type: Literal["text"]
    text: str


class Prediction(RequestObject):
    type: Literal["content"]
    content: str | list[Part]

    @property
    def text(self) -> str:
        content = self.content
        return content if isinstance(content, str) else "".join(part.text for part in content)


class Predicted:
    """A prediction's tokens, indexed by where each pair of them ends."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self._places = defaultdict[tuple[int, int], list[int]](list)
        for place, pair in enumerate(pairwise(tokens), 2):
            self._places[pair].append(place)

    def locate(self, reply: Sequence[int], near: int) -> tuple[int, int]:
        """How many of the reply's last tokens match, and where it goes on from them.

        `reply` needs only its last `LONGEST_MATCH` tokens. Of equal matches, it takes the first
        from `near` on. A reply that has barely begun matches the start as if at some length.
        """
        if len(reply) < 2:
            return (3, len(reply)) if list(reply) == self.tokens[: len(reply)] else (0, near)
        places = self._places.get((reply[-2], reply[-1]), [])
        middle = bisect_left(places, near)
        around = [
            *places[middle : middle + MOST_CANDIDATES],
            *reversed(places[max(middle - MOST_CANDIDATES, 0) : middle]),
        ]
        matches = ((self._match(reply, place), place) for place in around)
        return max(matches, key=lambda match: match[0], default=(0, near))

    def _match(self, reply: Sequence[int], place: int) -> int:
        most = min(len(reply), place, LONGEST_MATCH)
        return next((n for n in range(most) if reply[-1 - n] != self.tokens[place - 1 - n]), most)


async def count_predicted(
    predicted: Predicted, events: AsyncIterator[Event]
) -> AsyncGenerator[Event, None]:
    """Counts from the reply. Rejected tokens are billed, so none counts that no pass checked."""
    replies, places = defaultdict[int, list[int]](list), defaultdict[int, int](int)
    appeared = defaultdict[int, set[int]](set)
    async for event in events:
        if isinstance(event, Delta):
            index, seen = event.index, appeared[event.index]
            for token in event.tokens:
                reply = replies[index] = [*replies[index][1 - LONGEST_MATCH :], token.id]
                length, places[index] = predicted.locate(reply, places[index] + 1)
                seen.update(range(max(places[index] - length, 0), places[index]))
        elif isinstance(event, Usage) and event.draft_tokens:
            accepted = sum(map(len, appeared.values()))
            absent = len(predicted.tokens) * len(appeared) - accepted
            rejected = min(absent, event.draft_tokens - event.accepted_draft_tokens)
            event = replace(
                event, accepted_prediction_tokens=accepted, rejected_prediction_tokens=rejected
            )
        yield event
