"""Reads calls as they are written. The grammar has seen to it that they are well formed."""

import json
import re
import secrets
from collections.abc import Generator, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

from gateway_tools import parameters
from gateway_tools.fields import Function
from gateway_tools.formats import ID_LENGTH, PLACEHOLDER, ToolFormat
from gateway_tools.grammar import ending_of

T = TypeVar("T")
Waiting: TypeAlias = Generator[None, None, T]
"""It yields when it needs more text."""

NULLS = ("null", "None")


class CallParser:
    def __init__(self, format: ToolFormat, functions: Iterable[Function]) -> None:
        self.is_whole = False
        """Whether there is a call, and the last one has all its arguments."""
        self._format = format
        self._functions = {each.name: each for each in functions}
        self._text = ""
        self._index = -1
        self._news: dict[int, dict[str, Any]] = {}
        self._reading = self._calls()

    def feed(self, text: str) -> list[dict[str, Any]]:
        """OpenAI's deltas, with one at most for each call."""
        self._text, self._news = self._text + text, {}
        next(self._reading)
        return list(self._news.values())

    def _calls(self) -> Waiting[None]:
        format = self._format
        follows = (
            "|".join(map(_start, [format.parameter, format.tail])) if format.parameter else "{"
        )
        head = re.compile(f"{_pattern(format.head, self._functions)}(?={follows})")
        while True:
            name = (yield from self._find(head))["chosen"]
            self._index, self.is_whole = self._index + 1, False
            self._news[self._index] = {
                "index": self._index,
                "id": f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": {"name": name, "arguments": ""},
            }
            if format.parameter:
                listed = parameters.split(self._functions[name].parameters) or {}
                yield from self._parameters(format.parameter, listed)
            else:
                yield from self._json(None)
            self.is_whole = True

    def _parameters(
        self, pattern: str, listed: Mapping[str, parameters.Parameter]
    ) -> Waiting[None]:
        start, ending = pattern.partition("{value}")[0], ending_of(pattern)
        either = re.compile(f"{_pattern(start, listed)}|{_start(self._format.tail)}")
        self._emit("{")
        comma = ""
        while key := (yield from self._find(either))["chosen"]:
            self._emit(f'{comma}"{key}": ')
            comma = ", "
            if listed[key].is_text:
                yield from self._bare_text(ending, NULLS if listed[key].is_nullable else ())
            else:
                yield from self._json(ending)
            self._text = self._text.removeprefix(ending)
        self._emit("}")

    def _json(self, ending: str | None) -> Waiting[None]:
        """Passes on a value that `ending` follows, or else an object."""
        at = depth = 0
        in_string = is_escaped = False
        while True:
            ahead = self._text[at : at + len(ending or " ")]
            may_end = ending and not (in_string or depth) and ending.startswith(ahead)
            if may_end and ahead == ending:
                break
            if may_end or not ahead:
                self._emit(self._take(at))
                at = 0
                yield
                continue
            letter, at = ahead[0], at + 1
            if in_string:
                in_string = is_escaped or letter != '"'
                is_escaped = letter == "\\" and not is_escaped
            else:
                in_string = letter == '"'
                depth += (letter in "{[") - (letter in "]}")
            if not (ending or depth):
                break
        self._emit(self._take(at))

    def _bare_text(self, ending: str, nulls: tuple[str, ...]) -> Waiting[None]:
        for null in nulls:
            while (null + ending).startswith(self._text) and self._text != null + ending:
                yield
            if self._text.startswith(null + ending):
                self._take(len(null))
                self._emit("null")
                return
        self._emit('"')
        while (end := self._text.find(ending)) < 0:
            starts = range(max(len(self._text) - len(ending), 0), len(self._text) + 1)
            safe = next(at for at in starts if ending.startswith(self._text[at:]))
            self._emit(_escaped(self._take(safe)))
            yield
        self._emit(_escaped(self._take(end)) + '"')

    def _find(self, pattern: re.Pattern[str]) -> Waiting[re.Match[str]]:
        while not (found := pattern.search(self._text)):
            yield
        self._take(found.end())
        return found

    def _take(self, size: int) -> str:
        taken, self._text = self._text[:size], self._text[size:]
        return taken

    def _emit(self, arguments: str) -> None:
        if arguments:
            blank = {"index": self._index, "function": {"arguments": ""}}
            self._news.setdefault(self._index, blank)["function"]["arguments"] += arguments


def _pattern(text: str, names: Iterable[str]) -> str:
    """Its name or key is the group `chosen`."""
    chosen = f"(?P<chosen>{'|'.join(map(re.escape, names)) or '(?!)'})"
    groups = {"name": chosen, "key": chosen, "id": f".{{{ID_LENGTH}}}"}
    pieces = enumerate(PLACEHOLDER.split(text))
    return "".join(groups[piece] if at % 2 else re.escape(piece) for at, piece in pieces)


def _start(text: str) -> str:
    return re.escape(PLACEHOLDER.split(text)[0])


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
