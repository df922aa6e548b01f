"""Turns tokens into text as they come, and finds stop strings in it."""

import codecs
from collections.abc import Sequence
from dataclasses import replace

from gateway.events import Token


class Detokenizer:
    """Holds tokens back until they end on a whole character and cannot be the start of a stop.

    Its state is immutable, so a shallow copy is a fork.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop.encode() for stop in stops]
        self._tokens: tuple[Token, ...] = ()
        self._bytes = b""

    def push(self, token: Token, *, may_stop: bool) -> bool:
        """Add a token. If it completes a stop string, cut the text there and return True."""
        self._tokens += (token,)
        if not token.visible:
            return False
        before = len(self._bytes)
        self._bytes += token.bytes
        if not may_stop:
            return False
        found = (self._bytes.find(stop, max(before - len(stop) + 1, 0)) for stop in self._stops)
        start = min((start for start in found if start >= 0), default=None)
        if start is not None:
            self._cut(start)
        return start is not None

    def release(self, *, everything: bool) -> tuple[str, tuple[Token, ...]]:
        """Give up the tokens that are settled, with their text."""
        count, size = (len(self._tokens), len(self._bytes)) if everything else self._settled()
        released = self._bytes[:size].decode(errors="replace"), self._tokens[:count]
        self._bytes, self._tokens = self._bytes[size:], self._tokens[count:]
        return released

    def _cut(self, size: int) -> None:
        self._bytes = self._bytes[:size]
        tokens = []
        for token in self._tokens:
            tokens.append(token if size > 0 else replace(token, visible=False))
            size -= len(token.bytes) * token.visible
        self._tokens = tuple(tokens)

    def _settled(self) -> tuple[int, int]:
        """How many tokens can go, and how many bytes they have."""
        size = len(self._bytes)
        safe = size - max(map(self._overlap, self._stops), default=0)
        for count in range(len(self._tokens), 0, -1):
            if size <= safe and self._between_characters(size):
                return count, size
            last = self._tokens[count - 1]
            size -= len(last.bytes) * last.visible
        return 0, 0

    def _overlap(self, stop: bytes) -> int:
        """The length of the longest beginning of `stop` that the text ends with."""
        sizes = range(min(len(stop) - 1, len(self._bytes)), 0, -1)
        return next((size for size in sizes if self._bytes.endswith(stop[:size])), 0)

    def _between_characters(self, size: int) -> bool:
        if size < len(self._bytes) and self._bytes[size] & 0xC0 != 0x80:
            return True
        return codecs.utf_8_decode(self._bytes[:size], "replace", False)[1] == size
