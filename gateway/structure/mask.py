"""Holds a reply to an outline, given a processor for each of its constraints."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self, cast

import numpy as np

from gateway.decoding import bitmasks
from gateway.decoding.arrays import Bitmask, Floats
from gateway.decoding.branch import Branch
from gateway.decoding.processors import LogitsProcessor, MaskProcessor
from gateway.generation import Generation
from gateway.outline import Outline
from gateway.structure.state import ENDS_ALTERNATIVE, ParserState, Stage
from gateway.structure.symbols import WORD, Symbols
from gateway.text.tokenizer import Tokenizer


class OutlineProcessor(LogitsProcessor):
    """Free text costs no mask. Elsewhere, a token may be whatever one live grammar allows."""

    def __init__(
        self, generation: Generation, tokenizer: Tokenizer, grammars: Sequence[LogitsProcessor]
    ) -> None:
        self._outline = outline = generation.outline
        self.constrains = bool(grammars)
        self._symbols = Symbols.of(tokenizer)
        self._end_tokens = tokenizer.ending(generation.sampling)
        self._unused = grammars
        self._bitmask_size = bitmasks.size_for(len(tokenizer.pieces))
        self._state = ParserState(outline, tokenizer)
        self._live = [grammar.fork() for grammar in self._grammars_at(self._state)]
        self._an_end = sorted(tokenizer.end_tokens)[:1]
        self._may_leave = False  # A tentative alternative is whole, so any text may follow.
        self._aside_left = outline.aside.limit if outline.aside else None

    def __str__(self) -> str:
        return "The reply's format"

    def apply(self, logits: Floats, branch: Branch) -> None:
        if closing := self._closing():
            kept = logits[closing[0]]
            logits.fill(-np.inf)
            logits[closing[0]] = kept
            return
        if self._must_fit():
            logits[:] = self._union(logits, branch)
        elif (trial := self._state.trial) and trial.alternative.placeholder:
            self._fill_in(trial.alternative.placeholder, logits)
        logits[self._forbidden(lambda token: logits[token] > -np.inf)] = -np.inf

    def annotate(self, token: int) -> dict[str, bool] | None:
        return {ENDS_ALTERNATIVE: True} if self._ends_alternative(token) else None

    def advance(self, token: int) -> None:
        state = self._state
        if self._ends_alternative(token):
            state.end_alternative()
        if state.stage is Stage.ASIDE and self._aside_left:
            self._aside_left -= 1
        state.read(self._symbols[token])
        if state.begun is not None:
            self._live = [grammar.fork() for grammar in self._grammars_at(state)]
            tokens = self._symbols.tokens_for(state.begun) or []
        else:
            self._live = self._live if self._is_bound(state) else []
            tokens = [token]
        if len(self._live) > 1 or state.stage is Stage.OPENING or state.rests_of_frames():
            self._live = [grammar for grammar in self._live if grammar.allows(tokens)]
        for grammar in self._live:
            for each in tokens:
                grammar.advance(each)
        is_tentative = state.stage is Stage.ALTERNATIVE and state.tentative is not None
        self._may_leave = is_tentative and all(it.allows(self._an_end) for it in self._live)

    def forced(self) -> Sequence[int]:
        state = self._state
        is_open = state.stage in (Stage.OPENING, Stage.GAP, Stage.HEAD) or state.rests_of_frames()
        if len(self._live) == 1 and not is_open and not self._may_leave:
            return self._live[0].forced()
        return self._closing()

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._state = copy.copy(self._state)
        twin._live = [grammar.fork() for grammar in self._live]
        return twin

    def _must_fit(self) -> bool:
        return self._is_bound(self._state) and not self._may_leave

    def _ends_alternative(self, token: int) -> bool:
        if not self._may_leave or token in self._end_tokens:
            return False
        return not any(grammar.allows([token]) for grammar in self._live)

    def _is_bound(self, state: ParserState) -> bool:
        if state.stage in (Stage.ASIDE, Stage.HEAD, Stage.ALTERNATIVE, Stage.TRAIL):
            return state.stage is Stage.ALTERNATIVE or state.has_head
        return not self._outline.allows_any_text

    def _grammars_at(self, state: ParserState) -> Sequence[LogitsProcessor]:
        """Those that apply from the start of a stage."""
        tried = state.trial.alternative if state.trial and state.has_head else None
        if begun := tried or state.alternative:
            return [self._unused[self._outline.alternatives.index(begun)]]
        return self._unused if self._is_bound(state) else []

    def _union(self, logits: Floats, branch: Branch) -> Floats:
        allowed = np.full_like(logits, -np.inf)
        for grammar in self._live:
            grammar.apply(own := logits.copy(), branch)
            np.maximum(allowed, own, out=allowed)
        dropped, leads = self._beyond_grammars()
        allowed[dropped] = -np.inf
        allowed[leads] = logits[leads]
        if _prose_means_answer(self._outline) and len(self._live) == len(self._unused):
            _favour(allowed, np.minimum(own, allowed), logits)
        return allowed

    def _fill_in(self, placeholder: str, logits: Floats) -> None:
        """A model that would copy the placeholder means some head, so it gets the likeliest."""
        rests = self._state.rests_of_heads()
        if WORD.match(self._state.held[-1:]) or not any(all(map(WORD.match, it)) for it in rests):
            return  # It is not where the last word begins.
        real = list({token for rest in rests for token in self._leads_to(rest)})
        if copying := list({*self._leads_to(placeholder)}.difference(real)):
            allowed, heads = logits.copy(), np.full_like(logits, -np.inf)
            allowed[copying], heads[real] = -np.inf, logits[real]
            _favour(allowed, heads, logits)
            logits[:] = allowed

    def _leads_to(self, text: str) -> list[int]:
        return [*self._symbols.beginnings_of(text), *self._symbols.starting_with(text)]

    def _beyond_grammars(self) -> tuple[list[int], list[int]]:
        """The tokens to take from what the grammars allow, and then those to add."""
        symbols, stage, rests = self._symbols, self._state.stage, self._state.rests_of_frames()
        if stage is Stage.HEAD:
            return [], symbols.words
        if stage is Stage.OPENING and self._aside_left != 0:
            rests.append(self._state.rest_of_aside_marker())
        leads = [token for rest in filter(None, rests) for token in self._leads_to(rest)]
        if stage is Stage.GAP:
            # The gap takes line breaks for itself, so no grammar can judge a token that has them.
            breaks = symbols.beginnings_of("\n\n")
            return symbols.starting_with("\n"), [*filter(self._can_cross, breaks), *leads]
        return [], leads

    def _forbidden(self, is_allowed: Callable[[int], bool]) -> list[int]:
        """Those that would end the reply too early, or run past a marker into the wrong text."""
        state, symbols = self._state, self._symbols
        crossing = {token for marker in state.sought() for token in symbols.containing(marker)}
        crossing.update(*map(symbols.starting_with, state.awaited()))
        crossing.update(*map(symbols.loosely_starting_with, state.rests_of_heads()))
        wrong = [token for token in crossing if is_allowed(token) and not self._can_cross(token)]
        must_go_on = state.is_in_aside and not self._outline.allows_any_text
        return [*wrong, *self._end_tokens] if must_go_on else wrong

    def _can_cross(self, token: int) -> bool:
        state = copy.copy(self._state)
        state.read(self._symbols[token])
        if not state.begun or not self._is_bound(state) or state.rests_of_frames():
            return True
        tokens = self._symbols.tokens_for(state.begun)
        return bool(tokens and any(grammar.allows(tokens) for grammar in self._grammars_at(state)))

    def _closing(self) -> list[int]:
        """The tokens that end an aside which has reached its limit."""
        if self._state.stage is not Stage.ASIDE or self._aside_left != 0:
            return []
        return self._symbols.tokens_for(self._state.rest_of_aside_marker()) or []


class OutlineMask(OutlineProcessor, MaskProcessor):
    """The same rules as a bitmask, for an outline that never has to raise a logit."""

    def bitmask(self, branch: Branch) -> Bitmask | None:
        allowed = np.zeros(self._bitmask_size, np.uint8)
        if closing := self._closing():
            bitmasks.allow(allowed, closing[:1])
            return allowed
        if self._must_fit():
            for grammar in self._live:
                own = cast("MaskProcessor", grammar).bitmask(branch)
                allowed |= 0xFF if own is None else own
            dropped, leads = self._beyond_grammars()
            bitmasks.forbid(allowed, dropped)
            bitmasks.allow(allowed, leads)
        else:
            allowed.fill(0xFF)
        forbidden = self._forbidden(partial(bitmasks.allows, allowed))
        bitmasks.forbid(allowed, forbidden)
        return allowed if forbidden or self._must_fit() else None


def outline_processor(
    generation: Generation, tokenizer: Tokenizer, grammars: Sequence[LogitsProcessor]
) -> OutlineProcessor:
    """`grammars` are in the order of the outline's `constraints`."""
    are_masks = all(isinstance(grammar, MaskProcessor) for grammar in grammars)
    outline = generation.outline
    favours = _prose_means_answer(outline) or any(it.placeholder for it in outline.alternatives)
    only_forbids = are_masks and not favours
    return (OutlineMask if only_forbids else OutlineProcessor)(generation, tokenizer, grammars)


def _prose_means_answer(outline: Outline) -> bool:
    has_choice = bool(outline.answer and outline.may_answer and outline.alternatives)
    return has_choice and not any(each.has_preface for each in outline.alternatives)


def _favour(allowed: Floats, answer: Floats, logits: Floats) -> None:
    """Gives the answer's best token the logit of the best forbidden one, if that is higher.

    A model that wants to answer in prose has little left for the format's first token, and would
    always take an alternative.
    """
    wanted, best = logits[allowed == -np.inf].max(initial=-np.inf), answer.max()
    if wanted > best > -np.inf:
        np.maximum(allowed, answer + (wanted - best), out=allowed)
