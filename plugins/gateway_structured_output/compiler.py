"""Turns constraints into grammars for one model, on other threads, and keeps the latest."""

import asyncio
import hashlib
import json
import re
import threading
from collections import OrderedDict
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import is_lark_syntax

from gateway import Constraint, Tokenizer
from gateway_structured_output.release import PLAIN_ESCAPES
from gateway_structured_output.schemas import loosen, rewrite
from gateway_structured_output.trials import Trials
from gateway_structured_output.vocabulary import build_tables

# It forces no text, so it can allow line breaks. Denied them, a model often begins with `{"": `.
ANY_OBJECT = r"""
start: object
object: "{" (BREAK? STRING COLON value (NEXT STRING COLON value)* BREAK?)? "}"
array: "[" (BREAK? value (NEXT value)* BREAK?)? "]"
value: object | array | STRING | NUMBER | "true" | "false" | "null"
STRING: /"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/
NUMBER: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/
BREAK: /\n[ \t]{0,15}/
NEXT: COMMA | "," BREAK
"""
GBNF_ESCAPE = re.compile(r"\\(?:u(0[0-9A-Fa-f]{3})|U(000[0-9A-Fa-f]{5})|.)")
# llguidance's errors that do not name their keyword, or do so in terms of its own options.
WORDING = {
    r"^oneOf .*": "oneOf is supported only where no value can match two of its options",
    r"^Unimplemented keys: \[(.*)\]": r"these keywords cannot be enforced: \1",
    r"^min/maxProperties ": "minProperties and maxProperties are ",
    r"^regex parse error: (.*) error: (.*)": r"a pattern is not supported: \2: \1",
    r"^(Unable to determine if regex|Regex) is empty": "no string is known to fit the pattern",
    r"^(Resource|Pointer|Anchor|circular ref)": r"a $ref cannot be followed: \1",
    r"^panic: .*u16::MAX.*": "it is too large to compile",
    r"^NoExtensionBias": "the model has no token that can come next",
}


@dataclass
class Grammar:
    tokenizer: Tokenizer
    start: LLMatcher
    """Its copies share one lexer, which only the engine's thread may run."""
    opening: list[int]
    """The tokens that every reply begins with."""
    source: dict[str, str]
    """What llguidance compiled, under the key `json`, `regex` or `lark`."""
    spoilt: bool = False
    """Set when a copy fails, since the lexer may have failed for good."""


@dataclass
class Compilation:
    """One grammar, for all the requests that want it. It stops when the last of them leaves."""

    result: asyncio.Future[Grammar]
    abandoned: threading.Event
    waiters: int = 0

    @property
    def is_usable(self) -> bool:
        if self.abandoned.is_set():
            return False
        return not (self.result.done() and (self.result.exception() or self.result.result().spoilt))

    async def wait(self) -> Grammar:
        self.waiters += 1
        try:
            return await asyncio.shield(self.result)
        finally:
            self.waiters -= 1
            if not self.waiters and not self.result.done():
                self.abandoned.set()
                self.result.cancel()


class Compiler:
    def __init__(
        self, tokenizer: Tokenizer, trials: Trials, separators: tuple[str, str], cache_size: int
    ) -> None:
        self._tokenizer = tokenizer
        self._tables = build_tables(tokenizer)
        self._trials = trials
        self._separators = separators
        self._cache_size = cache_size
        self._cache: OrderedDict[bytes, Compilation] = OrderedDict()

    async def compile(self, constraint: Constraint) -> Grammar:
        key = hashlib.sha256(repr(constraint).encode()).digest()
        compilation = self._cache.pop(key, None)
        if not compilation or not compilation.is_usable:
            abandoned = threading.Event()
            result = self._trials.threads.submit(self._build, constraint, abandoned)
            compilation = Compilation(asyncio.wrap_future(result), abandoned)
        self._cache[key] = compilation
        if len(self._cache) > self._cache_size:
            self._cache.popitem(last=False)
        try:
            return await compilation.wait()
        except ValueError as problem:
            raise constraint.refusal(problem) from None

    def _build(self, constraint: Constraint, abandoned: threading.Event) -> Grammar:
        with suppress(ValueError) if constraint.rules else nullcontext():
            return self._grammar(constraint, abandoned)
        rules = {
            name: self._enforceable(rule, abandoned) for name, rule in constraint.rules.items()
        }
        return self._grammar(replace(constraint, rules=rules), abandoned)

    def _enforceable(self, rule: Constraint, abandoned: threading.Event) -> Constraint:
        """The rule, or as much of it as can be enforced. Tried alone, so that it gets the blame."""
        if not rule.strict:
            with suppress(ValueError):
                self._grammar(rule, abandoned)
                return rule
            rule = replace(rule, value=loosen(rule.value))
        try:
            self._grammar(rule, abandoned)
        except ValueError as problem:
            raise rule.refusal(problem) from None
        return rule

    def _grammar(self, constraint: Constraint, abandoned: threading.Event) -> Grammar:
        kind, text = self._source(constraint)
        grammar = self._trials.run(kind, text, abandoned)
        matcher = LLMatcher(self._tables, grammar, log_level=0)
        opening = matcher.compute_ff_tokens()
        # Some faults show only in the first mask.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(explain(matcher.get_error()))
        source = {kind: text} if kind in ("json", "regex") else {"lark": grammar}
        return Grammar(self._tokenizer, matcher, opening, source)

    def _source(self, constraint: Constraint) -> tuple[str, str]:
        """llguidance's name for the language, and the text in it."""
        kind, value = constraint.kind, constraint.value
        comma, colon = self._separators
        if kind == "json_object":
            return "lark", f"{ANY_OBJECT}COMMA: {json.dumps(comma)}\nCOLON: {json.dumps(colon)}"
        if constraint.rules:
            schemas = ((name, self._source(rule)[1]) for name, rule in constraint.rules.items())
            return "lark", value + "".join(f"\n{name}: %json {text}" for name, text in schemas)
        if kind == "json":
            layout = {"item_separator": comma, "key_separator": colon, "whitespace_flexible": False}
            value = {**rewrite(value), "x-guidance": layout | PLAIN_ESCAPES}
        elif kind == "grammar" and not is_lark_syntax(value):
            value = GBNF_ESCAPE.sub(_spell_escape, value)
        return kind, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _spell_escape(match: re.Match[str]) -> str:
    """llguidance's converter drops the leading zeros of these."""
    if not (digits := match[1] or match[2]):
        return match[0]
    letter = chr(int(digits, 16))
    if letter < " " or letter in "[]^-":
        return f"\\x{ord(letter):02x}"
    return f"\\{letter}" if letter in '"\\' else letter


def explain(error: str) -> str:
    """llguidance's error on one line, without its dump of the parser."""
    error = " ".join(error.partition("<state>")[0].split())
    for pattern, wording in WORDING.items():
        error = re.sub(pattern, wording, error)
    return error[:500]
