"""Turns constraints into grammars for one model, on other threads, and keeps the latest."""

import asyncio
import hashlib
import re
import threading
from collections import OrderedDict
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

from llguidance import LLMatcher, LLParserLimits

from gateway import Constraint, Tokenizer
from gateway_structured_output.loosening import ever_looser
from gateway_structured_output.sources import Separators, source_of
from gateway_structured_output.trials import Trials
from gateway_structured_output.vocabulary import build_tables

# Its usual 2,000 would not do for as many tools as a request may have.
LIMITS = LLParserLimits(max_items_in_row=10_000)
# llguidance's errors that do not name their keyword, or do so in terms of its own options.
WORDING = {
    r"^oneOf .*": "oneOf is supported only where no value can match two of its options",
    r"^Unimplemented keys: \[(.*)\]": r"these keywords cannot be enforced: \1",
    r"^min/maxProperties ": "minProperties and maxProperties are ",
    r"^regex parse error: (.*) error: (.*)": r"a pattern is not supported: \2: \1",
    r"^(Unable to determine if regex|Regex) is empty": "no string is known to fit the pattern",
    r"^(Resource|Pointer|Anchor|circular ref)": r"a $ref cannot be followed: \1",
    r"^panic: .*u16::MAX.*": "it is too large to compile",
    r"^(Parser Error: )?Current row has \d+ items; max is (\d+).*": (
        r"over \2 alternatives are open at one point, as in an object with thousands of optional "
        "properties"
    ),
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
        self, tokenizer: Tokenizer, trials: Trials, separators: Separators, cache_size: int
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
        with suppress(ValueError) if not all(it.strict for it in rules.values()) else nullcontext():
            return self._grammar(replace(constraint, rules=rules), abandoned)
        # Each compiles alone, but not with the rest.
        for name, rule in rules.items():
            rules[name] = (
                rule if rule.strict else replace(rule, value=[*ever_looser(rule.value)][-1])
            )
        return self._grammar(replace(constraint, rules=rules), abandoned)

    def _enforceable(self, rule: Constraint, abandoned: threading.Event) -> Constraint:
        """The rule, or as much of it as can be enforced. Tried alone, so that an error names it."""
        for looser in () if rule.strict else ever_looser(rule.value):
            with suppress(ValueError):
                self._grammar(rule, abandoned)
                return rule
            rule = replace(rule, value=looser)
        try:
            self._grammar(rule, abandoned)
        except ValueError as problem:
            raise rule.refusal(problem) from None
        return rule

    def _grammar(self, constraint: Constraint, abandoned: threading.Event) -> Grammar:
        kind, text = source_of(constraint, self._separators)
        grammar = self._trials.run(kind, text, abandoned)
        matcher = LLMatcher(self._tables, grammar, log_level=0, limits=LIMITS)
        opening = matcher.compute_ff_tokens()
        # Some faults show only in the first mask.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(explain(matcher.get_error()))
        source = {kind: text} if kind in ("json", "regex") else {"lark": grammar}
        return Grammar(self._tokenizer, matcher, opening, source)


def explain(error: str) -> str:
    """llguidance's error on one line, without its dump of the parser."""
    error = " ".join(error.partition("<state>")[0].split())
    for pattern, wording in WORDING.items():
        error = re.sub(pattern, wording, error)
    return error[:500]
