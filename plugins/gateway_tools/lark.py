"""Collects the rules of a grammar, in llguidance's Lark."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from llguidance import LLMatcher

from gateway import Constraint, Tokenizer
from gateway_tools.formats import PLACEHOLDER

ANY_TEXT = "/(?s:.*)/"
# To end a negation. With `ANY_TEXT`, llguidance would search for bytes that might still escape it.
ANY_BYTES = r"~/[^\s\S]/"
# A rule may have a parameter of 64 bits, though not in the release that TensorRT-LLM pins.
PARAMETRIC = LLMatcher.grammar_from_lark('start: a::0x0\na::_: "a" %if bit_clear(0)')
PARAMETER_BITS = 0 if LLMatcher.validate_grammar(PARAMETRIC) else 64


class Rules:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lines: list[str] = []
        self._names: dict[str, str] = {}
        self._schemas: dict[str, Constraint] = {}
        self._count = 0

    def constraint(self, start: str, source: object) -> Constraint:
        text = "\n".join([f"start: {start}", *self._lines])
        return Constraint("grammar", text, "tools", self._schemas, source=source)

    def new_name(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"""{name}: {body.strip() or '""'}""")

    def rule(self, body: str, prefix: str = "r", attributes: str = "") -> str:
        if (key := prefix + attributes + body) not in self._names:
            self._names[key] = self.new_name(prefix)
            self.define(self._names[key] + attributes, body)
        return self._names[key]

    def terminal(self, body: str) -> str:
        return self.rule(body, "T")

    def schema(
        self, kind: Literal["json", "text"], schema: object, param: str, *, strict: bool
    ) -> str:
        """A rule for JSON that fits it, or a terminal for the text of a string that does."""
        if (key := json.dumps([kind, schema, strict])) not in self._names:
            self._names[key] = self.new_name("j" if kind == "json" else "S")
            self._schemas[self._names[key]] = Constraint(kind, schema, param, strict=strict)
        return self._names[key]

    def literal(self, text: str) -> str:
        """Letter by letter, since the lexer never goes back to a text that begins a longer one."""
        pieces = self._tokenizer.split(text)
        return " ".join(
            f"<[{it}]>" if isinstance(it, int) else " ".join(map(quoted, it)) for it in pieces
        )

    def sequence(self, pattern: str, rules: Mapping[str, str]) -> str:
        pieces = enumerate(PLACEHOLDER.split(pattern))
        return " ".join(
            rules[piece] if at % 2 else self.rule(self.literal(piece))
            for at, piece in pieces
            if piece
        )

    def text(self, content: str, ending: str) -> str:
        """Text that fits a terminal, up to the first `ending`, and then that."""
        pieces = self._tokenizer.split(ending)
        at = next((at for at, piece in enumerate(pieces) if isinstance(piece, int)), len(pieces))
        before = "".join(map(str, pieces[:at]))
        # A token cannot be part of a terminal, and its spelling would look the same to the parser.
        marker = self._tokenizer.pieces[int(pieces[at])].decode() if pieces[at:] else None
        forbidden = quoted(marker or ending.rstrip())
        body = f"(({content}) & ~({ANY_TEXT} {forbidden} {ANY_BYTES})) {quoted(before)}"
        if not marker:
            return self.rule(body, attributes="[lazy]")
        return f"{self.terminal(body)} {self.literal(ending.removeprefix(before))}"

    def members(
        self, required: Sequence[str], optional: Sequence[str], other: str | None, separator: str
    ) -> str:
        """At least one, in any order. Only `other` may come more than once."""
        listed = [*required, *optional]
        if not 1 < len(listed) <= PARAMETER_BITS:
            return self._around(required, optional, other, separator)
        one, more = self.new_name(), self.new_name()
        choices = [f"{it} {more}::set_bit({k}) %if bit_clear({k})" for k, it in enumerate(listed)]
        self.define(f"{one}::_", " | ".join([*choices, *([f"{other} {more}::_"] if other else [])]))
        is_whole = f"%if is_ones([0:{len(required)}])" if required else ""
        has_more = "" if other else f"%if not(is_ones([0:{len(listed)}]))"
        self.define(f"{more}::_", f'"" {is_whole} | {separator} {one}::_ {has_more}')
        return f"{one}::0x0"

    def _around(
        self, required: Sequence[str], optional: Sequence[str], other: str | None, separator: str
    ) -> str:
        """The required ones keep their order. The others come anywhere, and so may repeat."""
        if not optional and not other:
            return f" {separator} ".join(required)
        extra = self.rule(" | ".join([*optional, *([other] if other else [])]))
        most = None if other else len(optional)
        if not required:
            return series(extra, separator, 1, most)
        after = repeat(f"{separator} {extra}", 0, most)
        rest = f" {separator} ".join(f"{each} {after}" for each in required)
        return f"{repeat(f'{extra} {separator}', 0, most)} {rest}"


def series(item: str, separator: str, least: int, most: int | None) -> str:
    """At least one."""
    return f"{item} {repeat(f'{separator} {item}', max(least - 1, 0), most and most - 1)}"


def repeat(body: str, least: int, most: int | None) -> str:
    return "" if most == 0 else f"({body}){{{least},{most or ''}}}"


def either(choices: Iterable[str]) -> str:
    return f"""({" | ".join(each.strip() or '""' for each in choices)})"""


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
