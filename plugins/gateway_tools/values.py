"""The rules for a value, in JSON or in one of the notations that are close to it."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterable

from gateway import RequestError
from gateway_tools.formats import AFTER_STRINGS, GEMMA_QUOTE, LETTERS, Format
from gateway_tools.lark import ANY_TEXT, Rules, either, quoted, series
from gateway_tools.schemas import Option, Shape

SPACE = r"/ |\n[ \t]{0,40}/?"
CODE = r"u([0-9a-ceA-CEfF][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2})"
PAIR = r"u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
JSON_STRING = rf'/"([^"\\\x00-\x1f]|\\(["\\\/bfnrt]|{CODE}|{PAIR}))*"/'
# With `\u`, a key could spell a listed one again, and so replace its value.
JSON_KEY = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/'
# As json.dumps writes what is not ASCII. A listed key must have no second spelling.
ASCII_KEY = JSON_KEY.replace(
    ')*"/',
    r"|\\u(00[89a-f][0-9a-f]|0[1-9a-f][0-9a-f]{2}|[1-9a-cef][0-9a-f]{3}|d[0-7][0-9a-f]{2})"
    r'|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})*"/',
)
ESCAPE = rf"\\([^xuU]|x[0-9a-fA-F]{{2}}|{CODE}|U000[1-9a-fA-F][0-9a-fA-F]{{4}})"
PYTHON_STRING = "|".join(rf"{q}([^{q}\\]|{ESCAPE})*{q}" for q in "'\"")
LOOSE_STRING = "|".join(
    rf"{q}([^{q}\\]|{q}*{ESCAPE}|{q}+[^{q}\\{re.escape(AFTER_STRINGS)}])*{q}+" for q in "'\""
)
BARE_KEY = re.compile(rf"[{LETTERS}.\/-]+( [{LETTERS}.\/-]+)*")
SPELLINGS = {None: ("null", "None"), True: ("true", "True"), False: ("false", "False")}
MOST_COPIED = 2**22


class Values:
    def __init__(self, format: Format, rules: Rules, *, is_rigid: bool) -> None:
        """`is_rigid` allows only the usual white space."""
        self.param = "tools"
        """The field that an error in a schema names."""
        self._format, self._rules = format, rules
        self._names: dict[object, str] = {}
        self._pending = deque[tuple[str, Callable[[], str]]]()
        self._copied = 0
        self._space = "" if is_rigid else SPACE
        self._gap = '" "?' if not is_rigid else "" if format.notation == "gemma" else '" "'
        self._comma = f'"," {self._space or self._gap}'

    def later(self, key: object, body: Callable[[], str]) -> str:
        """Names a rule now, and defines it in `finish`, since a schema may contain itself."""
        if key not in self._names:
            self._names[key] = self._rules.new_name()
            self._pending.append((self._names[key], body))
        return self._names[key]

    def finish(self) -> None:
        while self._pending:
            name, body = self._pending.popleft()
            self._rules.define(name, body())

    def value(self, shape: Shape) -> str:
        return self.later(id(shape), lambda: " | ".join(map(self.option, shape)))

    def option(self, option: Option) -> str:
        match option.type:
            case "null" | "boolean":
                return either(map(quoted, self.words(option)))
            case "string":
                return self._string(option)
            case "array":
                return self.later(option, lambda: self._array(option))
            case "object":
                return self.later(option, lambda: self.mapping(option))
        return self._json(option)

    def words(self, option: Option) -> list[str]:
        values = option.keywords.get("enum", [None] if option.type == "null" else [True, False])
        count = 1 if self._format.is_json else 2
        return [word for each in values for word in SPELLINGS[each][:count]]

    def text(self, option: Option) -> str:
        """A terminal for a string without quotes or escapes."""
        if not option.keywords:
            return ANY_TEXT
        return self._rules.schema("text", option.keywords, self.param, strict=option.reader.strict)

    def mapping(self, option: Option, *, as_keywords: bool = False) -> str:
        is_bare = as_keywords or self._format.notation == "gemma"
        opening, colon, closing = map(quoted, "(=)" if as_keywords else "{:}")

        gap = "" if as_keywords else self._gap

        def member(key: str, shape: Shape) -> str:
            is_loose = as_keywords and any(it.type == "string" and not it.keywords for it in shape)
            loose = f"| {self._rules.terminal(f'/{LOOSE_STRING}/')}" if is_loose else ""
            return self._rules.rule(f"{key} {colon} {gap} ({self.value(shape)} {loose})")

        keys = {
            key: self._key(key, is_bare=is_bare) for key in option.keywords.get("properties", ())
        }
        keys |= {
            key: self._key(key, is_bare=is_bare) for key in sorted(option.required - keys.keys())
        }
        members = {key: member(keys[key], shape) for key, shape in option.properties.items()}
        other = None
        if option.others:
            key = f"/{BARE_KEY.pattern}/" if is_bare else self._quoted_key(keys)
            other = member(self._rules.terminal(but(key, list(keys.values()))), option.others)
        if not members and not other:
            return f"{opening} {closing}"
        last = "" if as_keywords else self._space
        required = [members.pop(key) for key in list(members) if key in option.required]
        inside = self._rules.members(required, list(members.values()), other, self._comma)
        return f"{opening} ({self._space} {inside} {last}){'' if required else '?'} {closing}"

    def _key(self, key: str, *, is_bare: bool) -> str:
        if is_bare and BARE_KEY.fullmatch(key):
            return quoted(key)
        spellings = {quoted(key), json.dumps(key) if self._format.is_json else repr(key)}
        return either(map(quoted, sorted(spellings)))

    def _quoted_key(self, listed: Iterable[str]) -> str:
        if self._format.is_json:
            return ASCII_KEY if all(map(str.isascii, listed)) else JSON_KEY
        return r"""/"[^"\\]*"|'[^'\\]*'/"""

    def _array(self, option: Option) -> str:
        least, most = counts(option)
        if most == 0:
            return '"[" "]"'
        inside = series(self.value(option.items), self._comma, least, most)
        return f'"[" ({self._space} {inside} {self._space}){"" if least else "?"} "]"'

    def _string(self, option: Option) -> str:
        rules = self._rules
        if self._format.notation == "gemma":
            return f"{rules.literal(GEMMA_QUOTE)} {rules.text(self.text(option), GEMMA_QUOTE)}"
        if not option.keywords:
            return rules.terminal(JSON_STRING if self._format.is_json else f"/{PYTHON_STRING}/")
        if self._format.is_json:
            return self._json(option)
        single = rules.terminal(rf""""'" ({self.text(option)} & /[^'\\]*/) "'" """)
        return either([self._json(option), single])

    def _json(self, option: Option) -> str:
        schema = (
            option.keywords if option.type == "json" else {"type": option.type, **option.keywords}
        )
        if option.type == "json" and '"$ref"' in (text := json.dumps(schema)):
            schema = self._with_root(text, option)
        return self._rules.schema("json", schema, self.param, strict=option.reader.strict)

    def _with_root(self, text: str, option: Option) -> dict[str, object]:
        """A part of a schema may refer to any other part, so it takes a copy of the whole."""
        self._copied += len(root := option.reader.root_text)
        if self._copied > MOST_COPIED:
            if not option.reader.strict:
                return {}
            raise RequestError(f"{self.param}: it is too large to compile.", param=self.param)
        whole = f'{{"allOf": [{text}], "$defs": {{"root": {root}}}}}'
        return dict(json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root')))


def counts(array: Option) -> tuple[int, int | None]:
    most = array.keywords.get("maxItems") if array.items else 0
    return int(array.keywords.get("minItems", 0)), None if most is None else int(most)


def but(terminal: str, exceptions: list[str]) -> str:
    return f"{terminal} & ~{either(exceptions)}" if exceptions else terminal
