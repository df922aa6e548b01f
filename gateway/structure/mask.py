"""Holds a reply to an outline, given a processor for each of its constraints."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

from gateway.decoding.branch import Branch, LogitsProcessor
from gateway.decoding.sampler import Floats
from gateway.generation import Generation
from gateway.structure.state import Position, Stage
from gateway.structure.symbols import Symbols
from gateway.text.tokenizer import Tokenizer


class Steering(LogitsProcessor):
    """Free text costs no mask. Elsewhere, a token may be whatever one live guide allows."""

    def __init__(
        self, generation: Generation, tokenizer: Tokenizer, guides: Sequence[LogitsProcessor]
    ) -> None:
        """`guides` are in the order of the outline's `constraints`."""
        self._outline = outline = generation.outline
        self.constrains = bool(guides)
        self._symbols = Symbols.of(tokenizer)
        self._end_tokens = sorted(tokenizer.ending(generation.sampling))
        self._unused = guides
        self._prose_means_answer = bool(
            outline.answer and outline.may_answer and outline.alternatives
        ) and not any(each.has_preface for each in outline.alternatives)
        self._position = Position(outline, tokenizer)
        self._live = [guide.fork() for guide in self._guides_at(self._position)]
        self._aside_left = outline.aside.limit if outline.aside else None

    def __str__(self) -> str:
        return "The reply's format"

    def apply(self, logits: Floats, branch: Branch) -> None:
        position, symbols = self._position, self._symbols
        if closing := self._closing():
            kept = logits[closing[0]]
            logits.fill(-np.inf)
            logits[closing[0]] = kept
            return
        if self._is_bound(position):
            logits[:] = self._union(logits, branch)
        elif position.stage is Stage.ASIDE and not self._outline.allows_any_text:
            logits[self._end_tokens] = -np.inf
        # A token may run past the end of a marker, and then its rest must fit what follows.
        crossing = {token for marker in position.sought() for token in symbols.containing(marker)}
        crossing.update(*map(symbols.starting_with, position.awaited()))
        for token in crossing:
            if logits[token] > -np.inf and not self._can_cross(token):
                logits[token] = -np.inf

    def advance(self, token: int) -> None:
        position = self._position
        if position.stage is Stage.ASIDE and self._aside_left:
            self._aside_left -= 1
        position.read(self._symbols[token])
        if position.begun is not None:
            self._live = [guide.fork() for guide in self._guides_at(position)]
            tokens = self._symbols.tokens_for(position.begun) or []
        else:
            self._live = self._live if self._is_bound(position) else []
            tokens = [token]
        if len(self._live) > 1 or position.stage is Stage.OPENING:
            self._live = [guide for guide in self._live if guide.allows(tokens)]
        for guide in self._live:
            for each in tokens:
                guide.advance(each)

    def forced(self) -> Sequence[int]:
        if len(self._live) == 1 and self._position.stage not in (Stage.OPENING, Stage.GAP):
            return self._live[0].forced()
        return self._closing()

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._position = copy.copy(self._position)
        twin._live = [guide.fork() for guide in self._live]
        return twin

    def _is_bound(self, position: Position) -> bool:
        if position.stage in (Stage.ASIDE, Stage.ALTERNATIVE):
            return position.stage is Stage.ALTERNATIVE
        return not self._outline.allows_any_text

    def _guides_at(self, position: Position) -> Sequence[LogitsProcessor]:
        """Those that apply from the start of a stage."""
        if position.alternative:
            return [self._unused[self._outline.alternatives.index(position.alternative)]]
        return self._unused if self._is_bound(position) else []

    def _union(self, logits: Floats, branch: Branch) -> Floats:
        allowed = np.full_like(logits, -np.inf)
        for guide in self._live:
            guide.apply(own := logits.copy(), branch)
            np.maximum(allowed, own, out=allowed)
        symbols, leads = self._symbols, []
        if self._position.stage is Stage.GAP:
            # The gap takes line breaks for itself, so no guide can judge a token that has them.
            allowed[symbols.starting_with("\n")] = -np.inf
            leads = list(filter(self._can_cross, symbols.beginnings_of("\n\n")))
        elif self._position.stage is Stage.OPENING and self._aside_left != 0:
            rest = self._position.rest_of_aside_marker()
            leads = symbols.beginnings_of(rest) + (symbols.starting_with(rest) if rest else [])
        allowed[leads] = logits[leads]
        if self._prose_means_answer and len(self._live) == len(self._unused):
            _favour(allowed, np.minimum(own, allowed), logits)
        return allowed

    def _can_cross(self, token: int) -> bool:
        position = copy.copy(self._position)
        position.read(self._symbols[token])
        if not position.begun or not self._is_bound(position):
            return True
        tokens = self._symbols.tokens_for(position.begun)
        return bool(tokens and any(guide.allows(tokens) for guide in self._guides_at(position)))

    def _closing(self) -> list[int]:
        """The tokens that end an aside which has reached its limit."""
        if self._position.stage is not Stage.ASIDE or self._aside_left != 0:
            return []
        return self._symbols.tokens_for(self._position.rest_of_aside_marker()) or []


def _favour(allowed: Floats, answer: Floats, logits: Floats) -> None:
    """Gives the answer's best token the logit of the best forbidden one, if that is higher.

    A model that wants to answer in prose has little left for `{`, and would call tools for ever.
    """
    wanted, best = logits[allowed == -np.inf].max(initial=-np.inf), answer.max()
    if wanted > best > -np.inf:
        np.maximum(allowed, answer + (wanted - best), out=allowed)
