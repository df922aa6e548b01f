"""Turns tokens into text as they come, and finds stop strings in it."""

import codecs
import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import AnyStr, Self

from gateway.events import Delta, Token


class Detokenizer:
    """Holds tokens back until they end on a whole character and cannot be the start of a stop."""

    def __init__(self, stops: Sequence[str], control_pieces: Iterable[bytes] = ()) -> None:
        # Control tokens never reach the text, so a stop that spells one is sought among all tokens.
        encoded = [stop.encode() for stop in stops]
        spelling = {stop for piece in control_pieces for stop in encoded if piece and piece in stop}
        self._stops = [(stop, stop in spelling) for stop in encoded]
        self._openers = frozenset(stop[0] for stop in encoded)
        self._tokens: tuple[Token, ...] = ()
        self._text = b""
        self._spelt = b""
        self._met: str | None = None

    def fork(self) -> Self:
        return copy.copy(self)

    def push(self, token: Token, *, may_stop: bool, is_last: bool = False) -> bool:
        """Add a token. If it completes a stop string, cut the text there and return True."""
        self._tokens += (token,)
        self._text += _shown(token)
        self._spelt += token.bytes
        cuts = []
        for stop, spells in self._stops if may_stop else ():
            data, new = (self._spelt, token.bytes) if spells else (self._text, _shown(token))
            start = data.find(stop, max(len(data) - len(new) - len(stop) + 1, 0))
            if start >= 0:
                cuts.append((self._text_before(start) if spells else start, stop))
        if cuts:
            size, stop = min(cuts)
            self._cut(size)
            self._met = stop.decode()
        return bool(cuts)

    def release(self, *, everything: bool) -> Delta:
        """Give up the tokens that are settled, with their text."""
        text, tokens = self._text, self._tokens
        if everything or self._is_settled():
            self._text, self._spelt, self._tokens = b"", b"", ()
        else:
            count, size = self._settled()
            self._text, self._tokens = text[size:], tokens[count:]
            text, tokens = text[:size], tokens[:count]
            self._spelt = self._spelt[sum(len(token.bytes) for token in tokens) :]
        return Delta(0, text.decode(errors="replace"), tokens, stop_string=self._met)

    def _is_settled(self) -> bool:
        """A quick test that most tokens pass: no half character, and no stop's first byte."""
        return self._text[-1:] < b"\x80" and self._openers.isdisjoint(self._spelt)

    def _text_before(self, spelt: int) -> int:
        """How many of the first `spelt` bytes of the tokens are text."""
        size = 0
        for token in self._tokens:
            size += len(_shown(token)[: max(spelt, 0)])
            spelt -= len(token.bytes)
        return size

    def _cut(self, size: int) -> None:
        self._text = self._text[:size]
        tokens = []
        for token in self._tokens:
            tokens.append(token if size > 0 else replace(token, visible=False))
            size -= len(_shown(token))
        self._tokens = tuple(tokens)

    def _settled(self) -> tuple[int, int]:
        """How many tokens can go, and how many bytes of text they have."""
        # How much of the end of the text, and of the spelling, must stay.
        text = max((overlap(self._text, s) for s, spells in self._stops if not spells), default=0)
        spelt = max((overlap(self._spelt, s) for s, spells in self._stops if spells), default=0)
        size = len(self._text)
        for count in range(len(self._tokens), 0, -1):
            if text <= 0 and spelt <= 0 and self._between_characters(size):
                return count, size
            last = self._tokens[count - 1]
            size -= len(_shown(last))
            text -= len(_shown(last))
            spelt -= len(last.bytes)
        return 0, 0

    def _between_characters(self, size: int) -> bool:
        if size < len(self._text) and self._text[size] & 0xC0 != 0x80:
            return True
        return codecs.utf_8_decode(self._text[:size], "replace", False)[1] == size


def _shown(token: Token) -> bytes:
    return token.bytes if token.visible else b""


def overlap(data: AnyStr, stop: AnyStr) -> int:
    """The length of the longest beginning of `stop` that `data` ends with."""
    sizes = range(min(len(stop) - 1, len(data)), 0, -1)
    return next((size for size in sizes if data.endswith(stop[:size])), 0)
