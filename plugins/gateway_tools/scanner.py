"""Reads text as it arrives, and turns a value in any of the notations into JSON."""

import json
import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

from gateway_tools.formats import AFTER_STRINGS, GEMMA_QUOTE

T = TypeVar("T")
Waiting: TypeAlias = Generator[None, None, T]
"""It yields when it needs more text."""

WORDS = {"None": "null", "True": "true", "False": "false"}
SIGNS = {",": ", ", ":": ": ", "=": ": ", "(": "{", ")": "}"}
TOKEN = re.compile(
    rf"""(?P<quote>["']|{re.escape(GEMMA_QUOTE)})|(?P<sign>[][(){{}},:=])"""
    r"""|(?P<word>[^][(){},:="'<\s][^][(){},:=\n]*)(?=(?P<next>[][(){},:=\n]))"""
)
BLANK = re.compile(r"\s*(?=\S)")
ESCAPE = re.compile(r"\\(u[dD][89abAB]..\\u....|u(?![dD][89abAB])....|x..|U.{8}|[^uxU])", re.DOTALL)
PLAIN = {quote: re.compile(rf"[^{quote}\\]*") for quote in "'\""}


class Scanner:
    def __init__(self, emit: Callable[[str], None], *, has_bare_quotes: bool) -> None:
        self.text = ""
        self._has_bare_quotes = has_bare_quotes
        self._emit = emit

    def take(self, size: int) -> str:
        taken, self.text = self.text[:size], self.text[size:]
        return taken

    def find(self, search: Callable[[str], re.Match[str] | None]) -> Waiting[re.Match[str]]:
        while not (found := search(self.text)):
            yield
        self.take(found.end())
        return found

    def sees(self, start: str, at: int = 0) -> Waiting[bool]:
        while len(self.text) < at + len(start) and start.startswith(self.text[at:]):
            yield
        return self.text.startswith(start, at)

    def value(self) -> Waiting[None]:
        """A list, an object or a quoted string."""
        depth = 0
        while True:
            yield from self.find(BLANK.match)
            token = yield from self.find(TOKEN.match)
            if (quote := token["quote"]) == GEMMA_QUOTE:
                yield from self.bare_text(quote)
            elif quote:
                yield from self._quoted_text(quote, is_loose=self._has_bare_quotes and depth == 1)
            elif sign := token["sign"]:
                depth += (sign in "[{(") - (sign in "]})")
                self._emit(SIGNS.get(sign, sign))
            elif (word := token["word"].rstrip()) and token["next"] in ":=":
                self._emit(f'"{escaped(word)}"')
            else:
                self._emit(WORDS.get(word, word))
            if not depth:
                return

    def bare_text(self, ending: str) -> Waiting[None]:
        """It takes the ending too."""
        self._emit('"')
        while (end := self.text.find(ending)) < 0:
            starts = range(max(len(self.text) - len(ending), 0), len(self.text) + 1)
            self._emit(
                escaped(self.take(next(at for at in starts if ending.startswith(self.text[at:]))))
            )
            yield
        self._emit(escaped(self.take(end)) + '"')
        self.take(len(ending))

    def _quoted_text(self, quote: str, *, is_loose: bool) -> Waiting[None]:
        self._emit('"')
        while True:
            self._emit(escaped((yield from self.find(PLAIN[quote].match))[0]))
            if not self.text:
                yield
            elif self.text[0] == quote:
                self.take(1)
                while is_loose and not self.text:
                    yield
                if not is_loose or self.text[0] in AFTER_STRINGS:
                    return self._emit('"')
                self._emit(escaped(quote))
            else:
                self._emit(_as_json_escape((yield from self.find(ESCAPE.match))[1]))


def escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _as_json_escape(code: str) -> str:
    if code[0] in "xU":
        return escaped(chr(int(code[1:], 16)))
    if code[0] in '"\\/bfnrtu':
        return f"\\{code}"
    return code if code == "'" else escaped(f"\\{code}")  # Python keeps an unknown one as it is.
