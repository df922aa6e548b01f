"""A custom tool's Lark grammar as one regular expression.

Models write the tool's input as a string within a call, each with its own quotes and escapes. A
regex can be held to through all of those, and a grammar's lexer cannot. Recursion is unrolled, so
every text that matches is in the grammar, and only deep nesting is lost.
"""

import json
import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lark.load_grammar import Grammar

MOST_DEFINITION_BYTES = 2**15
MOST_REGEX_BYTES = 2**15
MOST_STEPS = 2**16
DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
OTHER_IMPORT = re.compile(r"%import(?![ \t]*common[ \t]*[.(])")  # It would read a file.
# Lark's own looks behind, which no token mask can do.
ESCAPED_STRING = r'"(?:[^"\\\n]|\\.)*"'


class GrammarError(Exception):
    pass


def lark_as_regex(definition: str, room: int) -> str:
    """`room` is how many bytes the request's earlier grammars have left."""
    from lark.exceptions import LarkError
    from lark.load_grammar import load_grammar

    if len(definition) > min(MOST_DEFINITION_BYTES, room):
        raise GrammarError(f"it is over {MOST_DEFINITION_BYTES} bytes, or the tools have too many")
    if OTHER_IMPORT.search(definition):
        raise GrammarError("it can import only from `common`")
    try:
        grammar, _ = load_grammar(definition, "<definition>", [], False)  # type: ignore[no-untyped-call]
    except (LarkError, OSError, RecursionError, AssertionError) as error:
        raise GrammarError(str(error).strip().partition("\n")[0][:300]) from None
    unroller, regex = Unroller(grammar, min(MOST_REGEX_BYTES, room)), None
    for depth in DEPTHS:
        try:
            regex = unroller.start(depth)
        except (OverflowError, RecursionError):
            break
        if not unroller.has_cut:
            break
    if regex is None:
        raise GrammarError("it is too large, or it has no text that ends")
    return regex


class Unroller:
    """Its methods give None for a part that has no text within the depth."""

    def __init__(self, grammar: "Grammar", most_bytes: int) -> None:
        self.has_cut = False
        self._most_bytes = most_bytes
        self._rules = {str(name): tree for name, _, tree, _ in grammar.rule_defs}
        self._terminals = {str(name): tree for name, (tree, _) in grammar.term_defs}
        self._ignored = list(grammar.ignore)
        self._open: list[str] = []
        self._depth = self._steps = 0
        self._gap = ""

    def start(self, depth: int) -> str | None:
        """`depth` is how often a rule may be within itself."""
        self._depth, self.has_cut = depth, False
        if self._ignored:
            self._gap = f"(?:{'|'.join(str(self._terminal(it)) for it in self._ignored)})*"
        regex = self._rule("start")
        return None if regex is None else self._gap + regex

    def _rule(self, name: str) -> str | None:
        if name not in self._rules:
            raise GrammarError(f"it has no rule '{name}'")
        if self._open.count(name) == self._depth:
            self.has_cut = True
            return None
        self._open.append(name)
        regex = self._node(self._rules[name], self._gap)
        self._open.pop()
        return regex

    def _terminal(self, name: str) -> str | None:
        return ESCAPED_STRING if name == "ESCAPED_STRING" else self._node(self._terminals[name], "")

    def _node(self, node: Any, gap: str) -> str | None:
        """`gap` is what may follow a terminal."""
        self._steps += 1
        regex = self._convert(node, gap)
        if self._steps > MOST_STEPS or len(regex or "") > self._most_bytes:
            raise OverflowError
        return regex

    def _convert(self, node: Any, gap: str) -> str | None:
        match getattr(node, "data", None), getattr(node, "children", ()):
            case None, _ if node is not None:
                if not node.is_term:
                    return self._rule(node.name)
                return f"{self._terminal(node.name)}{gap}"
            case "expansions", options:
                found = [it for each in options if (it := self._node(each, gap)) is not None]
                return f"(?:{'|'.join(found)})" if found[1:] else next(iter(found), None)
            case "expansion", items:
                parts = [self._node(each, gap) for each in items]
                return None if None in parts else "".join(map(str, parts))
            case "alias" | "value", [inner, *_]:
                return self._node(inner, gap)
            case "maybe", [inner]:
                return _repeated(self._node(inner, gap), "?")
            case "expr", [inner, operator, *bounds]:
                count = f"{{{','.join(bounds)}}}" if bounds else str(operator)
                return _repeated(self._node(inner, gap), count)
            case "range", [first, last]:
                return f"[{_escaped(_text(first))}-{_escaped(_text(last))}]{gap}"
            case "literal", [token]:
                body, _, flags = token[1:].rpartition(token[0])
                regex = body if token[0] == "/" else _escaped(_text(f'"{body}"'))
                return (f"(?{flags}:{regex})" if flags or token[0] == "/" else regex) + gap
        raise GrammarError("templates and %declare are not supported")


def _repeated(regex: str | None, count: str) -> str | None:
    if regex is None:
        return "" if re.match(r"[?*]|\{0\b", count) else None
    return regex and f"(?:{regex}){count}"


def _text(literal: str) -> str:
    try:
        return str(json.loads(re.sub(r"\\(x|\\)", _json_escape, literal), strict=False))
    except ValueError:
        raise GrammarError(f"the string {literal[:100]} has an unknown escape") from None


def _json_escape(found: re.Match[str]) -> str:
    return r"\u00" if found[1] == "x" else found[0]


def _escaped(text: str) -> str:
    """`re.escape` also escapes white space, which llguidance's regexes do not all take."""
    return re.sub(r"[][\\.^$|?*+(){}/\x00-\x1f-]", lambda found: rf"\x{ord(found[0]):02x}", text)
