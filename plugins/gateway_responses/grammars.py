"""A custom tool's Lark grammar as one regular expression.

Models write the tool's input as a string within a call, each with its own quotes and escapes. A
regex can be held to through all of those, and a grammar's lexer cannot. Recursion is unrolled, so
every text that matches is in the grammar, and only deep nesting is lost.
"""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lark.load_grammar import Grammar

MOST_DEFINITION_BYTES = 2**15
MOST_REGEX_BYTES = 2**15
MOST_STEPS = 2**15
BYTES_IN_A_STEP = 256
DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
ESCAPE = re.compile(r"\\(x\w\w|u\w{4}|U000\w{5}|.)")
ESCAPED = dict(zip('nrtfb"/\\', '\n\r\t\f\b"/\\', strict=True))
OTHER_IMPORT = re.compile(r"%import(?![ \t]*common[ \t]*[.(])")  # It would read a file.
# The two halves of `common.ESCAPED_STRING` are lazy and look behind, which no token mask can do.
STRING_HALVES = r"(?:.*?)(?:(?<!\\)(\\\\)*?)"
STRING_INSIDE = r'(?:[^"\\\n]|\\.)*'


class GrammarError(Exception):
    pass


@dataclass
class Budget:
    """What is left for the grammars of one request."""

    grammars: int = 64
    bytes: int = 2**17
    steps: int = 4 * MOST_STEPS


def lark_as_regex(definition: str, budget: Budget) -> str:
    from lark.exceptions import LarkError
    from lark.load_grammar import load_grammar

    budget.grammars, budget.bytes = budget.grammars - 1, budget.bytes - len(definition)
    if len(definition) > MOST_DEFINITION_BYTES:
        raise GrammarError(f"it is over {MOST_DEFINITION_BYTES} bytes")
    if min(budget.grammars, budget.bytes, budget.steps) < 0:
        raise GrammarError("the request's grammars are too many, or too large together")
    if OTHER_IMPORT.search(definition):
        raise GrammarError("it can import only from `common`")
    try:
        grammar, _ = load_grammar(definition, "<definition>", [], False)  # type: ignore[no-untyped-call]
    except (LarkError, OSError, RecursionError, AssertionError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0][:300]
        raise GrammarError(reason or "it is not a grammar that Lark takes") from None
    unroller, regex = Unroller(grammar), None
    for depth in DEPTHS:
        try:
            regex = unroller.start(depth)
        except (OverflowError, RecursionError):
            break
        if not unroller.has_cut:
            break
    budget.steps -= unroller.steps
    if regex is None:
        raise GrammarError("it is too large, or it has no text that ends")
    return regex.replace(STRING_HALVES, STRING_INSIDE)


class Unroller:
    """Its methods give None for a part that has no text within the depth."""

    def __init__(self, grammar: "Grammar") -> None:
        self.has_cut = False
        self.steps = 0
        self._rules = {str(name): tree for name, _, tree, _ in grammar.rule_defs}
        self._terminals = {str(name): tree for name, (tree, _) in grammar.term_defs}
        self._ignored = list(grammar.ignore)
        self._open: list[str] = []
        self._depth = 0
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
        return self._node(self._terminals[name], "")

    def _node(self, node: Any, gap: str) -> str | None:
        """`gap` is what may follow a terminal."""
        regex = self._convert(node, gap)
        self.steps += 1 + len(regex or "") // BYTES_IN_A_STEP
        if self.steps > MOST_STEPS or len(regex or "") > MOST_REGEX_BYTES:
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
        return ESCAPE.sub(_unescaped, literal[1:-1]).encode().decode()
    except (KeyError, ValueError):
        raise GrammarError(f"the string {literal[:100]} has a bad escape") from None


def _unescaped(found: re.Match[str]) -> str:
    return chr(int(found[1][1:], 16)) if found[1][1:] else ESCAPED[found[1]]


def _escaped(text: str) -> str:
    """`re.escape` also escapes white space, which llguidance's regexes do not all take."""
    return re.sub(r"[][\\.^$|?*+(){}/\x00-\x1f-]", lambda found: rf"\x{ord(found[0]):02x}", text)
