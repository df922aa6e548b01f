"""Tokens as strings that can be searched: a character for each byte, and one for each marker.

So a marker that has a token of its own is found only as that token, and a reply may quote it.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import takewhile
from weakref import WeakKeyDictionary

from gateway.text.tokenizer import Tokenizer

BYTES = 256
BLANKS = " \t\r\n"
WORD = re.compile(r"[A-Za-z0-9_.-]")
_NO_BLANKS = str.maketrans("", "", BLANKS)
_KNOWN: WeakKeyDictionary[Tokenizer, "Symbols"] = WeakKeyDictionary()


class Symbols:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._pieces = tokenizer.pieces
        self._whole = tokenizer.control_tokens.union(tokenizer.markers.values())
        self.starting_with = lru_cache(256)(self._starting_with)
        self.containing = lru_cache(256)(self._containing)

    @staticmethod
    def of(tokenizer: Tokenizer) -> "Symbols":
        return _KNOWN.get(tokenizer) or _KNOWN.setdefault(tokenizer, Symbols(tokenizer))

    def __getitem__(self, token: int) -> str:
        return chr(BYTES + token) if token in self._whole else self._pieces[token].decode("latin-1")

    def tokens_for(self, symbols: str) -> list[int] | None:
        """The longest token at each point. None if a byte has no token."""
        tokens = []
        while symbols:
            if not (fitting := self.beginnings_of(symbols)):
                return None
            tokens.append(fitting[-1])
            symbols = symbols.removeprefix(self[fitting[-1]])
        return tokens

    def beginnings_of(self, symbols: str) -> list[int]:
        """The tokens that it begins with, shortest first."""
        prefixes = (symbols[:size] for size in range(1, len(symbols) + 1))
        return [self._tokens[prefix] for prefix in prefixes if prefix in self._tokens]

    def loosely_starting_with(self, symbols: str) -> Iterator[int]:
        """Where the tokens' white space does not count."""
        return _starting_with(self._squeezed, symbols)

    @cached_property
    def words(self) -> list[int]:
        """The tokens that would carry on a word."""
        return [token for spelling, token in self._sorted if WORD.match(spelling)]

    def _starting_with(self, symbols: str) -> list[int]:
        return list(_starting_with(self._sorted, symbols))

    @cached_property
    def _squeezed(self) -> list[tuple[str, int]]:
        return sorted((squeezed(spelling), token) for spelling, token in self._sorted)

    def _containing(self, symbols: str) -> list[int]:
        return [token for spelling, token in self._sorted if symbols in spelling]

    @cached_property
    def _sorted(self) -> list[tuple[str, int]]:
        return sorted((self[token], token) for token in range(len(self._pieces)))

    @cached_property
    def _tokens(self) -> dict[str, int]:
        return dict(self._sorted)


def _starting_with(spellings: list[tuple[str, int]], symbols: str) -> Iterator[int]:
    later = map(spellings.__getitem__, range(bisect_left(spellings, (symbols,)), len(spellings)))
    return (token for _, token in takewhile(lambda it: it[0].startswith(symbols), later))


def squeezed(symbols: str) -> str:
    return symbols.translate(_NO_BLANKS)


def to_symbols(text: str, tokenizer: Tokenizer) -> str:
    return "".join(
        chr(BYTES + part) if isinstance(part, int) else part.encode().decode("latin-1")
        for part in tokenizer.split(text)
    )
