"""Deals a reply's tokens out to the parts of its outline. Only the answer meets stop strings."""

import codecs
import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from typing import NamedTuple, Self

from gateway.events import Delta, Token
from gateway.outline import Outline
from gateway.structure.state import ENDS_ALTERNATIVE, ParserState, Span, Stage
from gateway.structure.symbols import Symbols
from gateway.text.detokenizer import Detokenizer
from gateway.text.tokenizer import Tokenizer


class Parsed(NamedTuple):
    token: Token
    parts: Mapping[str, bytes]


class OutputParser:
    """It stands in for the detokenizer that it is given."""

    def __init__(
        self, outline: Outline, tokenizer: Tokenizer, answer: Detokenizer, end_tokens: Set[int]
    ) -> None:
        self._symbols = Symbols.of(tokenizer)
        self._aside = outline.aside and outline.aside.name
        self._state = ParserState(outline, tokenizer)
        self._answer, self._end_tokens = answer, end_tokens
        self._unsettled: tuple[tuple[Token, int], ...] = ()  # Each with its count of symbols.
        self._spans: tuple[Span, ...] = ()  # One for each of their symbols that is settled.
        self._parsed: tuple[Parsed, ...] = ()  # Those that the detokenizer holds.
        self._half_characters: Mapping[str, bytes] = {}

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._state, twin._answer = copy.copy(self._state), self._answer.fork()
        return twin

    def push(self, token: Token, *, may_stop: bool, is_last: bool) -> bool:
        symbols = "" if is_last and not token.visible else self._symbols[token.id]
        if token.notes and ENDS_ALTERNATIVE in token.notes:
            self._state.end_alternative()
        spans = self._state.read(symbols)
        if is_last:
            spans += self._state.flush(is_cut=token.id not in self._end_tokens)
        self._unsettled += ((token, len(symbols)),)
        self._spans += tuple(span for span in spans for _ in range(span.size))
        stopped = False
        for each, own in self._settled(everything=False):
            stopped |= self._assign(each, own, may_stop=may_stop, dropped=stopped)
        for each, own in self._settled(everything=True) if stopped else ():
            self._assign(each, own, may_stop=False, dropped=True)
        return stopped

    def release(self, *, everything: bool) -> Delta:
        state = self._state
        answered = everything or (state.stage is Stage.ALTERNATIVE and not state.tentative)
        delta = self._answer.release(everything=answered)
        parsed, self._parsed = self._parsed[: len(delta.tokens)], self._parsed[len(delta.tokens) :]
        data = defaultdict(bytes, self._half_characters)
        for name, more in (item for each in parsed for item in each.parts.items()):
            data[name] += more
        parts, self._half_characters = {}, {}
        for name, raw in data.items():
            parts[name], size = codecs.utf_8_decode(raw, "replace", everything)
            self._half_characters |= {name: raw[size:]} if raw[size:] else {}
        tokens = tuple(
            replace(each.token, visible=shown.visible)
            for each, shown in zip(parsed, delta.tokens, strict=True)
        )
        return replace(delta, tokens=tokens, parts=parts)

    def _settled(self, *, everything: bool) -> Iterator[tuple[Token, tuple[Span, ...]]]:
        while self._unsettled and (everything or self._unsettled[0][1] <= len(self._spans)):
            (token, size), self._unsettled = self._unsettled[0], self._unsettled[1:]
            own, self._spans = self._spans[:size], self._spans[size:]
            yield token, own

    def _assign(
        self, token: Token, spans: tuple[Span, ...], *, may_stop: bool, dropped: bool
    ) -> bool:
        """Returns whether the token completes a stop string. What follows one is `dropped`."""
        data: dict[str | None, bytes] = defaultdict(bytes)
        pieces = [token.bytes] if len(spans) == 1 else [bytes([byte]) for byte in token.bytes]
        for span, piece in zip(() if dropped else spans, pieces, strict=False):
            # An alternative keeps its control tokens, since they are its syntax.
            shown = token.visible or span.part != self._aside or not span.part
            data[span.part] += (span.meaning or piece) if span.is_text and shown else b""
        answer = data.pop(None, b"")
        share = replace(token, bytes=answer, visible=token.visible and bool(answer))
        stopped = self._answer.push(share, may_stop=may_stop and bool(answer))
        parts = {name: text for name, text in data.items() if name and not stopped}
        self._parsed += (Parsed(replace(token, part=next(iter(parts), None)), parts),)
        return stopped
