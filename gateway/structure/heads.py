"""Decides whether the text from a trigger on begins its alternative, or only mentions it."""

import re
from bisect import bisect_left
from collections.abc import Mapping
from functools import cached_property
from itertools import islice, takewhile
from typing import NamedTuple

from gateway.structure.symbols import BLANKS, WORD, squeezed, to_symbols
from gateway.text.tokenizer import Tokenizer

MOST_BLANKS = 64


class Head(NamedTuple):
    size: int
    """How many symbols it took."""
    meaning: str
    """The format's own spelling of it."""


class Heads:
    def __init__(self, given: Mapping[str, str], tokenizer: Tokenizer) -> None:
        self._given, self._tokenizer = given, tokenizer

    def found_in(self, symbols: str) -> Head | None:
        """One that they begin with, and whose last word does not go on."""
        so_far = ""
        for found in re.finditer(f"[^{BLANKS}]", symbols):
            so_far += found[0]
            if so_far in self._meanings and not WORD.match(symbols, found.end()):
                return Head(found.end(), self._meanings[so_far])
        return None

    def rests(self, symbols: str) -> list[str]:
        """What would make a head of them, without its white space."""
        if len(symbols) - len(start := squeezed(symbols)) > MOST_BLANKS:
            return []
        later = islice(self._sorted, bisect_left(self._sorted, start), None)
        whole = takewhile(lambda head: head.startswith(start), later)
        return [head[len(start) :] for head in whole if head != start]

    @cached_property
    def _meanings(self) -> dict[str, str]:
        """Made late, since there may be thousands, and most replies need none."""
        pairs = self._given.items()
        return {squeezed(to_symbols(head, self._tokenizer)): meaning for head, meaning in pairs}

    @cached_property
    def _sorted(self) -> list[str]:
        return sorted(self._meanings)
