"""Where a sequence's tokens stand for llama.cpp. An image can make that lag their count."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gateway import Feed


class Span(NamedTuple):
    """An image whose rows have coordinates, and which takes fewer positions than it has rows."""

    start: int
    end: int
    lag: int
    """How far positions are behind the count of tokens after it."""


class Positions:
    def __init__(self) -> None:
        self._spans: dict[int, tuple[Span, ...]] = {}

    def of_token(self, sequence: int, index: int) -> int:
        spans = self._spans.get(sequence, ())
        return index - next((it.lag for it in reversed(spans) if it.end <= index), 0)

    def of_feed(self, feed: Feed) -> Iterable[Sequence[int]]:
        """Four coordinates for each token. Text is at (p, p, p, 0)."""
        if not feed.tile or (own := feed.tile.positions) is None:
            start = self.of_token(feed.sequence, feed.position)
            return ((at, at, at, 0) for at in range(start, start + len(feed.tokens)))
        first = feed.position - feed.tile_offset
        start, end = self.of_token(feed.sequence, first), first + feed.tile.length
        if not feed.tile_offset:  # The last row of `own` is for the token after the image.
            span = Span(first, end, end - start - int(own[-1, 0]))
            self._spans[feed.sequence] = (*self._spans.get(feed.sequence, ()), span)
        rows = own[feed.tile_offset :][: len(feed.tokens)].tolist()
        return ((t + start, y + start, x + start, z) for t, y, x, z in rows)

    def is_within_an_image(self, sequence: int, length: int) -> bool:
        """Its rows share one position in the cache, so they cannot be told apart there."""
        return any(it.start < length < it.end for it in self._spans.get(sequence, ()))

    def trailer(self, sequence: int) -> bytes:
        """For the end of a saved state: the sequence's spans, and then their number."""
        spans = self._spans.get(sequence, ())
        return np.array([*(it for span in spans for it in span), len(spans)], np.int64).tobytes()

    def restore(self, sequence: int, state: memoryview) -> memoryview:
        """Returns the state without its trailer."""
        count = int(np.frombuffer(state[-8:], np.int64)[0])
        start = len(state) - 8 * (len(Span._fields) * count + 1)
        rows = np.frombuffer(state[start:-8], np.int64).reshape(count, len(Span._fields))
        self._spans[sequence] = tuple(Span(*row) for row in rows.tolist())
        return state[:start]

    def fork(self, source: int, target: int) -> None:
        self._spans[target] = self._spans.get(source, ())

    def trim(self, sequence: int, length: int) -> None:
        self._spans[sequence] = tuple(
            it for it in self._spans.get(sequence, ()) if it.start < length
        )
