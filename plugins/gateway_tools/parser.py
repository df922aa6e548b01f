"""Reads calls as they are written. The grammar has seen to it that they are well formed."""

import operator
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from gateway import ToolCall
from gateway_tools.formats import PLACEHOLDER, Format, start_of
from gateway_tools.grammar import any_arguments
from gateway_tools.parameters import ITEM, OPENINGS, implied_nulls
from gateway_tools.scanner import WORDS, Scanner, Waiting, escaped
from gateway_tools.schemas import Option, Shape
from gateway_tools.unique_keys import UniqueKeys

WORD = re.compile(r"[\w.+-]{0,400}")
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(?P<fraction>(\.[0-9]+)?([eE][+-]?[0-9]+)?)")
BOUNDS: dict[str, Callable[[float, float], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, factor: factor != 0 and value % factor == 0,
}
EMPTY = {"string": '""', "array": "[]", "object": "{}", "null": "null"}


class CallParser:
    def __init__(self, format: Format, shapes: Mapping[str, Shape]) -> None:
        self.is_whole = False
        """Whether there is a call, and the last one has all its arguments."""
        self._format, self._shapes = format, shapes
        self._head, _, self._tail = (format.parameter or "").partition("{value}")
        self._ending = start_of(self._tail)
        self._scanner = Scanner(self._emit, has_bare_quotes=format.has_bare_quotes)
        self._index, self._keys = -1, UniqueKeys()
        self._pieces: dict[int, ToolCall] = {}
        self._is_offered, self._text = True, ""
        self._reading = self._calls()

    def feed(self, text: str) -> tuple[tuple[ToolCall, ...], str]:
        """One piece at most for each call, and as text, any call of a tool that is not on offer."""
        self._scanner.text += text
        self._pieces, self._text = {}, ""
        next(self._reading)
        return tuple(self._pieces.values()), self._text

    def _calls(self) -> Waiting[None]:
        format = self._format
        end = format.regex(_opening_of(format.call.partition("{arguments}")[2]))
        follows = f"{re.escape(start_of(self._head))}|{end}" if format.parameter else "[{(]"
        heads = (call.partition("{arguments}")[0] for call in format.calls)
        other = format.other_name()
        names = f"({'|'.join([*map(re.escape, self._shapes), *([other] if other else [])])})"
        head = re.compile(
            f"(?:{'|'.join(format.regex(it, name=names) for it in heads)})(?={follows})"
        )
        while True:
            found = yield from self._scanner.find(head.search)
            name = next(filter(None, found.groups()))
            self._is_offered = name in self._shapes
            if self._is_offered:
                self._index, self.is_whole = self._index + 1, False
                id = f"call_{secrets.token_hex(12)}"
                self._pieces[self._index] = ToolCall(id, name, index=self._index)
            else:
                self._text += f"\n{name} "
            if format.parameter:
                shape = self._shapes.get(name) or any_arguments(format)
                yield from self._members(shape, end, is_list=False)
            else:
                yield from self._scanner.value()
            self.is_whole = self._index >= 0

    def _members(self, options: Shape, end: str, *, is_list: bool) -> Waiting[None]:
        """Parameters, up to and with the text that matches `end`."""
        format, seen = self._format, list[str]()
        listed = (re.escape(key) for each in options for key in each.properties)
        keys = "|".join([*listed, format.any_key()])
        head = format.regex(self._head, key=f"(?P<key>{keys})", type=r"(?P<type>\w+)")
        either = re.compile(f"{end}|{head}")
        self._emit("[" if is_list else "{")
        while (key := (found := (yield from self._scanner.find(either.match)))["key"]) is not None:
            self._emit(", " * bool(seen) + ("" if is_list else f'"{escaped(key)}": '))
            seen.append(key)
            shapes = (it.items if is_list else it.properties.get(key, it.others) for it in options)
            label = found.groupdict().get("type")
            shape = (each for shape in shapes for each in shape)
            yield from self._value(
                tuple(it for it in shape if format.types.get(it.type, label) == label)
            )
            rest = format.regex(self._tail.removeprefix(self._ending), key=f"(?:{keys})")
            yield from self._scanner.find(re.compile(rest).match)
        if format.notation == "xml" and len(options) == 1:
            missing = [key for key in implied_nulls(options[0]) if key not in seen]
            nulls = [f'"{escaped(key)}": null' for key in missing]
            self._emit(", " * bool(seen and nulls) + ", ".join(nulls))
        self._emit("]" if is_list else "}")

    def _value(self, shape: Shape) -> Waiting[None]:
        """It takes the ending too."""
        scanner, ending, types = self._scanner, self._ending, {each.type for each in shape}
        if self._format.notation == "xml" and "json" not in types:
            if (yield from self._nested(shape)):
                return
        elif (yield from self._opens_json(types)):
            yield from scanner.value()
            yield from scanner.find(re.compile(re.escape(ending)).match)
            return
        if types != {"string"} and (word := (yield from self._word())):
            spelt = WORDS.get(word, word)
            if "string" not in types or any(_fits(spelt, each) for each in shape):
                scanner.take(len(word + ending))
                return self._emit(spelt)
        if (wrapping := self._format.wrapping) and (yield from scanner.sees(wrapping[0])):
            scanner.take(len(wrapping[0]))
            ending = wrapping[1] + ending
        yield from scanner.bare_text(ending)

    def _opens_json(self, types: set[str]) -> Waiting[bool]:
        if not types & {"json", *OPENINGS}:
            return False
        while len(self._scanner.text) < 2:  # A value and its ending have as many.
            yield
        if "string" not in types:
            return self._scanner.text[0] in '[{"'
        return any(re.match(OPENINGS[it], self._scanner.text) for it in types & {*OPENINGS})

    def _nested(self, shape: Shape) -> Waiting[bool]:
        """Reads a value that is empty, or has parameters within. False if it is neither."""
        scanner, types = self._scanner, {each.type for each in shape}
        if (yield from scanner.sees(self._ending)):
            if kind := next(filter(types.__contains__, ("string", "array")), None) or (
                "object" not in types and "null"
            ):
                scanner.take(len(self._ending))
                self._emit(EMPTY[kind])
                return True
        elif not types & {*OPENINGS} or not (yield from scanner.sees(start_of(self._head))):
            return False
        item = self._head.replace("{key}", ITEM)
        is_list = "array" in types and ("object" not in types or (yield from scanner.sees(item)))
        options = tuple(it for it in shape if it.type == ("array" if is_list else "object"))
        yield from self._members(options, re.escape(self._ending), is_list=is_list)
        return True

    def _word(self) -> Waiting[str | None]:
        """The value, if it is one word. The text stays unread."""
        scanner = self._scanner
        while (found := WORD.match(scanner.text)) and found.end() == len(scanner.text):
            yield
        word = found[0] if found else ""
        return word if (yield from scanner.sees(self._ending, len(word))) else None

    def _emit(self, arguments: str) -> None:
        if not self._is_offered:
            self._text += arguments
        elif arguments := self._keys.feed(arguments):
            piece = self._pieces.get(self._index) or ToolCall(index=self._index)
            self._pieces[self._index] = replace(piece, arguments=piece.arguments + arguments)


def _opening_of(tail: str) -> str:
    """Enough of what follows the arguments to tell it from one more."""
    pieces = PLACEHOLDER.split(tail)
    return pieces[0] or tail[: tail.index("}") + 1] + pieces[2] if tail else ""


def _fits(word: str, option: Option) -> bool:
    """Whether a word that could be a string is also a value of this type."""
    allowed: Iterable[object] | None = option.keywords.get("enum")
    if option.type in ("null", "boolean"):
        values = {"null": None} if option.type == "null" else {"true": True, "false": False}
        return word in values and (allowed is None or values[word] in allowed)
    if option.type not in ("integer", "number") or not (found := NUMBER.fullmatch(word)):
        return False
    number = float(word) if found["fraction"] else int(word)
    bounds = {key: it for key, it in option.keywords.items() if type(it) in (int, float)}
    return (
        not (found["fraction"] and option.type == "integer")
        and (allowed is None or number in allowed)
        and all(BOUNDS[key](number, bound) for key, bound in bounds.items())
    )
